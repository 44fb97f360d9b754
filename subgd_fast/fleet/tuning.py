"""Choosing the learning rate and the number of steps for `adapt`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.losses import LossFn
from ..errors import InputError, check_choice, check_count, check_number, warn
from ..preconditioners.base import Preconditioner
from ..progress import progress_bar
from ..subspace.subspace import Subspace
from ..tasks.buckets import even_chunks
from ..tasks.form import Tasks
from ..tasks.reading import dtype_for, read_episodes
from .fleet import Start
from .options import Options
from .rate_grid import SPACING, best_of, widened, with_margin
from .setup import set_up
from .start import paired
from .task_models import TaskModels
from .training import Training

_FIRST_RATES = 8
_PROBED_DECADES, _PROBED_TASKS = 6, 2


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
    episodes: Tasks,
    loss_fn: LossFn | None,
    *,
    start: TaskModels | str | None = None,
    weights: Any = None,
    rates: Iterable[float] | None = None,
    max_steps: int = 200,
    score_every: int = 1,
    statistic: str = "mean",
    widen: bool = True,
    margin: float = 2.0,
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
        episodes: pairs (support, query) of tasks, as `make_episodes` makes them.
        start: as in `adapt`. A result here has a task for each episode.
        weights: for each episode, a pair (support's, query's) of weights as in `finetune`.
        rates: the first grid. By default eight rates, three to a decade, around the one at which a
            trial step on a few supports gains the most.
        score_every: scores only every so many steps, and the last. It saves time on long queries.
        statistic: "mean" or "median" of the episodes' query losses.
        widen: while the best rate is the grid's lowest or highest, add a decade on that side.
        margin: a rate is passed over if this many times the rate would blow up within its steps.
            New tasks can be steeper than any episode. 1 takes the lowest loss as it is.

    The other arguments are those of `finetune`.
    """
    given = dict(locals())
    given["start"], given["episodes"] = paired(start, episodes, "episodes")
    return tune_from(**given)


def tune_from(
    start: Start | str | None,
    model: nn.Module,
    space: Subspace | Preconditioner | None,
    episodes: Tasks,
    loss_fn: LossFn | None,
    *,
    weights: Any,
    rates: Iterable[float] | None,
    max_steps: int,
    score_every: int,
    statistic: str,
    widen: bool,
    margin: float,
    **others: Any,
) -> Tuning:
    check_choice("statistic", statistic, ("mean", "median"))
    check_count("max_steps", max_steps, 1)
    check_count("score_every", score_every, 1)
    check_number("margin", margin)
    if margin < 1:
        raise InputError(f"margin must be at least 1, which is no margin, not {margin!r}.")
    options = Options(max_steps, validate_every=score_every, **others)
    setup = set_up(model, space, options, start)
    supports, queries = read_episodes(episodes, dtype_for(model), weights, own_loss=loss_fn is None)
    grid, count = _usual_rates(space) if rates is None else _checked_rates(rates), len(supports)
    training = Training(setup, supports, queries, loss_fn, runs_per_task=len(grid))
    grid = _suited(grid, training) if rates is None else grid
    scored = [*range(0, max_steps, score_every), max_steps]

    def score(rates: list[float]) -> Tensor:
        with progress_bar(
            "tuning", len(rates) * count * max_steps, " task-steps", options.progress
        ) as bar:
            chunks = (
                training.descend(ids, run_rates, bar.update, stopping=False).scores.cpu()
                for ids, run_rates in _in_chunks(rates, count, training.most)
            )
            return torch.stack(list(_by_rate(chunks, count, statistic)))

    scores = score(grid)
    if not scores[:, 0].isfinite().all():
        raise InputError("The query loss is not finite even before adapting. Check loss_fn.")
    if widen:
        grid, scores, is_inside = widened(grid, scores, score, SPACING)
        if not is_inside:
            warn(
                f"The best rate is still at the edge of {grid[0]:.3g} to {grid[-1]:.3g}. Pass "
                "`rates` beyond it, or scale the loss to about 1."
            )

    row, column = best_of(scores)
    if margin > 1 and column:
        grid, scores, row, column = with_margin(grid, scores, score, margin, widen)
    loss, engine = float(scores[row, column]), training.engine
    return Tuning(grid[row], scored[column], loss, grid, scores, engine.name, engine.reason)


def _usual_rates(space: Subspace | Preconditioner | None) -> list[float]:
    # A subspace holds less of the curvature than all weights do, so it bears a larger step.
    if isinstance(space, Subspace):
        lowest = 1e-2 / float(space.weights.max())
    else:
        lowest = 1e-3 / (1 if space is None else space.gain())
    return [lowest * SPACING**i for i in range(_FIRST_RATES)]


def _suited(usual: list[float], training: Training) -> list[float]:
    """Moves the grid if it misses the decade in which one step on a few supports gains the most."""
    count = min(len(training.tasks), _PROBED_TASKS)

    def probed(rates: list[float]) -> Tensor:
        chunks = _in_chunks(rates, count, training.most)
        losses = torch.cat([training.after_one_step(*chunk) for chunk in chunks])
        return losses.cpu().double().view(len(rates), count, 2).mean(dim=1)

    rates = [usual[0] * 10.0**decade for decade in range(_PROBED_DECADES)]
    rates, scores, _ = widened(rates, probed(rates), probed, 10)
    row, steps = best_of(scores)
    if steps == 0 or usual[0] < rates[row] < usual[-2]:
        return usual
    return [rates[row] * SPACING ** (i - _FIRST_RATES // 2) for i in range(_FIRST_RATES)]


def _in_chunks(
    rates: list[float], tasks: int, most: int
) -> Iterator[tuple[list[int], list[float]]]:
    """Every task at every rate: for each chunk of these runs, their tasks and their rates."""
    for runs in even_chunks(range(len(rates) * tasks), most):
        yield [run % tasks for run in runs], [rates[run // tasks] for run in runs]


def _checked_rates(rates: Iterable[float]) -> list[float]:
    grid = list(rates) if isinstance(rates, Iterable) else []
    for rate in grid:
        check_number("Each of rates", rate)
    if not grid or min(grid) == 0:
        raise InputError("rates must be a sequence of one or more numbers above 0.")
    return sorted({float(rate) for rate in grid})


def _by_rate(chunks: Iterable[Tensor], count: int, statistic: str) -> Iterator[Tensor]:
    """The statistic of each `count` successive rows. Only a median needs to keep them."""
    seen, kept = 0, list[Tensor]()
    for chunk in chunks:
        for rows in chunk.tensor_split(list(range(count - seen, len(chunk), count))):
            seen += len(rows)
            kept.append(rows.double().sum(dim=0, keepdim=True) if statistic == "mean" else rows)
            if seen == count:
                losses, seen, kept = torch.cat(kept), 0, []
                yield losses.sum(dim=0) / count if statistic == "mean" else _median(losses)


def _median(losses: Tensor) -> Tensor:
    middle = (len(losses) + 1) // 2, len(losses) // 2 + 1
    lower, upper = (losses.kthvalue(place, dim=0).values.double() for place in middle)
    return (lower + upper) / 2
