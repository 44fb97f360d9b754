"""fleet_subgd_step on tensor cores, and fleet_adam_step."""

from torch import Tensor

import triton
import triton.language as tl

from .operands import TILE

TASKS, DIRECTIONS, WARPS = 64, 32, 8
ADAM_BLOCK = 1024
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bfloat16 that add up to x exactly."""
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    middle = ((x - high).to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    if _INTERPRETED:  # whose bfloat16 products are wrong; in float32 these are the same
        return high, middle, x - high - middle
    else:
        return high.to(tl.bfloat16), middle.to(tl.bfloat16), (x - high - middle).to(tl.bfloat16)


@triton.jit
def _times_stored(x: tl.tensor, stored: tl.tensor) -> tl.tensor:
    """x @ stored to float32 accuracy, which TF32 would not give. The smallest terms come first."""
    x0, x1, x2 = _split(x)
    v0, v1, v2 = _split(stored.to(tl.float32))
    product = tl.dot(x2, v0)
    if stored.dtype == tl.float32:
        product = tl.dot(x0, v2, product)
    if stored.dtype == tl.float32 or stored.dtype == tl.float16:  # the others fit in one part
        product = tl.dot(x0, v1, tl.dot(x1, v1, product))
    return tl.dot(x0, v0, tl.dot(x1, v0, product))


@triton.jit
def _own_tiles(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    part, parts, tiles = tl.program_id(1).to(tl.int64), tl.num_programs(1), tl.cdiv(size, TILE)
    return tiles * part // parts, tiles * (part + 1) // parts


@triton.jit(do_not_specialize=["rank", "size", "tasks"])
def fleet_project_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    rank: tl.int64,
    size: tl.int64,
    rates: tl.tensor,
    tasks: tl.int64,
    grads: tl.tensor,
    partials: tl.tensor,
    TASKS: tl.constexpr,
    DIRECTIONS: tl.constexpr,
) -> None:
    t = tl.program_id(0).to(tl.int64) * TASKS + tl.arange(0, TASKS)[:, None]
    k = tl.program_id(2).to(tl.int64) * DIRECTIONS + tl.arange(0, DIRECTIONS)[None, :]
    moving, within = tl.load(rates + t, t < tasks, 0) != 0, tl.arange(0, TILE)
    first_tile, end_tile = _own_tiles(size)
    sums = tl.zeros((TASKS, DIRECTIONS), tl.float32)
    for tile in range(first_tile, end_tile):
        columns = tl.cast(tile, tl.int64) * TILE + within[None, :]
        rows = tl.cast(tile, tl.int64) * rank + k
        g = tl.load(grads + t * size + columns, moving & (columns < size), 0)
        # From zero for each tile, since tensor cores truncate a long sum where they should round.
        product = _times_stored(g, tl.load(values + rows * TILE + within[:, None], k < rank, 0))
        if values.dtype.element_ty == tl.int8:
            product *= tl.load(scales + rows, k < rank, 0)
        sums += product
    part = tl.program_id(1).to(tl.int64)
    tl.store(partials + (part * tasks + t) * rank + k, sums, (t < tasks) & (k < rank))


@triton.jit(do_not_specialize=["rank", "size", "tasks"])
def fleet_back_project_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    rank: tl.int64,
    unit: tl.float32,
    size: tl.int64,
    weights: tl.tensor,
    rates: tl.tensor,
    tasks: tl.int64,
    partials: tl.tensor,
    theta: tl.tensor,
    coefficients: tl.tensor,
    TASKS: tl.constexpr,
    DIRECTIONS: tl.constexpr,
) -> None:
    t = tl.program_id(0).to(tl.int64) * TASKS + tl.arange(0, TASKS)[:, None]
    rate, within = tl.load(rates + t, t < tasks, 0), tl.arange(0, TILE)[None, :]
    first_tile, end_tile = _own_tiles(size)
    for first_direction in range(0, rank, DIRECTIONS):
        k = first_direction + tl.arange(0, DIRECTIONS).to(tl.int64)
        wanted = (rate != 0) & (k < rank)[None, :]
        p, part_at = tl.zeros((TASKS, DIRECTIONS), tl.float32), partials + t * rank + k[None, :]
        for _ in range(tl.num_programs(1)):
            p += tl.load(part_at, wanted, 0)
            part_at += tl.cast(tasks, tl.int64) * rank
        step = -rate * tl.load(weights + k, k < rank, 0)[None, :] * (p * unit)
        if tl.program_id(1) == 0:
            c_at = coefficients + t * rank + k[None, :]
            tl.store(c_at, tl.load(c_at, wanted, 0) + step, wanted)

        for tile in range(first_tile, end_tile):
            rows, factors = tl.cast(tile, tl.int64) * rank + k, step * unit
            if values.dtype.element_ty == tl.int8:
                factors *= tl.load(scales + rows, k < rank, 0)[None, :]
            stored = tl.load(values + rows[:, None] * TILE + within, (k < rank)[:, None], 0)
            columns = tl.cast(tile, tl.int64) * TILE + within
            at, inside = theta + t * size + columns, (rate != 0) & (columns < size)
            tl.store(at, tl.load(at, inside, 0) + _times_stored(factors, stored), inside)
        tl.debug_barrier()  # the next directions read what these have written


def fleet_subgd_step(
    basis: tuple[Tensor, Tensor, int, float],
    weights: Tensor,
    rates: Tensor,
    grads: Tensor,
    theta: Tensor,
    coefficients: Tensor,
) -> None:
    (values, scales, rank, _), (tasks, size) = basis, theta.shape
    # A function of n alone, so that no task's sums depend on how many tasks there are.
    parts = max(1, min(len(values) // 8, 128))
    partials = theta.new_empty((parts, tasks, rank))
    grid, shape = (triton.cdiv(tasks, TASKS), parts), (TASKS, DIRECTIONS)
    fleet_project_kernel[(*grid, triton.cdiv(rank, DIRECTIONS))](
        values,
        scales,
        rank,
        size,
        rates,
        tasks,
        grads,
        partials,
        *shape,
        num_warps=WARPS,
        num_stages=2,
    )
    fleet_back_project_kernel[grid](
        *basis,
        size,
        weights,
        rates,
        tasks,
        partials,
        theta,
        coefficients,
        *shape,
        num_warps=WARPS,
        num_stages=1,
    )


@triton.jit(do_not_specialize=["size"])
def fleet_adam_kernel(
    rates: tl.tensor,
    grads: tl.tensor,
    theta: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    size: tl.int64,
    beta1: tl.float32,
    rest1: tl.float32,
    beta2: tl.float32,
    rest2: tl.float32,
    step_size: tl.float32,
    root_scale: tl.float32,
    eps: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(size, BLOCK)
    rate = tl.load(rates + program // blocks)
    columns = program % blocks * BLOCK + tl.arange(0, BLOCK)
    at, inside = program // blocks * size + columns, columns < tl.where(rate != 0, size, 0)
    g = tl.load(grads + at, inside, 0)
    m = beta1 * tl.load(mean + at, inside, 0) + rest1 * g
    v = beta2 * tl.load(square + at, inside, 0) + rest2 * g * g
    tl.store(mean + at, m, inside)
    tl.store(square + at, v, inside)
    change = rate * step_size * m / (tl.sqrt_rn(v) * root_scale + eps)
    tl.store(theta + at, tl.load(theta + at, inside, 0) - change, inside)


def fleet_adam_step(
    rates: Tensor,
    grads: Tensor,
    theta: Tensor,
    mean: Tensor,
    square: Tensor,
    count: int,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    tasks, size = theta.shape
    factors = beta1, 1 - beta1, beta2, 1 - beta2, 1 / (1 - beta1**count), (1 - beta2**count) ** -0.5
    fleet_adam_kernel[(tasks * triton.cdiv(size, ADAM_BLOCK),)](
        rates, grads, theta, mean, square, size, *map(float, factors), float(eps), ADAM_BLOCK
    )
