"""One subspace for each parameter tensor."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from ..errors import check_count
from ..subspace.bases import MatrixBasis
from ..subspace.blocks import BlockBasis
from ..subspace.layout import Layout, trainable
from ..subspace.sources import checked_deltas
from ..subspace.subspace import Subspace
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
    `Subspace.from_deltas(..., per_tensor=True)` gives the same step on the kernels, and saves it.
    """

    def __init__(self, model: nn.Module, blocks: list[LowRank]) -> None:
        super().__init__(model)
        self.blocks = nn.ModuleList(blocks)

    @classmethod
    def from_deltas(
        cls, deltas: Tensor, model: nn.Module, rank: int | None = None, *, backend: str = "auto"
    ) -> "PerTensorSubspace":
        """Each tensor keeps at most `rank` directions. None keeps all that it spans."""
        D = checked_deltas(deltas, Layout.of(trainable(model)).size)
        if rank is not None:
            check_count("rank", rank, 1)
            rank = min(rank, D.shape[:-1].numel(), D.shape[-1])
        space = Subspace.from_deltas(D, model, rank, per_tensor=True, backend=backend)
        V, w = cast(BlockBasis, space.operator), space.weights
        blocks = [
            LowRank(V.block(index).dense(), w[block.columns.cpu()])
            if block
            else LowRank(D.new_zeros((size, 0), dtype=torch.float32), w[:0])
            for index, (size, block) in enumerate(zip(V.sizes, V.blocks, strict=True))
        ]
        return cls(model, blocks)

    @property
    def ranks(self) -> dict[str, int]:
        blocks: Any = self.blocks
        return {name: len(block.w) for name, block in zip(self.layout.names, blocks, strict=True)}

    def forward(self, g: Tensor) -> Tensor:
        pieces = zip(self.blocks, g.split(self.layout.sizes, dim=1), strict=True)
        return torch.cat([block(piece) for block, piece in pieces], dim=1)
