"""Adapts distilgpt2 to languages that it was not fine-tuned on, from 64 tokens of each.

    python examples/languages.py TEXTS

TEXTS is a gzipped JSON file {code: {"name": ..., "articles": [text, ...]}}, such as the Universal
Declaration of Human Rights in many languages. A task is one language. It needs transformers, which
downloads the model, and about 4 GB of memory.
"""

import argparse
import gzip
import json
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import subgd_fast as sg

Batch = dict[str, Tensor]

MODEL = "distilbert/distilgpt2"
WINDOW = 32  # tokens in a sample
FINETUNE_LR, FINETUNE_BATCH = 1e-3, 4
# SubGD's weights sum to 1, and its directions hold little of the curvature, so its rates are large.
RATES = (100, 300, 1000, 3000)


@dataclass(frozen=True)
class Sizes:
    source_languages: int = 16
    tuning_languages: int = 3
    test_languages: int = 8
    finetune_steps: int = 12
    shots: int = 2
    queries: int = 4
    max_steps: int = 6


def tokenized(tokenizer: Any, articles: list[str]) -> Batch:
    """The text in windows of equal length, as a collator would batch them."""
    ids = tokenizer(" ".join(articles), return_tensors="pt", verbose=False)["input_ids"][0]
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    return {"input_ids": windows, "labels": windows}


def run(model: Any, texts: dict[str, Batch], sizes: Sizes) -> dict[str, tuple[float, float]]:
    """For each unseen language, its loss before and after adapting, in nats a token."""
    names = iter(texts)
    sources, tuning, test = (
        {name: texts[name] for name in [next(names) for _ in range(count)]}
        for count in (sizes.source_languages, sizes.tuning_languages, sizes.test_languages)
    )

    # What is trainable here is what the subspace will cover: the last two blocks.
    model.requires_grad_(False).transformer.h[-2:].requires_grad_()
    tuned = sg.finetune(model, sources, None, sizes.finetune_steps, FINETUNE_LR, FINETUNE_BATCH)
    space = sg.Subspace.from_deltas(tuned.deltas, model)
    del tuned
    print(space)

    episodes = sg.make_episodes(tuning, sizes.shots, sizes.queries)
    best = sg.tune(
        model, space, episodes, None, rates=RATES, max_steps=sizes.max_steps, score_every=2
    )
    print(best)

    episodes = sg.make_episodes(test, sizes.shots, 4 * sizes.queries)
    supports = {name: support for name, (support, _) in episodes.items()}
    fleet = sg.adapt(model, space, supports, None, best.lr, best.steps)
    with torch.no_grad():
        return {
            name: (float(model(**query).loss), float(fleet.predict({name: query})[name].loss))
            for name, (_, query) in episodes.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="decides which languages are drawn")
    arguments, sizes, start = parser.parse_args(), Sizes(), time.perf_counter()
    needed = sizes.source_languages + sizes.tuning_languages + sizes.test_languages
    try:
        with gzip.open(arguments.texts, "rt", encoding="utf-8") as file:
            languages = {
                f"{v['name']} ({code})": v["articles"] for code, v in json.load(file).items()
            }
    except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError) as error:
        parser.error(f"{arguments.texts} is no gzipped JSON of names and articles: {error!r}")
    if len(languages) < needed:
        parser.error(f"{arguments.texts} has {len(languages)} languages. Give at least {needed}.")

    from transformers import AutoModelForCausalLM, AutoTokenizer  # takes a while

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL),
        AutoTokenizer.from_pretrained(MODEL),
    )
    drawn = random.Random(arguments.seed).sample(sorted(languages), needed)
    losses = run(model, {name: tokenized(tokenizer, languages[name]) for name in drawn}, sizes)

    losses["Mean"] = tuple(torch.tensor(list(losses.values())).mean(dim=0).tolist())
    print(f"\n{'Unseen language, nats a token':40}{'Unadapted':>10}{'SubGD':>10}")
    for name, (before, after) in losses.items():
        print(f"{name:40}{before:10.2f}{after:10.2f}")
    print(f"\n{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
