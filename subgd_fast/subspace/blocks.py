"""A basis with a block for each tensor: that of a factored subspace, or of a per-tensor one."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.basis import Tiles, storage_name
from ..backends.checks import check_sources, check_targets
from ..backends.interface import Backend, Slot, Tensors
from ..backends.split_step import SplitStep
from ..precision import exactly
from .factored import FactoredBasis
from .layout import digest_blocks
from .room import empty_basis, empty_if_it_fits
from .terms import Change
from .tiled import TiledBasis

_SAMPLE_VALUES = 256


class Block(NamedTuple):
    """One tensor's rows of some columns of V. In the other columns they are zero."""

    basis: FactoredBasis | TiledBasis
    columns: Tensor  # int64, ascending


@dataclass(frozen=True, eq=False)
class BlockBasis:
    """With `per_tensor` each column lies in one block, and otherwise every block has them all."""

    sizes: tuple[int, ...]
    blocks: tuple[Block | None, ...]  # None for a tensor that never moves
    rank: int
    form: str  # "factored" or "dense"
    per_tensor: bool
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def nbytes(self) -> int:
        bases = [block.basis for block in self.blocks if block]
        mixings = [basis.mixing.nbytes for basis in bases if isinstance(basis, FactoredBasis)]
        return sum(b.nbytes for b in bases) + sum(mixings if self.per_tensor else mixings[:1])

    def block(self, index: int) -> Any:
        """The basis of a tensor that has one."""
        block = self.blocks[index]
        assert block is not None
        return block.basis

    def project(self, g: Tensor) -> Tensor:
        p = g.new_zeros((len(g), self.rank))
        with exactly(g.device):
            for rows, (basis, columns) in self._placed():
                p[:, columns] += basis.project(g[:, rows])
        return p

    def expand(self, c: Tensor) -> Tensor:
        remedy = "Take one task at a time, with model(task), attach or save_adapter"
        deltas = empty_if_it_fits((len(c), self.size), c, "The dense differences", remedy).zero_()
        if len(c):
            self.add_to(deltas, c)
        return deltas

    def add_to(self, theta: Tensor, c: Tensor) -> None:
        with exactly(c.device):
            for rows, (basis, columns) in self._placed():
                theta[:, rows] += basis.expand(c[:, columns])

    def changes(self, c: Tensor) -> Iterator[Change | None]:
        """V c for each row of c, a tensor at a time, and in factors where the basis has them."""
        for block in self.blocks:
            if block is None:
                yield None
            elif isinstance(block.basis, FactoredBasis):
                yield block.basis.change(c[:, block.columns])
            else:
                yield Change(block.basis.expand(c[:, block.columns]))

    def dense(self) -> Tensor:
        V = empty_basis(self.size, self.rank, self.device).zero_()
        for rows, (basis, columns) in self._placed():
            own = V.new_empty((basis.size, basis.rank)) if self.per_tensor else V[rows]
            basis.write_dense(own)
            if self.per_tensor:
                V[rows, columns] = own
        return V

    def tiled(self) -> TiledBasis:
        """The same V in the dense form, for what is written against that."""
        return TiledBasis(Tiles.from_dense(self.dense()), self.mean())

    def mean(self) -> Tensor:
        mean = torch.zeros(self.size, dtype=torch.float32, device="cpu")
        for rows, (basis, _) in self._placed():
            mean[rows] = basis.mean()
        return mean

    def mean_coefficients(self, eigenvalues: Tensor) -> Tensor:
        """Vᵀ times the mean difference."""
        c = torch.zeros(self.rank, dtype=torch.float32, device=self.device)
        for _, (basis, columns) in self._placed():
            c[columns] = basis.mean_coefficients(eigenvalues[columns.cpu()])
        return c

    def of_mean(self) -> "BlockBasis":
        """With the mean difference as its one direction."""
        only = torch.zeros(1, dtype=torch.int64, device=self.device)
        mapped = self._mapped(lambda basis, _: (basis.of_mean(), only))
        return replace(mapped, rank=1, per_tensor=False)

    def kept_by(self, rank: int) -> Tensor:
        """Which directions are among the first `rank` of their blocks."""
        kept = torch.zeros(self.rank, dtype=torch.bool, device=self.device)
        for _, block in self._placed():
            kept[block.columns[:rank]] = True
        return kept

    def truncate(self, rank: int) -> "BlockBasis":
        places = self.kept_by(rank).cumsum(0) - 1
        mapped = self._mapped(lambda b, own: (b.truncate(min(rank, b.rank)), places[own[:rank]]))
        return replace(mapped, rank=int(places[-1]) + 1)

    def cast(self, dtype: torch.dtype) -> "BlockBasis":
        return replace(self._mapped(lambda b, columns: (b.cast(dtype), columns)), dtype=dtype)

    def to(self, device: torch.device) -> "BlockBasis":
        if device == self.device:
            return self
        mapped = self._mapped(lambda basis, columns: (basis.to(device), columns.to(device)))
        return replace(mapped, device=device)

    def arranged(
        self, old_sizes: Sequence[int], order: Sequence[int | None], sizes: Sequence[int]
    ) -> "BlockBasis":
        blocks = tuple(None if index is None else self.blocks[index] for index in order)
        return replace(self, sizes=tuple(sizes), blocks=blocks)

    def stored_form(self) -> dict[str, Any]:
        storage = f"{storage_name(self.dtype)}, {self.form}"
        return {
            "size": self.size,
            "rank": self.rank,
            "storage": f"{storage}, per tensor" if self.per_tensor else storage,
            "basis_digest": self._digest,
        }

    def plan(self, backend: Backend, weights: Tensor, slots: Sequence[Slot]) -> "BlockPlan":
        return BlockPlan(backend, self, weights.to(self.device), slots)

    @cached_property
    def _digest(self) -> str:
        return digest_blocks(
            part
            for index, block in enumerate(self.blocks)
            if block
            for part in (
                torch.tensor([index], device="cpu"),
                block.columns,
                *block.basis.contents(),
            )
        )

    def _placed(self) -> Iterator[tuple[slice, Block]]:
        for stop, size, block in zip(accumulate(self.sizes), self.sizes, self.blocks, strict=True):
            if block is not None:
                yield slice(stop - size, stop), block

    def _mapped(self, change: Callable[[Any, Tensor], tuple[Any, Tensor]]) -> "BlockBasis":
        return replace(self, blocks=tuple(b and Block(*change(*b)) for b in self.blocks))


