"""The loop of `solve` in the kernels, against the same loop in torch and on other engines."""

import pytest
import torch
from torch import nn

import subgd_fast as sg
from subgd_fast.posterior import native_loop
from subgd_fast.posterior.gauss_newton import GaussNewton

from ..engines.test_graphs import MODELS, tasks_for
from ..families import Runoff
from ..helpers import INSTRUCTION_SETS, assert_near, random_space

LENGTHS = [1, 3, 4, 9, 30, 5] * 4


def smooth(outputs):
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs))


def noisy(model, x, scales):
    """Each task is near the model, with its own noise."""
    return (
        model(x).detach()
        + 0.3 * torch.randn(())
        + torch.rand(()) * scales * torch.randn(len(x), len(scales))
    )


PROBLEMS = {
    "one output": (1, lambda model, x: noisy(model, x, torch.tensor([0.2])), {}),
    "two scales": (2, lambda model, x: noisy(model, x, torch.tensor([0.5, 0.05])), {}),
    "given noise": (2, lambda model, x: noisy(model, x, torch.ones(2)), {"noise": 0.5}),
    "labels": (3, lambda _, x: torch.randint(3, (len(x),)), {}),
    "binary": (2, lambda _, x: torch.rand(len(x), 2), {"loss_fn": "binary_cross_entropy"}),
}


def wide_space(model):
    size = sum(param.numel() for param in model.parameters())
    return sg.Subspace.from_deltas(0.1 * torch.randn(40, size), model, 32)


def solver_for(name):
    outputs, targets, options = PROBLEMS[name]
    model, inputs = smooth(outputs), [torch.randn(length, 3) for length in LENGTHS]
    tasks, space = [(x, targets(model, x)) for x in inputs], random_space(model, 6)
    weights = [torch.rand(len(x)).round() + (len(x) < 5) for x in inputs]
    return lambda: sg.solve(model, space, tasks, weights=weights, **options)


@pytest.mark.filterwarnings("ignore:The outputs have very different scales")
@pytest.mark.parametrize("name", PROBLEMS)
def test_fleet_gauss_newton_is_the_loop_in_torch(name, monkeypatch):
    solve, calls, natives = solver_for(name), [], []
    monkeypatch.setattr(GaussNewton, "run", lambda *a, run=GaussNewton.run: calls.append(run(*a)))
    for isa in INSTRUCTION_SETS:
        monkeypatch.setenv("SUBGD_ISA", isa)
        natives.append(solve())
    assert not calls
    monkeypatch.setattr(native_loop, "ran_natively", lambda *_: False)
    theirs, x = solve(), [torch.randn(2, 3)] * len(LENGTHS)
    for ours in natives:
        assert (ours.unconverged, ours.unexplained) == (theirs.unconverged, theirs.unexplained)
        assert_near(ours.coefficients, theirs.coefficients, 1e-3)
        assert_near(torch.stack(ours.predict_std(x)), torch.stack(theirs.predict_std(x)), 1e-3)
        if theirs.noise is not None:
            assert_near(ours.noise, theirs.noise, 1e-3)


@pytest.mark.filterwarnings("ignore:The outputs have very different scales")
def test_the_threads_do_not_change_a_bit(set_threads):
    solve, results = solver_for("two scales"), []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(solve().coefficients)
    assert torch.equal(torch.stack(results), results[0].expand(3, -1, -1))


@pytest.mark.parametrize("name", ["lstm", "kind at each step", "conv"])
def test_the_engines_stop_at_the_same_point(name):
    model = Runoff(every_step=True) if name == "lstm" else MODELS[name]()
    tasks, space = tasks_for(model, name, (2, 3)), wide_space(model)
    ours, loop = (sg.solve(model, space, tasks, engine=engine) for engine in ("native", "loop"))
    assert torch.equal(ours.steps, loop.steps)
    assert_near(ours.coefficients, loop.coefficients, 1e-3)
