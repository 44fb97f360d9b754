"""A model as a function of z, where θ = θ₀ + V · diag(√λ) · z, and its Jacobian in z."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from ..backends.networks import IndexedOutputsPlan
from ..engines.autograd_jacobians import AutogradJacobians
from ..engines.blame import checked_outputs
from ..engines.budget import Budget
from ..engines.calling import prediction_of
from ..engines.engine import bytes_in
from ..engines.native import NativeEngine
from ..engines.vmap import VmapEngine
from ..errors import MODEL_ERRORS, BackendError
from ..precision import exactly
from ..subspace.bases import MatrixBasis
from ..tasks.batch import Batch
from ..tasks.task_set import TaskSet
from .linear_system import variances_along
from .links import Link

_TASKS_PER_THREAD = 12
_VECTORS_PER_THREAD = 50  # of the weights' size, in the kernels: tasks' weights, lanes' gradients
_MOST_JACOBIAN_VALUES = 1 << 22


@contextmanager
def with_exact_derivatives(device: torch.device) -> Iterator[None]:
    """Whatever the caller's modes: derivatives need autograd, and must not be rounded."""
    with torch.inference_mode(False), exactly(device):
        yield


def _slices(count: int, most: int) -> Iterator[slice]:
    return (slice(start, start + max(most, 1)) for start in range(0, count, max(most, 1)))


class SubspaceModel:
    """z is [B, r], and `directions` is V · diag(√λ). `key` is as in `prediction_of`. θ₀ is the
    engine's, unless `base` is given."""

    def __init__(
        self,
        budget: Budget,
        directions: Tensor,
        key: str | None = None,
        link: Link | None = None,
        base: Tensor | None = None,
    ) -> None:
        self.budget, self.engine, self._key, self._link = budget, budget.engine, key, link
        self.directions, self.rank = directions, directions.shape[1]
        self._bytes, self.base = (
            bytes_in(budget.memory),
            budget.engine.model.base if base is None else base,
        )
        # The samples of a recognized network never interact, so they can be split and padded.
        self.separable = isinstance(self.engine, NativeEngine)
        plan = self.engine.plan if isinstance(self.engine, NativeEngine) else None
        self.kernels = plan if isinstance(plan, IndexedOutputsPlan) else None

    def fits_on_all_threads(self, outputs: int) -> bool:
        """The native loop, where each thread holds the Jacobians of a group of tasks."""
        jacobians = _TASKS_PER_THREAD * 4 * (outputs + 2 * min(outputs, self.rank)) * self.rank
        each = jacobians + _VECTORS_PER_THREAD * self.base.nbytes
        return torch.get_num_threads() * each + 2 * self.directions.nbytes <= self._bytes

    def tasks_at_a_time(self, inputs: Batch, outputs: int) -> int:
        """With Jacobians of so many outputs each: one as it comes, and three in float64."""
        each = 28 * (outputs + min(outputs, self.rank)) * self.rank
        most = min(self._bytes // 2 // each, self.budget.tasks_in_prediction(inputs) // 2)
        threads = self._bytes // 2 // (_VECTORS_PER_THREAD * self.base.nbytes)
        if self.kernels and threads < torch.get_num_threads():
            most = min(most, threads)  # a task occupies one thread at most
        return max(1, most)

    def theta(self, z: Tensor) -> Tensor:
        return torch.addmm(self.base, z.to(self.base), self.directions.T)

    def outputs(
        self, z: Tensor, inputs: Batch, blamed: tuple[TaskSet, list[int]] | None = None
    ) -> Tensor:
        """`blamed` says which tasks these are, for the message if the model fails."""
        given = self.theta(z), inputs
        outputs = (
            checked_outputs(self.engine, *given, *blamed) if blamed else self.engine.outputs(*given)
        )
        if prediction_of(outputs[0], self._key) is not outputs[0]:
            outputs = [prediction_of(each, self._key) for each in outputs]
        stacked = self._linked(torch.stack(outputs))
        return stacked if stacked.ndim > 1 else stacked[:, None]  # one sample, squeezed

    def trial_outputs(self, z: Tensor, inputs: Batch, indices: Tensor) -> Tensor:
        """[B, m] in float64. NaN for a task whose weights make the model raise."""
        if self.kernels and (x := self.sequences(inputs)) is not None:
            outputs = self.kernels.fleet_indexed_outputs(*self._operands(z, x, indices))
            return self._linked(outputs).double()
        try:
            return self.outputs(z, inputs).flatten(1).gather(1, indices).double()
        except (BackendError, torch.OutOfMemoryError):
            raise
        except MODEL_ERRORS:
            if len(z) == 1:
                return z.new_full(indices.shape, torch.nan)
        halves = _slices(len(z), -(-len(z) // 2))
        return torch.cat([self.trial_outputs(z[h], inputs[h], indices[h]) for h in halves])

    def _linked(self, outputs: Tensor) -> Tensor:
        return self._link.logits(outputs) if self._link else outputs

    def variances(
        self, z: Tensor, contractions: Tensor, inputs: Batch, shape: torch.Size, centered: bool
    ) -> Tensor:
        """The posterior variances of outputs of this shape; if `centered`, those of their
        differences from the mean along the last axis."""
        if not (variances := self.base.new_empty(shape)).numel():
            return variances
        samples = max(1, _MOST_JACOBIAN_VALUES // (shape[2:].numel() * self.rank))
        for some in _slices(shape[1], samples) if self.separable else [slice(None)]:
            x, part = inputs.samples(some), variances[:, some]
            indices = torch.arange(count := part[0].numel(), device=z.device).expand(len(z), -1)
            for tasks in _slices(len(z), self.tasks_at_a_time(x, count)):
                J = self.jacobians(z[tasks], x[tasks], indices[tasks], count)
                if centered:
                    by_class = J.unflatten(1, (-1, shape[-1]))
                    by_class -= by_class.mean(dim=2, keepdim=True)
                part[tasks] = variances_along(J, contractions[tasks]).view_as(part[tasks])
        return variances.nan_to_num_(torch.inf, torch.inf)

    def jacobians(self, z: Tensor, inputs: Batch, indices: Tensor, outputs: int) -> Tensor:
        """As `_own_jacobians`, through any link."""
        J = self._own_jacobians(z, inputs, indices, outputs)
        if self._link:
            J *= self._link.slope(self.trial_outputs(z, inputs, indices)).to(J)[..., None]
        return J

    def _own_jacobians(self, z: Tensor, inputs: Batch, indices: Tensor, outputs: int) -> Tensor:
        """[B, m, r]: the rows `indices` [B, m], out of a task's flattened `outputs`."""
        if self.kernels and (x := self.sequences(inputs)) is not None:
            return self.kernels.fleet_jacobians(*self._operands(z, x, indices))
        return self._by_autograd(self.theta(z), inputs, indices, outputs)

    def sequences(self, inputs: Batch) -> Tensor | None:
        return self.engine.sequences(inputs) if isinstance(self.engine, NativeEngine) else None

    def _operands(self, z: Tensor, x: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
        return self.base, self.directions, z.float().contiguous(), x, indices.contiguous()

    @cached_property
    def _by_autograd(self) -> AutogradJacobians:
        engine = self.engine
        if isinstance(engine, NativeEngine):  # on a GPU, or on inputs unlike those that it knows
            engine = engine.as_loop() if self.kernels else VmapEngine(**vars(engine.as_loop()))
        budget = Budget(engine, self.budget.memory)
        return AutogradJacobians(budget, MatrixBasis(self.directions), self._key)
