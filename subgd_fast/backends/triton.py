"""The Triton kernels of kernels/triton. Triton itself is imported only once they are chosen."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..errors import InputError
from ..reference import ops
from ..reference.networks import Network
from .basis import Tiles
from .checks import check_addressable, check_exactly, check_factored_source, check_factored_target
from .interface import HALF_TYPES, Differences, Slot
from .networks import NetworkPlan, Unsupported
from .queues import on_device
from .tables import BACK_PROJECT, PROJECT, Table, TablePlan

_OLDEST_TRITON = 3, 6
_SMALL_MATRIX = 64


def _release(package: ModuleType) -> tuple[int, ...]:
    return tuple(int(part) for part in package.__version__.split(".")[:2])


def why_no_gpu(device: torch.device) -> str | None:
    """Both GPU back ends need sm_80, for bfloat16 and float64 on tensor cores."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        where = f"not on {device}" if torch.cuda.is_available() else "and torch sees none"
        return f"its kernels run on an NVIDIA GPU, {where}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"its kernels need compute capability 8.0, above that of {device}"
    return None


def unavailable(device: torch.device) -> str | None:
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreting and device.type != "cpu":
        return "under TRITON_INTERPRET=1 it takes only CPU tensors"
    if not interpreting and (reason := why_no_gpu(device)):
        return reason
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    import triton

    if _release(triton) < _OLDEST_TRITON:
        return f"it needs Triton 3.6 or later, not {triton.__version__}"
    if interpreting and _release(triton) == (3, 6) and _release(np) >= (2, 4):
        return "the interpreter of Triton 3.6 fails with NumPy 2.4 or later; upgrade Triton"
    from ..triton import fleet, step

    compiled = (isinstance(f, triton.JITFunction) for f in (step.project_kernel, fleet.tl.sum))
    if any(is_compiled == interpreting for is_compiled in compiled):
        return "TRITON_INTERPRET was changed after Triton was imported; set it before Python starts"
    return None


def _check_fleet(rates: Tensor, size: int, device: torch.device, **matrices: Tensor) -> None:
    check_exactly(rates, (rates.numel(),), device, "The rates")
    for name, matrix in matrices.items():
        check_exactly(matrix, (len(rates), size), device, name)


class TritonPlan(TablePlan):
    def __init__(self, basis: Tiles, weights: Tensor, slots: Sequence[Slot]) -> None:
        from ..triton import fleet, step

        super().__init__(basis, weights, slots)
        self._kernels, self._fleet_kernels = step, fleet
        self._basis = self.values, self.scales, self.rank, self.unit
        self._processors = 1
        if self.device.type == "cuda":
            self._processors = torch.cuda.get_device_properties(self.device).multi_processor_count

    def launch(
        self, kind: int, sources: Table, targets: Table, settings: Tensor, out: Tensor
    ) -> None:
        basis, processors = self._basis, self._processors
        if kind != BACK_PROJECT:
            self._kernels.project(basis, sources, self.weights, kind, settings, out, processors)
        if kind != PROJECT:
            self._kernels.back_project(basis, targets, out, kind != BACK_PROJECT, processors)

    def fleet_subgd_step(
        self, rates: Tensor, grads: Tensor, theta: Tensor, coefficients: Tensor
    ) -> None:
        _check_fleet(rates, self.size, self.device, grads=grads, theta=theta)
        check_exactly(coefficients, (len(rates), self.rank), self.device, "The coefficients")
        with on_device(self.device):
            self._fleet_kernels.fleet_subgd_step(
                self._basis, self.weights, rates, grads, theta, coefficients
            )
        increment_version([theta, coefficients])


