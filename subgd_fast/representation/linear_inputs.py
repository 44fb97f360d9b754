"""The inputs X of a linear body: products with them, and a basis in which they are white."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .ragged import Ragged

# Tasks of at least this many values are read where they lie: a copy would cost ten passes.
_LARGE_TASK = 1 << 15
_BLOCK_ROWS = 128

_GLIMPSE_ROWS = 256
_ROWS_PER_INPUT = 20  # that estimate the covariance well enough to precondition
_CHEAP_TO_WHITEN = 128  # inputs


class Whitening(NamedTuple):
    """X · diag(scales) · rotation has uncorrelated columns of these variances."""

    scales: Tensor  # [d]
    rotation: Tensor | None  # [d, d]; None is the identity
    variances: Tensor  # [d]

    def gradient_into(self, G: Tensor) -> Tensor:
        G = self.scales[:, None] * G
        return G if self.rotation is None else self.rotation.T @ G

    def weights_from(self, B: Tensor) -> Tensor:
        return self.scales[:, None] * (B if self.rotation is None else self.rotation @ B)

    def squared_lengths(self) -> Tensor:
        """Of the basis vectors, which is what weight decay charges for them."""
        return self.scales**2 if self.rotation is None else self.scales**2 @ self.rotation**2


class LinearInputs:
    def __init__(self, inputs: Sequence[Tensor], ragged: Ragged) -> None:
        self.ragged, self.width, self.dtype = ragged, inputs[0].shape[1], inputs[0].dtype
        self._tasks, self._flat = inputs, _as_one_view(inputs)
        if self._flat is None and sum(ragged.lengths) * self.width < _LARGE_TASK * len(inputs):
            self._flat = torch.cat(list(inputs))

    def times(self, B: Tensor) -> Tensor:
        """X B, [N, k]."""
        Bt = B.T.to(self.dtype).contiguous()  # BLAS is twice as fast on B's columns
        if self._flat is None:
            return torch.cat([x @ Bt.T for x in self._tasks]).double()
        # And twice as fast again on a batch of blocks that fit the cache.
        products = B.new_empty((len(self._flat), len(Bt)))
        count = len(self._flat) // _BLOCK_ROWS
        end = count * _BLOCK_ROWS
        blocks = self._flat[:end].view(count, _BLOCK_ROWS, self.width)
        products[:end].view(count, _BLOCK_ROWS, len(Bt)).copy_(
            Bt.expand(count, -1, -1).bmm(blocks.mT).mT
        )
        products[end:] = self._flat[end:] @ Bt.T
        return products

    def correlations(self, R: Tensor) -> Tensor:
        """Rₜᵀ Xₜ / nₜ, [T, outputs, d]."""
        R = (R / self.ragged.spread(self.ragged.counts)[:, None]).to(self.dtype)
        if self._flat is not None:
            return self.ragged.per_task(lambda r, x: r.mT @ x, [R, self._flat])
        sums = R.new_empty((len(self._tasks), R.shape[1], self.width))
        for x, r, out in zip(self._tasks, R.T.split(self.ragged.lengths, 1), sums, strict=True):
            torch.mm(r, x, out=out)
        return sums

    def whitening(self, centered: bool, thorough: bool = False) -> Whitening:
        """The covariance costs d / k passes, so it is skipped if a glimpse shows no correlation."""
        cheap = self.width <= _CHEAP_TO_WHITEN
        if not (thorough or cheap):
            rows, scales = self._standardized_rows(_GLIMPSE_ROWS, centered)
            # For two independent samples, the mean of (x · x′)² is ‖correlation matrix‖².
            overlaps = (rows @ rows.T).fill_diagonal_(0).square().sum()
            if overlaps < 1.25 * self.width * len(rows) * (len(rows) - 1):
                return Whitening(scales, None, torch.ones_like(scales))
        rows, scales = self._standardized_rows(max(_ROWS_PER_INPUT * self.width, 4096), centered)
        variances, rotation = torch.linalg.eigh((rows.T @ rows).double() / len(rows))
        if len(rows) < 2 * self.width:  # the small variances are mostly chance
            return Whitening(scales, rotation, variances + 1)
        # Directions in which nothing varies hold only rounding errors. They get no long steps.
        absent = variances <= 30 * torch.finfo(self.dtype).eps * variances[-1]
        return Whitening(scales, rotation, variances.masked_fill(absent, 1.0))

    def _standardized_rows(self, count: int, centered: bool) -> tuple[Tensor, Tensor]:
        tasks = self._tasks[:: max(len(self._tasks) // min(count, 512), 1)]
        each, rows = -(-count // len(tasks)), []
        for x in tasks:
            some = x[:: max(len(x) // (each * (1 + centered)), 1)]
            if centered:  # the difference of two samples has twice the covariance, and no mean
                half = len(some) // 2
                some = (some[:half] - some[half : 2 * half]) / 2**0.5
            rows.append(some[:each])
        joined = torch.cat(rows) if any(map(len, rows)) else torch.zeros_like(tasks[0])
        sizes = joined.square().mean(dim=0).sqrt()
        sizes = torch.where(sizes > 0, sizes, sizes.max().clamp_min(1.0))
        return joined / sizes, 1 / sizes.double()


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
