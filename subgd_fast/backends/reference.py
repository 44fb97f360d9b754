"""Runs reference/ops.py on real tensors, on any device. It holds the basis in float32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..precision import exactly
from ..reference import ops
from ..reference.networks import Network
from ..reference.spectra import Spectra
from .basis import Tiles
from .checks import (
    check_factored_source,
    check_factored_target,
    check_sources,
    check_targets,
)
from .interface import HALF_TYPES, Backend, Differences, LeastSquaresOps, Slot, Tensors
from .networks import NetworkPlan, Unsupported
from .split_step import SplitStep


def _add(change: Tensor, param: Tensor, residual: Tensor | None) -> None:
    """Adds a flat float32 change. What a 16-bit parameter cannot take stays in its residual."""
    if param.dtype in HALF_TYPES:
        assert residual is not None
        before, change = param.float().reshape(-1), change + residual
        param.copy_((before + change).view(param.shape))
        residual.copy_(change - (param.float().reshape(-1) - before))
    else:
        param.add_(change.view(param.shape))


class ReferencePlan(SplitStep):
    def __init__(self, basis: Tiles, weights: Tensor, slots: Sequence[Slot]) -> None:
        # With each direction contiguous, BLAS is about twice as fast.
        self._V = basis.dense().T.contiguous().T
        self.weights = weights.to(self._V)
        self._slots = slots
        self._sizes = [math.prod(slot.shape) for slot in slots]

    @torch.no_grad()
    def project(self, tensors: Tensors) -> Tensor:
        check_sources(self._slots, tensors, self._V.device, "The gradient of")
        pieces = [
            self._V.new_zeros(size) if tensor is None else tensor.reshape(-1).float()
            for tensor, size in zip(tensors, self._sizes, strict=True)
        ]
        # In parts, because BLAS may add all n terms into one float32, one after the other.
        rows = max(1024, len(self._V) // 64)
        parts = zip(self._V.split(rows), torch.cat(pieces).split(rows), strict=True)
        with exactly(self._V.device):
            return torch.stack([ops.project(V, g) for V, g in parts]).sum(dim=0)

    @torch.no_grad()
    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        check_targets(self._slots, params, residuals, self._V.device)
        blocks = self._V.split(self._sizes)
        for slot, V, param, residual in zip(self._slots, blocks, params, residuals, strict=True):
            if param is None:
                continue
            with exactly(V.device):
                change = ops.back_project(V, steps[slot.group])
            _add(change, param, residual)

    def fleet_subgd_step(
        self, rates: Tensor, grads: Tensor, theta: Tensor, coefficients: Tensor
    ) -> None:
        grads = grads.where(rates[:, None] != 0, 0)
        with exactly(theta.device):
            changes = ops.fleet_subgd_step(self._V.to(theta), self.weights.to(theta), rates, grads)
        theta += changes[0]
        coefficients += changes[1]


class ReferenceBackend:
    name = "reference"

    def plan(self, basis: Tiles, weights: Tensor, slots: Sequence[Slot]) -> ReferencePlan:
        return ReferencePlan(basis, weights, slots)

    def network(self, network: Network) -> NetworkPlan:
        raise Unsupported("the reference back end has no native kernels")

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
        change, *moments = ops.fleet_adam_step(rates, grads, mean, square, count, beta1, beta2, eps)
        for old, new in zip((theta, mean, square), (theta + change, *moments), strict=True):
            old.copy_(new.where(rates[:, None] != 0, old))

    fleet_svd = staticmethod(ops.fleet_svd)

    @torch.no_grad()
    def factored_project(self, left: Tensor, right: Tensor, G: Tensor) -> Tensor:
        check_factored_source(left, right, G)
        with exactly(G.device):
            return ops.factored_project(left.float(), right.float(), G.float())

    @torch.no_grad()
    def factored_back_project(
        self, left: Tensor, right: Tensor, amounts: Tensor, W: Tensor, residual: Tensor | None
    ) -> None:
        check_factored_target(left, right, amounts, W, residual)
        with exactly(W.device):
            change = ops.factored_back_project(left.float(), right.float(), amounts)
        _add(change.view(-1), W, residual)

    def gram(self, block: Differences, sums: Tensor) -> None:
        sums += ops.gram(block.dense().double())

    def combine(self, block: Differences, mixing: Tensor) -> tuple[Tensor, Tensor]:
        with exactly(mixing.device):
            rows, mean = ops.combine(block.dense().to(mixing.dtype), mixing)
        return rows.float(), mean.float()

    def sketch(self, block: Differences, Q: Tensor) -> tuple[Tensor, Tensor]:
        D = block.dense()
        with exactly(D.device):
            return ops.sketch(D, Q.to(D.dtype))

    def fold(self, rows: Tensor, rotation: Tensor, block: Differences, total: Tensor) -> Tensor:
        S, cross, summed = ops.fold(rows.double(), rotation.double(), block.dense().double())
        rows[: len(S)] = S
        total += summed
        return cross


class TorchLeastSquares:
    """The reference's least-squares ops, on a back end's `fleet_svd`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def fleet_spectra(self, J: Tensor) -> Spectra:
        is_torchs = isinstance(self._backend, ReferenceBackend)
        return ops.fleet_spectra(J.double(), torch.linalg.eigh if is_torchs else self._eigh)

    def _eigh(self, products: Tensor) -> tuple[Tensor, Tensor]:
        _, values, vectors = self._backend.fleet_svd(products)
        return values.flip(-1), vectors.mT.flip(-1)

    fleet_ridge, fleet_evidence = staticmethod(ops.fleet_ridge), staticmethod(ops.fleet_evidence)

    def thin_product(self, X: Tensor, B: Tensor) -> Tensor:
        B = B.T.contiguous().T  # BLAS is twice as fast on B's columns
        with exactly(X.device):
            return ops.thin_product(X, B).double()


def least_squares_ops(backend: Backend) -> LeastSquaresOps:
    """Returns the back end's least-squares ops, or the reference's if it has none, as on a GPU."""
    return backend if isinstance(backend, LeastSquaresOps) else TorchLeastSquares(backend)
