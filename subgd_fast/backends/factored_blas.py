"""The ops of a factored basis on the CPU: float32 BLAS products, on blocks of the matrix."""

import torch
from torch import Tensor

from ..precision import exactly
from .checks import check_factored_source, check_factored_target
from .interface import HALF_TYPES

# Bounds the part of a factor that is converted to float32 at a time, and the length of a sum.
LONGEST_SIDE = 4096
# With so few terms, BLAS adds a whole column into one float32, one value after the other.
FEW_TERMS, LONGEST_PLAIN_SUM = 3, 512
# A matrix that BLAS cannot read where it lies is converted in blocks that stay in the caches.
CONVERTED_VALUES, CONVERTED_WIDTH = 1 << 20, 2048


def _blocks(matrix: Tensor, tallest: int) -> tuple[list[slice], list[slice]]:
    """Cuts the rows and the columns."""
    (rows, columns), height, width = matrix.shape, tallest, LONGEST_SIDE
    if matrix.dtype != torch.float32 or 1 not in matrix.stride():
        width = CONVERTED_WIDTH
        height = min(height, CONVERTED_VALUES // max(min(width, columns), 1))
    return (
        [slice(start, start + height) for start in range(0, rows, height)],
        [slice(start, start + width) for start in range(0, columns, width)],
    )


@torch.no_grad()
@exactly(torch.device("cpu"))
def factored_project(left: Tensor, right: Tensor, G: Tensor) -> Tensor:
    check_factored_source(left, right, G)
    if G.shape[0] < G.shape[1]:  # BLAS sums along the longer side, which leaves less to add up
        left, right, G = right, left, G.T
    sums = left.new_zeros(len(left), dtype=torch.float32)
    row_blocks, column_blocks = _blocks(
        G, LONGEST_SIDE if len(left) > FEW_TERMS else LONGEST_PLAIN_SUM
    )
    for rows in row_blocks:
        near = left[:, rows].float()
        for columns in column_blocks:
            sums += (near @ G[rows, columns].float()).mul_(right[:, columns]).sum(dim=1)
    return sums


@torch.no_grad()
@exactly(torch.device("cpu"))
def factored_back_project(
    left: Tensor, right: Tensor, amounts: Tensor, W: Tensor, residual: Tensor | None
) -> None:
    check_factored_target(left, right, amounts, W, residual)
    held = residual.view(W.shape) if residual is not None and W.dtype in HALF_TYPES else None
    if W.shape[0] > W.shape[1]:  # the amounts scale the smaller factor
        left, right, W, held = right, left, W.T, None if held is None else held.T
    row_blocks, column_blocks = _blocks(W, LONGEST_SIDE)
    for rows in row_blocks:
        scaled = (left[:, rows] * amounts[:, None]).T
        for columns in column_blocks:
            block, far = W[rows, columns], right[:, columns].float()
            if held is not None:
                _round_into(block, held[rows, columns].addmm_(scaled, far))
            elif W.dtype == torch.float32:
                block.addmm_(scaled, far)
            else:
                block += scaled @ far


def _round_into(block: Tensor, held: Tensor) -> None:
    """Moves as much of `held` into the 16-bit `block` as that can take."""
    before = block.float()
    after = before + held
    block.copy_(after)
    held += before.sub_(after.copy_(block))
