"""A language model and texts in many languages: real ones, or a generated family."""

import gzip
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import subgd_fast as sg

from .study import Study

MODEL, TEXTS = "distilbert/distilgpt2", "latin.json.gz"

_TOKENS, _TRAITS, _TRAIT_RANK = 24, 3, 2  # of the generated languages
_PRETRAINING_STEPS = 150


class Corpus(NamedTuple):
    model: Any
    texts: dict[str, Tensor]  # by the language: its tokens in windows, [windows, window]


def real_corpus(study: Study, count: int, window: int, least_windows: int) -> Corpus:
    """The model's vocabulary is cut to the tokens that occur, which makes its head far cheaper."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if (file := study.find(TEXTS)) is None:
        raise sg.InputError(
            f"The languages suite needs --data with a folder that holds {TEXTS}: a gzipped JSON "
            '{code: {"name": ..., "articles": [text, ...]}}. --quick generates its languages.'
        )
    articles, texts = _read_articles(file), dict[str, Tensor]()
    tokenizer, names = AutoTokenizer.from_pretrained(MODEL), sorted(articles)
    for place in torch.randperm(len(names), generator=study.generator("languages")).tolist():
        ids = torch.tensor(tokenizer(articles[names[place]], verbose=False)["input_ids"])
        if len(texts) < count and len(ids) >= least_windows * window:
            texts[names[place]] = ids[: len(ids) // window * window].view(-1, window)
    if len(texts) < count:
        raise sg.InputError(
            f"{file} has {len(texts)} languages of {least_windows * window} tokens or more. The "
            f"suite needs {count}."
        )
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    used = torch.cat([*texts.values()]).unique()
    rows = model.get_input_embeddings().weight.detach()[used]
    model.config.bos_token_id = model.config.eos_token_id = None
    model.resize_token_embeddings(len(used)).weight.data.copy_(rows)
    return Corpus(model.eval(), {n: torch.searchsorted(used, ids) for n, ids in texts.items()})


def generated_corpus(study: Study, count: int, window: int, windows: int) -> Corpus:
    """A language is a Markov chain. It differs from the one that the model knows by its own amounts
    of a few traits that all share, and by a little that is its alone."""
    from transformers import GPT2Config, GPT2LMHeadModel

    def pattern() -> Tensor:
        return torch.randn(_TOKENS, _TRAIT_RANK) @ torch.randn(_TRAIT_RANK, _TOKENS) / 2

    def written(logits: Tensor, rows: int) -> Tensor:
        tokens = [torch.randint(_TOKENS, (rows,))]
        for _ in range(window - 1):
            tokens.append(torch.multinomial(logits[tokens[-1]].softmax(dim=1), 1)[:, 0])
        return torch.stack(tokens, dim=1)

    def pretrained() -> nn.Module:
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for ids in known.view(_PRETRAINING_STEPS, -1, window):
            optimizer.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
        return model

    with study.seeded("languages"):
        # A trait favours some tokens everywhere, and some after certain others.
        traits = torch.stack([torch.randn(_TOKENS) + pattern() / 2 for _ in range(_TRAITS)])
        home = 2 * pattern()
        texts = {
            f"language {number}": written(
                home + torch.tensordot(torch.randn(_TRAITS), traits, 1) + pattern() / 2, windows
            )
            for number in range(count)
        }
        known = written(home, 8 * _PRETRAINING_STEPS)
        sizes: dict[str, Any] = {"n_positions": window, "n_embd": 32, "n_layer": 2, "n_head": 2}
        config = GPT2Config(vocab_size=_TOKENS, bos_token_id=0, eos_token_id=0, **sizes)
        model = GPT2LMHeadModel(config).eval()
    return Corpus(study.trained("pre-training", model, pretrained), texts)


def _read_articles(file: Path) -> dict[str, str]:
    try:
        with gzip.open(file, "rt", encoding="utf-8-sig") as opened:
            found = json.load(opened).items()
        return {f"{entry['name']} ({code})": " ".join(entry["articles"]) for code, entry in found}
    except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise sg.InputError(
            f"{file} is no gzipped JSON of names and articles ({error!r}). Copy it again."
        ) from error
