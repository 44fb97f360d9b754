"""project, back_project, subgd_step and subadam_step: two launches for a whole step.

The last program of the first launch to finish adds the partial sums, in their order, and applies
the optimizer's rule to the r numbers.
"""

from torch import Tensor

import triton
import triton.language as tl

from .operands import (
    ENTRY_WORDS,
    GROUP,
    TILE,
    add_to_values,
    find_entry,
    load_basis,
    load_scales,
    load_values,
    locate,
    offsets_of,
    pointer_at,
    tiles_of,
)
from .shapes import SHAPES

# A thread takes one strip at a time: WIDTH neighbouring rows of DIRECTIONS directions.
STRIP_BYTES = 16

PROJECT, SUBGD, SUBADAM = (tl.constexpr(i) for i in range(3))
RATE_ADDRESS, RATE, DECAY, BETA1, BETA2, EPS = (tl.constexpr(i) for i in range(6))
COEFFICIENTS, MEAN, SQUARE, COUNT, GROUP_WORDS = (tl.constexpr(i) for i in range(6, 11))
_SUMS = tl.constexpr(32)  # partial sums, and directions, that the last program takes at a time


@triton.jit
def _setting(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def _one_minus_power(beta: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(beta > 0, 1 - tl.exp(count * tl.log(tl.where(beta > 0, beta, 1))), 1)


@triton.jit
def _apply_rule(
    rule: tl.tensor, group: tl.tensor, p: tl.tensor, w: tl.tensor, k: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Returns Δc. SubGD keeps its momentum in BETA1, `nesterov` in BETA2, its velocity in MEAN."""
    rate, decay, beta1 = _setting(group + RATE), _setting(group + DECAY), _setting(group + BETA1)
    if tl.load(group + RATE_ADDRESS) != 0:
        rate = tl.load(pointer_at(group + RATE_ADDRESS, tl.float32)).to(tl.float64)
    beta2 = _setting(group + BETA2)
    c_at = pointer_at(group + COEFFICIENTS, tl.float32) + k
    m_at = pointer_at(group + MEAN, tl.float32) + k
    c, m = tl.load(c_at, wanted, 0).to(tl.float64), tl.load(m_at, wanted, 0).to(tl.float64)
    if rule == SUBGD:
        direction = p + decay * c
        m = tl.where(beta1 != 0, beta1 * m + direction, m)
        with_momentum = tl.where(beta2 != 0, direction + beta1 * m, m)
        step = -rate * w * tl.where(beta1 != 0, with_momentum, direction)
    else:
        v_at = pointer_at(group + SQUARE, tl.float32) + k
        count = tl.load(pointer_at(group + COUNT, tl.float32)).to(tl.float64) + 1
        m = beta1 * m + (1 - beta1) * p
        v = beta2 * tl.load(v_at, wanted, 0).to(tl.float64) + (1 - beta2) * p * p
        root = tl.sqrt(v / _one_minus_power(beta2, count)) + _setting(group + EPS)
        step = -rate * (w * m / _one_minus_power(beta1, count) / root + decay * c)
        tl.debug_barrier()  # several warps may hold each number, and all must have read it
        tl.store(v_at, v.to(tl.float32), wanted)
    tl.debug_barrier()
    tl.store(m_at, m.to(tl.float32), wanted)
    tl.store(c_at, (c + step).to(tl.float32), wanted)
    return step.to(tl.float32)


@triton.jit
def _finish(
    partials: tl.tensor,
    parts: tl.tensor,
    rank: tl.tensor,
    unit: tl.tensor,
    weights: tl.tensor,
    rule: tl.tensor,
    groups: tl.tensor,
    group_count: tl.tensor,
    out: tl.tensor,
) -> None:
    """`out` is [1 + groups, rank + 1]: Vᵀg and whether it is finite, then each group's Δc."""
    broken = tl.zeros((), tl.int32)
    for first in range(0, rank, _SUMS):
        k = first + tl.arange(0, _SUMS)
        sums = tl.zeros((_SUMS, _SUMS), tl.float64)
        for first_part in range(0, parts, _SUMS):
            part = first_part + tl.arange(0, _SUMS).to(tl.int64)[:, None]
            wanted = (part < parts) & (k < rank)[None, :]
            sums += tl.load(partials + part * rank + k[None, :], wanted, 0, volatile=True).to(
                tl.float64
            )
        p = (tl.sum(sums, 0) * unit).to(tl.float32)
        tl.store(out + k, p, k < rank)
        broken += tl.sum(tl.where(tl.abs(p) < float("inf"), 0, 1))
    tl.store(out + rank, (broken == 0).to(tl.float32))
    tl.debug_barrier()

    if broken == 0:
        for index in range(group_count):
            group = groups + index * GROUP_WORDS
            for first in range(0, rank, _SUMS):
                k = first + tl.arange(0, _SUMS)
                p, w = tl.load(out + k, k < rank, 0), tl.load(weights + k, k < rank, 0)
                step = _apply_rule(rule, group, p.to(tl.float64), w.to(tl.float64), k, k < rank)
                tl.store(out + (1 + index) * (rank + 1) + k, step, k < rank)
            if rule == SUBADAM:
                count = pointer_at(group + COUNT, tl.float32)
                taken = tl.load(count)
                tl.debug_barrier()
                tl.store(count, taken + 1)


@triton.jit(do_not_specialize=["rank", "count", "pieces", "parts", "rule", "group_count"])
def project_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    rank: tl.int64,
    unit: tl.float32,
    table: tl.tensor,
    count: tl.int64,
    pieces: tl.int64,
    partials: tl.tensor,
    parts: tl.int64,
    weights: tl.tensor,
    rule: tl.int32,
    settings: tl.tensor,
    group_count: tl.int64,
    out: tl.tensor,
    STRIPS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    STRIDED: tl.constexpr,
) -> None:
    # Neighbouring programs take other directions of the same rows, and share g through the cache.
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(rank, DIRECTIONS)
    part, k = program // blocks, program % blocks * DIRECTIONS + tl.arange(0, DIRECTIONS)
    piece, end_piece = pieces * part // parts, pieces * (part + 1) // parts
    index, TILES = find_entry(table, count, piece), STRIPS * WIDTH // TILE

    sums = tl.zeros((DIRECTIONS, STRIPS), tl.float32)
    while piece < end_piece:
        entry = table + index * ENTRY_WORDS
        first_tile, end_tile = tiles_of(entry, piece, end_piece)
        for first in range(first_tile, end_tile, TILES):
            tiles = tl.minimum(end_tile - first, TILES).to(tl.int32)
            places, inside = locate(entry, first, tiles, STRIPS * WIDTH)
            g = load_values(entry, offsets_of(entry, places) if STRIDED else places, inside)
            V = load_basis(values, rank, first, tiles, k, STRIPS, WIDTH)
            dots = tl.sum(V * tl.reshape(g, (1, STRIPS, WIDTH)), 2)
            if values.dtype.element_ty == tl.int8:
                dots *= load_scales(scales, rank, first, tiles, k, STRIPS, WIDTH)
            sums += dots
        piece += end_tile - first_tile
        index += 1
    tl.store(partials + part * rank + k, tl.sum(sums, 1), k < rank)

    tl.debug_barrier()  # the ticket must follow every warp's store
    if tl.atomic_add(settings, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        tl.debug_barrier()
        tl.store(settings, 0)
        _finish(partials, parts, rank, unit, weights, rule, settings + 1, group_count, out)


@triton.jit(do_not_specialize=["rank", "count", "pieces", "gated"])
def back_project_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    rank: tl.int64,
    unit: tl.float32,
    table: tl.tensor,
    count: tl.int64,
    pieces: tl.int64,
    out: tl.tensor,
    gated: tl.int32,
    STRIPS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    STRIDED: tl.constexpr,
) -> None:
    part, parts = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    piece, end_piece = pieces * part // parts, pieces * (part + 1) // parts
    if gated != 0:
        end_piece = tl.where(tl.load(out + rank) != 0, end_piece, piece)
    index, TILES = find_entry(table, count, piece), STRIPS * WIDTH // TILE

    while piece < end_piece:
        entry = table + index * ENTRY_WORDS
        step = out + (1 + tl.load(entry + GROUP)) * (rank + 1)
        first_tile, end_tile = tiles_of(entry, piece, end_piece)
        for first in range(first_tile, end_tile, TILES):
            tiles = tl.minimum(end_tile - first, TILES).to(tl.int32)
            sums = tl.zeros((STRIPS, WIDTH), tl.float32)
            for first_direction in range(0, rank, DIRECTIONS):
                k = first_direction + tl.arange(0, DIRECTIONS)
                V = load_basis(values, rank, first, tiles, k, STRIPS, WIDTH)
                factors = tl.load(step + k, k < rank, 0)[:, None] * unit
                if values.dtype.element_ty == tl.int8:
                    factors *= load_scales(scales, rank, first, tiles, k, STRIPS, WIDTH)
                sums += tl.sum(V * factors[:, :, None], 0)
            change = tl.reshape(sums, (STRIPS * WIDTH,))
            places, inside = locate(entry, first, tiles, STRIPS * WIDTH)
            offsets = offsets_of(entry, places) if STRIDED else places
            add_to_values(entry, places, offsets, inside, change)
        piece += end_tile - first_tile
        index += 1


def _launch(
    values: Tensor, strided: bool
) -> tuple[tuple[int, int, int, bool], dict[str, int], int]:
    """The kernels' constants, the options; and the programs that a processor holds."""
    shape = SHAPES["step, strided" if strided else f"step, {values.itemsize}"]
    (directions, resident), threads = shape.tile, 32 * shape.warps
    registers = min((1 << 16) // (threads * resident) // 8 * 8, 255)
    # Each value of a strided tensor takes registers for its offset.
    sizes = threads, 4 if strided else STRIP_BYTES // values.itemsize, directions, strided
    return sizes, shape.options | {"maxnreg": registers}, resident


def _parts(pieces: int, shape: tuple[int, int, int, bool], most: int) -> int:
    strips, width, _, _ = shape
    return max(1, min(-(-pieces * TILE.value // (strips * width)), most))


def project(
    basis: tuple[Tensor, Tensor, int, float],
    table: tuple[Tensor, int, int, bool],
    weights: Tensor,
    rule: int,
    settings: Tensor,
    out: Tensor,
    processors: int,
) -> None:
    """`basis` is its values, scales, rank and unit; `table` its words, entries and pieces, and
    whether any tensor is strided."""
    shape, options, resident = _launch(basis[0], table[3])
    blocks = -(-basis[2] // shape[2])
    parts = _parts(table[2], shape, resident * processors // blocks)
    partials = out.new_empty((parts, basis[2]))
    project_kernel[(parts * blocks,)](
        *basis,
        *table[:3],
        partials,
        parts,
        weights,
        rule,
        settings,
        len(out) - 1,
        out,
        *shape,
        **options,
    )


def back_project(
    basis: tuple[Tensor, Tensor, int, float],
    table: tuple[Tensor, int, int, bool],
    out: Tensor,
    gated: bool,
    processors: int,
) -> None:
    """If `gated`, it does nothing after a projection that was not finite."""
    shape, options, resident = _launch(basis[0], table[3])
    back_project_kernel[(_parts(table[2], shape, resident * processors),)](
        *basis, *table[:3], out, int(gated), *shape, **options
    )
