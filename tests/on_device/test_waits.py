"""How often a call makes the host wait depends on neither its tasks nor its steps."""

import math
from functools import partial

import pytest
import torch
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.subspace import sources
from subgd_fast.subspace.transfer import streamed_to

from ..helpers import base_of, mlp, random_space, regression_tasks
from .device import DEVICE, HOST, counting
from .test_public_calls import Normalized


def stalls_of(call):
    with counting() as counts:
        call()
    return counts["stalls"]


def ragged(count, place):
    """Of up to eight lengths, all in one band."""
    tasks = regression_tasks([16 - index % 8 for index in range(count)])
    return [(x.to(place), y.to(place)) for x, y in tasks]


def finetune(model, tasks, steps, **options):
    return partial(sg.finetune, model, tasks, mse_loss, steps, device=DEVICE, **options)


def adapt(model, tasks, steps):
    space = random_space(model)
    return partial(sg.adapt, model, space, tasks, mse_loss, 0.01, steps, device=DEVICE)


def tune(model, tasks, steps):
    options = {"rates": [1e-3], "widen": False, "margin": 1, "max_steps": steps, "device": DEVICE}
    return partial(sg.tune, model, None, list(zip(tasks, tasks, strict=True)), mse_loss, **options)


CALLS = {
    "finetune": (mlp, finetune, HOST),
    "finetune on minibatches, with dropout": (Normalized, partial(finetune, batch_size=4), HOST),
    "finetune in a loop": (mlp, partial(finetune, engine="loop", batch_size=4), HOST),
    "adapt": (mlp, adapt, HOST),
    "adapt to tasks on the device": (mlp, adapt, DEVICE),
    "tune": (mlp, tune, HOST),
}


@pytest.mark.parametrize("name", CALLS)
def test_many_tasks_at_once(name):
    make_model, make_call, place = CALLS[name]
    model, sizes = make_model(), [(2, 1), (2, 2), (10, 5 if "loop" in name else 40)]
    _, few, many = (stalls_of(make_call(model, ragged(T, place), steps)) for T, steps in sizes)
    assert 0 < many == few


def test_early_stopping_looks_at_doubling_intervals():
    tasks = ragged(3, HOST)
    options = {"validation": tasks, "validate_every": 1, "patience": 99, "engine": "vmap"}
    _, few, many = (stalls_of(finetune(mlp(), tasks, steps, **options)) for steps in (1, 4, 32))
    assert many - few == 3


@pytest.mark.parametrize("method", ["exact", "randomized", "sketch"])
def test_a_pass_does_not_wait_for_its_pieces(method, monkeypatch):
    def stalls(size):
        D, options = torch.randn(12, size, device=DEVICE), {"iterations": 1, "oversampling": 2}
        return stalls_of(
            lambda: sg.Subspace.from_deltas(D, base_of(size), 2, method=method, **options)
        )

    monkeypatch.setattr(sources, "PIECE_VALUES", 256)
    _, few, many = map(stalls, (64, 64, 640))
    assert 0 < many == few


@pytest.mark.parametrize("method", ["exact", "randomized", "sketch"])
def test_values_that_are_not_finite_are_still_named(method):
    D = torch.randn(12, 640)
    D[9, 500] = torch.nan
    with pytest.raises(sg.InputError, match="of tasks 9 are not finite"):
        sg.Subspace.from_deltas(D, base_of(640), 2, method=method, oversampling=2, device=DEVICE)


def test_solve_and_heads():
    """The tasks are copies, so that all take the same steps."""
    model, task = mlp(), ragged(1, HOST)
    space = random_space(model)
    for call in (
        partial(sg.solve, model, space, noise=0.3, max_steps=2, device=DEVICE),
        partial(sg.fit_heads, model[:-1], ridge=0.1, device=DEVICE),
    ):
        _, few, many = (stalls_of(partial(call, task * count)) for count in (2, 2, 20))
        assert 0 < many == few


@pytest.mark.parametrize(("tasks", "width"), [(3, 64), (33, 1088), (32, 4096)])
def test_pinned_buffers_count_as_torch_rounds_them(tasks, width):
    source = streamed_to(sources.MatrixSource(torch.zeros(tasks, 5000)), DEVICE)
    assert source.buffer_bytes(tasks, width) >= 2 * 2 ** math.ceil(math.log2(4 * tasks * width))
