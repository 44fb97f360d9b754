"""A basis is a linear map V from r coefficients to n weights. These are its kinds."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from ..backends import cpu
from ..backends.basis import Tiles
from ..backends.interface import Slot
from .layout import Layout, digest_blocks


class Basis(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> int: ...

    def project(self, g: Tensor) -> Tensor:
        """Vᵀg for each row: [B, n] to [B, r]."""

    def expand(self, c: Tensor) -> Tensor:
        """V c for each row: [B, r] to [B, n]."""

    def stored_form(self) -> dict[str, Any]:
        """What a file of coefficients keeps, to know this basis again."""


@dataclass(frozen=True, eq=False)
class TiledBasis:
    """A subspace's V, as the kernels read it."""

    tiles: Tiles

    @property
    def size(self) -> int:
        return self.tiles.size

    @property
    def rank(self) -> int:
        return self.tiles.rank

    def project(self, g: Tensor) -> Tensor:
        parts = (g[:, a:b] @ self.tiles.rows(a, b).to(g) for a, b in self.tiles.blocks())
        return sum(parts, g.new_zeros((len(g), self.rank)))

    def expand(self, c: Tensor) -> Tensor:
        """On the CPU a row at a time, since BLAS would round by the number of rows."""
        deltas = c.new_zeros((len(c), self.size))
        if c.is_cpu and c.dtype == torch.float32 and not cpu.UNAVAILABLE:
            slots = [Slot("theta", (self.size,))]
            plan = cpu.CpuBackend().plan(self.tiles, torch.ones(self.rank, device="cpu"), slots)
            for row, delta in zip(c.contiguous()[:, None], deltas, strict=True):
                plan.back_project(row, [delta], [None])
            return deltas
        for start, stop in self.tiles.blocks():
            V, most = self.tiles.rows(start, stop).to(c), 1 if c.is_cpu else max(len(c), 1)
            for rows, some in zip(c.split(most), deltas.split(most), strict=True):
                torch.mm(rows, V.T, out=some[:, start:stop])
        return deltas

    def stored_form(self) -> dict[str, Any]:
        return {
            "size": self.size,
            "rank": self.rank,
            "storage": str(self.tiles.values.dtype).removeprefix("torch."),
            "basis_digest": digest_blocks(self.tiles.rows(*rows) for rows in self.tiles.blocks()),
        }


@dataclass(frozen=True, eq=False)
class MatrixBasis:
    """Any V [n, r], which autograd can follow."""

    V: Tensor

    @property
    def size(self) -> int:
        return self.V.shape[0]

    @property
    def rank(self) -> int:
        return self.V.shape[1]

    def project(self, g: Tensor) -> Tensor:
        return g @ self.V

    def expand(self, c: Tensor) -> Tensor:
        return c @ self.V.T

    def stored_form(self) -> dict[str, Any]:
        return {"size": self.size, "rank": self.rank, "basis_digest": digest_blocks([self.V])}


@dataclass(frozen=True)
class Coordinates:
    """Each coefficient is one weight: of a head, or of the whole model."""

    size: int
    spans: tuple[tuple[int, int], ...]  # the ranges of those weights

    @classmethod
    def of(cls, layout: Layout, names: Collection[str] | None = None) -> "Coordinates":
        """Those of the named tensors, in the order of `names`. None is all."""
        if names is None:
            return cls(layout.size, ((0, layout.size),))
        ends = dict(zip(layout.names, accumulate(layout.sizes), strict=True))
        sizes = dict(zip(layout.names, layout.sizes, strict=True))
        return cls(layout.size, tuple((ends[name] - sizes[name], ends[name]) for name in names))

    @property
    def rank(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    def project(self, g: Tensor) -> Tensor:
        return g if self._is_all else torch.cat([g[:, a:b] for a, b in self.spans], dim=1)

    def expand(self, c: Tensor) -> Tensor:
        if self._is_all:
            return c
        deltas, pieces = (
            c.new_zeros((len(c), self.size)),
            c.split([b - a for a, b in self.spans], 1),
        )
        for (start, stop), piece in zip(self.spans, pieces, strict=True):
            deltas[:, start:stop] = piece
        return deltas

    def stored_form(self) -> dict[str, Any]:
        return {"size": self.size, "spans": [list(span) for span in self.spans]}

    @property
    def _is_all(self) -> bool:
        return self.spans == ((0, self.size),)


@dataclass(frozen=True, eq=False)
class JoinedBasis:
    """The columns of a head's coordinates, and then those of a subspace."""

    head: Coordinates
    subspace: TiledBasis

    @property
    def size(self) -> int:
        return self.head.size

    @property
    def rank(self) -> int:
        return self.head.rank + self.subspace.rank

    def project(self, g: Tensor) -> Tensor:
        return torch.cat([self.head.project(g), self.subspace.project(g)], dim=1)

    def expand(self, c: Tensor) -> Tensor:
        first, second = c.tensor_split([self.head.rank], dim=1)
        return self.subspace.expand(second).add_(self.head.expand(first))

    def stored_form(self) -> dict[str, Any]:
        return {**self.head.stored_form(), **self.subspace.stored_form()}


def subspace_in(basis: Basis) -> TiledBasis | None:
    if isinstance(basis, JoinedBasis):
        return basis.subspace
    return basis if isinstance(basis, TiledBasis) else None
