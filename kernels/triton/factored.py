"""factored_project and factored_back_project on tensor cores. They have not run on a GPU."""

import torch
from torch import Tensor

import triton
import triton.language as tl

from .fleet import _INTERPRETED, _split

# The most columns that one program of the projection sums, since tensor cores truncate a long sum
# where they should round.
SPAN = tl.constexpr(512)
WARPS = 8


@triton.jit
def _whole(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x as one operand of a 16-bit type that holds it exactly."""
    if _INTERPRETED:  # whose bfloat16 products are wrong
        return x.to(tl.float32)
    else:
        return x.to(dtype)


@triton.jit
def _product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x @ y to float32 accuracy, in as few 16-bit products as the types allow. The smallest terms
    come first."""
    x_is_whole: tl.constexpr = x.dtype == tl.bfloat16
    y_is_whole: tl.constexpr = y.dtype == tl.bfloat16 or y.dtype == tl.int8
    if x.dtype == tl.float16 and (y.dtype == tl.float16 or y.dtype == tl.int8):
        product = tl.dot(_whole(x, tl.float16), _whole(y, tl.float16))
    elif x_is_whole and y_is_whole:
        product = tl.dot(_whole(x, tl.bfloat16), _whole(y, tl.bfloat16))
    else:
        x0, x1, x2 = _split(x.to(tl.float32))
        y0, y1, y2 = _split(y.to(tl.float32))
        if x_is_whole:
            x0 = _whole(x, tl.bfloat16)
        if y_is_whole:
            y0 = _whole(y, tl.bfloat16)
        product = tl.zeros((x.shape[0], y.shape[1]), tl.float32)
        if x.dtype.primitive_bitwidth > 16:  # a float16 fits in two parts
            product = tl.dot(x2, y0, product)
        if y.dtype == tl.float32:
            product = tl.dot(x0, y2, product)
        if not x_is_whole and not y_is_whole:
            product = tl.dot(x1, y1, product)
        if not y_is_whole:
            product = tl.dot(x0, y1, product)
        if not x_is_whole:
            product = tl.dot(x1, y0, product)
        product = tl.dot(x0, y0, product)
    return product


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and dtype == tl.bfloat16:  # by hand, since the interpreter truncates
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
        sums += _product(g, tl.load(right_at + done, inside[:, None] & (t < terms)[None, :], 0))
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
        change += _product(scaled, stored)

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


def _tile_rows(matrix: Tensor) -> int:
    """Halved where a tile would not fit: scalar loads take registers for their addresses, and
    float64 takes shared memory."""
    aligned = all(n % 16 == 0 for n in (*matrix.shape, matrix.stride(0), matrix.data_ptr()))
    return 128 if aligned and matrix.stride(1) == 1 and matrix.dtype != torch.float64 else 64


def _project_shape(storage: torch.dtype, G: Tensor) -> tuple[int, int, int]:
    """The rows, columns and terms of a tile."""
    return _tile_rows(G), 64 if max(storage.itemsize, G.itemsize) <= 2 else 32, 64


def _back_project_shape(W: Tensor) -> tuple[int, int, int]:
    return _tile_rows(W), 64, 32


def _operands(left: Tensor, right: Tensor, matrix: Tensor) -> tuple[Tensor | int, ...]:
    return left, right, len(left), matrix, *matrix.shape, *matrix.stride()


def _lies_by_columns(matrix: Tensor) -> bool:
    return matrix.stride(0) < matrix.stride(1)


def factored_project(left: Tensor, right: Tensor, G: Tensor) -> Tensor:
    if _lies_by_columns(G):
        left, right, G = right, left, G.T
    rows, _, terms = shape = _project_shape(left.dtype, G)
    parts = triton.cdiv(G.shape[0], rows) * triton.cdiv(G.shape[1], SPAN.value)
    partials = left.new_empty((parts, len(left)), dtype=torch.float32)
    factored_project_kernel[(parts * triton.cdiv(len(left), terms),)](
        *_operands(left, right, G),
        partials,
        G.stride(1) == 1,
        *shape,
        num_warps=WARPS,
        num_stages=3,
    )
    return partials.sum(dim=0)


def factored_back_project(
    left: Tensor, right: Tensor, amounts: Tensor, W: Tensor, residual: Tensor | None
) -> None:
    if residual is None and _lies_by_columns(W):  # a residual lies by rows, however W does
        left, right, W = right, left, W.T
    rows, columns, _ = shape = _back_project_shape(W)
    tiles = triton.cdiv(W.shape[0], rows) * triton.cdiv(W.shape[1], columns)
    factored_back_project_kernel[(tiles,)](
        *_operands(left, right, W),
        amounts,
        amounts if residual is None else residual,  # unread without a residual
        W.stride(1) == 1,
        *shape,
        num_warps=WARPS,
        num_stages=3,
    )
