"""Many small regressions at once: Φ is [B, n, k], Y is [B, n, o], and the heads are [B, o, k]."""

import torch
from torch import Tensor

from ..backends.interface import Backend

# Cholesky solves a problem whose ridge is at least this share of ‖Φ‖², to about five digits.
SAFE_RIDGE = 1e-11

_NEWTON_STEPS = 50


def by_cholesky(Phi: Tensor, Y: Tensor, ridge: Tensor) -> Tensor:
    """Minimizes ‖Y − Φ w‖² + ridge · ‖w‖², through the smaller of ΦᵀΦ and ΦΦᵀ."""
    wide = Phi.shape[1] < Phi.shape[2]
    gram = Phi @ Phi.mT if wide else Phi.mT @ Phi
    gram.diagonal(dim1=1, dim2=2).add_(ridge[:, None])
    factor = torch.linalg.cholesky_ex(gram).L
    if wide:
        return torch.cholesky_solve(Y, factor).mT @ Phi
    return torch.cholesky_solve((Y.mT @ Phi).mT, factor).mT


def by_svd(
    backend: Backend, Phi: Tensor, Y: Tensor, floor: Tensor, ridge: float, radius: float | None
) -> Tensor:
    """As `by_cholesky`, with ‖w‖ ≤ radius for each output. Of several solutions, the shortest.

    `floor` [B, k] is the size of each column's rounding errors. A direction v counts as absent if
    its singular value is below ‖floor ⊙ v‖.
    """
    U, sigma, Vh = backend.fleet_svd(Phi)
    kept = (sigma > torch.linalg.vector_norm(floor[:, None] * Vh, dim=2))[:, None]
    # In the basis V, w = σ · UᵀY / (σ² + ridge + μ), where μ is the constraint's multiplier.
    numerators = sigma[:, None] * (Y.mT @ U) * kept
    denominators = torch.where(kept, sigma[:, None] ** 2 + ridge, 1.0)
    if radius is not None:
        denominators = denominators + _multipliers(numerators, denominators, radius)
    return numerators / denominators @ Vh


def _multipliers(numerators: Tensor, denominators: Tensor, radius: float) -> Tensor:
    """The least μ ≥ 0 with ‖w(μ)‖ ≤ radius.

    1 / ‖w(μ)‖ is concave and nearly linear, so Newton's method on it rises to the root in a few
    steps without passing it.
    """
    mu = torch.zeros_like(numerators[..., :1])
    for _ in range(_NEWTON_STEPS):
        squares = (numerators / (denominators + mu)) ** 2
        norm = squares.sum(dim=-1, keepdim=True).sqrt()
        outside = norm > radius * (1 + 1e-12)
        if not outside.any():
            break
        slope = (squares / (denominators + mu)).sum(dim=-1, keepdim=True)
        mu += torch.where(outside, (norm / radius - 1) * norm**2 / slope, 0.0)
    return mu


def solve(
    backend: Backend, Phi: Tensor, Y: Tensor, floor: Tensor, ridge: float, radius: float | None
) -> Tensor:
    """By the quicker method wherever it is accurate."""
    if radius is not None or not ridge:
        return by_svd(backend, Phi, Y, floor, ridge, radius)
    heads = by_cholesky(Phi, Y, Phi.new_full((len(Phi),), ridge))
    if (unsafe := ridge < SAFE_RIDGE * torch.linalg.matrix_norm(Phi) ** 2).any():
        heads[unsafe] = by_svd(backend, Phi[unsafe], Y[unsafe], floor[unsafe], ridge, None)
    return heads
