"""A model as a function of z, where θ = θ₀ + V · diag(√λ) · z, and its Jacobian in z."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.func import jvp, vmap

from ..backends.basis import Basis
from ..backends.networks import JacobianPlan, Unsupported
from ..errors import BackendError, InputError
from ..fleet.budget import DEFAULT_MEMORY, Budget
from ..fleet.engines import (
    Batch,
    Engine,
    LoopEngine,
    VmapEngine,
    agree,
    differentiable_twice,
    quiet_vmap,
)
from ..fleet.native_engine import NativeEngine
from ..fleet.randomness import private_generator
from ..fleet.recognition.recognizer import check_plain
from ..fleet.tasks import MODEL_ERRORS
from ..sizes import parse_size
from .linear_system import variances_along
from .tangents import Tangents

_PASSES = 2
_MOST_SWEPT_VALUES, _MOST_JACOBIAN_VALUES = 1 << 25, 1 << 22

_Forward = Callable[[Tensor, Tensor], Tensor]


@contextmanager
def exactly(device: torch.device) -> Iterator[None]:
    """Whatever the caller's modes: derivatives need autograd, and autocast would round them."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        yield


def _slices(count: int, most: int) -> Iterator[slice]:
    return (slice(start, start + max(most, 1)) for start in range(0, count, max(most, 1)))


