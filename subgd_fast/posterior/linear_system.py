"""Least squares under a Gaussian prior, in the smaller of the sample and subspace dimensions."""

import torch
from torch import Tensor

# An eigenvalue of a float64 Gram matrix below this share of the largest is rounding.
_ROUNDING = 1e-14


def times(A: Tensor, x: Tensor) -> Tensor:
    """Each matrix of A with its row of x."""
    return torch.bmm(x.unsqueeze(1), A.mT).squeeze(1)


class LinearSystem:
    """J [B, m, r] = U · diag(√s) · Wᵀ, with k = min(m, r) singular values.

    One decomposition serves every noise level and damping. The prior keeps each system regular,
    also where samples repeat or directions have no effect.
    """

    def __init__(self, J: Tensor) -> None:
        self.J, self._wide = J, J.shape[1] <= J.shape[2]
        s, self._vectors = torch.linalg.eigh(J @ J.mT if self._wide else J.mT @ J)
        self._sound = s > _ROUNDING * s[:, -1:]
        self.s = s * self._sound
        self._inverse_roots = self.s.rsqrt().where(self._sound, 0)
        # diag(√s) · Wᵀ, [B, k, r]
        self._rows = self._vectors.mT @ J if self._wide else self._vectors.mT
        self._rows = self._rows * (self._sound if self._wide else self.s.sqrt())[..., None]

    def coordinates(self, y: Tensor) -> Tensor:
        """Uᵀy, of y [B, m]."""
        if self._wide:
            return times(self._vectors.mT, y)
        return times(self._vectors.mT, times(self.J.mT, y)) * self._inverse_roots

    def step(self, z: Tensor, residuals: Tensor, variance: Tensor, damping: Tensor) -> Tensor:
        """The d that minimizes ‖residuals − J d‖² / variance + ‖z + d‖² + damping · ‖d‖²."""
        precision = 1 + damping[:, None]
        without_data = -z / precision
        left = self.coordinates(residuals) - times(self._rows, without_data)
        return without_data + times(self._rows.mT, left / (self.s + variance[:, None] * precision))

    def left_over(self, y: Tensor, variance: Tensor) -> Tensor:
        """y − J z at the most probable z."""
        z = times(self._rows.mT, self.coordinates(y) / (self.s + variance[:, None]))
        return y - times(self.J, z)

    def log_evidence(self, y: Tensor, counts: Tensor, variances: Tensor) -> Tensor:
        """[B, G]: log N(y; 0, JJᵀ + variance · I) of `counts` entries, less its constant."""
        inside = self.coordinates(y) ** 2
        outside = ((y**2).sum(dim=1) - inside.sum(dim=1)).clamp_min(0)[:, None]
        spreads = self.s.float()[:, None] + variances.float()[:, None]
        others = (counts - self.s.shape[1])[:, None]
        along = (inside.float()[:, None] / spreads).sum(dim=2) + spreads.log_().sum(dim=2)
        return -(along + others * variances.log() + outside / variances) / 2

    def variance_along(self, v: Tensor, variance: Tensor) -> Tensor:
        """[B]: vᵀ Σ v, with Σ the posterior covariance of z."""
        removed = times(self._rows, v) ** 2 / (self.s + variance[:, None])
        return (v**2).sum(dim=1) - removed.sum(dim=1)

    def contraction(self, variance: Tensor) -> Tensor:
        """K [B, k, r], such that the posterior covariance of z is (I − KᵀK)²."""
        kept = (variance[:, None] / (self.s + variance[:, None])).sqrt()
        return ((1 - kept).sqrt() * self._inverse_roots)[..., None] * self._rows


def variances_along(J: Tensor, contraction: Tensor) -> Tensor:
    """[B, m]: the posterior variance of each entry of J z. A sum of squares, so never negative."""
    return (J - (J @ contraction.mT) @ contraction).square_().sum(dim=2)
