"""A dense V, as the kernels read it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..backends import cpu
from ..backends.basis import Tiles, storage_name
from ..backends.interface import Backend, Plan, Slot
from ..precision import exactly
from .layout import digest_blocks
from .room import empty_basis


@dataclass(frozen=True, eq=False)
class TiledBasis:
    form: ClassVar[str] = "dense"

    tiles: Tiles
    mean_delta: Tensor  # float32 [n], on the CPU

    @property
    def size(self) -> int:
        return self.tiles.size

    @property
    def rank(self) -> int:
        return self.tiles.rank

    @property
    def dtype(self) -> torch.dtype:
        return self.tiles.values.dtype

    @property
    def device(self) -> torch.device:
        return self.tiles.values.device

    @property
    def nbytes(self) -> int:
        return self.tiles.nbytes

    @property
    def squared_lengths(self) -> Tensor:
        """All 1: as one tensor's block, this holds the whole of each of its directions."""
        return torch.ones(self.rank, dtype=torch.float64, device="cpu")

    def project(self, g: Tensor) -> Tensor:
        parts = (g[:, a:b] @ self.tiles.rows(a, b).to(g) for a, b in self.tiles.blocks())
        return sum(parts, g.new_zeros((len(g), self.rank)))

    def expand(self, c: Tensor) -> Tensor:
        """On the CPU a row at a time, since BLAS would round by the number of rows."""
        deltas = c.new_zeros((len(c), self.size))
        if c.is_cpu and c.dtype == torch.float32 and not cpu.UNAVAILABLE:
            slots = [Slot("theta", (self.size,))]
            plan = self.plan(cpu.CpuBackend(), torch.ones(self.rank, device="cpu"), slots)
            for row, delta in zip(c.contiguous()[:, None], deltas, strict=True):
                plan.back_project(row, [delta], [None])
            return deltas
        for start, stop in self.tiles.blocks():
            V, most = self.tiles.rows(start, stop).to(c), 1 if c.is_cpu else max(len(c), 1)
            for rows, some in zip(c.split(most), deltas.split(most), strict=True):
                torch.mm(rows, V.T, out=some[:, start:stop])
        return deltas

    def dense(self) -> Tensor:
        V = empty_basis(self.size, self.rank, self.device)
        self.write_dense(V)
        return V

    def tiled(self) -> "TiledBasis":
        return self

    def write_dense(self, out: Tensor) -> None:
        self.tiles.write_dense(out)

    def mean(self) -> Tensor:
        return self.mean_delta.clone()

    def mean_coefficients(self, eigenvalues: Tensor) -> Tensor:
        """Vᵀ times the mean difference."""
        with exactly(self.device):
            return self.project(self.mean_delta[None].to(self.device))[0]

    def of_mean(self) -> "TiledBasis":
        """With the mean difference as its one direction."""
        return replace(self, tiles=Tiles.from_dense(self.mean_delta[:, None].to(self.device)))

    def contents(self) -> Iterator[Tensor]:
        return (self.tiles.rows(*rows) for rows in self.tiles.blocks())

    def truncate(self, rank: int) -> "TiledBasis":
        return replace(self, tiles=self.tiles.truncate(rank))

    def cast(self, dtype: torch.dtype) -> "TiledBasis":
        return replace(self, tiles=self.tiles.cast(dtype))

    def to(self, device: torch.device) -> "TiledBasis":
        return replace(self, tiles=self.tiles.to(device))

    def part(self, entries: range) -> "TiledBasis":
        sizes = entries.start, len(entries), self.size - entries.stop
        return self.arranged(sizes, [1], [len(entries)])

    def arranged(
        self, old_sizes: Sequence[int], order: Sequence[int | None], sizes: Sequence[int]
    ) -> "TiledBasis":
        """For tensors of these `sizes`, each one of the old tensors, or None for rows of zeros."""
        if list(order) == list(range(len(old_sizes))):
            return self

        def in_order(whole: Tensor) -> Tensor:
            old, zeros = whole.split(list(old_sizes)), whole.new_zeros((1, *whole.shape[1:]))
            pairs = zip(order, sizes, strict=True)
            return torch.cat(
                [zeros.expand(n, *zeros.shape[1:]) if i is None else old[i] for i, n in pairs]
            )

        # int8 would have to be rounded again, since its scales span neighbouring tensors.
        dtype = torch.float32 if self.dtype == torch.int8 or None in order else self.dtype
        return TiledBasis(
            Tiles.from_dense(in_order(self.dense()), dtype), in_order(self.mean_delta)
        )

    def stored_form(self) -> dict[str, Any]:
        return {
            "size": self.size,
            "rank": self.rank,
            "storage": storage_name(self.dtype),
            "basis_digest": digest_blocks(self.contents()),
        }

    def plan(self, backend: Backend, weights: Tensor, slots: Sequence[Slot]) -> Plan:
        return backend.plan(self.tiles, weights, slots)