def _picked(outputs: Tensor, selectors: Tensor) -> Tensor:
    return (outputs.flatten() * selectors).sum()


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
        if isinstance(engine, NativeEngine):
            self.recurrent = engine.recognized.network.recurrent
            self._tangents = Tangents(engine.recognized.network, directions)
        self._forward_mode: _Forward | None = None
        self._tried_forward_mode = False

    def truncated(self, rank: int) -> "SubspaceModel":
        basis, scales = self.basis.truncate(rank), self.scales[:rank]
        return SubspaceModel(self.engine, basis, scales, self.budget.memory)

    def tasks_at_a_time(self, inputs: Tensor, outputs: int) -> int:
        """With Jacobians of so many outputs each: one as it comes, and three in float64."""
        each = 28 * (outputs + min(outputs, self.rank)) * self.rank
        return max(1, min(self._bytes // 2 // each, self.budget.tasks_in_prediction([inputs]) // 2))

    def theta(self, z: Tensor) -> Tensor:
        return torch.addmm(self._base, z.to(self._base), self.directions.T)

    def outputs(self, z: Tensor, inputs: Tensor) -> Tensor:
        if native := self._natively(inputs):
            engine, x, shape = native
            return engine.plan.fleet_forward(self.theta(z), x, None).view(len(z), *shape or [1])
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
        theta = self.theta(z)
        if native := self._natively(inputs):
            engine, x, _ = native
            by_outputs = not self.recurrent or picks.shape[1] <= _PASSES * self.rank * x.shape[1]
            if by_outputs and isinstance(engine.plan, JacobianPlan):
                return engine.plan.fleet_jacobians(theta, x, picks, self.directions)
            J = self._by_tangents(theta, x)
        elif self.separable:  # inputs unlike those that it was recognized on
            return self._general.jacobians(z, inputs, picks, outputs)
        elif picks.shape[1] > self.rank and (forward := self._sound_forward_mode(inputs, outputs)):
            J = forward(theta, inputs)
        else:
            return self._by_backward_passes(theta, inputs, picks, outputs)
        return J[torch.arange(len(J), device=J.device)[:, None], picks]

    def _natively(self, inputs: Tensor) -> tuple[NativeEngine, Tensor, tuple[int, ...]] | None:
        """If the kernels take these inputs: them as sequences, and a task's outputs' shape."""
        if not isinstance(engine := self.engine, NativeEngine):
            return None
        try:
            check_plain(inputs, torch.float32)
            shape = engine.recognized.output_shape(tuple(inputs.shape[1:]))
        except Unsupported:
            return None
        features = engine.recognized.network.layers[0].inputs
        return engine, inputs.resolve_neg().reshape(*inputs.shape[:2], -1, features), shape

    @cached_property
    def _general(self) -> "SubspaceModel":
        engine = LoopEngine(self.engine.model)
        return SubspaceModel(engine, self.basis, self.scales, self.budget.memory)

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

    def _by_backward_passes(
        self, theta: Tensor, inputs: Tensor, picks: Tensor, outputs: int
    ) -> Tensor:
        rows = []
        for tasks, places in self._pairs(picks, inputs[0]):
            selectors = theta.new_zeros((len(tasks), outputs)).scatter_(1, places[:, None], 1)
            rows.append(self._projected_gradients(theta[tasks], inputs[tasks], selectors))
        return torch.cat(rows).view(*picks.shape, -1)

    def _projected_gradients(self, theta: Tensor, inputs: Tensor, selectors: Tensor) -> Tensor:
        batch = Batch(inputs, selectors, theta.new_zeros(len(theta), dtype=torch.int64))
        return self.engine.gradients(_picked, theta, batch, 0)[0] @ self.directions

    def _pairs(self, picks: Tensor, inputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each task with each of its picks, in chunks that fit in memory."""
        tasks = torch.arange(len(picks), device=picks.device).repeat_interleave(picks.shape[1])
        most = max(1, self.budget.tasks_in_prediction([inputs]) // 2)
        return zip(tasks.split(most), picks.flatten().split(most), strict=True)

    def _sound_forward_mode(self, inputs: Tensor, outputs: int) -> _Forward | None:
        """Not every op has one, so each is tried against the engine's own backward pass."""
        if not self._tried_forward_mode:
            self._tried_forward_mode = True
            theta, inputs = self.engine.model.near_base(1), inputs[:1]
            generator = torch.Generator().manual_seed(0)
            selectors = torch.randn(1, outputs, generator=generator, device="cpu").to(theta)
            true = self._projected_gradients(theta, inputs, selectors)
            coarsest = max(torch.finfo(p.dtype).eps for p in self.engine.working.params.values())
            modes = [self._by_vmap] * isinstance(self.engine, VmapEngine) + [self._by_transposing]
            for mode in modes:
                try:
                    ours = selectors @ mode(theta, inputs)[0]
                except MODEL_ERRORS:
                    continue
                if agree(ours, true, max(1e-3, 16 * coarsest)):
                    self._forward_mode = mode
                    break
        return self._forward_mode

    def _call(self, x: Tensor, theta: Tensor) -> Tensor:
        return self.engine.working.call_with(theta, x.clone()).flatten().to(theta.dtype)

    def _by_vmap(self, theta: Tensor, inputs: Tensor) -> Tensor:
        def along(direction: Tensor, row: Tensor, x: Tensor) -> Tensor:
            return jvp(partial(self._call, x), (row,), (direction,))[1]

        most = max(1, self.budget.tasks_in_prediction([inputs[0]]) // 2)
        of_task = vmap(along, (1, None, None), 1, chunk_size=min(most, self.rank))
        with differentiable_twice(), quiet_vmap(), torch.no_grad():
            of_all = vmap(of_task, (None, 0, 0), chunk_size=max(1, most // self.rank))
            return of_all(self.directions, theta, inputs)

    @torch.enable_grad()
    def _by_transposing(self, theta: Tensor, inputs: Tensor) -> Tensor:
        """Jᵀv is linear in v, so the gradient of its entry k is column k of J."""
        jacobians = []
        with differentiable_twice(), private_generator(theta.device) as seed:
            for row, x in zip(theta, inputs, strict=True):
                seed(0)
                y = self._call(x, row := row.detach().requires_grad_())
                v = torch.zeros_like(y, requires_grad=True)
                (pulled,) = torch.autograd.grad(y, row, v, create_graph=True)
                columns = [
                    torch.autograd.grad(pulled, v, direction, retain_graph=True)[0]
                    for direction in self.directions.T
                ]
                jacobians.append(torch.stack(columns, dim=1))
        return torch.stack(jacobians)