class TritonBackend:
    name = "triton"

    def __init__(self) -> None:
        from ..triton import factored, fleet, products, svd

        self._factored, self._fleet, self._products = factored, fleet, products
        self._svd = svd

    def plan(self, basis: Tiles, weights: Tensor, slots: Sequence[Slot]) -> TritonPlan:
        return TritonPlan(basis, weights, slots)

    def network(self, network: Network) -> NetworkPlan:
        raise Unsupported("the triton back end has no kernels for whole networks")

    def fleet_adam_step(
        self,
        rates: Tensor,
        grads: Tensor,
        theta: Tensor,
        mean: Tensor,
        square: Tensor,
        count: int | Tensor,
        beta1: float,
        beta2: float,
        eps: float,
    ) -> None:
        matrices = {"grads": grads, "theta": theta, "mean": mean, "square": square}
        _check_fleet(rates, theta.shape[-1], theta.device, **matrices)
        if isinstance(count, Tensor):
            check_exactly(count, (), theta.device, "The count", torch.float64)
        with on_device(theta.device):
            self._fleet.fleet_adam_step(rates, grads, theta, mean, square, count, beta1, beta2, eps)
        increment_version([theta, mean, square])

    def fleet_svd(self, A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if A.ndim != 3 or A.dtype != torch.float64:
            raise InputError("The matrices must be one float64 tensor [tasks, rows, columns].")
        # Torch takes matrices above 32 × 32 one at a time, but gives each the whole GPU.
        if not A.numel() or min(A.shape[1:]) > max(_SMALL_MATRIX, 4 * len(A)):
            return ops.fleet_svd(A)
        with on_device(A.device):
            return self._svd.fleet_svd(A)

    def factored_project(self, left: Tensor, right: Tensor, G: Tensor) -> Tensor:
        check_factored_source(left, right, G)
        check_addressable(G, "The matrix")
        with on_device(G.device):
            return self._factored.factored_project(left, right, G)

    def factored_back_project(
        self, left: Tensor, right: Tensor, amounts: Tensor, W: Tensor, residual: Tensor | None
    ) -> None:
        check_factored_target(left, right, amounts, W, residual)
        check_addressable(W, "The matrix")
        held = residual if W.dtype in HALF_TYPES else None
        with on_device(W.device):
            self._factored.factored_back_project(left, right, amounts, W, held)
        increment_version([W] if held is None else [W, held])

    def gram(self, block: Differences, sums: Tensor) -> None:
        with on_device(sums.device):
            sums += self._products.gram(*_checked(block, sums))

    def combine(self, block: Differences, mixing: Tensor) -> tuple[Tensor, Tensor]:
        with on_device(mixing.device):
            precise = mixing if mixing.dtype == torch.float32 else mixing.double()
            return self._products.combine(*_checked(block, mixing), precise)

    def sketch(self, block: Differences, Q: Tensor) -> tuple[Tensor, Tensor]:
        with on_device(Q.device):
            return self._products.sketch(*_checked(block, Q), Q.float())

    def fold(self, rows: Tensor, rotation: Tensor, block: Differences, total: Tensor) -> Tensor:
        """Made of `combine` and `gram`."""
        kept, count = rotation.shape[1], len(block.values)
        S = rows[: kept + count]
        S[:kept] = self.combine(Differences(rows), rotation)[0].T
        S[kept:] = block.dense()
        total += S[kept:].sum(dim=0, dtype=torch.float64)
        self.gram(Differences(S), gram := total.new_zeros((len(S), len(S))))
        return gram[:, kept:]

    def __reduce__(self) -> tuple[object, ...]:
        return TritonBackend, ()


def _checked(block: Differences, per_task: Tensor) -> tuple[Tensor, Tensor | None]:
    values, device = block.values, per_task.device
    fits = values.ndim == per_task.ndim == 2 and len(values) == len(per_task)
    if not fits or values.device != device or values.dtype not in (torch.float32, *HALF_TYPES):
        raise InputError(
            f"The differences must be {len(per_task)} rows of float32, bfloat16 or float16 on "
            f"{device}."
        )
    check_addressable(values, "The block of differences")
    if block.base is not None:
        check_exactly(block.base, values.shape[1:], device, "The base")
    return values if values.stride(1) == 1 else values.contiguous(), block.base
