"""A model as a function of z, where θ = θ₀ + V · diag(√λ) · z, and its Jacobian in z."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from ..backends.basis import Basis
from ..backends.networks import IndexedOutputsPlan, Unsupported
from ..errors import BackendError, InputError
from ..fleet.budget import DEFAULT_MEMORY, Budget
from ..fleet.engines import Engine, LoopEngine
from ..fleet.native_engine import NativeEngine
from ..fleet.recognition.recognizer import check_plain
from ..fleet.tasks import MODEL_ERRORS
from ..sizes import parse_size
from .autograd_jacobians import AutogradJacobians, picked_rows
from .linear_system import variances_along
from .tangents import Tangents

_KERNELS_ADVANTAGE = 4.0  # over torch, for the same arithmetic. Measured: 2 to 7
_VECTORS_PER_THREAD = 50  # of the weights' size, in the kernels: tasks' weights, lanes' gradients
_MOST_SWEPT_VALUES, _MOST_JACOBIAN_VALUES = 1 << 25, 1 << 22


@contextmanager
def exactly(device: torch.device) -> Iterator[None]:
    """Whatever the caller's modes: derivatives need autograd, and autocast would round them."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        yield


def _slices(count: int, most: int) -> Iterator[slice]:
    return (slice(start, start + max(most, 1)) for start in range(0, count, max(most, 1)))


