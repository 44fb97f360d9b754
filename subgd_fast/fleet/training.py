"""The one loop under `finetune`, `adapt`, `tune`, `learn_subspace` and `refine`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.networks import Results
from ..engines.admission import trainable_on
from ..engines.blanks import is_blank
from ..engines.budget import Budget
from ..engines.choice import Work, choose_engine
from ..engines.engine import Engine
from ..engines.loop import LoopEngine
from ..engines.losses import LossFn
from ..engines.shared.choice import choose_for_coefficients, with_padding
from ..engines.shared.engine import SharedEngine
from ..errors import BackendError, InputError, some_of, warn
from ..preconditioners.base import Preconditioner
from ..progress import progress_bar
from ..ranks import Ranks
from ..subspace.bases import Basis
from ..tasks.buckets import even_chunks
from ..tasks.form import Tasks
from ..tasks.names import aligned
from ..tasks.reading import dtype_for, read_tasks
from ..tasks.stacks import as_stack
from ..tasks.task_set import TaskSet
from .agreement import check_same_work
from .descent import Runs, descend, is_stepwise
from .objective import Objective
from .predictor import Predictor
from .setup import Setup
from .stability import with_unstable_undone
from .table import TaskTable
from .units import warn_of_units


class Outcome(NamedTuple):
    """What B tasks have come to."""

    rows: Tensor  # [B, r]: coefficients in the result's basis. Without a subspace, differences
    increments: Tensor  # [B, recorded steps, n]
    steps: Tensor  # [B]
    diverged: Tensor  # [B]
    blank: Tensor  # [B]: whether all targets of the task, or of its validation set, are masked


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
    sets = aligned(as_stack(validation), read.names, "validation sets")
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
        model, _, options, flat, self._basis, self._moving, self._starts, self._update = setup
        self.options, self._ranks = options, Ranks.of(options.distributed)
        self.tasks = trainable_on(flat, loss_fn, tasks, options.batch_size)
        warn_of_units(loss_fn, self.tasks)
        self._held_out = held_out and trainable_on(flat, loss_fn, held_out, options.batch_size)
        starts_apart, runs = self._starts is not None, len(tasks) * runs_per_task
        stepwise = is_stepwise(self._update, starts_apart)
        work = Work(loss_fn, self.tasks, runs, options.batch_size, self._held_out, stepwise)

        def on_weights(name: str) -> Engine:
            if name == "shared":
                raise BackendError("engine='shared' takes no Preconditioner. Use engine='auto'.")
            return choose_engine(name, model, flat, self._update.backend, work)

        if isinstance(setup.space, Preconditioner):  # it takes the gradient of every weight
            self.engine = on_weights(options.engine)
        else:
            parts = self._basis, self._moving, work, options.memory, on_weights
            self.engine = choose_for_coefficients(options.engine, model, flat, *parts)
        if isinstance(engine := self.engine, SharedEngine):
            self._update = setup.update_of_coefficients
            self.tasks = with_padding(engine, self.tasks)
            self._held_out = self._held_out and with_padding(engine, self._held_out)
        if self._ranks.count > 1:
            check_same_work(self._ranks, self.engine, setup, work)
        recorded = len(options.recorded_steps) * min(self._ranks.count, 2)  # and another rank's
        budget = Budget(self.engine, options.memory, reserved_bytes, recorded + 2 * starts_apart)
        most = budget.tasks_in_training(work)
        if isinstance(engine, SharedEngine):
            most = min(most, engine.tasks_in_cache(work) or most)
        self.most = min(map(int, self._ranks.texts(str(most))))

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
        done = descend(self.engine, self._update, runs, settings, report)
        if self.options.guard and held_out is None:  # validation keeps a task safe by itself
            return with_unstable_undone(self.engine, self._update, runs, self.options, done)
        return done

    def after_one_step(self, ids: Sequence[int], rates: Sequence[float]) -> Tensor:
        """[runs, 2]: the loss on each run's own task before and after its first step."""
        return self._own_scores(self.tasks, ids, rates, steps=1)

    def _own_scores(
        self, tasks: TaskSet, ids: Sequence[int], rates: Sequence[float], steps: int
    ) -> Tensor:
        tasks, options = tasks.subset(ids), replace(self.options, steps=steps, validate_every=1)
        runs = Runs(tasks, tasks, ids, rates, options.seed, self._at(ids))
        settings = options.loop_settings(held_out=True, stopping=False)
        return descend(self.engine, self._update, runs, settings).scores

    def losses_at_start(self) -> Tensor:
        """[T], for tasks that have a start."""
        losses = []
        for ids in even_chunks(range(len(self.tasks)), self.most):
            objective = Objective(self.engine, self.tasks.subset(ids), ids, 0, None, sampled=False)
            theta = self._at(ids)
            assert theta is not None
            losses.append(objective.losses(theta))
        return torch.cat(losses)

    def run(self, description: str, fate: str = "") -> Iterator[tuple[slice, Outcome]]:
        """Each chunk's outcome, in the order of the tasks. Ranks train a chunk each and then pass
        the outcomes round, so every rank yields them all."""
        ranks, count, diverged, blank = self._ranks, len(self.tasks), [], []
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
                        blank += [ids[i] for i in outcome.blank.nonzero()[:, 0].tolist()]
                        yield slice(ids.start, ids.stop), outcome
                        del outcome  # before the next chunk needs the memory
                del own
        if blank:
            warn(
                f"{len(blank)} of {count} tasks ({some_of([self.tasks.names[t] for t in blank])}) "
                "had nothing to learn from: their loss or their validation loss is NaN, as when "
                "all targets are masked. They have not moved. Check their targets."
            )
        if diverged:
            kept = "the base's weights" if self._starts is None else "their start"
            kept = "their best validated weights" if self._held_out else kept
            warn(
                f"{len(diverged)} of {count} tasks diverged "
                f"({some_of([self.tasks.names[task] for task in diverged])}), and "
                f"{fate or 'keep ' + kept}. Lower the learning rate, or check their data."
                + " A task whose loss spikes, or ends above its start, counts too."
                * self.options.guard
            )

    def result(self, description: str) -> tuple[Predictor, Basis, TaskTable]:
        """Runs all tasks, and gives the parts of a `TaskModels`."""
        whole = self._empty(len(self.tasks))
        for some, outcome in self.run(description):
            for column, values in zip(whole, outcome, strict=True):
                column[some] = values
        columns = {
            "coefficients": whole.rows,
            "steps": whole.steps.cpu(),
            "diverged": whole.diverged.cpu(),
        }
        if self.options.record_every is not None:
            columns["increments"] = whole.increments
        predictor = Predictor.of(self.engine, self.options.memory, self._update.backend)
        return predictor, self._basis, TaskTable(self.tasks.names, columns)

    def _start_rows(self, ids: Sequence[int]) -> Tensor | None:
        if self._starts is None:
            return None
        return self._starts[list(ids) if len(self._starts) > 1 else [0] * len(ids)]

    def _at(self, ids: Sequence[int]) -> Tensor | None:
        """The rows of θ that these tasks start from, unless they are the base's."""
        rows = self._start_rows(ids)
        return None if rows is None else self.engine.at(self._basis, rows)

    def _empty(self, count: int) -> Outcome:
        like = self.engine.origin
        return Outcome(
            like.new_empty((count, self._basis.rank)),
            like.new_empty((count, len(self.options.recorded_steps), self._basis.size)),
            like.new_empty(count, dtype=torch.int64),
            *like.new_empty((2, count), dtype=torch.bool),
        )

    def _blank(self, ids: range, unmoved: Tensor) -> Tensor:
        """Which of the unmoved tasks have no targets. Others are fitted already."""
        blank, rows = torch.zeros_like(unmoved), unmoved.nonzero()[:, 0].tolist()
        if not rows or not self.options.lr:
            return blank
        some = [ids[row] for row in rows]
        loop = LoopEngine(self.engine.model, self.engine.loss_fn)
        for tasks in filter(None, (self.tasks, self._held_out)):
            losses = self._own_scores(tasks, some, [0.0] * len(some), steps=0)[:, 0]
            for place in (losses == 0).nonzero()[:, 0].tolist():
                first = tasks.pieces(some[place], self.options.batch_size)[0]
                blank[rows[place]] |= is_blank(loop, tasks.piece(some[place], first, blank.device))
        return blank

    def _train(self, ids: range, bar: Any) -> Outcome:
        done = self.descend(ids, [float(self.options.lr)] * len(ids), bar.update)
        moved, path = done.coefficients, done.path
        if self._update.plan is None:
            start = self.engine.origin if (own := self._at(ids)) is None else own
            moved, path = done.theta.sub_(start), path.sub_(start.unsqueeze(-2))
            # A task's path ends at the weights that it keeps, so its increments add up to `moved`.
            for place, step in reversed(list(enumerate(self.options.recorded_steps))):
                path[:, place] = torch.where(done.steps[:, None] <= step, moved, path[:, place])
                if place + 1 < path.shape[1]:
                    path[:, place + 1] -= path[:, place]
        if isinstance(self.engine, SharedEngine):
            moved = moved[:, self._moving]
            path = self._basis.expand(path.flatten(0, 1)).unflatten(0, path.shape[:2])
        elif self._update.only is not None:
            moved = self._update.only.project(moved)
        blank = self._blank(ids, ~moved.any(dim=1) & ~done.diverged & (self.options.steps > 0))
        if (rows := self._start_rows(ids)) is not None:
            rows[:, self._moving] += moved
        return Outcome(moved if rows is None else rows, path, done.steps, done.diverged, blank)
