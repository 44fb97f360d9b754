"""gram, combine and sketch: the passes of the streamed SVD. Each subtracts the base as it reads.

Triton specializes on a stride and a count of columns that 16 divides, and then loads vectors.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl

from .shapes import SHAPES
from .tensor_cores import exact_dot

PROGRAMS = 1024
MOST_PARTIAL_VALUES = 1 << 23


@triton.jit
def _differences(
    values: tl.tensor,
    stride: tl.tensor,
    base: tl.tensor,
    base_columns: tl.tensor,
    tasks: tl.tensor,
    columns: tl.tensor,
    t: tl.tensor,
    j: tl.tensor,
) -> tl.tensor:
    """D[t, j] in float32, and zero outside D. `t` and `j` lie along different axes."""
    inside = (t < tasks) & (j < columns)
    weights = tl.load(values + t * stride + j, inside, 0).to(tl.float32)
    return tl.where(inside, weights - tl.load(base + j, j < base_columns, 0), 0)


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    # Triton 3.6 cannot compile a float64 product that it traces back to a 16-bit load. It does not
    # look through a sum, even of one term.
    return tl.sum(x.to(tl.float64)[:, :, None], 2)


@triton.jit
def _span(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, COUNT).to(tl.int64)


@triton.jit(do_not_specialize=["tasks"])
def gram_kernel(
    values: tl.tensor,
    stride: tl.int64,
    base: tl.tensor,
    base_columns: tl.int64,
    tasks: tl.int64,
    columns: tl.int64,
    partials: tl.tensor,
    TASKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if tl.program_id(0) <= tl.program_id(1):  # the other half is its mirror image
        s = _span(tl.program_id(0) * TASKS, TASKS)[:, None]
        t = _span(tl.program_id(1) * TASKS, TASKS)[None, :]
        part, sums = tl.program_id(2).to(tl.int64), tl.zeros((TASKS, TASKS), tl.float64)
        for first in range(part * COLUMNS, columns, tl.num_programs(2) * COLUMNS):
            j = _span(first, COLUMNS)
            left = _differences(values, stride, base, base_columns, tasks, columns, s, j[None, :])
            right = _differences(values, stride, base, base_columns, tasks, columns, t, j[:, None])
            sums = tl.dot(_widened(left), _widened(right), sums, "ieee", out_dtype=tl.float64)
        own, upper = partials + part * tasks * tasks, (s <= t) & (t < tasks)
        tl.store(own + s * tasks + t, sums, upper)
        tl.store(own + t * tasks + s, sums, upper & (s != t))


@triton.jit(do_not_specialize=["tasks", "rank"])
def combine_kernel(
    values: tl.tensor,
    stride: tl.int64,
    base: tl.tensor,
    base_columns: tl.int64,
    tasks: tl.int64,
    columns: tl.int64,
    mixing: tl.tensor,
    rank: tl.int64,
    width: tl.int64,
    out: tl.tensor,
    mean: tl.tensor,
    TASKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIRECTIONS: tl.constexpr,
) -> None:
    """`mixing` is [tasks, width], filled up with zeros. The sums have its precision."""
    # Neighbouring programs take the same columns, so that those are read from memory once.
    program, blocks = tl.program_id(0).to(tl.int64), width // DIRECTIONS
    j = _span(program // blocks * COLUMNS, COLUMNS)
    k = _span(program % blocks * DIRECTIONS, DIRECTIONS)[None, :]
    sums = tl.zeros((COLUMNS, DIRECTIONS), mixing.dtype.element_ty)
    totals = tl.zeros((COLUMNS, TASKS), mixing.dtype.element_ty)
    for first in range(0, tasks, TASKS):
        t = _span(first, TASKS)
        D = _differences(values, stride, base, base_columns, tasks, columns, t[None, :], j[:, None])
        M = tl.load(mixing + t[:, None] * width + k, (t < tasks)[:, None], 0)
        if M.dtype == tl.float64:
            sums = tl.dot(_widened(D), M, sums, "ieee", out_dtype=tl.float64)
        else:
            sums += exact_dot(D, M)
        totals += D.to(M.dtype)
    tl.store(out + j[:, None] * rank + k, sums.to(tl.float32), (j < columns)[:, None] & (k < rank))
    if program % blocks == 0:
        tl.store(mean + j, (tl.sum(totals, 1) / tasks).to(tl.float32), j < columns)


@triton.jit(do_not_specialize=["tasks"])
def sketch_kernel(
    values: tl.tensor,
    stride: tl.int64,
    base: tl.tensor,
    base_columns: tl.int64,
    tasks: tl.int64,
    columns: tl.int64,
    Z: tl.tensor,
    width: tl.int64,
    partials: tl.tensor,
    squares: tl.tensor,
    TASKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIRECTIONS: tl.constexpr,
) -> None:
    """Parts [parts, tasks, width] of D Z, and parts [parts, tasks] of the rows' squared lengths."""
    program, blocks = tl.program_id(0).to(tl.int64), width // DIRECTIONS
    t = _span(program // blocks * TASKS, TASKS)
    k = _span(program % blocks * DIRECTIONS, DIRECTIONS)[None, :]
    part = tl.program_id(1).to(tl.int64)
    sums, lengths = (
        tl.zeros((TASKS, DIRECTIONS), tl.float32),
        tl.zeros((TASKS, COLUMNS), tl.float32),
    )
    for first in range(part * COLUMNS, columns, tl.num_programs(1) * COLUMNS):
        j = _span(first, COLUMNS)
        D = _differences(values, stride, base, base_columns, tasks, columns, t[:, None], j[None, :])
        sums += exact_dot(D, tl.load(Z + j[:, None] * width + k, (j < columns)[:, None], 0))
        lengths += D * D
    own = part * tasks + t
    tl.store(partials + own[:, None] * width + k, sums, (t < tasks)[:, None])
    if program % blocks == 0:
        tl.store(squares + own, tl.sum(lengths, 1), t < tasks)


def _block(values: Tensor, base: Tensor | None) -> tuple[object, ...]:
    unread = values.new_empty(1, dtype=torch.float32) if base is None else base
    return values, values.stride(0), unread, 0 if base is None else len(base), *values.shape


def _parts(steps: int, programs_per_part: int, values_per_part: int) -> int:
    most = min(PROGRAMS // programs_per_part, MOST_PARTIAL_VALUES // values_per_part)
    return max(1, min(triton.cdiv(steps, 8), most))


def _filled_up(matrix: Tensor, unit: int) -> Tensor:
    width = max(triton.cdiv(matrix.shape[1], unit), 1) * unit
    return torch.nn.functional.pad(matrix, (0, width - matrix.shape[1])).contiguous()


def gram(values: Tensor, base: Tensor | None) -> Tensor:
    (tasks, columns), shape = values.shape, SHAPES["gram"]
    blocks = triton.cdiv(tasks, shape.tile[0])
    parts = _parts(columns // shape.tile[1], blocks * (blocks + 1) // 2, tasks**2)
    partials = values.new_empty((parts, tasks, tasks), dtype=torch.float64)
    gram_kernel[blocks, blocks, parts](
        *_block(values, base), partials, *shape.tile, **shape.options
    )
    return partials.sum(dim=0)


def combine(values: Tensor, base: Tensor | None, mixing: Tensor) -> tuple[Tensor, Tensor]:
    shape = SHAPES["combine" if mixing.dtype == torch.float64 else "combine, float32"]
    columns, rank, (_, columns_each, directions) = values.shape[1], mixing.shape[1], shape.tile
    out, mixing = (
        values.new_empty((columns, rank), dtype=torch.float32),
        _filled_up(mixing, directions),
    )
    mean, width = out.new_empty(columns), mixing.shape[1]
    combine_kernel[(triton.cdiv(columns, columns_each) * width // directions,)](
        *_block(values, base), mixing, rank, width, out, mean, *shape.tile, **shape.options
    )
    return out, mean


def sketch(values: Tensor, base: Tensor | None, Q: Tensor) -> tuple[Tensor, Tensor]:
    """Z = DᵀQ by `combine`, and then D Z."""
    (tasks, columns), shape = values.shape, SHAPES["sketch"]
    tasks_each, columns_each, directions = shape.tile
    Z, _ = combine(values, base, _filled_up(Q, directions))
    width = Z.shape[1]
    programs = triton.cdiv(tasks, tasks_each) * width // directions
    parts = _parts(columns // columns_each, programs, tasks * width)
    partials, squares = Z.new_empty((parts, tasks, width)), Z.new_empty((parts, tasks))
    sketch_kernel[programs, parts](
        *_block(values, base), Z, width, partials, squares, *shape.tile, **shape.options
    )
    return partials.sum(dim=0)[:, : Q.shape[1]], squares.sum(dim=0)
