"""Everything that is known about a subspace beside its basis."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from .held_out import HeldOut, cross_validate
from .layout import Layout, digest_blocks
from .spectrum import Growth, effective_rank
from .weights import direction_weights

# `identity` digests at most so many runs of so many rows. Saved optimizer state fixes both.
_SAMPLES, _SAMPLE_ROWS = 64, 64


@dataclass(frozen=True, eq=False)
class Contents:
    layout: Layout
    base_digests: tuple[str, ...]  # of each tensor of the base model
    spectrum: Tensor  # float64, descending: all known eigenvalues of C, dropped directions too
    trace: float
    task_count: int
    weighting: str
    scaling: str
    method: str = "exact"
    method_reason: str = ""
    growth: Growth = ()
    error_bound: float | None = None
    # The exact method keeps `gram` to cross-validate on demand. A file keeps only the result.
    recorded_held_out: HeldOut | None = None
    gram: Tensor | None = None
    rows_per_task: int = 1  # above 1 if the differences were increments, which `task_count` counts
    # Then C has only its blocks on the diagonal, and `spectrum` has the kept directions first.
    per_tensor: bool = False
    compression_loss: float | None = None

    @cached_property
    def held_out(self) -> HeldOut | None:
        if self.rows_per_task > 1:  # a task's other increments would give it away
            return None
        return self.recorded_held_out if self.gram is None else cross_validate(self.gram)

    @property
    def effective_rank(self) -> float:
        return effective_rank(self.spectrum, self.trace, min(self.task_count, self.layout.size))

    @property
    def base_fingerprint(self) -> str:
        return hashlib.sha256("".join(self.base_digests).encode()).hexdigest()[:16]

    def weights(self, rank: int) -> Tensor:
        settings = self.trace, self.layout.size, self.weighting, self.scaling
        return direction_weights(self.spectrum[:rank], *settings).float()

    def sampled_rows(self) -> list[tuple[int, int]]:
        """The ranges of rows that `identity` digests. They tell signs and rotations apart."""
        size = self.layout.size
        starts = range(0, size, _SAMPLE_ROWS * -(-size // (_SAMPLES * _SAMPLE_ROWS)))
        return [(start, min(start + _SAMPLE_ROWS, size)) for start in starts]

    def identity(self, rank: int, dtype: torch.dtype, sampled: Iterable[Tensor]) -> str:
        """Computes `Subspace.identity`. Saved optimizer state holds it, so it must never change."""
        parts = (
            self.layout.names,
            self.layout.shapes,
            self.base_digests,
            self.weighting,
            self.scaling,
        )
        text = json.dumps([*parts, rank, str(dtype), digest_blocks([self.spectrum, *sampled])])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def captured_energy(self, rank: int) -> float:
        return float(self.spectrum[:rank].sum()) / self.trace

    def truncated(self, rank: int, fewer: int) -> "Contents":
        """The contents for `fewer` directions. They hold less, so a sketch's error bound grows."""
        if not (bound := self.error_bound) or fewer == rank:
            return self
        missed = bound * self.captured_energy(rank)
        bound = missed / (missed + (1 - bound) * self.captured_energy(fewer))
        return replace(self, error_bound=bound)

    def keeping(self, kept: Tensor) -> "Contents":
        """For a per-tensor subspace with only those of its directions."""
        own, dropped = self.spectrum.tensor_split([len(kept)])
        dropped = torch.cat([own[~kept], dropped]).sort(descending=True).values
        return replace(self, spectrum=torch.cat([own[kept], dropped]))

    def energy_by_tensor(self, blocks: Iterable[Tensor]) -> dict[str, float]:
        """Each tensor's fraction of Σₖ λₖ ‖Vₖ‖², from successive blocks of the rows of V."""
        ends = list(accumulate(self.layout.sizes))
        energies, done = [0.0] * len(ends), 0
        for V in blocks:
            by_row = V**2 @ (self.spectrum[: V.shape[1]] / self.trace).to(V)
            while len(by_row):
                index = bisect_right(ends, done)
                own, by_row = by_row[: ends[index] - done], by_row[ends[index] - done :]
                energies[index] += float(own.sum())
                done += len(own)
        return self.fractions(energies)

    def fractions(self, energies: list[float]) -> dict[str, float]:
        total = sum(energies) or 1
        return {name: e / total for name, e in zip(self.layout.names, energies, strict=True)}
