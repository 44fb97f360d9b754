"""A basis is a linear map V from r coefficients to n weights. These are its kinds."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from ..backends.self_checks import Check, FactoredSteps
from .blocks import BlockBasis
from .layout import Layout, digest_blocks
from .terms import Change
from .tiled import TiledBasis

SubspaceBasis = TiledBasis | BlockBasis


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
        """The weights of the named tensors, in the order of `names`. None is all tensors."""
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
        deltas = c.new_zeros((len(c), self.size))
        pieces = c.split([b - a for a, b in self.spans], 1)
        for (start, stop), piece in zip(self.spans, pieces, strict=True):
            deltas[:, start:stop] = piece
        return deltas

    def names(self, layout: Layout) -> list[str]:
        """The names of the covered tensors, less empty ones, in the order of the coefficients."""
        ends = list(accumulate(layout.sizes))
        runs = (range(bisect_right(ends, a), bisect_right(ends, b)) for a, b in self.spans)
        return [layout.names[index] for run in runs for index in run if layout.sizes[index]]

    def stored_form(self) -> dict[str, Any]:
        return {"size": self.size, "spans": [list(span) for span in self.spans]}

    @property
    def _is_all(self) -> bool:
        return self.spans == ((0, self.size),)


@dataclass(frozen=True, eq=False)
class JoinedBasis:
    """The columns of a head's coordinates, and then those of a subspace."""

    head: Coordinates
    subspace: SubspaceBasis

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


def subspace_in(basis: Basis) -> SubspaceBasis | None:
    if isinstance(basis, JoinedBasis):
        return basis.subspace
    return basis if isinstance(basis, SubspaceBasis) else None


def coordinates_in(basis: Basis) -> Coordinates | None:
    if isinstance(basis, JoinedBasis):
        return basis.head
    return basis if isinstance(basis, Coordinates) else None


def changes_of(basis: Basis, layout: Layout, c: Tensor) -> Iterator[tuple[str, Change, int]]:
    """What the rows of c add to the tensors that they move, in factors where the basis has them.

    With each comes the first column of c that it depends on. A tensor that lies both among the
    coordinates and in the subspace comes twice.
    """
    if head := coordinates_in(basis):
        names, size_of = head.names(layout), dict(zip(layout.names, layout.sizes, strict=True))
        pieces = c[:, : head.rank].split(sizes := [size_of[name] for name in names], dim=1)
        yield from zip(names, map(Change, pieces), accumulate(sizes, initial=0), strict=False)
    if subspace := subspace_in(basis):
        own = c[:, (first := c.shape[1] - subspace.rank) :]
        if isinstance(subspace, BlockBasis):
            changes = subspace.changes(own)
        else:
            changes = map(Change, subspace.expand(own).split(layout.sizes, dim=1))
        pairs = zip(layout.names, changes, strict=True)
        yield from ((name, change, first) for name, change in pairs if change)


def kernel_check(form: str, dtype: torch.dtype, dense: Callable[[torch.dtype], Check]) -> Check:
    """What a GPU's kernels must pass before they step in a subspace of this form."""
    return FactoredSteps(dtype) if form == "factored" else dense(dtype)
