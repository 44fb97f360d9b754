"""The loop that `finetune` and `adapt` share: all tasks, a chunk at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, some_of, warn
from ..progress import progress_bar
from .budget import Budget, even_chunks
from .descent import descend
from .engine_choice import Work, choose_engine
from .flat_model import FlatModel
from .schedule import Schedule
from .stretches import CheckedTasks
from .tasks import LossFn, Runs, Task, check_tasks
from .updates import Update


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
        self._validation = CheckedTasks([], [])
        if validation is not None:
            self._validation = check_tasks(validation, "validation set")
        if self._validation and len(self._validation) != self.count:
            raise InputError(
                f"There are {self.count} tasks and {len(self._validation)} validation sets. Give "
                "one for each task."
            )
        work = Work(
            loss_fn,
            self._tasks,
            schedule.batch_size,
            self._validation,
            self.count,
            stepwise=not update.rule,
        )
        self.engine = choose_engine(engine, original, model, update.backend, work)
        self.budget = Budget(self.engine, memory, reserved_bytes, len(schedule.recorded_steps))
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

    def _train(self, ids: range, bar: Any) -> Outcome:
        schedule, base = self.schedule, self.engine.model.base
        tasks, held_out = (t.part(ids.start, ids.stop) for t in (self._tasks, self._validation))
        runs = Runs(tasks, held_out, ids, [float(schedule.lr)] * len(ids), schedule.seed)
        settings = schedule.settings(validating=bool(self._validation))
        done = descend(self.engine, self._update, self._loss_fn, runs, settings, bar.update)

        deltas, path = done.theta.sub_(base), done.path.sub_(base)
        # A task's path ends at the weights that it keeps, so its increments add up to its delta.
        for place, step in reversed(list(enumerate(schedule.recorded_steps))):
            path[:, place] = torch.where(done.steps[:, None] <= step, deltas, path[:, place])
            if place + 1 < path.shape[1]:
                path[:, place + 1] -= path[:, place]
        return Outcome(deltas, done.coefficients, path, done.steps, done.diverged)
