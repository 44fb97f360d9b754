"""examples/languages.py, on a tiny model and languages that each use a few tokens of their own."""

import runpy

import pytest
import torch

from ..helpers import ROOT

transformers = pytest.importorskip("transformers")


def test_unseen_languages_get_a_lower_loss():
    example = runpy.run_path(str(ROOT / "examples" / "languages.py"))
    config = transformers.GPT2Config(
        vocab_size=12,
        n_positions=32,
        n_embd=16,
        n_layer=3,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )

    def tokenizer(text, **_):
        return {"input_ids": torch.tensor([[int(word) for word in text.split()]])}

    def language(number):
        tokens = 4 * (number % 3) + torch.randint(4, (2, 170))
        return [" ".join(map(str, article)) for article in tokens.tolist()]

    texts = {f"language {n}": example["tokenized"](tokenizer, language(n)) for n in range(7)}
    sizes = example["Sizes"](3, 2, 2, finetune_steps=4, queries=2, max_steps=2)
    losses = example["run"](transformers.GPT2LMHeadModel(config).eval(), texts, sizes)
    assert list(losses) == ["language 5", "language 6"]
    assert all(after < before - 0.05 for before, after in losses.values())
