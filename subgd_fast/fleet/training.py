"""The loop that `finetune` and `adapt` share: all tasks, a chunk at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, some_of, warn
from ..progress import progress_bar
from ..ranks import ALONE, Ranks
from .agreement import check_same_work
from .budget import Budget, even_chunks
from .descent import descend
from .engine_choice import Work, choose_engine
from .flat_model import FlatModel
from .schedule import Schedule
from .stretches import CheckedTasks
from .tasks import LossFn, Runs, Task, check_tasks
from .updates import SubgdUpdate, Update


@dataclass(frozen=True)
class Outcome:
    """Of B tasks."""

    deltas: Tensor  # [B, n]
    coefficients: Tensor  # [B, r]
    increments: Tensor  # [B, recorded steps, n]
    steps: Tensor  # [B]
    diverged: Tensor  # [B]


class Training:
    """Checks everything, then yields each chunk's outcome in the order of the tasks.

    Ranks train a chunk each and then pass the outcomes round, so every rank yields them all.
    """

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
        ranks: Ranks = ALONE,
    ) -> None:
        self._update, self._loss_fn, self.schedule = update, loss_fn, schedule
        self._ranks, self._tasks = ranks, check_tasks(tasks)
        self.count = len(self._tasks)
        self._validation = CheckedTasks()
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
        if ranks.count > 1:
            check_same_work(ranks, self.engine, update, work, schedule)
        recorded = len(schedule.recorded_steps) * min(ranks.count, 2)  # and another rank's
        self.budget = Budget(self.engine, memory, reserved_bytes, recorded)
        most = self.budget.tasks_in_training(self._tasks, schedule.batch_size, self._validation)
        self._chunk = min(map(int, ranks.texts(str(most))))

    def run(
        self, description: str, progress: bool | None, fate: str = ""
    ) -> Iterator[tuple[slice, Outcome]]:
        ranks, diverged = self._ranks, []
        rounds = even_chunks(self.count, self._chunk * ranks.count)
        total = sum(len(ranks.part(ids)) for ids in rounds) * self.schedule.steps
        with progress_bar(description, total, " task-steps", ranks.shows(progress)) as bar:
            for all_ids in rounds:
                own = self._train(mine, bar) if (mine := ranks.part(all_ids)) else None
                for index in range(ranks.count):
                    if ids := ranks.part(all_ids, index):
                        outcome = self._passed_on(own if ids == mine else None, index, len(ids))
                        diverged += [ids[i] for i in outcome.diverged.nonzero().flatten().tolist()]
                        yield slice(ids.start, ids.stop), outcome
                        del outcome  # before the next chunk needs the memory
                del own
        if diverged:
            fallback = "their best validated weights" if self._validation else "the base's weights"
            warn(
                f"{len(diverged)} of {self.count} tasks diverged ({some_of(diverged)}), and "
                f"{fate or 'keep ' + fallback}. Lower the learning rate, or check their data."
            )

    def _passed_on(self, own: Outcome | None, source: int, count: int) -> Outcome:
        """The outcome of rank `source`. In a subspace, the coefficients stand for the deltas."""
        base, update = self.engine.model.base, self._update
        rank = update.basis.rank if isinstance(update, SubgdUpdate) else 0
        outcome = own or Outcome(
            base.new_empty((count, 0 if rank else len(base))),
            base.new_empty((count, rank)),
            base.new_empty((count, len(self.schedule.recorded_steps), len(base))),
            base.new_empty(count, dtype=torch.int64),
            base.new_empty(count, dtype=torch.bool),
        )
        for name, tensor in vars(outcome).items():
            if name != "deltas" or not rank:
                self._ranks.spread(tensor, source)
        return outcome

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
