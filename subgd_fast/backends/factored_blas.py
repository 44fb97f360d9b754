"""The ops of a factored basis on the CPU: float32 BLAS products, on blocks of the matrix."""

import torch
from torch import Tensor

from .interface import HALF_TYPES
from .reference import check_factored_source, check_factored_target

BLOCK = 1024


def _spans(length: int) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, length, BLOCK)]


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def factored_project(left: Tensor, right: Tensor, G: Tensor) -> Tensor:
    check_factored_source(left, right, G)
    sums = left.new_zeros(len(left), dtype=torch.float32)
    for rows in _spans(G.shape[0]):
        near = left[:, rows].float()
        for columns in _spans(G.shape[1]):
            sums += (near @ G[rows, columns].float()).mul_(right[:, columns]).sum(dim=1)
    return sums


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def factored_back_project(
    left: Tensor, right: Tensor, amounts: Tensor, W: Tensor, residual: Tensor | None
) -> None:
    check_factored_target(left, right, amounts, W, residual)
    for rows in _spans(W.shape[0]):
        scaled = (left[:, rows] * amounts[:, None]).T
        for columns in _spans(W.shape[1]):
            block, change = W[rows, columns], scaled @ right[:, columns].float()
            if W.dtype in HALF_TYPES:
                assert residual is not None
                held = residual.view(W.shape)[rows, columns].add_(change)
                before = block.float()
                block.copy_(before + held)
                held += before.sub_(block)
            else:
                block += change
