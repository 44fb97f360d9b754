"""Choosing the learning rate and the number of steps for `adapt`."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..errors import InputError, check_choice, check_count, check_number, check_seed, warn
from ..preconditioners.base import Preconditioner
from ..progress import progress_bar
from ..subspace.subspace import Subspace
from .adaptation import adaptation_update
from .budget import Budget, even_chunks
from .descent import descend
from .engine_choice import Work, choose_engine
from .flat_model import FlatModel
from .schedule import loop_settings
from .tasks import Episode, LossFn, Runs, check_episodes

_SPACING = 10 ** (1 / 3)
_FIRST_RATES = 8
_RATES_PER_WIDENING = 3
_MOST_WIDENINGS = 8

# Scores that differ by less than this share count as equal.
_TIE = 1e-5


@dataclass(frozen=True)
class Tuning:
    """The best setting, and everything that was tried."""

    lr: float
    steps: int  # 0 if no adaptation helped
    loss: float
    rates: list[float] = field(repr=False)  # ascending
    scores: Tensor = field(repr=False)  # [rates, scored steps from 0]; infinite after a divergence
    engine: str = field(default="", repr=False)
    engine_reason: str = field(default="", repr=False)


@torch.inference_mode(False)
def tune(
    model: nn.Module,
    space: Subspace | Preconditioner | None,
    episodes: Iterable[Episode],
    loss_fn: LossFn,
    *,
    rates: Iterable[float] | None = None,
    max_steps: int = 200,
    score_every: int = 1,
    statistic: str = "mean",
    widen: bool = True,
    optimizer: str = "sgd",
    batch_size: int | None = None,
    seed: int = 0,
    memory: str | int | None = None,
    engine: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Finds the rate and step count with the lowest query loss after adapting to the supports.

    All rates and episodes run as one batch, and the queries are scored after every step. Use
    episodes of the support size that you will adapt with, from other tasks than you will test on.

    Args:
        space: as in `adapt`. None tunes plain gradient descent, or `optimizer`.
        episodes: pairs (support, query), each an (inputs, targets).
        rates: the first grid. By default eight rates, three to a decade.
        score_every: scores only every so many steps, and the last. It saves time on long queries.
        statistic: "mean" or "median" of the episodes' query losses.
        widen: while the best rate is the grid's lowest or highest, add a decade on that side.

    The other arguments are those of `finetune`.
    """
    check_choice("statistic", statistic, ("mean", "median"))
    check_count("max_steps", max_steps, 1)
    check_count("score_every", score_every, 1)
    check_seed(seed)
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    supports, queries = check_episodes(episodes)
    flat = FlatModel(model, device)
    update = adaptation_update(model, flat, space, optimizer, backend)
    grid = _default_rates(space) if rates is None else _checked_rates(rates)
    work = Work(
        loss_fn,
        supports,
        batch_size,
        queries,
        len(supports) * len(grid),
        "episode",
        not update.rule,
    )
    chosen = choose_engine(engine, model, flat, update.backend, work)
    most = Budget(chosen, memory).tasks_in_training(supports, batch_size, queries)
    settings = loop_settings(max_steps, batch_size, score_every, 0, None)
    scored = [*range(0, max_steps, score_every), max_steps]

    def score(rates: list[float]) -> Tensor:
        runs = [(rate, index) for rate in rates for index in range(len(supports))]
        losses = flat.base.new_empty((len(runs), len(scored)))
        with progress_bar("tuning", len(runs) * max_steps, " task-steps", progress) as bar:
            for chunk in even_chunks(len(runs), most):
                rows = slice(chunk.start, chunk.stop)
                run_rates, ids = zip(*runs[rows], strict=True)
                data = [supports[i] for i in ids], [queries[i] for i in ids]
                some = Runs(*data, ids, run_rates, seed)
                losses[rows] = descend(chosen, update, loss_fn, some, settings, bar.update).scores
        by_rate = losses.cpu().double().view(len(rates), len(supports), -1)
        return by_rate.mean(dim=1) if statistic == "mean" else _median(by_rate)

    scores = score(grid)
    if not scores[:, 0].isfinite().all():
        raise InputError("The query loss is not finite even before adapting. Check loss_fn.")
    for widening in range(_MOST_WIDENINGS + 1):
        side = _side_to_widen(scores)
        if side == 0 or not widen:
            break
        if widening == _MOST_WIDENINGS:
            warn(
                f"The best rate is still at the edge of {grid[0]:.3g} to {grid[-1]:.3g}. Pass "
                "`rates` beyond it, or scale the loss to about 1."
            )
            break
        edge = grid[0] if side < 0 else grid[-1]
        more = sorted(edge * _SPACING ** (side * i) for i in range(1, _RATES_PER_WIDENING + 1))
        grid = more + grid if side < 0 else grid + more
        scores = torch.cat([score(more), scores] if side < 0 else [scores, score(more)])

    row, column = _best(scores)
    loss = float(scores[row, column])
    return Tuning(grid[row], scored[column], loss, grid, scores, chosen.name, chosen.reason)


def _default_rates(space: Subspace | Preconditioner | None) -> list[float]:
    # A subspace holds less of the curvature than all weights do, so it bears a larger step.
    if isinstance(space, Subspace):
        lowest = 1e-2 / float(space.weights.max())
    else:
        lowest = 1e-3 / (1 if space is None else space.gain())
    return [lowest * _SPACING**i for i in range(_FIRST_RATES)]


def _checked_rates(rates: Iterable[float]) -> list[float]:
    grid = list(rates) if isinstance(rates, Iterable) else []
    for rate in grid:
        check_number("Each of rates", rate)
    if not grid or min(grid) == 0:
        raise InputError("rates must be a sequence of one or more numbers above 0.")
    return sorted({float(rate) for rate in grid})


def _median(by_rate: Tensor) -> Tensor:
    ordered, count = by_rate.sort(dim=1).values, by_rate.shape[1]
    return (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2


def _best(scores: Tensor) -> tuple[int, int]:
    """The row and column of the lowest score; (0, 0) if that is no better than the start."""
    row, steps = divmod(int(scores.argmin()), scores.shape[1])
    return (row, steps) if _below(scores[row, steps], scores[0, 0]) else (0, 0)


def _below(score: Tensor, other: Tensor) -> bool:
    return bool(score + _TIE * score.abs() < other)


def _side_to_widen(scores: Tensor) -> int:
    """−1 for lower rates, +1 for higher ones, 0 if the grid is wide enough."""
    row, steps = _best(scores)
    if steps == 0:  # nothing helped: every rate may be too large, or too small to matter
        if _below(scores[0, 0], scores[:2].max()):
            return -1
        return 0 if _below(scores[0, 0], scores[-1].max()) else 1
    if row == len(scores) - 1 and (row == 0 or _below(scores[row, steps], scores[-2].min())):
        return 1
    return -1 if row == 0 and _below(scores[0, steps], scores[1].min()) else 0
