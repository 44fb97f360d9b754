"""One subspace for each parameter tensor."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import check_count
from ..subspace import exact
from ..subspace.bases import MatrixBasis
from ..subspace.layout import Layout, trainable
from ..subspace.sources import MatrixSource, Reader, checked_deltas
from ..subspace.spectrum import check_moved
from .base import Preconditioner


class LowRank(nn.Module):
    """V diag(w) Vᵀ."""

    V: Tensor
    w: Tensor

    def __init__(self, V: Tensor, w: Tensor) -> None:
        super().__init__()
        self.register_buffer("V", V)
        self.register_buffer("w", w.to(V))

    def forward(self, g: Tensor) -> Tensor:
        basis = MatrixBasis(self.V)
        return basis.expand(self.w * basis.project(g))


class PerTensorSubspace(Preconditioner):
    """The blocks of C = DᵀD / T on its diagonal, each cut to `rank`, over the whole trace of C.

    Each tensor moves independently of the others, so there are more directions for the same memory.
    """

    def __init__(self, model: nn.Module, blocks: list[LowRank]) -> None:
        super().__init__(model)
        self.blocks = nn.ModuleList(blocks)

    @classmethod
    def from_deltas(
        cls, deltas: Tensor, model: nn.Module, rank: int | None = None, *, backend: str = "auto"
    ) -> "PerTensorSubspace":
        """Each tensor keeps at most `rank` directions. None keeps all that it spans."""
        layout = Layout.of(trainable(model))
        D = checked_deltas(deltas, layout.size).flatten(0, -2)
        if rank is not None:
            check_count("rank", rank, 1)
        pairs = [_eigenpairs(part, rank, backend) for part in D.split(layout.sizes, dim=1)]
        trace = sum(part_trace for _, _, part_trace in pairs)
        check_moved(trace)
        return cls(model, [LowRank(V, eigenvalues / trace) for V, eigenvalues, _ in pairs])

    @property
    def ranks(self) -> dict[str, int]:
        blocks: Any = self.blocks
        return {name: len(block.w) for name, block in zip(self.layout.names, blocks, strict=True)}

    def forward(self, g: Tensor) -> Tensor:
        pieces = zip(self.blocks, g.split(self.layout.sizes, dim=1), strict=True)
        return torch.cat([block(piece) for block, piece in pieces], dim=1)


def _eigenpairs(D: Tensor, rank: int | None, backend: str) -> tuple[Tensor, Tensor, float]:
    """V, the eigenvalues and the trace, of one tensor's block of C."""
    if not D.any():
        return D.new_zeros((D.shape[1], 0), dtype=torch.float32), torch.zeros(0), 0.0
    # A tensor often spans fewer directions than were asked for, which is no cause for a warning.
    factors = exact.factor(Reader.of_all(MatrixSource(D), backend), None)
    factors = replace(factors, mixing=factors.mixing[:, :rank])
    V = torch.cat([rows for _, rows, _ in factors.rows()])
    return V, factors.squares[: V.shape[1]] / len(D), factors.energy / len(D)
