"""The inputs X of a linear body: products with them, and a basis in which they are white."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interface import LeastSquaresOps
from ..errors import InputError
from ..tasks.ragged import Ragged

# Tasks of at least this many values are read where they lie: a copy would cost ten passes.
_LARGE_TASK = 1 << 15

_GLIMPSE_ROWS = 256
_ROWS_PER_INPUT = 20  # that estimate the covariance well enough to precondition
_CHEAP_TO_WHITEN = 128  # inputs
_JOINED_ROWS, _PANEL = 1024, 256  # of the covariance's products, so that they work in the cache
_WELL_CONDITIONED = 100  # the mean of the correlations' inverse eigenvalues


class Whitening(NamedTuple):
    """X · diag(scales) · axes has uncorrelated columns of these variances."""

    scales: Tensor  # [d]
    axes: Tensor | None  # [d, d]; None is the identity
    variances: Tensor  # [d]

    def gradient_into(self, G: Tensor) -> Tensor:
        G = self.scales[:, None] * G
        return G if self.axes is None else self.axes.T @ G

    def weights_from(self, B: Tensor) -> Tensor:
        return self.scales[:, None] * (B if self.axes is None else self.axes @ B)

    def squared_lengths(self) -> Tensor:
        """The basis vectors' squared lengths, which is what weight decay charges for them."""
        return self.scales**2 if self.axes is None else self.scales**2 @ self.axes**2


class LinearInputs:
    def __init__(self, inputs: Sequence[Tensor], ragged: Ragged, ops: LeastSquaresOps) -> None:
        self.ragged, self.width, self.dtype = ragged, inputs[0].shape[1], inputs[0].dtype
        self._ops = ops
        self._tasks, self._flat = inputs, _as_one_view(inputs)
        if self._flat is None and sum(ragged.lengths) * self.width < _LARGE_TASK * len(inputs):
            self._flat = torch.cat(list(inputs))

    def times(self, B: Tensor) -> Tensor:
        """X B, [N, k]."""
        B = B.to(self.dtype).contiguous()
        if self._flat is None:
            return torch.cat([self._ops.thin_product(x, B) for x in self._tasks])
        return self._ops.thin_product(self._flat, B)

    def correlations(self, R: Tensor) -> Tensor:
        """Rₜᵀ Xₜ / nₜ, [T, outputs, d]."""
        R = (R / self.ragged.spread(self.ragged.counts)[:, None]).to(self.dtype)
        if self._flat is not None:
            return self.ragged.per_task(lambda r, x: r.mT @ x, [R, self._flat])
        sums = R.new_empty((len(self._tasks), R.shape[1], self.width))
        for x, r, out in zip(self._tasks, R.T.split(self.ragged.lengths, 1), sums, strict=True):
            torch.mm(r, x, out=out)
        return sums

    def whitening(self, centered: bool, decay: float, thorough: bool = False) -> Whitening:
        """The covariance costs d / k passes, so it is skipped if a glimpse shows no correlation."""
        if not thorough and self.width > _CHEAP_TO_WHITEN:
            rows = torch.cat(self._sample(_GLIMPSE_ROWS, centered))
            sizes = _sizes(rows.square().mean(dim=0))
            rows /= sizes
            # For two independent samples, the mean of (x · x′)² is ‖correlation matrix‖².
            overlaps = (rows @ rows.T).fill_diagonal_(0).square().sum()
            if overlaps < 1.25 * self.width * len(rows) * (len(rows) - 1):
                return Whitening(1 / sizes.double(), None, torch.ones_like(sizes).double())

        sample = self._sample(max(_ROWS_PER_INPUT * self.width, 4096), centered)
        moments, count = _lower_moments(sample), sum(map(len, sample))
        scales = 1 / _sizes(moments.diagonal())
        correlations = moments.mul_(scales).mul_(scales[:, None])
        if count >= 2 * self.width and not decay:
            # Any white basis then serves, and this one costs a tenth of the eigenvectors.
            L, failed = torch.linalg.cholesky_ex(correlations)
            identity = torch.eye(len(L), dtype=L.dtype, device=L.device)
            inverse = torch.linalg.solve_triangular(L, identity, upper=False)
            if not failed and inverse.square().sum() < _WELL_CONDITIONED * self.width:
                return Whitening(scales, inverse.T, torch.ones_like(scales))
        variances, axes = torch.linalg.eigh(correlations)
        if count < 2 * self.width:  # the small variances are mostly chance
            return Whitening(scales, axes, variances + 1)
        # Directions in which nothing varies hold only rounding errors. They get no long steps.
        absent = variances <= 30 * torch.finfo(self.dtype).eps * variances[-1]
        return Whitening(scales, axes, variances.masked_fill(absent, 1.0))

    def _sample(self, count: int, centered: bool) -> list[Tensor]:
        """About so many rows, in parts."""
        tasks = self._tasks[:: max(len(self._tasks) // min(count, 512), 1)]
        each, rows = -(-count // len(tasks)), []
        for x in tasks:
            some = x[:: max(len(x) // (each * (1 + centered)), 1)]
            if centered:  # the difference of two samples has twice the covariance, and no mean
                half = len(some) // 2
                some = (some[:half] - some[half : 2 * half]) / 2**0.5
            rows.append(some[:each])
        return rows if any(map(len, rows)) else [torch.zeros_like(tasks[0])]


def _sizes(mean_squares: Tensor) -> Tensor:
    if not mean_squares.isfinite().all():
        raise InputError("The squares of the inputs overflow. Scale them to about 1.")
    sizes = mean_squares.sqrt()
    return sizes.where(sizes > 0, sizes.max().clamp_min(1.0))


def _lower_moments(parts: Sequence[Tensor]) -> Tensor:
    """The mean of x xᵀ over all rows, in float64. Only its lower triangle is complete."""
    width, count = parts[0].shape[1], sum(map(len, parts))
    sums = parts[0].new_zeros((width, width))
    together = max(_JOINED_ROWS * len(parts) // count, 1)
    for first in range(0, len(parts), together):
        rows = torch.cat(list(parts[first : first + together]))
        for start in range(0, width, _PANEL):
            panel = slice(start, start + _PANEL)
            sums[panel, : panel.stop].addmm_(
                rows[:, panel].T, rows[:, : panel.stop], alpha=1 / count
            )
    return sums.double()


def _as_one_view(inputs: Sequence[Tensor]) -> Tensor | None:
    """[N, d], if the tasks follow each other in one tensor, as those of zip(X, Y) do."""
    first, rows = inputs[0], 0
    storage, start = first.untyped_storage().data_ptr(), first.storage_offset()
    for x in inputs:
        follows = x.storage_offset() == start + rows * first.shape[1]
        if not (follows and x.is_contiguous() and x.untyped_storage().data_ptr() == storage):
            return None
        rows += x.shape[0]
    return first.as_strided((rows, first.shape[1]), (first.shape[1], 1))
