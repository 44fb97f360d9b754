"""Compressing one tensor's LoRA differences onto factors that all tasks share: Dₜ ≈ Uᵀ Cₜ W.

U and W maximize Σₜ ‖U Dₜ Wᵀ‖², by subspace iteration on each side in turn. No Dₜ is formed.
"""

import torch
from torch import Tensor

from ..precision import full_precision
from .terms import Terms

_SWEEPS = 6
_POWER_STEPS = 2  # on one side, before the other takes its turn


@torch.no_grad()
@full_precision()
def compressed(terms: Terms, rank: int) -> Terms:
    """Terms that are dense, or no more than `rank`, stay as they are."""
    if not terms.are_rank_one or len(terms.owners) <= rank:
        return terms
    assert terms.left is not None
    assert terms.right is not None
    left, right = terms.left.float() * terms.values[:, None], terms.right.float()
    tasks, counts = terms.owners.unique_consecutive(return_counts=True)
    is_term = torch.arange(int(counts.max()), device=left.device) < counts[:, None]

    def by_task(rows: Tensor) -> Tensor:
        padded = rows.new_zeros((*is_term.shape, rows.shape[1]))
        padded[is_term] = rows
        return padded

    def improved(Q: Tensor, own: Tensor, other: Tensor) -> Tensor:
        """Moves Q toward the top eigenvectors of Σₜ ownₜᵀ (otherₜ otherₜᵀ) ownₜ."""
        metric = (padded := by_task(other)) @ padded.mT
        metric /= metric.abs().max().clamp_min(torch.finfo(torch.float32).tiny)
        for _ in range(_POWER_STEPS):
            Q = torch.linalg.qr(own.T @ (metric @ by_task(own @ Q))[is_term]).Q
        return Q

    generator = torch.Generator().manual_seed(0)
    U, W = (
        torch.randn(width, min(rank, width), generator=generator, device="cpu").to(left)
        for width in (left.shape[1], right.shape[1])
    )
    U = improved(U, left, right)
    for _ in range(_SWEEPS):
        W = improved(W, right, left @ U)
        U = improved(U, left, right @ W)
    cores = by_task(left @ U).mT @ by_task(right @ W)
    return Terms(tasks, cores, U.T.contiguous(), W.T.contiguous())
