"""Runs whose rate is too large for them, though their loss stays far below a divergence.

A spike can kill a network's units and leave it fitting its support again, with wild predictions
everywhere else. So the highest loss on the way counts, and not only the last.
"""

from dataclasses import replace

from torch import Tensor

from ..backends.networks import Results
from ..engines.engine import Engine
from .descent import Runs, descend
from .options import Options
from .updates import Update

# Rises of the loss, as shares of its first value.
_AT_THE_END, _ON_THE_WAY = 0.1, 3.0
_ROUNDING = 1e-5  # a run that moves by less than this share of its weights has only jittered


def with_unstable_undone(
    engine: Engine, update: Update, runs: Runs, options: Options, done: Results
) -> Results:
    """Unstable runs go back to their start, and count as diverged. `done` is changed."""
    may_overshoot = options.optimizer == "adam"  # its first steps do so whatever the gradient
    first, highest, last = done.losses.T
    rows = (_rose(first, highest, last, may_overshoot) & ~done.diverged).nonzero()[:, 0]
    if not len(rows):
        return done
    start = engine.origin.expand(len(rows), -1) if runs.start is None else runs.start[rows]
    moved = (done.theta[rows] - start).norm(dim=1) > _ROUNDING * start.norm(dim=1)
    curves = _whole_losses(engine, update, runs, options, rows.tolist())
    unstable = moved & _rose(curves[:, 0], curves.amax(dim=1), curves[:, -1], may_overshoot)
    rows = rows[unstable]
    done.theta[rows], done.coefficients[rows] = start[unstable], 0
    done.steps[rows], done.diverged[rows] = 0, True
    return done


def _rose(first: Tensor, highest: Tensor, last: Tensor, may_overshoot: bool) -> Tensor:
    ends_higher = last - first > _AT_THE_END * first.abs()
    spiked = highest - first > _ON_THE_WAY * first.abs()
    return ends_higher if may_overshoot else ends_higher | spiked


def _whole_losses(
    engine: Engine, update: Update, runs: Runs, options: Options, rows: list[int]
) -> Tensor:
    """These runs once more, scored on their own samples in eval mode, once an epoch. Minibatches
    and dropout make the losses of training rise by chance."""
    tasks = (again := runs.subset(rows)).tasks
    epoch = max(min(tasks.lengths) // (options.batch_size or max(tasks.lengths)), 1)
    settings = replace(options, validate_every=epoch).loop_settings(held_out=True, stopping=False)
    return descend(engine, update, again._replace(held_out=tasks), settings).scores