def sample_of(blocks: Iterable[Block | None]) -> Iterator[Tensor]:
    """The values by which `Subspace.identity` knows these blocks. They must never change."""
    for block in filter(None, blocks):
        yield block.columns
        for part in block.basis.contents():
            yield part.flatten()[:: math.ceil(part.numel() / _SAMPLE_VALUES)]


def energies_of(blocks: Iterable[Block | None], eigenvalues: Tensor) -> list[float]:
    """Σₖ λₖ ‖Vₖ‖² within each tensor."""
    return [
        float(eigenvalues[block.columns.cpu()] @ block.basis.squared_lengths) if block else 0.0
        for block in blocks
    ]


class BlockPlan(SplitStep):
    """Each block has a plan of its own. `slots` are the tensors, or one flat θ for a fleet."""

    def __init__(
        self, backend: Backend, basis: BlockBasis, weights: Tensor, slots: Sequence[Slot]
    ) -> None:
        self._basis, self.weights, self._slots = basis, weights, slots
        if len(slots) != len(basis.blocks):
            slots = [Slot("theta", (size,)) for size in basis.sizes]
        self._plans: list[tuple[int, Tensor, Any]] = [
            (index, block.columns, block.basis.plan(backend, weights[block.columns], [slot]))
            for index, (block, slot) in enumerate(zip(basis.blocks, slots, strict=True))
            if block
        ]

    @torch.no_grad()
    def project(self, tensors: Tensors) -> Tensor:
        check_sources(self._slots, tensors, self._basis.device, "The gradient of")
        p = torch.zeros_like(self.weights)
        with exactly(self._basis.device):
            for index, columns, plan in self._plans:
                if tensors[index] is not None:
                    p[columns] += plan.project([tensors[index]])
        return p

    @torch.no_grad()
    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        check_targets(self._slots, params, residuals, self._basis.device)
        with exactly(self._basis.device):
            for index, columns, plan in self._plans:
                if params[index] is not None:
                    plan.back_project(steps[:, columns], [params[index]], [residuals[index]])

    @torch.no_grad()
    def fleet_subgd_step(
        self, rates: Tensor, grads: Tensor, theta: Tensor, coefficients: Tensor
    ) -> None:
        if self._basis.form == "factored":
            step = -rates[:, None] * self.weights * self._basis.project(grads)
            coefficients += (step := step.where(rates[:, None] != 0, 0))
            return self._basis.add_to(theta, step)
        pieces = grads.split(self._basis.sizes, 1), theta.split(self._basis.sizes, 1)
        for index, columns, plan in self._plans:  # the kernels want each tensor in one piece
            g, own = (piece[index].contiguous() for piece in pieces)
            plan.fleet_subgd_step(rates, g, own, c := coefficients[:, columns])
            coefficients[:, columns] = c
            pieces[1][index].copy_(own)
