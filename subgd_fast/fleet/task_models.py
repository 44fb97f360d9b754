"""The result of `finetune` and `adapt`: one model per task."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.basis import Basis
from ..backends.cpu import CpuBackend
from ..backends.interface import Slot
from ..errors import InputError
from .batching import group_by
from .budget import even_chunks
from .tasks import blaming, check_finite, check_samples
from .training import Training


class TaskModels:
    """T models that share a base.

    Attributes:
        coefficients: [T, r] with deltas = coefficients @ V.T, or None without a subspace.
        increments: [T, K, n], the differences over each `record_every` steps, or None. Along K
            they add up to `deltas`.
        steps: [T], how many steps each task's weights have had.
        diverged: the indices of the tasks that diverged.
        engine, engine_reason: "native", "vmap", "loop" or "compile", and why.
    """

    def __init__(
        self, training: Training, basis: Basis | None, description: str, progress: bool | None
    ) -> None:
        self._engine, self._budget, self._basis = training.engine, training.budget, basis
        self.engine, self.engine_reason = training.engine.name, training.engine.reason
        base, count = training.engine.model.base, training.count
        recorded = len(training.schedule.recorded_steps)

        # With a subspace a task is r numbers, and its difference is worked out when it is needed.
        self._rows = base.new_empty((count, len(base) if basis is None else basis.rank))
        increments = base.new_empty((count, recorded, len(base)))
        self.steps = torch.empty(count, dtype=torch.int64)
        diverged = torch.empty(count, dtype=torch.bool)
        for rows, outcome in training.run(description, progress):
            self._rows[rows] = outcome.deltas if basis is None else outcome.coefficients
            increments[rows] = outcome.increments
            self.steps[rows], diverged[rows] = outcome.steps, outcome.diverged
        self.coefficients = None if basis is None else self._rows
        self.increments = None if training.schedule.record_every is None else increments
        self.diverged: list[int] = diverged.nonzero().flatten().tolist()

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def deltas(self) -> Tensor:
        """[T, n]: θₜ − θ₀, in the order of the trainable `model.named_parameters()`."""
        return self._deltas_of(self._rows)

    def predict(self, inputs: Iterable[Tensor]) -> list[Any]:
        """Each task's model, in eval mode, on that task's tensor of inputs."""
        xs = [check_samples(x, f"The inputs of task {i}") for i, x in enumerate(inputs)]
        check_finite(xs, "The inputs of task {}".format)
        if len(xs) != len(self):
            raise InputError(
                f"There are {len(self)} tasks and {len(xs)} inputs. Pass one tensor per task; for "
                "the same inputs everywhere, [inputs] * len(models)."
            )
        model, most = self._engine.model, self._budget.tasks_in_prediction(xs)
        outputs: dict[int, Any] = {}
        for alike in group_by(lambda i: (xs[i].shape, xs[i].dtype), range(len(xs))):
            for chunk in even_chunks(len(alike), most):
                rows = alike[chunk.start : chunk.stop]
                theta = model.base + self._deltas_of(self._rows[rows])
                stacked = torch.stack([xs[row].to(model.device) for row in rows])
                with blaming(*rows):
                    outputs.update(zip(rows, self._engine.outputs(theta, stacked), strict=True))
        return [outputs[row] for row in range(len(self))]

    def model(self, index: int) -> nn.Module:
        """Task `index` as an ordinary module of its own, in eval mode."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no task {index} among {len(self)}.")
        model = self._engine.model
        return model.with_weights(model.base + self._deltas_of(self._rows[index][None])[0])

    def _deltas_of(self, rows: Tensor) -> Tensor:
        if self._basis is None:
            return rows
        deltas = rows.new_empty((len(rows), self._basis.size))
        if self.engine == "native" and rows.is_cpu:  # BLAS would round by the number of tasks
            slots = [Slot("theta", (self._basis.size,))]
            plan = CpuBackend().plan(self._basis, torch.ones(self._basis.rank), slots)
            for coefficients, delta in zip(rows[:, None], deltas.zero_(), strict=True):
                plan.back_project(coefficients, [delta], [None])
            return deltas
        for start, stop in self._basis.blocks():
            torch.mm(rows, self._basis.rows(start, stop).T.to(rows), out=deltas[:, start:stop])
        return deltas

    def __repr__(self) -> str:
        return (
            f"TaskModels(tasks={len(self)}, engine={self.engine!r}, diverged={len(self.diverged)})"
        )