class SubspaceModel:
    """z is [B, r], and inputs are [B, samples, ...]. `scales` are the √λ."""

    def __init__(
        self, engine: Engine, basis: Basis, scales: Tensor, memory: str | int | None
    ) -> None:
        self.engine, self.basis, self.scales, self.rank = engine, basis, scales, basis.rank
        self.directions = directions = basis.dense().to(scales).mul_(scales)
        self.budget = Budget(engine, memory)
        self._bytes = parse_size(DEFAULT_MEMORY if memory is None else memory)
        self._base = engine.model.base
        # The samples of a recognized network never interact, so they can be split and padded.
        self.separable = isinstance(engine, NativeEngine)
        self.recurrent = False
        self._kernels: IndexedOutputsPlan | None = None
        if isinstance(engine, NativeEngine):
            self.recurrent = engine.recognized.network.recurrent
            self._tangents = Tangents(engine.recognized.network, directions)
            self._kernels = engine.plan if isinstance(engine.plan, IndexedOutputsPlan) else None
        self._recognized_shapes: set[torch.Size] = set()

    def truncated(self, rank: int) -> "SubspaceModel":
        basis, scales = self.basis.truncate(rank), self.scales[:rank]
        return SubspaceModel(self.engine, basis, scales, self.budget.memory)

    def tasks_at_a_time(self, inputs: Tensor, outputs: int) -> int:
        """With Jacobians of so many outputs each: one as it comes, and three in float64."""
        each = 28 * (outputs + min(outputs, self.rank)) * self.rank
        most = min(self._bytes // 2 // each, self.budget.tasks_in_prediction([inputs]) // 2)
        threads = self._bytes // 2 // (_VECTORS_PER_THREAD * self._base.nbytes)
        if self._kernels and threads < torch.get_num_threads():
            most = min(most, threads)  # a task occupies one thread at most
        return max(1, most)

    def theta(self, z: Tensor) -> Tensor:
        return torch.addmm(self._base, z.to(self._base), self.directions.T)

    def outputs(self, z: Tensor, inputs: Tensor) -> Tensor:
        outputs = self.engine.outputs(self.theta(z), inputs)
        if not isinstance(outputs[0], Tensor) or not outputs[0].is_floating_point():
            raise InputError(
                f"solve needs a model that returns one floating-point tensor, not "
                f"{getattr(outputs[0], 'dtype', type(outputs[0]).__name__)}. Wrap the model in a "
                "module that returns only its prediction."
            )
        stacked = torch.stack(outputs)
        return stacked if stacked.ndim > 1 else stacked[:, None]  # one sample, squeezed

    def trial_outputs(self, z: Tensor, inputs: Tensor, picks: Tensor) -> Tensor:
        """[B, m] in float64. NaN for a task whose weights make the model raise."""
        if self._kernels and (x := self._as_sequences(inputs)) is not None:
            return self._kernels.fleet_indexed_outputs(*self._operands(z, x, picks)).double()
        try:
            return self.outputs(z, inputs).flatten(1).gather(1, picks).double()
        except (BackendError, torch.OutOfMemoryError):
            raise
        except MODEL_ERRORS:
            if len(z) == 1:
                return z.new_full(picks.shape, torch.nan)
        halves = _slices(len(z), -(-len(z) // 2))
        return torch.cat([self.trial_outputs(z[h], inputs[h], picks[h]) for h in halves])

    def moments(
        self, z: Tensor, contractions: Tensor, inputs: Tensor, centered: bool
    ) -> tuple[Tensor, Tensor]:
        """The outputs and their posterior variances; if `centered`, those of their differences
        from the mean along the last axis."""
        f = self.outputs(z, inputs).to(self._base)
        variances = torch.empty_like(f)
        if not f.numel():
            return f, variances
        samples = max(1, _MOST_JACOBIAN_VALUES * f.shape[1] // (f[0].numel() * self.rank))
        for some in _slices(f.shape[1], samples) if self.separable else [slice(None)]:
            x, part = inputs[:, some], variances[:, some]
            picks = torch.arange(part[0].numel(), device=f.device).expand(len(z), -1)
            for tasks in _slices(len(z), self.tasks_at_a_time(x[0], picks.shape[1])):
                J = self.jacobians(z[tasks], x[tasks], picks[tasks], picks.shape[1])
                if centered:
                    by_class = J.unflatten(1, (-1, f.shape[-1]))
                    by_class -= by_class.mean(dim=2, keepdim=True)
                part[tasks] = variances_along(J, contractions[tasks]).view_as(part[tasks])
        return f, variances.nan_to_num_(torch.inf, torch.inf)

    def jacobians(self, z: Tensor, inputs: Tensor, picks: Tensor, outputs: int) -> Tensor:
        """[B, m, r]: the rows `picks` [B, m], out of a task's flattened `outputs`."""
        if (x := self._as_sequences(inputs)) is None:
            return self._by_autograd(self.theta(z), inputs, picks, outputs)
        # In passes through the weights: a backward one and a projection for each pick, or a
        # forward one for each direction.
        steps = x.shape[2] if self.recurrent else 1
        by_picks = picks.shape[1] * (steps + self.rank / 2)
        if not self._kernels or by_picks > _KERNELS_ADVANTAGE * self.rank * x.shape[1] * x.shape[2]:
            return picked_rows(self._by_tangents(self.theta(z), x), picks)
        J = self._kernels.fleet_jacobians(*self._operands(z, x, picks))
        # Backward passes start together at the latest pick. A sequence that overflows before it
        # spoils its earlier picks too, which a forward sweep does not.
        if self.recurrent and len(rows := (~J.sum(dim=(1, 2)).isfinite()).nonzero()[:, 0]):
            J[rows] = picked_rows(self._by_tangents(self.theta(z[rows]), x[rows]), picks[rows])
        return J

    def _as_sequences(self, inputs: Tensor) -> Tensor | None:
        """[B, samples, steps, features], if the model is a recognized network on these inputs."""
        if not isinstance(self.engine, NativeEngine):
            return None
        recognized = self.engine.recognized
        try:
            check_plain(inputs, torch.float32)
            if (shape := inputs.shape[1:]) not in self._recognized_shapes:
                recognized.output_shape(tuple(shape))
                self._recognized_shapes.add(shape)
        except Unsupported:
            return None
        features = recognized.network.layers[0].inputs
        return inputs.resolve_neg().reshape(*inputs.shape[:2], -1, features)

    def _operands(self, z: Tensor, x: Tensor, picks: Tensor) -> tuple[Tensor, ...]:
        return self._base, self.directions, z.float().contiguous(), x, picks.contiguous()

    @cached_property
    def _by_autograd(self) -> AutogradJacobians:
        # A recognized network needs it for inputs unlike those that it was recognized on.
        engine = LoopEngine(self.engine.model) if self.separable else self.engine
        return AutogradJacobians(Budget(engine, self.budget.memory), self.directions)

    def _by_tangents(self, theta: Tensor, x: Tensor) -> Tensor:
        values = min(_MOST_SWEPT_VALUES, self._bytes // 16)
        samples = max(1, values // (x.shape[2] * self._tangents.values_per_step))
        return torch.cat(
            [
                torch.cat(
                    [self._tangents(theta[tasks], some) for some in x[tasks].split(samples, 1)], 1
                )
                for tasks in _slices(len(x), samples // x.shape[1])
            ]
        ).flatten(1, -2)
