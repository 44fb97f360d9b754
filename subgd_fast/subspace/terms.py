"""One tensor's differences in T tasks, kept as the terms that they are sums of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.basis import allocate
from ..backends.interface import Backend, Differences

# The Gram matrix is summed over pairs of blocks of so many terms, or so many dense values.
GRAM_TERMS, _GRAM_VALUES = 512, 1 << 22

_LARGEST_STORED = {torch.int8: 127, torch.float16: 1}  # of the types whose range is narrow


class Change(NamedTuple):
    """How a tensor, as a matrix [m, k], differs from the base in B tasks: leftᵀ · core · right.

    A `core` [B, p] is a diagonal, and one of [B, p, q] is full. Without factors it is the
    difference itself, [B, m · k].
    """

    core: Tensor
    left: Tensor | None = None  # [p, m]
    right: Tensor | None = None  # [q, k]

    def factors(self, task: int) -> tuple[Tensor, Tensor]:
        """L [p, m] and R [p, k], whose product LᵀR is this task's difference."""
        assert self.left is not None
        assert self.right is not None
        core, right = self.core[task], self.right.to(self.core)
        return self.left.to(core), core[:, None] * right if core.ndim == 1 else core @ right

    def dense(self) -> Tensor:
        """[B, m · k]"""
        if self.left is None or self.right is None:
            return self.core
        out = self.core.new_empty((len(self.core), self.left.shape[1], self.right.shape[1]))
        for task, difference in enumerate(out):
            left, right = self.factors(task)
            difference.addmm_(left.T, right, beta=0)
        return out.flatten(1)


@dataclass(frozen=True, eq=False)
class Terms:
    """Task t's difference is the sum of the terms i with `owners`[i] = t. They are of one kind:

    - of rank one, from LoRA: `values`[i] · `left`[i]ᵀ `right`[i];
    - compressed: `left`ᵀ `values`[i] `right`, where the factors are shared and orthonormal;
    - dense: `values`[i] itself, flat.
    """

    owners: Tensor  # int32 [K], ascending
    values: Tensor  # float32 [K], [K, p, q] or [K, m · k]
    left: Tensor | None = None  # in a storage type
    right: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if part is not None}

    @property
    def size(self) -> int:
        if self.left is None or self.right is None:
            return self.values.shape[1]
        return self.left.shape[1] * self.right.shape[1]

    @property
    def are_rank_one(self) -> bool:
        return self.values.ndim == 1

    def change(self, amounts: Tensor) -> Change:
        """The sum of the terms, each times its entry in a row of `amounts` [B, K]."""
        values = self.values.to(amounts.dtype)
        core = amounts * values if self.are_rank_one else torch.tensordot(amounts, values, 1)
        return Change(core, self.left, self.right)

    def products(self, g: Tensor) -> Tensor:
        """Each term's inner product with each row of g: [B, m · k] to [B, K]."""
        values = self.values.to(g.dtype)
        if self.left is None or self.right is None:
            return g @ values.T
        left, right = self.left.to(g.dtype), self.right.to(g.dtype)
        rows = (left @ G.view(left.shape[1], -1) for G in g.contiguous())
        if self.are_rank_one:
            return torch.stack([(row * right).sum(dim=1) for row in rows]) * values
        return torch.stack([(row @ right.T).flatten() for row in rows]) @ values.flatten(1).T

    def gram(self, tasks: int, backend: Backend) -> Tensor:
        """D Dᵀ [T, T] in float64. For LoRA, Gₛₜ = Σ (AₛAₜᵀ) ⊙ (BₛᵀBₜ)."""
        G = self.values.new_zeros((tasks, tasks), dtype=torch.float64)
        owned = self.owners[:, None] == torch.arange(tasks, device=G.device)
        if not self.are_rank_one:
            pieces = self.values.flatten(1).split(max(_GRAM_VALUES // len(owned), 1), dim=1)
            among = sum((D := piece.double()) @ D.T for piece in pieces)
            return owned.T.double() @ among @ owned.double()
        assert self.left is not None
        assert self.right is not None
        factors, S = (self.left, self.right), (owned * self.values[:, None]).double()
        blocks = [slice(first, first + GRAM_TERMS) for first in range(0, len(S), GRAM_TERMS)]
        for own in blocks:  # the op takes half the arithmetic of a product, and no wider copy
            sums = G.new_zeros((2, len(S[own]), len(S[own])))
            for factor, out in zip(factors, sums, strict=True):
                backend.gram(Differences(factor[own]), out)
            G += S[own].T @ sums[0].mul_(sums[1]) @ S[own]
        if len(blocks) == 1:
            return G
        # Large temporaries of their own would fragment the heap, by this much for every tensor.
        buffers = [allocate((2, GRAM_TERMS, f.shape[1]), torch.float64, G.device) for f in factors]

        def widened(rows: slice, side: int) -> list[Tensor]:
            pairs = zip(buffers, factors, strict=True)
            return [buffer[side, : len(S[rows])].copy_(factor[rows]) for buffer, factor in pairs]

        for place, own in enumerate(blocks[:-1]):
            L, R = widened(own, 0)
            for other in blocks[place + 1 :]:
                Lj, Rj = widened(other, 1)
                part = S[own].T @ (L @ Lj.T).mul_(R @ Rj.T) @ S[other]
                G += part + part.T
        return G

    def cast(self, dtype: torch.dtype) -> "Terms":
        """Rounds the factors. In a narrow type each row gets a scale, which `values` takes over."""
        if self.left is None or self.right is None or self.left.dtype == dtype:
            return self
        if dtype not in _LARGEST_STORED:
            return replace(self, left=self.left.to(dtype), right=self.right.to(dtype))
        (left, a), (right, b) = (_scaled(part, dtype) for part in (self.left, self.right))
        scales = a * b if self.are_rank_one else a[:, None] * b
        return Terms(self.owners, self.values * scales, left, right)

    def to(self, device: torch.device) -> "Terms":
        return Terms(**{name: part.to(device) for name, part in self.tensors.items()})

    def part(self, entries: range) -> "Terms":
        """The terms of some whole rows of the tensor, which `entries` gives as flat places."""
        if self.left is None or self.right is None:
            return replace(self, values=self.values[:, entries.start : entries.stop].clone())
        width = self.right.shape[1]
        rows = self.left[:, entries.start // width : entries.stop // width]
        return replace(self, left=rows.clone(memory_format=torch.contiguous_format))

    def as_dense(self) -> "Terms":
        tasks = self.owners.unique()
        return Terms(tasks, self.change((tasks[:, None] == self.owners).float()).dense())


def joined(parts: Sequence[Terms]) -> Terms:
    """Uncompressed terms of one tensor. If any are dense, all become so."""
    if not all(part.are_rank_one for part in parts):
        parts = [part.as_dense() if part.are_rank_one else part for part in parts]
    return Terms(
        **{name: torch.cat([part.tensors[name] for part in parts]) for name in parts[0].tensors}
    )


def widest(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """The storage type that holds values of all these types."""
    dtype = reduce(torch.promote_types, dtypes)
    return torch.float32 if dtype == torch.float64 else dtype


def _scaled(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = rows.float().abs().amax(dim=1) / _LARGEST_STORED[dtype]
    steps = rows / scales.clamp_min(torch.finfo(torch.float32).tiny)[:, None]
    return (steps if dtype.is_floating_point else steps.round_()).to(dtype), scales
