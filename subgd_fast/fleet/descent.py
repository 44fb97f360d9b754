"""Gradient descent on one chunk of tasks, each of which may stop or diverge on its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.networks import Job, LoopSettings, Results
from ..engines.engine import Engine
from ..engines.native import NativeEngine
from ..engines.replay import Replayed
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

    def subset(self, rows: list[int]) -> "Runs":
        return Runs(
            self.tasks.subset(rows),
            self.held_out and self.held_out.subset(rows),
            [self.ids[row] for row in rows],
            [self.rates[row] for row in rows],
            self.seed,
            None if self.start is None else self.start[rows],
        )


def is_stepwise(update: Update, starts_apart: bool) -> bool:
    """Whether torch must take the steps, even on the native engine."""
    return starts_apart or not update.is_native


def _unreported(_: int) -> None:
    pass


def descend(
    engine: Engine,
    update: Update,
    runs: Runs,
    settings: LoopSettings,
    report: Callable[[int], object] = _unreported,
) -> Results:
    """Trains the runs: in one native call if the engine has one, and otherwise in torch.

    `report` gets the number of task-steps taken since its last call.
    """
    base, size = engine.origin, settings.batch_size
    whole_loop = not is_stepwise(update, runs.start is not None)
    if isinstance(engine, NativeEngine) and engine.loss is not None and whole_loop:
        sampled = size and max(runs.tasks.lengths) > size
        job = Job(
            *(engine.loss, base, update.rule, settings),
            *engine.blocks_of(runs.tasks),
            *engine.blocks_of(runs.held_out),
            rates=base.new_tensor(runs.rates),
            keys=task_keys(runs.seed, runs.ids, base.device),
            shuffles=generator_words(runs.seed, runs.ids).to(base.device) if sampled else None,
        )
        results = engine.plan.fleet_descent(job, update.plan, report)
        return results._replace(diverged=results.diverged.bool())

    # Looking at a value makes the host wait for a GPU. So the steps go unseen there, and only the
    # runs whose losses may have been blanks are done again.
    results, doubtful = _in_torch(engine, update, runs, settings, report, unseen=not base.is_cpu)
    if not base.is_cpu and (rows := doubtful.nonzero()[:, 0].tolist()):
        again, _ = _in_torch(engine, update, runs.subset(rows), settings, _unreported, unseen=False)
        for whole, some in zip(results, again, strict=True):
            whole[rows] = some
    return results


def _in_torch(
    engine: Engine,
    update: Update,
    runs: Runs,
    settings: LoopSettings,
    report: Callable[[int], object],
    unseen: bool,
) -> tuple[Results, Tensor]:
    """The results, and a mask of the runs that met a loss of NaN or diverged after one of 0."""
    base, count = engine.origin, len(runs.ids)
    objective = partial(
        Objective,
        engine,
        ids=runs.ids,
        seed=runs.seed,
        batch_size=settings.batch_size or None,
        unseen=unseen,
    )
    start = base.expand(count, -1) if runs.start is None else runs.start
    rates = base.new_tensor(runs.rates)
    descent = Descent(start, objective(runs.tasks, sampled=True), update, rates, settings, unseen)
    watcher: EarlyStopping | Scoring | None = None
    if runs.held_out:
        descent.hold_out(objective(runs.held_out, sampled=False))
        watcher = (EarlyStopping if settings.patience else Scoring)(descent, settings)
    path = base.new_empty((count, settings.intervals(settings.record_every), len(base)))

    looked = 0  # the step after which stopped tasks were last counted
    for step in range(1, settings.steps + 1):
        descent.step()
        report(count)
        if settings.ends_interval(step, settings.record_every):
            path[:, (step - 1) // settings.record_every] = descent.theta
        if watcher and settings.ends_interval(step, settings.validate_every):
            watcher.check()
            if not unseen or (settings.patience and step >= 2 * looked):
                looked = step
                if not descent.drop_stopped():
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
    doubtful = descent.met_nan | (descent.met_zero & descent.diverged)
    return Results(*kept, descent.diverged, path, scores, descent.losses), doubtful


def _take(target: Tensor, rows: Tensor, source: Tensor) -> None:
    """Copies the rows where the mask `rows` is true. Finding them would wait for a GPU."""
    if target.is_cpu:
        target[rows] = source[rows]
    else:
        torch.where(rows.view(-1, *[1] * (target.ndim - 1)), source, target, out=target)


class Descent:
    """A step changes its tensors in place and nothing else, so that a CUDA graph can replay it."""

    def __init__(
        self,
        start: Tensor,
        objective: Objective,
        update: Update,
        rates: Tensor,
        settings: LoopSettings,
        unseen: bool,
    ) -> None:
        self._start, self.theta = start, start.clone(memory_format=torch.contiguous_format)
        self._update, self.coefficients = update.start(self.theta)
        self.running = torch.ones(len(rates), dtype=torch.bool, device=start.device)
        self.diverged, self.met_nan, self.met_zero = (~self.running for _ in range(3))
        self.steps, self._taken = 0, self.running.new_zeros((), dtype=torch.int64)
        self.sound_steps = torch.zeros_like(self.running, dtype=torch.int64)  # weights found sound
        self._objectives, self._rates = [objective], rates
        self.losses = rates.new_tensor([0, -torch.inf, 0]).repeat(len(rates), 1)  # as in `Results`
        self._in_batches, self._settings, self._unseen = len(rates), settings, unseen
        self._replays = [Replayed(start.device, settings.steps * unseen)]

    def hold_out(self, held_out: Objective) -> None:
        scores = self._settings.intervals(self._settings.validate_every)
        self._objectives.append(held_out)
        self._replays.append(Replayed(self.theta.device, scores * self._unseen))

    def step(self) -> None:
        self._objectives[0].draw(self._settings.steps - self.steps)
        self._replays[0](self._step)
        self.steps += 1

    def held_out_losses(self) -> Tensor:
        """The next call may overwrite them."""
        return self._replays[1](lambda: self._noted(self._objectives[1].losses(self.theta)))

    def check_last_step(self) -> None:
        self._objectives[0].draw(1)
        sound = self._sound(self._objectives[0].losses(self.theta))
        self._stop_diverged(sound & self.theta.sum(dim=1).isfinite())

    def drop_stopped(self) -> int:
        """Spends no more work on stopped tasks, unless in a graph. Returns how many still run."""
        running = int(self.running.sum())
        is_worthwhile = running <= (1 - _IDLE_SHARE) * self._in_batches
        if is_worthwhile and all(replay.has_declined for replay in self._replays):
            for objective in self._objectives:
                objective.keep(self.running)
            self._in_batches = running
        return running

    def _step(self) -> None:
        step = self._taken if self._unseen else self.steps
        grads, losses = self._objectives[0].gradients(self.theta, step)
        self._stop_diverged(self._sound(losses))
        self._update(self._rates * self.running, grads)
        self._taken += 1

    def _noted(self, losses: Tensor) -> Tensor:
        if self._unseen:
            self.met_nan |= losses.isnan() & self.running
            self.met_zero |= losses == 0
        return losses

    def _sound(self, losses: Tensor) -> Tensor:
        """A blank batch has a loss of 0, which says nothing of the scale."""
        first, highest, _ = self.losses.T
        first = first.where(first != 0, self._noted(losses))
        torch.stack([first, highest.fmax(losses), losses], dim=1, out=self.losses)
        return losses.isfinite() & (losses.abs() <= DIVERGENCE_FACTOR * (1 + first.abs()))

    def _stop_diverged(self, sound: Tensor) -> None:
        failed = self.running & ~sound
        self.diverged |= failed
        self.running &= sound
        self.sound_steps += self.running
        _take(self.theta, failed, self._start)  # it stays in the batches, and must do no harm


class EarlyStopping:
    """Remembers each task's weights at its lowest validation loss, the start included."""

    def __init__(self, descent: Descent, settings: LoopSettings) -> None:
        self._descent, self._patience = descent, settings.patience
        self.theta, self.coefficients = descent.theta.clone(), descent.coefficients.clone()
        self.steps = torch.zeros_like(descent.running, dtype=torch.int64)
        self._lowest = descent.held_out_losses().nan_to_num(torch.inf)
        self._misses = torch.zeros_like(self.steps)

    def check(self) -> None:
        descent = self._descent
        losses = descent.held_out_losses()
        better = descent.running & (losses < self._lowest)
        _take(self._lowest, better, losses)
        _take(self.theta, better, descent.theta)
        _take(self.coefficients, better, descent.coefficients)
        self.steps.masked_fill_(better, descent.steps)
        self._misses = (self._misses + 1).masked_fill(better, 0)
        descent.running &= self._misses < self._patience


class Scoring:
    """Remembers every held-out loss, the start's included."""

    def __init__(self, descent: Descent, settings: LoopSettings) -> None:
        self._descent, self._every = descent, settings.validate_every
        columns = torch.arange(1 + settings.intervals(self._every), device=descent.theta.device)
        self._steps = (columns * self._every).clamp_max(settings.steps)
        self._losses = descent.theta.new_zeros((len(descent.theta), len(columns)))
        self.check()

    def check(self) -> None:
        column = -(-self._descent.steps // self._every)
        self._losses[:, column] = self._descent.held_out_losses()

    def scores(self) -> Tensor:
        """A run counts as infinite from the step that broke it."""
        broken = self._steps >= self._descent.sound_steps[:, None]
        return self._losses.nan_to_num(torch.inf, torch.inf, torch.inf).masked_fill(
            broken, torch.inf
        )
