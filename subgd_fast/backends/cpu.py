"""The native CPU kernels. The extension checks each tensor, and marks those that it writes."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch  # before the extension, so that both use torch's OpenMP threads
from torch import Tensor, get_num_threads

from .. import forks  # noqa: F401  # its hooks keep those threads from hanging a child
from ..errors import BackendError
from ..reference import ops
from ..reference.losses import Loss
from ..reference.networks import Network
from ..reference.spectra import Spectra
from . import factored_blas
from .basis import Tiles, allocate, unit_of
from .interface import Differences, Slot, SubAdamGroup, SubGDGroup, Tensors
from .networks import GaussNewtonJob, Job, Results, flat_layers, job_fields, kept_features

LARGEST_SMALL_SYSTEM = 160  # beyond it, LAPACK's blocked decomposition is quicker than ours

try:
    import subgd_fast._cpu as _cpu

    UNAVAILABLE = None
except ModuleNotFoundError:
    UNAVAILABLE = (
        "this is a reference-only install, with no native extension; reinstall subgd_fast with "
        "GCC or Clang, and without SUBGD_REFERENCE_ONLY"
    )
except ImportError as error:
    UNAVAILABLE = (
        f"the native extension did not load ({error}); reinstall subgd_fast with GCC or Clang"
    )


def instruction_sets() -> dict[str, bool]:
    """The compiled variants, fastest first, and whether this processor runs each."""
    return {} if UNAVAILABLE else _cpu.instruction_sets()


def instruction_set() -> str:
    """The variant in use: the fastest, or the one that SUBGD_ISA names."""
    usable = [name for name, supported in instruction_sets().items() if supported]
    chosen = os.environ.get("SUBGD_ISA") or usable[0]
    if chosen not in usable:
        raise BackendError(f"SUBGD_ISA={chosen} cannot run here. Unset it, or use one of {usable}.")
    return chosen


def thread_count() -> int:
    return get_num_threads() if _cpu.THREADED else 1


class CpuPlan:
    def __init__(self, isa: str, basis: Tiles, weights: Tensor, slots: Sequence[Slot]) -> None:
        self._rank = basis.rank
        unit = unit_of(basis.values.dtype)
        self._native = _cpu.Plan(isa, basis.values, basis.scales, unit, weights.tolist(), slots)

    def project(self, tensors: Tensors) -> Tensor:
        projection = torch.empty(self._rank, dtype=torch.float32, device="cpu")
        self._native.project(tensors, projection, get_num_threads())
        return projection

    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        self._native.back_project(steps, params, residuals, get_num_threads())

    def subgd_step(
        self, params: list[Tensor], residuals: Tensors, groups: list[SubGDGroup]
    ) -> bool:
        return self._native.subgd_step(params, residuals, groups, get_num_threads())

    def subadam_step(
        self, params: list[Tensor], residuals: Tensors, groups: list[SubAdamGroup]
    ) -> bool:
        return self._native.subadam_step(params, residuals, groups, get_num_threads())

    def fleet_subgd_step(
        self, rates: Tensor, grads: Tensor, theta: Tensor, coefficients: Tensor
    ) -> None:
        self._native.fleet_subgd_step(rates, grads, theta, coefficients, get_num_threads())


class CpuNetworkPlan:
    has_passes = True

    def __init__(self, network: Network, isa: str | None = None) -> None:
        self._network, self._isa = network, isa or instruction_set()
        layers = flat_layers(network.layers)
        self._native = _cpu.NetworkPlan(self._isa, layers, network.size, network.frozen)

    def check_loss(self, loss: Loss) -> None:
        """The CPU kernels have every loss."""

    def fleet_forward(self, theta: Tensor, inputs: Tensor, keys: Tensor | None) -> Tensor:
        outputs = theta.new_empty((len(inputs), *self._network.output_shape(*inputs.shape[1:3])))
        self._native.fleet_forward(theta, [inputs], [outputs], keys, get_num_threads())
        return outputs

    def fleet_backward(
        self, theta: Tensor, inputs: Tensor, deltas: Tensor, keys: Tensor | None
    ) -> Tensor:
        grads = torch.empty_like(theta)
        self._native.fleet_backward(theta, [inputs], [deltas], keys, grads, get_num_threads())
        return grads

    def fleet_loss(
        self, loss: Loss, theta: Tensor, inputs: Tensor, targets: Tensor, keys: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        losses = theta.new_empty(len(theta))
        grads = None if keys is None else torch.empty_like(theta)
        data = [inputs], [targets]
        self._native.fleet_loss(vars(loss), theta, *data, keys, losses, grads, get_num_threads())
        return losses, grads

    def fleet_hessian_products(
        self, loss: Loss, theta: Tensor, inputs: Tensor, targets: Tensor, vectors: Tensor
    ) -> Tensor | None:
        operands = vars(loss), theta, [inputs], [targets], vectors, (out := torch.empty_like(theta))
        return out if self._native.fleet_hessian_products(*operands, get_num_threads()) else None

    def fleet_indexed_outputs(
        self, base: Tensor, directions: Tensor, z: Tensor, inputs: Tensor, output_indices: Tensor
    ) -> Tensor:
        operands = base, directions, z, inputs, output_indices
        outputs = z.new_empty(output_indices.shape)
        self._native.fleet_indexed_outputs(operands, outputs, get_num_threads())
        return outputs

    def fleet_jacobians(
        self, base: Tensor, directions: Tensor, z: Tensor, inputs: Tensor, output_indices: Tensor
    ) -> Tensor:
        operands = base, directions, z, inputs, output_indices
        J = z.new_empty((*output_indices.shape, z.shape[-1]))
        self._native.fleet_jacobians(operands, J, get_num_threads())
        return J

    def fleet_gauss_newton(
        self, job: GaussNewtonJob, report: Callable[[int], object]
    ) -> tuple[Tensor, Tensor]:
        measures = job.z.new_empty((2, len(job.z)))
        counts = job.z.new_empty((3, len(job.z)), dtype=torch.int64)
        fields = job._asdict() | {"measures": measures, "counts": counts}
        self._native.fleet_gauss_newton(fields, report, get_num_threads())
        return measures, counts

    def fleet_descent(
        self, job: Job, subspace: CpuPlan | None, report: Callable[[int], object]
    ) -> Results:
        basis, rank = (None, 0) if subspace is None else (subspace._native, subspace._rank)
        results = Results.empty(job.base, len(job.rates), rank, job.schedule)
        self._native.fleet_descent(basis, job_fields(job, results), report, get_num_threads())
        return results

    def working_bytes(self, samples: int, steps: int) -> tuple[int, int]:
        # A chunk is two vectors of sequences, or 64 rows: see csrc/cpu/evaluator.cpp.
        lanes, recurrent = {"avx512": 16, "avx2": 8}.get(self._isa, 4), self._network.recurrent
        rows = min(samples, 2 * lanes) if recurrent else min(samples * steps, 64)
        slots = steps + 16 if recurrent else 2  # the kept values, and the deltas
        return 4 * -(-rows // lanes) * lanes * slots * kept_features(self._network), thread_count()

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuNetworkPlan, (self._network,)


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self._isa = instruction_set()

    def plan(self, basis: Tiles, weights: Tensor, slots: Sequence[Slot]) -> CpuPlan:
        return CpuPlan(self._isa, basis, weights, slots)

    def network(self, network: Network) -> CpuNetworkPlan:
        return CpuNetworkPlan(network, self._isa)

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
        threads = get_num_threads()
        _cpu.fleet_adam_step(
            self._isa, rates, grads, theta, mean, square, int(count), beta1, beta2, eps, threads
        )

    fleet_svd = staticmethod(ops.fleet_svd)

    def fleet_spectra(self, J: Tensor) -> Spectra:
        if (k := min(J.shape[1:])) > LARGEST_SMALL_SYSTEM:
            _, s, vectors = ops.fleet_spectra(J.double())
            return Spectra(J.contiguous(), s, vectors.contiguous())
        s = J.new_empty((len(J), k), dtype=torch.float64)
        spectra = Spectra(J.contiguous(), s, s.new_empty((len(J), k, k)))
        _cpu.fleet_spectra(self._isa, spectra, get_num_threads())
        return spectra

    def fleet_ridge(
        self, spectra: Spectra, y: Tensor, center: Tensor, ridges: Tensor
    ) -> tuple[Tensor, Tensor]:
        y, center, ridges = y.contiguous(), center.contiguous(), ridges.contiguous()
        x, Jx = torch.empty_like(center), torch.empty_like(y)
        _cpu.fleet_ridge(self._isa, spectra, y, center, ridges, x, Jx, get_num_threads())
        return x, Jx

    def fleet_evidence(
        self, spectra: Spectra, y: Tensor, center: Tensor, variances: Tensor
    ) -> Tensor:
        y, center, variances = y.contiguous(), center.contiguous(), variances.contiguous()
        logs = y.new_empty((len(y), len(variances)))
        _cpu.fleet_evidence(self._isa, spectra, y, center, variances, logs, get_num_threads())
        return logs

    def thin_product(self, X: Tensor, B: Tensor) -> Tensor:
        product = X.new_empty((len(X), B.shape[-1]), dtype=torch.float64)
        _cpu.thin_product(self._isa, X.contiguous(), B.contiguous(), product, get_num_threads())
        return product

    def factored_project(self, left: Tensor, right: Tensor, G: Tensor) -> Tensor:
        return factored_blas.factored_project(left, right, G)

    def factored_back_project(
        self, left: Tensor, right: Tensor, amounts: Tensor, W: Tensor, residual: Tensor | None
    ) -> None:
        factored_blas.factored_back_project(left, right, amounts, W, residual)

    def gram(self, block: Differences, sums: Tensor) -> None:
        _cpu.gram(self._isa, _by_rows(block.values), block.base, sums, get_num_threads())

    def combine(self, block: Differences, mixing: Tensor) -> tuple[Tensor, Tensor]:
        values, mixing = _by_rows(block.values), mixing.contiguous()
        rows = allocate((values.shape[1], mixing.shape[1]), torch.float32)
        mean = rows.new_empty(len(rows))
        _cpu.combine(self._isa, values, block.base, mixing, rows, mean, get_num_threads())
        return rows, mean

    def sketch(self, block: Differences, Q: Tensor) -> tuple[Tensor, Tensor]:
        values, Q = _by_rows(block.values), Q.float().contiguous()
        product, squares = torch.empty_like(Q), Q.new_empty(len(Q))
        _cpu.sketch(self._isa, values, block.base, Q, product, squares, get_num_threads())
        return product, squares

    def fold(self, rows: Tensor, rotation: Tensor, block: Differences, total: Tensor) -> Tensor:
        values, U = _by_rows(block.values), rotation.float().contiguous()
        cross = total.new_empty((U.shape[1] + len(values), len(values)))
        _cpu.fold(self._isa, rows, U, values, block.base, total, cross, get_num_threads())
        return cross


def _by_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
