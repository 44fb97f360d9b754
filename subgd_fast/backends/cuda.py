"""The CUDA kernels of kernels/cuda: the step in one launch, and whole loops of small networks.

The other ops are Triton's, or the reference's where Triton cannot run.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from ..errors import InputError
from ..reference.losses import Loss
from ..reference.networks import Network
from . import triton
from .basis import STORAGE_TYPES, Tiles
from .checks import check_addressable, check_exactly
from .interface import Backend, Differences, Plan, Slot, Tensors
from .networks import Job, Results, Unsupported, flat_layers, job_fields
from .queues import current_stream, on_device, stream_getter, upload
from .tables import Table, TablePlan

_NO_BASIS = 0, 0, 0, 0, 1.0, 0


def _extension() -> ModuleType:
    return import_module("subgd_fast._cuda")


def unavailable(device: torch.device) -> str | None:
    try:
        emulated = _extension().DEVICE_TYPE == "cpu"  # the tests' build for the host
    except ImportError as error:
        return f"its module is not there ({error}); reinstall subgd_fast with nvcc on the PATH"
    if emulated:
        return None if device.type == "cpu" else "its module was built for the host"
    return triton.why_no_gpu(device)


class CudaPlan(TablePlan):
    def __init__(self, basis: Tiles, weights: Tensor, slots: Sequence[Slot], rest: Backend) -> None:
        super().__init__(basis, weights, slots)
        self._rest, self._arguments = rest, (basis, self.weights, slots)
        self._storage = list(STORAGE_TYPES.values()).index(self.values.dtype)
        if self.values.data_ptr() % 16:
            raise InputError("The basis is not aligned to 16 bytes. Copy it with space.to(...).")
        with on_device(self.device):
            stream = stream_getter(self.device)
            self._stepper = _extension().Stepper(self.weights, self.basis_fields, stream)

    @property
    def basis_fields(self) -> tuple[int, int, int, int, float, int]:
        addresses = self.values.data_ptr(), self.scales.data_ptr(), self.weights.data_ptr()
        return *addresses, self._storage, self.unit, self.rank

    def launch(
        self, kind: int, sources: Table, targets: Table, settings: Tensor, out: Tensor
    ) -> None:
        self._stepper.launch(kind, self._fields(sources, targets, settings, out))

    def _step(self, kind: int, params: list[Tensor], residuals: Tensors, groups: list[Any]) -> bool:
        taken = self._stepper.step(kind, params, residuals, groups, self._fields_of_step)
        return super()._step(kind, params, residuals, groups) if taken is None else taken

    def _fields_of_step(self, params: list[Tensor], residuals: Tensors, groups: list[Any]) -> Any:
        return self._fields(*self._operands_of_step(params, residuals, groups))

    def _fields(self, sources: Table, targets: Table, settings: Tensor, out: Tensor) -> Any:
        """Returns the values for the struct StepFields in kernels/cuda/stepper.h."""
        partials = out.new_empty((self.rank, self._stepper.most_blocks))
        return (
            *((t.words.data_ptr(), t.entries, t.pieces) for t in (sources, targets)),
            *(settings.data_ptr() + 8, len(out) - 1, out.data_ptr(), partials.data_ptr()),
            (sources, targets, out, partials),
        )

    def fleet_subgd_step(
        self, rates: Tensor, grads: Tensor, theta: Tensor, coefficients: Tensor
    ) -> None:
        self._other_plan.fleet_subgd_step(rates, grads, theta, coefficients)

    @cached_property
    def _other_plan(self) -> Plan:
        return self._rest.plan(*self._arguments)


class CudaNetworkPlan:
    """Only the whole loop is a kernel. Predictions come from the network's own description."""

    has_passes = False

    def __init__(self, network: Network) -> None:
        self._network, self._device = network, network.frozen.device
        layers = flat_layers(network.layers)
        self._native = _extension().NetworkPlan(layers, network.size, len(network.frozen))
        if reason := self._native.unsupported():
            raise Unsupported(reason)
        with on_device(self._device):
            if not self._native.fits(self._device.index or 0):
                raise Unsupported("a task does not fit in the GPU's shared memory")

    def check_loss(self, loss: Loss) -> None:
        if loss.weighted or loss.kind not in ("squared", "absolute", "huber", "cross_entropy"):
            raise Unsupported("the CUDA kernel has no weights, and no such loss")

    def fleet_forward(self, theta: Tensor, inputs: Tensor, keys: Tensor | None) -> Tensor:
        return vmap(self._network)(theta, inputs).contiguous()

    def fleet_backward(
        self, theta: Tensor, inputs: Tensor, deltas: Tensor, keys: Tensor | None
    ) -> Tensor:
        raise Unsupported("the CUDA kernel runs only whole loops")

    def fleet_loss(
        self, loss: Loss, theta: Tensor, inputs: Tensor, targets: Tensor, keys: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        raise Unsupported("the CUDA kernel runs only whole loops")

    def fleet_hessian_products(
        self, loss: Loss, theta: Tensor, inputs: Tensor, targets: Tensor, vectors: Tensor
    ) -> Tensor | None:
        return None

    def fleet_descent(
        self, job: Job, subspace: CudaPlan | None, report: Callable[[int], object]
    ) -> Results:
        device, size, count = self._device, self._network.size, len(job.rates)
        check_exactly(job.base, (size,), device, "The base")
        check_exactly(job.rates, (count,), device, "The rates")
        if job.shuffles is not None:
            check_exactly(job.shuffles, (count, 4), device, "The generators", torch.int64)
        if subspace is not None and (subspace.size, subspace.device) != (size, device):
            raise InputError("The basis does not fit the network, or lies on another device.")
        dtype = torch.int64 if job.loss.takes_labels else torch.float32
        inputs = self._samples([*job.inputs, *job.held_out_inputs], torch.float32)
        targets = self._samples([*job.targets, *job.held_out_targets], dtype)
        if len(inputs) != len(targets) or sum(map(len, job.inputs)) != count:
            raise InputError("Expected inputs and targets for each run.")

        results = Results.empty(job.base, count, subspace.rank if subspace else 0, job.schedule)
        host_tasks, scratch = torch.cat([inputs, targets], dim=1), []

        def allocate(floats: int) -> int:
            scratch.append(job.base.new_empty(floats))
            return scratch[-1].data_ptr()

        with on_device(device):
            fields = job_fields(job, results)
            fields.update(tasks=upload(host_tasks, device), host_tasks=host_tasks)
            fields.update(frozen=self._network.frozen, count=count, total=len(host_tasks))
            addressed = {
                k: v.data_ptr() if isinstance(v, Tensor) else v or 0 for k, v in fields.items()
            }
            basis = subspace.basis_fields if subspace else _NO_BASIS
            queue = device.index or 0, current_stream(device)
            self._native.fleet_descent(*queue, addressed, basis, allocate)
        report(count * job.schedule.steps)
        return results

    def working_bytes(self, samples: int, steps: int) -> tuple[int, None]:
        widest = max(layer["outputs"] for layer in flat_layers(self._network.layers))
        return 4 * 3 * samples * steps * widest, None  # a prediction needs the most

    def _samples(self, blocks: list[Tensor], dtype: torch.dtype) -> Tensor:
        """Describes each task's data as a struct Samples of csrc/common/network.h. The result is
        [tasks, 7], on the host."""
        rows = [np.empty((0, 7), np.int64)]
        for block in blocks:
            if block.ndim != 4 or (block.dtype, block.device) != (dtype, self._device):
                raise InputError(f"The data must be blocks of {dtype} on {self._device}.")
            check_addressable(block, "The data")
            rows.append(np.empty((len(block), 7), np.int64))
            steps = np.arange(len(block)) * (block.stride(0) * block.itemsize)
            rows[-1][:, 0] = block.data_ptr() + steps
            rows[-1][:, 1:] = *block.shape[1:], *block.stride()[1:]
        return torch.from_numpy(np.concatenate(rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaNetworkPlan, (self._network,)


class CudaBackend:
    name = "cuda"

    def __init__(self, rest: Backend) -> None:
        self._rest = rest

    def plan(self, basis: Tiles, weights: Tensor, slots: Sequence[Slot]) -> CudaPlan:
        return CudaPlan(basis, weights, slots, self._rest)

    def network(self, network: Network) -> CudaNetworkPlan:
        return CudaNetworkPlan(network)

    def fleet_adam_step(self, *arguments: Any, **named: Any) -> None:
        self._rest.fleet_adam_step(*arguments, **named)

    def fleet_svd(self, A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._rest.fleet_svd(A)

    def factored_project(self, left: Tensor, right: Tensor, G: Tensor) -> Tensor:
        return self._rest.factored_project(left, right, G)

    def factored_back_project(
        self, left: Tensor, right: Tensor, amounts: Tensor, W: Tensor, residual: Tensor | None
    ) -> None:
        self._rest.factored_back_project(left, right, amounts, W, residual)

    def gram(self, block: Differences, sums: Tensor) -> None:
        self._rest.gram(block, sums)

    def combine(self, block: Differences, mixing: Tensor) -> tuple[Tensor, Tensor]:
        return self._rest.combine(block, mixing)

    def sketch(self, block: Differences, Q: Tensor) -> tuple[Tensor, Tensor]:
        return self._rest.sketch(block, Q)

    def fold(self, rows: Tensor, rotation: Tensor, block: Differences, total: Tensor) -> Tensor:
        return self._rest.fold(rows, rotation, block, total)
