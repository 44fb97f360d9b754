"""Least squares under a Gaussian prior, in the smaller of the sample and subspace dimensions."""

import copy

import torch
from torch import Tensor

from ..backends.interface import LeastSquaresOps
from ..reference.spectra import Spectra


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Of each row with its own."""
    return torch.linalg.vecdot(a, b)


class LinearSystem:
    """Each task's residuals [B, m] at z, which a step d changes by −J d. Both are whitened.

    J [B, m, r] = U · diag(√s) · Wᵀ, with k = min(m, r) singular values. One decomposition serves
    every noise level and damping. The prior keeps each system regular, also where samples repeat
    or directions have no effect.
    """

    def __init__(self, ops: LeastSquaresOps, J: Tensor, residuals: Tensor, z: Tensor) -> None:
        self._ops, self._spectra = ops, ops.fleet_spectra(J)
        self.residuals, self.z = residuals, z

    def __getitem__(self, rows: Tensor) -> "LinearSystem":
        some = copy.copy(self)
        some._spectra = Spectra(*(part.index_select(0, rows) for part in self._spectra))
        some.residuals, some.z = self.residuals.index_select(0, rows), self.z.index_select(0, rows)
        return some

    @property
    def s(self) -> Tensor:
        """[B, k], and NaN where J is not finite."""
        return self._spectra.s

    def step(
        self, variance: Tensor, damping: Tensor | None = None, bend: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The d that minimizes ‖residuals − bend − J d‖² / variance + ‖z + d‖² + damping · ‖d‖²,
        and J d."""
        y, center = self.residuals if bend is None else self.residuals - bend, -self.z
        if damping is not None:
            center, variance = center / (1 + damping[:, None]), variance * (1 + damping)
        return self._ops.fleet_ridge(self._spectra, y, center, variance)

    def left_over(self, variance: Tensor) -> Tensor:
        """The residuals at the most probable z."""
        return self.residuals - self.step(variance)[1]

    def log_evidence(self, counts: Tensor, variances: Tensor) -> Tensor:
        """[B, G]: the log probability of `counts` observations, less its constant."""
        evidence = self._ops.fleet_evidence(self._spectra, self.residuals, -self.z, variances)
        return evidence.addr_(counts.double(), variances.log(), alpha=-0.5)

    def variance_along(self, v: Tensor, variance: Tensor) -> Tensor:
        """[B]: vᵀ Σ v, with Σ the posterior covariance of z."""
        nothing = torch.zeros_like(self.residuals)
        return dot(v, self._ops.fleet_ridge(self._spectra, nothing, v, variance)[0])

    def contraction(self, variance: Tensor) -> Tensor:
        """K [B, k, r], such that the posterior covariance of z is (I − KᵀK)²."""
        J, s, rows = self._spectra
        if J.shape[1] <= J.shape[2]:  # from Uᵀ to Wᵀ
            rows = (rows @ J.double()) * s.rsqrt().where(s > 0, 0)[..., None]
        kept = (variance[:, None] / (s + variance[:, None])).sqrt()
        return (1 - kept).sqrt()[..., None] * rows

    def leverages(self, variance: Tensor) -> Tensor:
        """[B, m]: the share of each observation that the fit follows."""
        J = self._spectra.J.double()
        return variances_along(J, self.contraction(variance)) / variance[:, None]


def variances_along(J: Tensor, contraction: Tensor) -> Tensor:
    """[B, m]: the posterior variance of each entry of J z. A sum of squares, so never negative."""
    return (J - (J @ contraction.mT) @ contraction).square_().sum(dim=2)
