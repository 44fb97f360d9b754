"""fleet_subgd_step on tensor cores, and fleet_adam_step.

Triton specializes on a `size` that 16 divides, and then loads the tasks' rows as vectors too.
"""

import math

import torch
from torch import Tensor

import triton
import triton.language as tl

from .operands import TILE
from .shapes import SHAPES
from .tensor_cores import exact_dot


@triton.jit
def _own_tiles(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    part, parts, tiles = tl.program_id(1).to(tl.int64), tl.num_programs(1), tl.cdiv(size, TILE)
    return tiles * part // parts, tiles * (part + 1) // parts


@triton.jit(do_not_specialize=["rank", "tasks"])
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
    ROWS: tl.constexpr,
) -> None:
    t = tl.program_id(0).to(tl.int64) * TASKS + tl.arange(0, TASKS)[:, None]
    k = tl.program_id(2).to(tl.int64) * DIRECTIONS + tl.arange(0, DIRECTIONS)[None, :]
    moving, within = tl.load(rates + t, t < tasks, 0) != 0, tl.arange(0, ROWS)
    first_tile, end_tile = _own_tiles(size)
    sums = tl.zeros((TASKS, DIRECTIONS), tl.float32)
    for index in range(first_tile * (TILE // ROWS), end_tile * (TILE // ROWS)):
        first = tl.cast(index, tl.int64) * ROWS  # of the basis's rows, which lie in one tile
        columns, rows = first + within[None, :], first // TILE * rank + k
        g = tl.load(grads + t * size + columns, moving & (columns < size), 0)
        stored = tl.load(values + rows * TILE + first % TILE + within[:, None], k < rank, 0)
        # From zero each time, since tensor cores truncate a long sum where they should round.
        product = exact_dot(g, stored)
        if values.dtype.element_ty == tl.int8:
            product *= tl.load(scales + rows, k < rank, 0)
        sums += product
    part = tl.program_id(1).to(tl.int64)
    tl.store(partials + (part * tasks + t) * rank + k, sums, (t < tasks) & (k < rank))


@triton.jit(do_not_specialize=["rank", "tasks"])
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
            tl.store(at, tl.load(at, inside, 0) + exact_dot(factors, stored), inside)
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
    shape = SHAPES["fleet_project"]
    grid = triton.cdiv(tasks, shape.tile[0]), parts, triton.cdiv(rank, shape.tile[1])
    operands = values, scales, rank, size, rates, tasks, grads, partials
    fleet_project_kernel[grid](*operands, *shape.tile, **shape.options)
    shape = SHAPES["fleet_back_project"]
    others = size, weights, rates, tasks, partials, theta, coefficients
    fleet_back_project_kernel[triton.cdiv(tasks, shape.tile[0]), parts](
        *basis, *others, *shape.tile, **shape.options
    )


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """By its series where the difference would cancel."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def fleet_adam_kernel(
    rates: tl.tensor,
    grads: tl.tensor,
    theta: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    count: tl.tensor,
    size: tl.int64,
    beta1: tl.float32,
    rest1: tl.float32,
    beta2: tl.float32,
    rest2: tl.float32,
    log1: tl.float32,
    log2: tl.float32,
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
    t = tl.load(count).to(tl.float32)
    step_size, root_scale = rate / _one_minus_exp(t * log1), tl.rsqrt(_one_minus_exp(t * log2))
    change = step_size * m / (tl.sqrt_rn(v) * root_scale + eps)
    tl.store(theta + at, tl.load(theta + at, inside, 0) - change, inside)


def fleet_adam_step(
    rates: Tensor,
    grads: Tensor,
    theta: Tensor,
    mean: Tensor,
    square: Tensor,
    count: int | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    (tasks, size), shape = theta.shape, SHAPES["fleet_adam"]
    if not isinstance(count, Tensor):
        count = theta.new_full((), count, dtype=torch.float64)
    logs = (math.log(max(beta, 1e-30)) for beta in (beta1, beta2))
    numbers = map(float, (beta1, 1 - beta1, beta2, 1 - beta2, *logs, eps))
    fleet_adam_kernel[(tasks * triton.cdiv(size, shape.tile[0]),)](
        rates, grads, theta, mean, square, count, size, *numbers, *shape.tile, **shape.options
    )
