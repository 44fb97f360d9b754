"""The general engines' loop as a CUDA graph, and its unseen steps."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import subgd_fast as sg
from subgd_fast.engines import replay

from ..helpers import assert_near, mlp, random_space, regression_tasks
from .conftest import SIMULATING
from .device import DEVICE, counting
from .test_public_calls import Normalized

STEPS = 16


def assert_as_on_the_cpu(run, replays):
    expected = run()
    with counting() as counts:
        found = run(device=DEVICE)
    assert counts["replay"] == replays
    assert_near(found.deltas.cpu(), expected.deltas, 1e-3)
    assert (found.steps.tolist(), found.diverged) == (expected.steps.tolist(), expected.diverged)
    return found


@pytest.mark.parametrize("engine", ["vmap", "loop", *["compile"] * (not SIMULATING)])
def test_adam_minibatches_and_dropout_advance_in_a_graph(engine):
    tasks = regression_tasks([9, 3, 20])
    run = partial(sg.finetune, Normalized(), tasks, mse_loss, STEPS, 0.01, 4, engine=engine)
    assert_as_on_the_cpu(run, replays=STEPS - 3)


@pytest.mark.filterwarnings("ignore:1 of 3 tasks diverged")
def test_tasks_stop_and_diverge_in_a_graph():
    model, tasks = mlp(), regression_tasks([6, 6, 6])
    held_out = [tasks[0], (tasks[1][0], -tasks[1][1]), tasks[2]]
    tasks[2] = tasks[2][0], 1e30 * tasks[2][1]
    options = {"validation": held_out, "validate_every": 1, "patience": 5, "engine": "vmap"}
    run = partial(sg.adapt, model, random_space(model), tasks, mse_loss, 0.1, STEPS, **options)
    found = assert_as_on_the_cpu(run, replays=2 * (STEPS - 3) + 1)  # with the held-out scores
    assert found.diverged == [2]
    assert len(set(found.steps.tolist())) > 1


def counting_loss():
    calls = itertools.count(1)
    return lambda y, t: mse_loss(y, t) * (1 + 1e-9 * next(calls))


@pytest.mark.parametrize(
    "make_loss",
    [
        counting_loss,
        lambda: lambda y, t: mse_loss(y, t) * (1 + 0 * float(y.detach().sum())),
        lambda: lambda y, t: mse_loss(y[t > -9], t[t > -9]),
        lambda: lambda y, t: mse_loss(y * torch.ones(1).to(y), t),
        lambda: lambda y, t: mse_loss(y * torch.tensor([1.0], device=y.device), t),
        lambda: lambda y, t: mse_loss(y + 0 * torch.rand_like(y), t),
    ],
    ids=["Python state", "a value", "a mask", "a copy", "a new tensor", "a draw"],
)
def test_a_step_that_needs_the_host_is_not_captured(make_loss):
    run = partial(sg.finetune, nn.Linear(3, 1), regression_tasks([5]), make_loss(), STEPS)
    assert_as_on_the_cpu(partial(run, engine="loop"), replays=0)


def test_the_switch_and_a_capture_that_fails(monkeypatch):
    def loss_fn(y, t):
        return mse_loss(y * torch.ones(1).to(y), t)

    run = partial(
        sg.finetune, nn.Linear(3, 1), regression_tasks([5, 5]), steps=STEPS, engine="vmap"
    )
    with monkeypatch.context() as patch:
        patch.setenv("SUBGD_CUDA_GRAPHS", "0")
        assert_as_on_the_cpu(partial(run, mse_loss), replays=0)
    expected = run(loss_fn)
    monkeypatch.setattr(replay, "_waits", lambda *_: False)
    with pytest.warns(sg.SubGDWarning, match="could not be captured"):
        assert_near(run(loss_fn, device=DEVICE).deltas.cpu(), expected.deltas, 1e-3)


@pytest.mark.parametrize(
    "loss_fn",
    [
        cross_entropy,
        lambda y, t: (y.square().sum(dim=1) * (t >= 0)).sum() / (t >= 0).sum(),
        lambda y, t: (
            (y.square().sum(dim=1) * (t >= 0)).sum() / (t >= 0).sum().clamp_min(1)
        ).sqrt(),
    ],
    ids=["no gradient", "a gradient of NaN", "a loss of 0"],
)
def test_blank_minibatches_are_no_divergence(loss_fn):
    x, labels = torch.randn(8, 3), torch.tensor([0, 1, *[-100] * 6])
    tasks = [(x, labels), (x, labels.clamp_min(0))]
    run = partial(sg.finetune, nn.Linear(3, 2), tasks, loss_fn, 5, 0.01, 2, engine="vmap")
    assert assert_as_on_the_cpu(run, replays=0).deltas.any(dim=1).all()
