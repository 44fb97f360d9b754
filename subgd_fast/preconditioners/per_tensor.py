"""One subspace for each parameter tensor."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, check_count
from ..subspace.spectrum import NOISE_FLOOR
from ..subspace.subspace import Subspace, checked_deltas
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
        return (g @ self.V * self.w) @ self.V.T


class PerTensorSubspace(Preconditioner):
    """The blocks of C = DᵀD / T on its diagonal, each cut to `rank`, over the whole trace of C.

    Each tensor moves independently of the others, so there are more directions for the same memory.
    """

    def __init__(self, model: nn.Module, blocks: list[LowRank]) -> None:
        super().__init__(model)
        self.blocks = nn.ModuleList(blocks)

    @classmethod
    def from_deltas(
        cls, deltas: Tensor, model: nn.Module, rank: int | None = None
    ) -> "PerTensorSubspace":
        layout = Preconditioner(model).layout
        D = checked_deltas(deltas, layout.size)
        if rank is not None:
            check_count("rank", rank, 1)
        pairs = [_eigenpairs(part, rank) for part in D.split(layout.sizes, dim=1)]
        trace = sum(part_trace for _, _, part_trace in pairs)
        if not trace:
            raise InputError("All differences are zero. Check that fine-tuning moved the weights.")
        return cls(model, [LowRank(V, eigenvalues / trace) for V, eigenvalues, _ in pairs])

    @property
    def ranks(self) -> dict[str, int]:
        blocks: Any = self.blocks
        return {name: len(block.w) for name, block in zip(self.layout.names, blocks, strict=True)}

    def forward(self, g: Tensor) -> Tensor:
        pieces = zip(self.blocks, g.split(self.layout.sizes, dim=1), strict=True)
        return torch.cat([block(piece) for block, piece in pieces], dim=1)


def _eigenpairs(D: Tensor, rank: int | None) -> tuple[Tensor, Tensor, float]:
    if not D.any():
        return D.new_zeros((D.shape[1], 0), dtype=torch.float32), torch.zeros(0), 0.0
    stand_in = nn.ParameterList([torch.zeros(D.shape[1])])
    # A tensor often spans fewer directions than were asked for, which is no cause for a warning.
    spectrum = Subspace.from_deltas(D, stand_in, 1, method="exact").spectrum
    spanned = int((spectrum > spectrum[0] * 2 * NOISE_FLOOR**2).sum())
    space = Subspace.from_deltas(D, stand_in, min(rank or spanned, spanned), method="exact")
    return space.basis(), space.eigenvalues, space.trace
