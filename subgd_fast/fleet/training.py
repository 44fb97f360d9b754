"""The one loop under `finetune`, `adapt`, `tune`, `learn_subspace` and `refine`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.networks import Results
from ..engines.admission import trainable_on
from ..engines.budget import Budget
from ..engines.choice import Work, choose_engine
from ..engines.losses import LossFn
from ..errors import InputError, some_of, warn
from ..progress import progress_bar
from ..ranks import Ranks
from ..subspace.bases import Basis, Coordinates, JoinedBasis, TiledBasis
from ..tasks.buckets import even_chunks
from ..tasks.form import Tasks
from ..tasks.names import aligned
from ..tasks.reading import dtype_for, read_tasks
from ..tasks.task_set import TaskSet
from .agreement import check_same_work
from .descent import Runs, descend
from .predictor import Predictor
from .setup import Setup
from .table import TaskTable


class Outcome(NamedTuple):
    """What B tasks have come to."""

    rows: Tensor  # [B, r] in a subspace, and otherwise the differences [B, n] from their start
    increments: Tensor  # [B, recorded steps, n]
    steps: Tensor  # [B]
    diverged: Tensor  # [B]


def read_training_data(
    model: nn.Module,
    loss_fn: LossFn | None,
    tasks: Tasks,
    weights: Any,
    validation: Tasks | None,
    validation_weights: Any,
) -> tuple[TaskSet, TaskSet | None]:
    dtype, own_loss = dtype_for(model), loss_fn is None
    read = read_tasks(tasks, dtype, weights, own_loss=own_loss)
    if validation is None:
        if validation_weights is not None:
            raise InputError("validation_weights need validation sets. Pass validation= too.")
        return read, None
    sets = aligned(validation, read.names, "validation sets")
    if validation_weights is not None:
        validation_weights = aligned(validation_weights, read.names, "validation weights")
    return read, read_tasks(
        sets, dtype, validation_weights, own_loss=own_loss, what="validation set", names=read.names
    )


class Training:
    """Checks the tasks and chooses an engine. Then it runs them, a chunk at a time."""

    def __init__(
        self,
        setup: Setup,
        tasks: TaskSet,
        held_out: TaskSet | None,
        loss_fn: LossFn | None,
        runs_per_task: int = 1,
        reserved_bytes: int = 0,
    ) -> None:
        model, space, options, flat, self._subspace, self._update, start = setup
        self.options, self._ranks = options, Ranks.of(options.distributed)
        self._start = start and (Coordinates.of(flat.layout, start[0]), start[1].to(flat.base))
        self.tasks = trainable_on(flat, loss_fn, tasks, options.batch_size)
        self._held_out = held_out and trainable_on(flat, loss_fn, held_out, options.batch_size)
        stepwise = self._update.preconditioner is not None or start is not None
        runs = len(tasks) * runs_per_task
        work = Work(loss_fn, self.tasks, runs, options.batch_size, self._held_out, stepwise)
        self.engine = choose_engine(options.engine, model, flat, self._update.backend, work)
        if self._ranks.count > 1:
            check_same_work(self._ranks, self.engine, space, work, options)
        recorded = len(options.recorded_steps) * min(self._ranks.count, 2)  # and another rank's
        budget = Budget(self.engine, options.memory, reserved_bytes, recorded + 2 * bool(start))
        self.most = min(map(int, self._ranks.texts(str(budget.tasks_in_training(work)))))

    def descend(
        self,
        ids: Sequence[int],
        rates: Sequence[float],
        report: Callable[[int], object],
        stopping: bool = True,
    ) -> Results:
        """One chunk of runs, each of which is a task at a rate."""
        held_out = self._held_out and self._held_out.subset(ids)
        runs = Runs(self.tasks.subset(ids), held_out, ids, rates, self.options.seed, self._at(ids))
        settings = self.options.loop_settings(held_out is not None, stopping)
        return descend(self.engine, self._update, runs, settings, report)

    def run(self, description: str, fate: str = "") -> Iterator[tuple[slice, Outcome]]:
        """Each chunk's outcome, in the order of the tasks. Ranks train a chunk each and then pass
        the outcomes round, so every rank yields them all."""
        ranks, count, diverged = self._ranks, len(self.tasks), []
        rounds = even_chunks(range(count), self.most * ranks.count)
        total = sum(len(ranks.part(ids)) for ids in rounds) * self.options.steps
        shown = ranks.shows(self.options.progress)
        with progress_bar(description, total, " task-steps", shown) as bar:
            for all_ids in rounds:
                own = self._train(mine, bar) if (mine := ranks.part(all_ids)) else None
                for index in range(ranks.count):
                    if ids := ranks.part(all_ids, index):
                        outcome = own if own and ids == mine else self._empty(len(ids))
                        for tensor in outcome:
                            ranks.spread(tensor, index)
                        diverged += [ids[i] for i in outcome.diverged.nonzero()[:, 0].tolist()]
                        yield slice(ids.start, ids.stop), outcome
                        del outcome  # before the next chunk needs the memory
                del own
        if diverged:
            kept = "their best validated weights" if self._held_out else "the base's weights"
            warn(
                f"{len(diverged)} of {count} tasks diverged "
                f"({some_of([self.tasks.names[task] for task in diverged])}), and "
                f"{fate or 'keep ' + kept}. Lower the learning rate, or check their data."
            )

    def result(self, description: str) -> tuple[Predictor, Basis, TaskTable]:
        """Runs all tasks, and gives the parts of a `TaskModels`."""
        whole = self._empty(len(self.tasks))
        for some, outcome in self.run(description):
            for column, values in zip(whole, outcome, strict=True):
                column[some] = values
        rows, basis = whole.rows, self._subspace or Coordinates.of(self.engine.model.layout)
        joined: Basis = basis
        if self._start and isinstance(basis, TiledBasis):
            rows, joined = torch.cat([self._start[1], rows], 1), JoinedBasis(self._start[0], basis)
        elif self._start:
            rows += self._start[0].expand(self._start[1])
        columns = {
            "coefficients": rows,
            "steps": whole.steps.cpu(),
            "diverged": whole.diverged.cpu(),
        }
        if self.options.record_every is not None:
            columns["increments"] = whole.increments
        predictor = Predictor.of(self.engine, self.options.memory, self._update.backend)
        return predictor, joined, TaskTable(self.tasks.names, columns)

    def _at(self, ids: Sequence[int]) -> Tensor | None:
        """The weights that these tasks start from, unless they are the base's."""
        if self._start is None:
            return None
        basis, changes = self._start
        return self.engine.model.base + basis.expand(changes[list(ids)])

    def _empty(self, count: int) -> Outcome:
        base = self.engine.model.base
        return Outcome(
            base.new_empty((count, self._update.rank or len(base))),
            base.new_empty((count, len(self.options.recorded_steps), len(base))),
            base.new_empty(count, dtype=torch.int64),
            base.new_empty(count, dtype=torch.bool),
        )

    def _train(self, ids: range, bar: Any) -> Outcome:
        done = self.descend(ids, [float(self.options.lr)] * len(ids), bar.update)
        if self._subspace:
            return Outcome(done.coefficients, done.path, done.steps, done.diverged)
        base = self.engine.model.base if (start := self._at(ids)) is None else start
        deltas, path = done.theta.sub_(base), done.path.sub_(base.unsqueeze(-2))
        # A task's path ends at the weights that it keeps, so its increments add up to its delta.
        for place, step in reversed(list(enumerate(self.options.recorded_steps))):
            path[:, place] = torch.where(done.steps[:, None] <= step, deltas, path[:, place])
            if place + 1 < path.shape[1]:
                path[:, place + 1] -= path[:, place]
        return Outcome(deltas, path, done.steps, done.diverged)
