"""Transformers' own models, batches and output classes, with no wrapper."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

import subgd_fast as sg

from ..helpers import assert_near, flat, random_space

transformers = pytest.importorskip("transformers")


def language_model():
    config = transformers.GPT2Config(
        vocab_size=11, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def text(samples):
    ids, mask = torch.randint(11, (samples, 6)), torch.arange(6) < torch.randint(4, 7, (samples, 1))
    fields = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return transformers.BatchEncoding(fields)


def test_fine_tuning_and_adapting_on_the_models_own_loss():
    model, tasks = language_model(), {"irish": text(3), "welsh": text(4)}
    tuned = sg.finetune(model, tasks, None, 3, 0.1, optimizer="sgd")
    for name, batch in tasks.items():
        own = copy.deepcopy(model)
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            own(**batch).loss.backward()
            optimizer.step()
        assert_near(flat(tuned.model(name)) - flat(model), flat(own) - flat(model), 1e-4)
        assert_near(tuned.predict({name: batch})[name].loss, own(**batch).loss.detach())
    space = sg.Subspace.from_deltas(tuned.deltas, model)
    best = sg.tune(
        model, space, sg.make_episodes(tasks, 2), None, max_steps=1, rates=[1], widen=False
    )
    assert best.scores.isfinite().all()


def test_solve_finds_that_the_labels_are_the_next_tokens():
    model, batch = language_model(), text(3)
    space = random_space(model)
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    shifted = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    ours = sg.solve(model, space, {"irish": batch}, prior_scale=0.1, max_steps=2)
    by_hand = sg.solve(model, space, [(inputs, shifted)], prior_scale=0.1, max_steps=2)
    assert_near(ours.coefficients, by_hand.coefficients)
    assert ours.predict_proba({"irish": inputs})["irish"].shape == (3, 6, 11)


def test_a_classifier_under_a_loss_of_ones_own_and_heads_on_its_encoder():
    config = transformers.BertConfig(
        vocab_size=11,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    model = transformers.BertForSequenceClassification(config).eval()
    batch, weights = {**text(4), "labels": torch.tensor([0, 1, 1, 0])}, [torch.rand(4)]
    own, ours = (
        sg.adapt(model, None, [batch], loss_fn, 0.1, 2, weights=weights).deltas
        for loss_fn in (None, lambda outputs, y: cross_entropy(outputs.logits, y))
    )
    assert_near(ours, own, 1e-4)
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    heads = sg.fit_heads(model.bert, [(inputs, torch.randn(4))], 0.1, features="pooler_output")
    assert_near(heads.model(0)(**inputs), heads.predict([inputs])[0])


def test_weights_repeat_the_samples_of_a_mean_over_tokens():
    model, batch, counts = language_model(), text(5), torch.tensor([2, 0, 1, 3, 1])
    batch["labels"][0, 2:] = batch["labels"][4] = -100
    repeated = {name: field.repeat_interleave(counts, 0) for name, field in batch.items()}
    ours = sg.adapt(model, None, [batch], None, 0.1, 2, weights=[counts])
    assert_near(ours.deltas, sg.adapt(model, None, [repeated], None, 0.1, 2).deltas, 1e-4)


def test_a_prediction_keeps_no_graph_in_its_cache():
    batch = text(2)
    outputs = sg.finetune(language_model(), [batch], None, 0).predict([batch])[0]
    (cache,) = (part for part in outputs.values() if not isinstance(part, torch.Tensor))
    assert not cache.layers[-1].keys.requires_grad
