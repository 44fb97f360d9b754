"""Gradient descent on one chunk of tasks, each of which may stop or diverge on its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.networks import Job, LoopSettings, Results
from ..engines.engine import Engine
from ..engines.native import NativeEngine
from ..tasks.sampling import generator_words, task_keys
from ..tasks.task_set import TaskSet
from .objective import Objective
from .options import DIVERGENCE_FACTOR
from .updates import Update

# Stopped tasks are taken out of the batches once they make up this share of them.
_IDLE_SHARE = 0.2


class Runs(NamedTuple):
    """A run is a task at a rate. `ids` number the tasks as the caller does, and seed them."""

    tasks: TaskSet
    held_out: TaskSet | None
    ids: Sequence[int]
    rates: Sequence[float]
    seed: int
    start: Tensor | None  # [runs, n], if it is not the base


def descend(
    engine: Engine,
    update: Update,
    runs: Runs,
    settings: LoopSettings,
    report: Callable[[int], object],
) -> Results:
    """In one native call if the engine has one, which does what the rest of this file does."""
    base, count, size = engine.origin, len(runs.ids), settings.batch_size or None
    rates = base.new_tensor(runs.rates)
    whole_loop = update.is_native and runs.start is None
    if isinstance(engine, NativeEngine) and engine.loss is not None and whole_loop:
        sampled = size and max(runs.tasks.lengths) > size
        job = Job(
            *(engine.loss, base, update.rule, settings),
            *engine.blocks_of(runs.tasks),
            *engine.blocks_of(runs.held_out),
            rates=rates,
            keys=task_keys(runs.seed, runs.ids, base.device),
            shuffles=generator_words(runs.seed, runs.ids).to(base.device) if sampled else None,
        )
        results = engine.plan.fleet_descent(job, update.plan, report)
        return results._replace(diverged=results.diverged.bool())

    objective = Objective(engine, runs.tasks, runs.ids, runs.seed, size, sampled=True)
    start = base.expand(count, -1) if runs.start is None else runs.start
    descent = Descent(start, objective, update, rates)
    watcher: EarlyStopping | Scoring | None = None
    if runs.held_out:
        held_out = Objective(engine, runs.held_out, runs.ids, runs.seed, size, sampled=False)
        watch = EarlyStopping if settings.patience else Scoring
        watcher = watch(descent, held_out, settings)
    path = base.new_empty((count, settings.intervals(settings.record_every), len(base)))

    for step in range(1, settings.steps + 1):
        descent.step()
        report(count)
        if settings.ends_interval(step, settings.record_every):
            path[:, (step - 1) // settings.record_every] = descent.theta
        if watcher and settings.ends_interval(step, settings.validate_every):
            watcher.check()
            if not descent.running.any():
                break
    report(count * (settings.steps - descent.steps))
    descent.check_last_step()

    scores = watcher.scores() if isinstance(watcher, Scoring) else base.new_empty((count, 0))
    if isinstance(watcher, EarlyStopping):
        kept = watcher.theta, watcher.coefficients, watcher.steps
    else:
        failed = descent.diverged
        coefficients = descent.coefficients.masked_fill(failed[:, None], 0)
        kept = descent.theta, coefficients, settings.steps * ~failed
    return Results(*kept, descent.diverged, path, scores, descent.losses)


class Descent:
    def __init__(self, start: Tensor, objective: Objective, update: Update, rates: Tensor) -> None:
        self._start, self.theta = start, start.clone(memory_format=torch.contiguous_format)
        self._update, self.coefficients = update.start(self.theta)
        self.running = torch.ones(len(rates), dtype=torch.bool, device=start.device)
        self.diverged = ~self.running
        self.steps = 0
        self.sound_steps = torch.zeros_like(self.running, dtype=torch.int64)  # weights found sound
        self._objective, self._rates = objective, rates
        self.losses = rates.new_tensor([0, -torch.inf, 0]).repeat(len(rates), 1)  # as in `Results`
        self._in_batches = len(rates)

    def step(self) -> None:
        grads, losses = self._objective.gradients(self.theta, self.steps)
        self._stop_diverged(self._sound(losses))
        self._update(self._rates * self.running, grads)
        self.steps += 1

    def check_last_step(self) -> None:
        sound = self._sound(self._objective.losses(self.theta))
        self._stop_diverged(sound & self.theta.sum(dim=1).isfinite())

    def drop_stopped(self, *others: Objective) -> None:
        """Spends no more work on stopped tasks, here and in `others`."""
        if (running := int(self.running.sum())) <= (1 - _IDLE_SHARE) * self._in_batches:
            for objective in (self._objective, *others):
                objective.keep(self.running)
            self._in_batches = running

    def _sound(self, losses: Tensor) -> Tensor:
        """A blank batch has a loss of 0, which says nothing of the scale."""
        first, highest, _ = self.losses.T
        first = first.where(first != 0, losses)
        self.losses = torch.stack([first, highest.fmax(losses), losses]).T
        return losses.isfinite() & (losses.abs() <= DIVERGENCE_FACTOR * (1 + first.abs()))

    def _stop_diverged(self, sound: Tensor) -> None:
        failed = self.running & ~sound
        self.diverged |= failed
        self.running &= sound
        self.sound_steps += self.running
        self.theta[failed] = self._start[failed]  # it stays in the batches, and must do no harm


class EarlyStopping:
    """Remembers each task's weights at its lowest validation loss, the start included."""

    def __init__(self, descent: Descent, validation: Objective, settings: LoopSettings) -> None:
        self._descent, self._validation, self._patience = descent, validation, settings.patience
        self.theta, self.coefficients = descent.theta.clone(), descent.coefficients.clone()
        self.steps = torch.zeros_like(descent.running, dtype=torch.int64)
        self._lowest = validation.losses(descent.theta).nan_to_num(torch.inf)
        self._misses = torch.zeros_like(self.steps)

    def check(self) -> None:
        descent = self._descent
        losses = self._validation.losses(descent.theta)
        better = descent.running & (losses < self._lowest)
        self._lowest[better] = losses[better]
        self.theta[better] = descent.theta[better]
        self.coefficients[better] = descent.coefficients[better]
        self.steps[better] = descent.steps
        self._misses = (self._misses + 1).masked_fill(better, 0)
        exhausted = descent.running & (self._misses >= self._patience)
        if exhausted.any():
            descent.running &= ~exhausted
            descent.drop_stopped(self._validation)


class Scoring:
    """Remembers every held-out loss, the start's included."""

    def __init__(self, descent: Descent, held_out: Objective, settings: LoopSettings) -> None:
        self._descent, self._held_out, self._every = descent, held_out, settings.validate_every
        columns = 1 + settings.intervals(self._every)
        self._steps = (torch.arange(columns) * self._every).clamp_max(settings.steps)
        self._losses = descent.theta.new_zeros((len(descent.theta), columns))
        self.check()

    def check(self) -> None:
        self._descent.drop_stopped(self._held_out)
        column = -(-self._descent.steps // self._every)
        self._losses[:, column] = self._held_out.losses(self._descent.theta)

    def scores(self) -> Tensor:
        """A run counts as infinite from the step that broke it."""
        broken = self._steps.to(self._losses.device) >= self._descent.sound_steps[:, None]
        return self._losses.nan_to_num(torch.inf, torch.inf, torch.inf).masked_fill(
            broken, torch.inf
        )
