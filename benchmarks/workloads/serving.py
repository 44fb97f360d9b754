"""One task of a solved fleet of T, against the same in a fleet of 100 and against solving again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..harness.race import OURS, Contender, Race, Setting
from .sinusoids import Task, draw
from .solve import finetuned

_SHOTS, _QUERIES, _FEW, _AT_A_TIME = 5, 20, 100, 25


def update(setting: Setting, T: int, r: int = 16, known: int = 256) -> Race:
    """Each call gives a task of 5 samples 5 more. The error is the mean squared error on the
    queries of 100 tasks so updated. It may be 25% above that of solving all tasks again, which also
    learns from the new samples how noisy the family is."""
    solve, (first, more, queries) = _solver(r, known), draw(T, _SHOTS, _SHOTS, _QUERIES)
    inputs, targets = {t: queries[t][0] for t in range(_FEW)}, torch.stack([y for _, y in queries])
    grown = [
        (torch.cat([a, x]), torch.cat([b, y])) for (a, b), (x, y) in zip(first, more, strict=True)
    ]

    def predicted(fleet: sg.SolvedModels) -> Tensor:
        return torch.stack(list(fleet.predict(inputs).values()))

    def updating(count: int) -> Contender:
        def checked(_: object) -> Tensor:
            fleet = solve(first[:count])
            for task in range(_FEW):
                fleet.update({task: more[task]})
            return predicted(fleet)

        return _in_turn(solve, first[:count], lambda f, t: f.update({t: more[t]}), bar, checked)

    again = partial(solve, grown[:_FEW] + first[_FEW:])
    bar = 1.25 * float(mse_loss(predicted(again()), targets[:_FEW]))
    contenders = {
        OURS: updating(T),
        "among 100 tasks": updating(_FEW),
        "solve again": Contender(again, bar, predicted),
    }
    return Race(contenders, targets[:_FEW], lambda found, true: float(mse_loss(found, true)), {})


def error_bar(setting: Setting, T: int, r: int = 16, known: int = 256) -> Race:
    """Each call asks for the first error bars of a task, on 20 inputs, which is when its posterior
    is worked out. With the noise given, they must be those that it gets in a batch."""
    solve, (first, queries) = partial(_solver(r, known), noise=0.1), draw(T, _SHOTS, _QUERIES)
    inputs = [x for x, _ in queries]

    def asking(count: int) -> Contender:
        ask = lambda fleet, task: fleet.predict_std({task: inputs[task]})[task]  # noqa: E731
        return _in_turn(solve, first[:count], ask, 1e-3, lambda found: found)

    contenders = {OURS: asking(T), "among 100 tasks": asking(_FEW)}
    true = solve(first[:_FEW]).predict_std(inputs[:_FEW])[0]
    return Race(contenders, true, lambda found, true: float((found / true - 1).abs().max()), {})


def _solver(r: int, known: int) -> Callable[..., sg.SolvedModels]:
    model, deltas = finetuned(known)
    torch.manual_seed(0)
    return partial(sg.solve, model, sg.Subspace.from_deltas(deltas, model, r))


def _in_turn(
    solve: Callable[..., sg.SolvedModels],
    supports: list[Task],
    act: Callable[[sg.SolvedModels, int], Any],
    tolerance: float,
    answer: Callable[[Any], Tensor],
) -> Contender:
    """A run acts on the same 25 tasks in turn, and is scaled to one. It starts from a fresh fleet
    that has served one other task."""
    fleets: list[sg.SolvedModels] = []

    def restart() -> None:
        fleets[:] = [solve(supports)]
        act(fleets[0], _FEW - 1)

    def run() -> Any:
        return [act(fleets[0], task) for task in range(_AT_A_TIME)][0]  # noqa: RUF015

    return Contender(run, tolerance, answer, before=restart, scale=1 / _AT_A_TIME)
