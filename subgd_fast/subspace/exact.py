"""The exact eigenpairs of C = DᵀD / T, uncentered, for differences D [T, n] in memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backends.basis import TILE, Basis, encode
from ..errors import InputError, check_count, some_of, warn

# Directions with σ/σ₁ below this are rounding noise of float32 differences, and the Gram matrix,
# which holds σ², could no longer make them orthogonal.
NOISE_FLOOR = 1e-6

_BLOCK_VALUES = 1 << 20


def check_rank(rank: int | None, tasks: int, size: int) -> None:
    if rank is None:
        return
    check_count("rank", rank, 1)
    for limit, what in ((tasks, "tasks"), (size, "parameters")):
        if rank > limit:
            raise InputError(
                f"rank={rank} is above the number of {what}, {limit}. Ask for at most that, or "
                "for rank=None."
            )


def decompose(D: Tensor, rank: int | None, dtype: torch.dtype) -> tuple[Basis, Tensor, Tensor]:
    """Returns the basis, all eigenvalues and the mean difference."""
    tasks, size = D.shape
    mean = torch.cat([block.mean(dim=0) for _, block in _column_blocks(D)])
    if not mean.isfinite().all():
        broken = [index for index, row in enumerate(D) if not row.isfinite().all()]
        raise InputError(
            f"The differences of tasks {some_of(broken)} are not finite (NaN or infinity). Leave "
            "those tasks out, or fine-tune them at a lower learning rate."
        )

    # DDᵀ and DᵀD share their eigenvalues, so LAPACK gets the smaller.
    wide = tasks <= size
    gram = mean.new_zeros((min(tasks, size),) * 2)
    for _, block in _column_blocks(D if wide else D.T):
        gram.addmm_(block, block.T)
    squares, vectors = torch.linalg.eigh(gram)
    squares, vectors = squares.flip(0).clamp_min(0), vectors.flip(1)
    rank = _kept_rank(squares, rank)
    vectors = vectors[:, :rank]

    # A direction's sign is arbitrary. Ours points with the mean difference.
    along_mean = vectors.sum(dim=0) if wide else mean @ vectors
    vectors = torch.where(along_mean < 0, -vectors, vectors)
    if wide:
        basis = Basis.empty(size, rank, dtype, D.device)
        mixing = vectors / squares[:rank].sqrt()
        for start, block in _column_blocks(D):
            basis.write(start, *encode(block.T @ mixing, dtype))  # V = Dᵀ U Σ⁻¹
    else:
        basis = Basis.from_dense(vectors, dtype)
    return basis, (squares / tasks).cpu(), mean.float().cpu()


def _column_blocks(matrix: Tensor) -> Iterator[tuple[int, Tensor]]:
    width = TILE * max(1, _BLOCK_VALUES // (TILE * len(matrix)))
    for start in range(0, matrix.shape[1], width):
        yield start, matrix[:, start : start + width].double()


def _kept_rank(squares: Tensor, rank: int | None) -> int:
    available = int((squares > squares[0] * NOISE_FLOOR**2).sum())
    if available == 0:
        raise InputError(
            "All differences are zero, so they span no subspace. Check that fine-tuning moved the "
            "weights: its steps, its learning rate, and that the base is the model from before."
        )
    if rank is not None and rank > available:
        warn(f"The differences span only {available} directions, so the rank is that, not {rank}.")
    return min(available, rank or available)
