"""gram, combine and sketch: the passes of the streamed SVD. Each subtracts the base as it reads."""

import torch
from torch import Tensor

import triton
import triton.language as tl

TASKS, COLUMNS, DIRECTIONS, WARPS = 32, 64, 32, 8
PROGRAMS = 1024
MOST_PARTIAL_VALUES = 1 << 23

_SIZES = ["stride", "base_columns", "tasks", "columns"]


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


@triton.jit(do_not_specialize=_SIZES)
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


@triton.jit(do_not_specialize=[*_SIZES, "rank"])
def combine_kernel(
    values: tl.tensor,
    stride: tl.int64,
    base: tl.tensor,
    base_columns: tl.int64,
    tasks: tl.int64,
    columns: tl.int64,
    mixing: tl.tensor,
    rank: tl.int64,
    out: tl.tensor,
    mean: tl.tensor,
    TASKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIRECTIONS: tl.constexpr,
) -> None:
    j = _span(tl.program_id(0).to(tl.int64) * COLUMNS, COLUMNS)
    k = _span(tl.program_id(1) * DIRECTIONS, DIRECTIONS)[None, :]
    sums, totals = tl.zeros((COLUMNS, DIRECTIONS), tl.float64), tl.zeros((COLUMNS,), tl.float64)
    for first in range(0, tasks, TASKS):
        t = _span(first, TASKS)
        D = _differences(values, stride, base, base_columns, tasks, columns, t[None, :], j[:, None])
        M = tl.load(mixing + t[:, None] * rank + k, (t < tasks)[:, None] & (k < rank), 0)
        sums = tl.dot(_widened(D), M, sums, "ieee", out_dtype=tl.float64)
        totals += tl.sum(D.to(tl.float64), 1)
    tl.store(out + j[:, None] * rank + k, sums.to(tl.float32), (j < columns)[:, None] & (k < rank))
    if tl.program_id(1) == 0:
        tl.store(mean + j, (totals / tasks).to(tl.float32), j < columns)


@triton.jit(do_not_specialize=[*_SIZES, "rank"])
def sketch_kernel(
    values: tl.tensor,
    stride: tl.int64,
    base: tl.tensor,
    base_columns: tl.int64,
    tasks: tl.int64,
    columns: tl.int64,
    Q: tl.tensor,
    rank: tl.int64,
    partials: tl.tensor,
    TASKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIRECTIONS: tl.constexpr,
) -> None:
    """`partials` [parts, tasks, rank + 1] gains D Dᵀ Q, and the squared lengths of D's rows."""
    k = _span(tl.program_id(0) * DIRECTIONS, DIRECTIONS)[None, :]
    part = tl.program_id(1).to(tl.int64)
    own = partials + part * tasks * (rank + 1)
    for first_column in range(part * COLUMNS, columns, tl.num_programs(1) * COLUMNS):
        j, DtQ = _span(first_column, COLUMNS), tl.zeros((COLUMNS, DIRECTIONS), tl.float32)
        for first in range(0, tasks, TASKS):
            t = _span(first, TASKS)
            Dt = _differences(
                values, stride, base, base_columns, tasks, columns, t[None, :], j[:, None]
            )
            q = tl.load(Q + t[:, None] * rank + k, (t < tasks)[:, None] & (k < rank), 0)
            DtQ = tl.dot(Dt, q, DtQ, "ieee")
        for first in range(0, tasks, TASKS):  # these columns are still in cache
            t = _span(first, TASKS)
            D = _differences(
                values, stride, base, base_columns, tasks, columns, t[:, None], j[None, :]
            )
            at, inside = own + t[:, None] * (rank + 1) + k, (t < tasks)[:, None] & (k < rank)
            tl.store(at, tl.dot(D, DtQ, tl.load(at, inside, 0), "ieee"), inside)
            if tl.program_id(0) == 0:
                energies = own + t * (rank + 1) + rank
                total = tl.load(energies, t < tasks, 0) + tl.sum(D * D, 1)
                tl.debug_barrier()  # several warps hold each number, and all must have read it
                tl.store(energies, total, t < tasks)
        tl.debug_barrier()


def _block(values: Tensor, base: Tensor | None) -> tuple[object, ...]:
    unread = values.new_empty(1, dtype=torch.float32) if base is None else base
    return values, values.stride(0), unread, 0 if base is None else len(base), *values.shape


def _parts(columns: int, programs_per_part: int, values_per_part: int) -> int:
    most = min(PROGRAMS // programs_per_part, MOST_PARTIAL_VALUES // values_per_part)
    return max(1, min(triton.cdiv(columns, 4 * COLUMNS), most))


def gram(values: Tensor, base: Tensor | None) -> Tensor:
    tasks, columns = values.shape
    blocks = triton.cdiv(tasks, TASKS)
    parts = _parts(columns, blocks * (blocks + 1) // 2, tasks**2)
    partials = values.new_empty((parts, tasks, tasks), dtype=torch.float64)
    gram_kernel[(blocks, blocks, parts)](
        *_block(values, base), partials, TASKS, COLUMNS, num_warps=WARPS, num_stages=2
    )
    return partials.sum(dim=0)


def combine(values: Tensor, base: Tensor | None, mixing: Tensor) -> tuple[Tensor, Tensor]:
    columns, rank = values.shape[1], mixing.shape[1]
    out = values.new_empty((columns, rank), dtype=torch.float32)
    mean = out.new_empty(columns)
    combine_kernel[(triton.cdiv(columns, COLUMNS), triton.cdiv(rank, DIRECTIONS))](
        *_block(values, base),
        mixing,
        rank,
        out,
        mean,
        TASKS,
        COLUMNS,
        DIRECTIONS,
        num_warps=WARPS,
        num_stages=2,
    )
    return out, mean


def sketch(values: Tensor, base: Tensor | None, Q: Tensor) -> tuple[Tensor, Tensor]:
    (tasks, columns), rank = values.shape, Q.shape[1]
    blocks = triton.cdiv(rank, DIRECTIONS)
    parts = _parts(columns, blocks, tasks * (rank + 1))
    partials = Q.new_zeros((parts, tasks, rank + 1))
    sketch_kernel[(blocks, parts)](
        *_block(values, base),
        Q,
        rank,
        partials,
        TASKS,
        COLUMNS,
        DIRECTIONS,
        num_warps=WARPS,
        num_stages=1,
    )
    sums = partials.sum(dim=0)
    return sums[:, :-1], sums[:, -1]
