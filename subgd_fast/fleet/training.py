"""The loop that `finetune` and `adapt` share: all tasks, a chunk at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, check_count, check_number, check_seed, some_of, warn
from ..progress import progress_bar
from .batching import Objective
from .budget import Budget, even_chunks
from .descent import Descent, EarlyStopping
from .engine_choice import choose_engine
from .flat_model import FlatModel
from .tasks import LossFn, Task, check_tasks
from .updates import Update


@dataclass(frozen=True)
class Schedule:
    steps: int
    lr: float
    batch_size: int | None
    patience: int
    validate_every: int
    seed: int
    record_every: int | None = None

    def __post_init__(self) -> None:
        check_number("lr", self.lr)
        check_seed(self.seed)
        for name, least in (("steps", 0), ("patience", 1), ("validate_every", 1)):
            check_count(name, getattr(self, name), least)
        for name in ("batch_size", "record_every"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1)

    def ends_interval(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.steps

    @property
    def recorded_steps(self) -> list[int]:
        every = self.record_every
        return (
            [s for s in range(1, self.steps + 1) if self.ends_interval(s, every)] if every else []
        )


@dataclass(frozen=True)
class Outcome:
    """Of B tasks."""

    deltas: Tensor  # [B, n]
    coefficients: Tensor  # [B, r]
    increments: Tensor  # [B, recorded steps, n]
    steps: Tensor  # [B]
    diverged: Tensor  # [B]


class Training:
    """Checks everything, then yields each chunk's outcome in the order of the tasks."""

    def __init__(
        self,
        original: nn.Module,
        model: FlatModel,
        update: Update,
        tasks: Iterable[Task],
        validation: Iterable[Task] | None,
        loss_fn: LossFn,
        schedule: Schedule,
        engine: str,
        memory: str | int | None,
        reserved_bytes: int = 0,
    ) -> None:
        self._update, self._loss_fn, self.schedule = update, loss_fn, schedule
        self._tasks = check_tasks(tasks)
        self.count = len(self._tasks)
        self._validation = [] if validation is None else check_tasks(validation, "validation set")
        if self._validation and len(self._validation) != self.count:
            raise InputError(
                f"There are {self.count} tasks and {len(self._validation)} validation sets. Give "
                "one for each task."
            )
        self.engine, per_input = choose_engine(
            engine, original, model, loss_fn, self._tasks[0], schedule.batch_size, self.count
        )
        self.budget = Budget(
            self.engine, per_input, memory, reserved_bytes, len(schedule.recorded_steps)
        )
        self._chunk = self.budget.tasks_in_training(
            self._tasks, schedule.batch_size, self._validation
        )

    def run(
        self, description: str, progress: bool | None, fate: str = ""
    ) -> Iterator[tuple[slice, Outcome]]:
        diverged = []
        total = self.count * self.schedule.steps
        with progress_bar(description, total, " task-steps", progress) as bar:
            for ids in even_chunks(self.count, self._chunk):
                outcome = self._train(ids, bar)
                diverged += [ids[row] for row in outcome.diverged.nonzero().flatten().tolist()]
                yield slice(ids.start, ids.stop), outcome
                del outcome  # before the next chunk needs the memory
        if diverged:
            fallback = "their best validated weights" if self._validation else "the base's weights"
            warn(
                f"{len(diverged)} of {self.count} tasks diverged ({some_of(diverged)}), and "
                f"{fate or 'keep ' + fallback}. Lower the learning rate, or check their data."
            )

    def _objective(self, tasks: list[Task], ids: range, batch_size: int | None) -> Objective:
        chunk = tasks[ids.start : ids.stop]
        return Objective(self.engine, self._loss_fn, chunk, ids, self.schedule.seed, batch_size)

    def _train(self, ids: range, bar: Any) -> Outcome:
        schedule, base = self.schedule, self.engine.model.base
        objective = self._objective(self._tasks, ids, schedule.batch_size)
        rates = base.new_full((len(ids),), float(schedule.lr))
        descent = Descent(base, objective, self._update, rates)
        stopping = None
        if self._validation:
            validation = self._objective(self._validation, ids, None)
            stopping = EarlyStopping(descent, validation, schedule.patience)
        place_of = {step: place for place, step in enumerate(schedule.recorded_steps)}
        path = base.new_empty((len(ids), len(place_of), len(base)))

        for step in range(1, schedule.steps + 1):
            descent.step()
            bar.update(len(ids))
            if step in place_of:
                path[:, place_of[step]] = descent.theta - base
            if stopping and schedule.ends_interval(step, schedule.validate_every):
                stopping.check()
                if not descent.running.any():
                    break
        bar.update(len(ids) * (schedule.steps - descent.steps))
        descent.check_last_step()

        if stopping:
            deltas, coefficients, steps = (
                stopping.theta.sub_(base),
                stopping.coefficients,
                stopping.steps,
            )
        else:
            failed = descent.diverged[:, None]
            deltas = descent.theta.sub_(base).masked_fill_(failed, 0)
            coefficients = descent.coefficients.masked_fill(failed, 0)
            steps = schedule.steps * ~descent.diverged
        # A task's path ends at the weights that it keeps, so its increments add up to its delta.
        for step, place in reversed(place_of.items()):
            path[:, place] = torch.where(steps[:, None] <= step, deltas, path[:, place])
            if place + 1 < len(place_of):
                path[:, place + 1] -= path[:, place]
        return Outcome(deltas, coefficients, path, steps, descent.diverged)
