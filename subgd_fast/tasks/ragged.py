"""Products of each task's rows with its own matrix, for tasks of any lengths."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .buckets import group_by, length_band, padded_rows


class _Bucket(NamedTuple):
    """Tasks whose lengths are within a factor of two, padded to the longest."""

    tasks: Tensor  # [B]
    rows: Tensor  # [B, m]
    real: Tensor  # [B, m]: False for padding


class Ragged:
    """Describes flat tensors [N, ...] that hold T tasks' rows one after another."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.counts = torch.tensor(self.lengths, device=device)
        self.starts = self.counts.cumsum(0) - self.counts
        self.even = min(lengths) == max(lengths)
        self._buckets: list[_Bucket] = []
        if self.even:  # a view will do
            return
        for alike in group_by(lambda t: length_band(lengths[t]), range(len(lengths))):
            tasks = torch.tensor(alike, device=device)
            places, real = (part.to(device) for part in padded_rows([lengths[t] for t in alike]))
            self._buckets.append(_Bucket(tasks, self.starts[tasks, None] + places * real, real))
        self._task_order = torch.cat([b.tasks for b in self._buckets]).argsort()
        # Padding sorts last, behind the N real rows.
        rows = [b.rows.masked_fill(~b.real, sum(lengths)).flatten() for b in self._buckets]
        self._row_order = torch.cat(rows).argsort()[: sum(lengths)]

    def __len__(self) -> int:
        return len(self.lengths)

    def per_task(
        self, function: Callable[..., Tensor], flat: Sequence[Tensor], each: Sequence[Tensor] = ()
    ) -> Tensor:
        """[T, ...] from function(*padded, *each), a bucket at a time.

        The tensors [N, c] of `flat` reach it as [B, m, c], padded with zeros, and those [T, ...]
        of `each` as [B, ...].
        """
        if self.even:
            return function(*(part.unflatten(0, (len(self), -1)) for part in flat), *each)
        return torch.cat(self._in_buckets(function, flat, each))[self._task_order]

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[N, a] and [T, b, a] to [N, b]: each row times its task's matrix, transposed."""
        if self.even:
            return (matrices @ rows.unflatten(0, (len(self), -1)).mT).mT.flatten(0, 1)
        padded = self._in_buckets(lambda x, w: (x @ w.mT).flatten(0, 1), [rows], [matrices])
        return torch.cat(padded).index_select(0, self._row_order)

    def spread(self, each: Tensor) -> Tensor:
        """[T, ...] to [N, ...]: each row gets its task's entry."""
        if self.even:
            return each[:, None].expand(-1, self.lengths[0], *each.shape[1:]).flatten(0, 1)
        return each.repeat_interleave(self.counts, dim=0, output_size=sum(self.lengths))

    def means(self, rows: Tensor) -> Tensor:
        """[N, c] to [T, c]."""
        return self.per_task(lambda x: x.sum(dim=1), [rows]) / self.counts[:, None]

    def centered(self, rows: Tensor) -> Tensor:
        return rows - self.spread(self.means(rows))

    def mean(self, rows: Tensor) -> Tensor:
        """Of all entries, with each task counting the same whatever its length."""
        return rows.mean() if self.even else self.means(rows).mean()

    def _in_buckets(
        self, function: Callable[..., Tensor], flat: Sequence[Tensor], each: Sequence[Tensor]
    ) -> list[Tensor]:
        def padded(part: Tensor, bucket: _Bucket) -> Tensor:
            rows = part.index_select(0, bucket.rows.flatten()).unflatten(0, bucket.rows.shape)
            return rows * bucket.real[..., None]

        return [
            function(*(padded(part, b) for part in flat), *(part[b.tasks] for part in each))
            for b in self._buckets
        ]
