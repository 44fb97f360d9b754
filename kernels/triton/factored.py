"""factored_project and factored_back_project on tensor cores. They have not run on a GPU."""

import torch
from torch import Tensor

import triton
import triton.language as tl

from .shapes import SHAPES, Shape
from .tensor_cores import INTERPRETED, exact_dot

# The most columns that one program of the projection sums, since tensor cores truncate a long sum
# where they should round.
SPAN = tl.constexpr(512)


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # by hand, since the interpreter truncates
        word = x.to(tl.uint32, bitcast=True)
        word = tl.where(x == x, (word + 0x7FFF + (word >> 16 & 1)) >> 16, 0x7FC0)
        return word.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


# Triton specializes on sizes and strides that are multiples of 16, which gives vector loads.
@triton.jit(do_not_specialize=["terms", "column_stride"])
def factored_project_kernel(
    left: tl.tensor,
    right: tl.tensor,
    terms: tl.int64,
    matrix: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    partials: tl.tensor,
    DENSE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    # Neighbouring programs take the same part of the matrix, so that it is read from memory once.
    program, term_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(terms, TERMS)
    part, spans = program // term_blocks, tl.cdiv(columns, SPAN)
    t = program % term_blocks * TERMS + tl.arange(0, TERMS)
    i, first = part // spans * ROWS + tl.arange(0, ROWS), part % spans * SPAN
    width, j = tl.minimum(columns - first, SPAN).to(tl.int32), tl.arange(0, COLUMNS)
    step = 1 if DENSE_ROWS else column_stride
    matrix_at = matrix + i[:, None] * row_stride + (first + j)[None, :] * step
    right_at = right + t[None, :] * columns + (first + j)[:, None]
    sums = tl.zeros((ROWS, TERMS), tl.float32)
    for done in range(0, width, COLUMNS):
        inside = done + j < width
        g = tl.load(matrix_at + done * step, (i < rows)[:, None] & inside[None, :], 0)
        sums += exact_dot(g, tl.load(right_at + done, inside[:, None] & (t < terms)[None, :], 0))
    wanted = (i < rows)[:, None] & (t < terms)[None, :]
    sums *= tl.load(left + t[None, :] * rows + i[:, None], wanted, 0).to(tl.float32)
    tl.store(partials + part * terms + t, tl.sum(sums, 0), t < terms)


@triton.jit(do_not_specialize=["terms", "column_stride"])
def factored_back_project_kernel(
    left: tl.tensor,
    right: tl.tensor,
    terms: tl.int64,
    matrix: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    amounts: tl.tensor,
    residual: tl.tensor,
    DENSE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    program, column_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(columns, COLUMNS)
    i = (program // column_blocks * ROWS + tl.arange(0, ROWS))[:, None]
    j = (program % column_blocks * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    change = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, terms, TERMS):
        t = first + tl.arange(0, TERMS).to(tl.int64)
        scaled = tl.load(left + t[None, :] * rows + i, (t < terms)[None, :] & (i < rows), 0)
        scaled = scaled.to(tl.float32) * tl.load(amounts + t, t < terms, 0)[None, :]
        stored = tl.load(right + t[:, None] * columns + j, (t < terms)[:, None] & (j < columns), 0)
        change += exact_dot(scaled, stored)

    at = matrix + i * row_stride + (j if DENSE_ROWS else j * column_stride)
    inside = (i < rows) & (j < columns)
    before = tl.load(at, inside, 0)
    if before.dtype.primitive_bitwidth == 16:
        held_at, start = residual + i * columns + j, before.to(tl.float32)
        change += tl.load(held_at, inside, 0)
        after = _rounded(start + change, before.dtype)
        tl.store(held_at, change - (after.to(tl.float32) - start), inside)
    else:
        after = before + change.to(before.dtype)
    tl.store(at, after, inside)


def _fits(matrix: Tensor) -> bool:
    """Whether a whole tile does: scalar loads take registers for their addresses, and float64
    takes shared memory."""
    aligned = all(n % 16 == 0 for n in (*matrix.shape, matrix.stride(0), matrix.data_ptr()))
    return aligned and matrix.stride(1) == 1 and matrix.dtype != torch.float64


def _shape(name: str, matrix: Tensor) -> Shape:
    (rows, *rest), shape = SHAPES[name].tile, SHAPES[name]
    return shape if _fits(matrix) else shape._replace(tile=(rows // 2, *rest))


def _operands(left: Tensor, right: Tensor, matrix: Tensor) -> tuple[Tensor | int, ...]:
    return left, right, len(left), matrix, *matrix.shape, *matrix.stride()


def _lies_by_columns(matrix: Tensor) -> bool:
    return matrix.stride(0) < matrix.stride(1)


def factored_project(left: Tensor, right: Tensor, G: Tensor) -> Tensor:
    if _lies_by_columns(G):
        left, right, G = right, left, G.T
    is_narrow = G.itemsize == 2 and left.dtype in (G.dtype, torch.int8) and _fits(G)  # one product
    shape = _shape("factored_project, 16 bits" if is_narrow else "factored_project", G)
    rows, _, terms = shape.tile
    parts = triton.cdiv(G.shape[0], rows) * triton.cdiv(G.shape[1], SPAN.value)
    partials = left.new_empty((parts, len(left)), dtype=torch.float32)
    factored_project_kernel[(parts * triton.cdiv(len(left), terms),)](
        *_operands(left, right, G),
        partials,
        G.stride(1) == 1,
        *shape.tile,
        **shape.options,
    )
    return partials.sum(dim=0)


def factored_back_project(
    left: Tensor, right: Tensor, amounts: Tensor, W: Tensor, residual: Tensor | None
) -> None:
    if residual is None and _lies_by_columns(W):  # a residual lies by rows, however W does
        left, right, W = right, left, W.T
    shape = _shape("factored_back_project", W)
    rows, columns, _ = shape.tile
    tiles = triton.cdiv(W.shape[0], rows) * triton.cdiv(W.shape[1], columns)
    factored_back_project_kernel[(tiles,)](
        *_operands(left, right, W),
        amounts,
        amounts if residual is None else residual,  # unread without a residual
        W.stride(1) == 1,
        *shape.tile,
        **shape.options,
        maxnreg=255,  # or ptxas spills to stay within 128
    )
