"""The shared-base engine, against a plain loop over PEFT's own models."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import subgd_fast as sg
from subgd_fast.engines.shared import wide
from subgd_fast.engines.shared.ring import Ring

from ..adapters import (
    FAMILIES,
    every_family,
    factored_space,
    gpt2,
    looped,
    loss_of,
    peft,
    plain_sgd,
    text,
    with_lora,
)
from ..checkpoints.test_lora import write_adapter
from ..helpers import assert_near, flat, mlp, regression_tasks

TOGETHER = "the tasks share one copy of the frozen weights"


def ragged(make):
    return {"a": make(2, 10), "b": make(3, 9), "c": make(4, 9), "d": make(2, 5)}


def assert_as_the_loop(fleet, model, tasks, loss_fn, steps, optimizer_for, share=2e-4):
    for name, task in tasks.items():
        own = looped(model, task, loss_fn, steps, optimizer_for)
        assert_near(fleet.deltas[fleet.names.index(name)], flat(own) - flat(model), share)


def passes_through(layer):
    """The samples of each call of the layer, in any copy of its model."""
    calls = []
    layer.register_forward_hook(lambda _, inputs, outputs: calls.append(len(inputs[0])))
    return calls


@every_family
def test_finetune_and_predict(family):
    make_model, make, loss_fn, *_ = FAMILIES[family]
    model, tasks = with_lora(make_model(), family), ragged(make)
    fleet = sg.finetune(model, tasks, loss_fn, 3, 0.1, optimizer="sgd")
    assert (fleet.engine, "take turns" in fleet.engine_reason) == ("shared", False)
    assert ("is cached" in fleet.engine_reason) == (family in ("gpt2, last block", "bert"))
    assert_as_the_loop(fleet, model, tasks, loss_fn, 3, plain_sgd(0.1))
    queries = {name: make() for name in "cab"}
    outputs = fleet.predict({n: q if loss_fn is None else q[0] for n, q in queries.items()})
    for name, query in queries.items():
        ours = outputs[name].loss if loss_fn is None else loss_fn(outputs[name], query[1])
        assert_near(ours, loss_of(fleet.model(name), query, loss_fn).detach())


@every_family
@pytest.mark.parametrize("options", [{}, {"per_tensor": True, "compress": 3}], ids=str)
def test_adapt_is_subgd_in_the_dense_basis(family, options, tmp_path):
    make_model, make, loss_fn, *_ = FAMILIES[family]
    model, tasks = make_model(), ragged(make)
    space = factored_space(model, family, tmp_path, rank=3, **options)
    fleet = sg.adapt(with_lora(model, family), space, tasks, loss_fn, 0.5, 2)
    assert (fleet.engine, "take turns" in fleet.engine_reason) == ("shared", False)

    for name, param in model.named_parameters():
        param.requires_grad_(name in space.names)
    V = space.for_model(model).basis()
    P = sg.Blend(space, model, 0)
    assert_near(fleet.deltas, fleet.coefficients @ V.T)
    assert_near(fleet.deltas, sg.adapt(model, P, tasks, loss_fn, 0.5, 2).deltas, 2e-4)
    by_loop = sg.adapt(model, space, tasks, loss_fn, 0.5, 2, engine="loop")
    assert_near(by_loop.coefficients, fleet.coefficients, 2e-4)


def test_ragged_texts_are_one_batch_and_the_prefix_runs_once_a_sample():
    model = with_lora(gpt2(), "gpt2, last block")
    below, above = (passes_through(model.transformer.h[i].mlp) for i in (0, 2))
    tasks = [text(3, 10), text(4, 9), text(4, 10)]
    sg.finetune(model, tasks, None, 0)
    fixed = sum(below), len(above)
    below.clear(), above.clear()
    sg.finetune(model, tasks, None, 5)
    assert (sum(below), above[fixed[1] - 1 :]) == (fixed[0], [11] * 6)

    below.clear()
    sg.finetune(model, tasks, None, 12, batch_size=2)
    assert sum(below) <= fixed[0]


def test_a_cache_that_does_not_fit_changes_nothing():
    model, tasks = with_lora(gpt2(), "gpt2, last block"), [text(40), text(40)]
    below = passes_through(model.transformer.h[0].mlp)
    roomy, once = sg.finetune(model, tasks, None, 30, batch_size=2, optimizer="sgd"), sum(below)
    small = sum(p.nbytes for p in model.parameters()) + 300_000
    tight = sg.finetune(model, tasks, None, 30, batch_size=2, optimizer="sgd", memory=small)
    assert_near(tight.deltas, roomy.deltas)
    assert sum(below) - once >= once


def test_dropout_has_the_masks_of_the_other_engines():
    layers = nn.Linear(3, 9), nn.Dropout(0.3), nn.Tanh(), nn.Linear(9, 1)
    config = peft.LoraConfig(r=2, target_modules=["0", "3"], lora_dropout=0.1)
    model, tasks = peft.get_peft_model(nn.Sequential(*layers), config), regression_tasks([5, 7, 8])
    ours, true = (sg.finetune(model, tasks, mse_loss, 3, engine=e) for e in ("shared", "loop"))
    assert_near(ours.deltas, true.deltas, 1e-4)


@pytest.mark.parametrize(("reentrant", "attention"), [(False, "sdpa"), (True, "eager")])
def test_dropout_is_each_tasks_own_and_survives_checkpointing(reentrant, attention):
    base = gpt2(attn_implementation=attention).train()
    model, tasks = (
        with_lora(base, "gpt2, last block", lora_dropout=0.2),
        [text(3), text(4), text(3)],
    )
    plain = sg.finetune(model, tasks, None, 2, 0.1, optimizer="sgd")
    assert plain.engine_reason == TOGETHER
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fewer = sg.finetune(model, tasks[:2], None, 2, 0.1, optimizer="sgd")
    assert fewer.engine_reason == TOGETHER
    assert_near(fewer.deltas, plain.deltas[:2], 1e-4)
    other = sg.finetune(model, tasks[:2], None, 2, 0.1, optimizer="sgd", seed=1)
    assert (other.deltas - fewer.deltas).norm() > 0.1 * fewer.deltas.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_without_dropout(reentrant):
    base = gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).train()
    model, tasks = with_lora(base, "gpt2, last block"), ragged(text)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fleet = sg.finetune(model, tasks, None, 2, 0.1, optimizer="sgd", engine="shared")
    assert_as_the_loop(fleet, model, tasks, None, 2, plain_sgd(0.1))


@pytest.mark.parametrize("how", ["autocast", "base"])
def test_bfloat16(how, tmp_path):
    base, tasks = gpt2(), ragged(text)
    space = factored_space(base, "gpt2", tmp_path)
    exact = sg.adapt(base, space, tasks, None, 0.1, 2).coefficients
    model = with_lora(base.bfloat16() if how == "base" else base, "gpt2")
    with torch.autocast("cpu", enabled=how == "autocast", cache_enabled=False):
        fleet = sg.finetune(model, tasks, None, 2, 0.02, optimizer="sgd")
        assert fleet.engine_reason == TOGETHER
        assert_as_the_loop(fleet, model, tasks, None, 2, plain_sgd(0.02), share=0.05)
        with pytest.warns(sg.SubGDWarning) if how == "base" else torch.enable_grad():
            assert_near(sg.adapt(model, space, tasks, None, 0.1, 2).coefficients, exact, 0.1)


def test_a_task_diverges_alone():
    model, make = (
        with_lora(FAMILIES["convolutions"][0](), "convolutions"),
        FAMILIES["convolutions"][1],
    )
    tasks = [make(3) for _ in range(18)]
    sound = sg.finetune(model, tasks, mse_loss, 6, 0.05, optimizer="sgd")
    tasks[1] = tasks[1][0], 1e18 * tasks[1][1]
    with pytest.warns(sg.SubGDWarning, match="1 of 18 tasks diverged"):
        fleet = sg.finetune(model, tasks, mse_loss, 6, 0.05, optimizer="sgd")
    assert (fleet.diverged, fleet.deltas[1].any()) == ([1], False)
    assert torch.equal(fleet.deltas[2:], sound.deltas[2:])


def test_weights_validation_and_a_loss_of_ones_own():
    model, tasks = with_lora(gpt2(), "gpt2, last block"), [text(3), text(3), text(4)]
    options = {"weights": [torch.rand(len(task["labels"])) for task in tasks], "optimizer": "sgd"}
    options |= {"validation": [text(), text(3), text()], "validate_every": 1, "record_every": 2}

    def last_token(outputs, labels):
        return cross_entropy(outputs.logits[:, 1], labels[:, 2])

    for loss_fn in (None, last_token):
        ours, true = (
            sg.finetune(model, tasks, loss_fn, 3, 0.02, engine=engine, **options)
            for engine in ("shared", "loop")
        )
        assert torch.equal(ours.steps, true.steps)
        assert_near(ours.increments, true.increments, 1e-3)


class Odd(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(4, 4), nn.Linear(4, 4), between

    def forward(self, x):
        return self.between(self, x)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return nn.functional.linear(x, weight)

    @staticmethod
    def backward(ctx, g):
        return None, g.flatten(0, 1).T @ ctx.saved_tensors[0].flatten(0, 1)


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda m, x: m.last(m.first(x).transpose(0, 1)).transpose(0, 1), "take turns"),
        (lambda m, x: m.last((h := m.first(x)) - h.mean(dim=0) / 2), "take turns"),
        (lambda m, x: m.first(x) @ m.last.weight.T, "is cached$"),
        (lambda m, x: m.first(x) @ m.last.weight.tanh(), "not shared, because .* to tanh"),
        (lambda m, x: m.last(m.first(x)) * (1 + 1e-6 * m.last(x).mean()), "take turns"),
        (lambda m, x: Opaque.apply(m.first(x), m.last.weight), "not shared"),
        (lambda m, x: m.last(m.first(x if (x > 2).any() else 2 * x)), "take turns"),
    ],
    ids=["time first", "mixing", "transposed", "unknown", "faint", "custom function", "branch"],
)
def test_what_cannot_share_a_batch_is_still_right(between, reason):
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["first"]), Odd(between))
    model.first.requires_grad_(False)
    model.last.weight.requires_grad_()
    tasks = {name: (torch.randn(2, 2, 4), torch.randn(2, 2, 4)) for name in "abc"}
    fleet = sg.finetune(model, tasks, mse_loss, 2, 0.1, optimizer="sgd")
    assert re.search(reason, fleet.engine_reason)
    assert_as_the_loop(fleet, model, tasks, mse_loss, 2, plain_sgd(0.1))
    if "not shared" in reason:
        with pytest.raises(sg.BackendError, match="engine='shared' cannot run"):
            sg.finetune(model, tasks, mse_loss, 1, engine="shared")


def test_a_prediction_has_its_own_cache_of_keys_and_the_base_is_held_once():
    model, tasks = with_lora(gpt2(), "gpt2"), [text(), text()]
    fleet = sg.finetune(model, tasks, None, 1, 0.1)
    inputs = [{"input_ids": task["input_ids"]} for task in tasks]
    for copied in (fleet, copy.deepcopy(fleet), pickle.loads(pickle.dumps(fleet))):
        outputs = copied.predict(inputs)[1], fleet.model(1)(**inputs[1])
        ours, true = (next(v for v in o.values() if not torch.is_tensor(v)) for o in outputs)
        assert_near(ours.layers[-1].keys, true.layers[-1].keys.detach())
    snapshot = fleet._predictor.model
    with snapshot.working_copy(sharing=True) as working:
        addresses = [
            {p.data_ptr() for p in m.parameters()} for m in (working.module, snapshot.module)
        ]
    assert addresses[0] == addresses[1]


def test_a_wide_head_gives_the_same_from_two_buffers(monkeypatch):
    monkeypatch.setattr(wide, "LEAST_WIDTH", 13)
    monkeypatch.setattr(wide, "LEAST_BYTES", 1)
    sizes, allocate = [], wide.allocate
    monkeypatch.setattr(wide, "allocate", lambda *a: sizes.append(a[0]) or allocate(*a))
    model, tasks = with_lora(gpt2(), "gpt2, last block"), {"a": text(3), "b": text(4)}
    fleet = sg.finetune(model, tasks, None, 8, 0.1, optimizer="sgd")
    assert 2 <= len(sizes) <= 4
    assert_as_the_loop(fleet, model, tasks, None, 8, plain_sgd(0.1))


def test_tasks_share_their_passes_through_a_wide_head(monkeypatch):
    monkeypatch.setattr(wide, "LEAST_WIDTH", 13)
    monkeypatch.setattr(wide, "LEAST_BYTES", 1)
    counts, backward = [], wide.CrossEntropies.backward

    def counted(ctx, *factors):
        counts.append(len(ctx.rows))
        return backward(ctx, *factors)

    monkeypatch.setattr(wide.CrossEntropies, "backward", staticmethod(counted))
    sg.finetune(with_lora(gpt2(), "gpt2, last block"), [text(), text(), text()], None, 4, 0.1)
    assert counts == [3] * 4


def test_a_frozen_prefix_that_mixes_samples_is_not_cached():
    class Centered(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(dim=0) / 2

    frozen = torch.nn.Linear(3, 3).requires_grad_(False)
    model = torch.nn.Sequential(Centered(), frozen, torch.nn.Linear(3, 1))
    tasks, loss = [(torch.randn(4, 3), torch.randn(4, 1)) for _ in range(2)], torch.nn.MSELoss()
    shared, loop = (sg.finetune(model, tasks, loss, 3, 0.1, engine=e) for e in ("shared", "loop"))
    torch.testing.assert_close(shared.deltas, loop.deltas)


def test_embeddings_and_tied_weights_in_a_factored_subspace(tmp_path):
    model, tasks = gpt2(), [text(), text()]
    for task in range(3):
        a, b = torch.randn(2, 13), 0.1 * torch.randn(16, 2)
        pair = {"transformer.wte.lora_embedding_A": a, "transformer.wte.lora_embedding_B": b}
        write_adapter(tmp_path / str(task), pair)
    for compress in (None, 3):
        with pytest.warns(sg.SubGDWarning, match="tied weight"):
            space = sg.Subspace.from_checkpoints(
                model, tmp_path, form="factored", compress=compress
            )
        ours, true = (sg.adapt(model, space, tasks, None, 1, 2, engine=e) for e in ("auto", "loop"))
        assert ours.engine_reason == TOGETHER
        assert_near(ours.coefficients, true.coefficients, 1e-4)


def test_the_ring_gives_back_what_it_still_has():
    ring, rows = Ring(50, torch.device("cpu")), {}
    for key, size in enumerate(torch.randint(1, 20, (200,)).tolist()):
        rows[key] = torch.full((size,), key, dtype=torch.uint8)
        ring.put(key, rows[key])
        kept = [earlier for earlier in rows if earlier in ring]
        assert kept == list(range(kept[0], key + 1))
        assert all(torch.equal(ring[earlier], rows[earlier]) for earlier in kept)


class Tapped(nn.Module):
    """It reads a feature through a hook, selects rows by value, and returns a constant too."""

    def __init__(self, selects=False):
        super().__init__()
        self.body, self.head = mlp().requires_grad_(False), nn.Linear(8, 1)
        self.body[2].register_forward_hook(self.keep)
        self.register_buffer("scales", torch.tensor([0.5, 1, 2]))
        self.selects = selects

    def keep(self, layer, inputs, outputs):
        self.inner = outputs

    def forward(self, x):
        shift = self.body(x)
        if self.selects:
            return self.head(self.inner[x[:, 0] > 0])
        return self.head(self.inner) + shift, self.scales


@pytest.mark.parametrize("selects", [False, True])
def test_what_a_trial_of_two_samples_does_not_show(selects):
    def loss_fn(outputs, y):
        return outputs.square().mean() if selects else (outputs[1] * (outputs[0] - y) ** 2).mean()

    model, tasks = Tapped(selects), dict(zip("abc", regression_tasks([4] * 3), strict=True))
    for (x, _), signs in zip(tasks.values(), ([1, 1, 1, -1], [1] * 4, [-1, -1, 1, 1]), strict=True):
        x[:, 0] = x[:, 0].abs() * torch.tensor(signs)
    fleet = sg.finetune(model, tasks, loss_fn, 3, 0.1, optimizer="sgd", engine="shared")
    assert "cached" not in fleet.engine_reason
    assert_as_the_loop(fleet, model, tasks, loss_fn, 3, plain_sgd(0.1))


def test_a_sample_without_labels_does_not_spoil_the_trial():
    model, tasks = with_lora(gpt2(), "gpt2"), [text(), text()]
    tasks[1]["labels"][-1] = -100
    assert sg.finetune(model, tasks, None, 1).engine_reason == TOGETHER
