"""Reading the basis, and the tensors that a table lists. backends/tables.py gives its format."""

import triton
import triton.language as tl

TILE = tl.constexpr(64)

ADDRESS, DTYPE, FIRST_ROW, END_ROW = (tl.constexpr(i) for i in range(4))
FIRST_PIECE, RESIDUAL, GROUP, AXES = (tl.constexpr(i) for i in range(4, 8))
LENGTHS, STRIDES, ENTRY_WORDS = tl.constexpr(8), tl.constexpr(16), tl.constexpr(24)
FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = (tl.constexpr(i) for i in range(4))


@triton.jit
def load_basis(
    values: tl.tensor,
    rank: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    k: tl.tensor,
    STRIPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[directions, strips, width], unscaled: directions `k` of the next `tiles` tiles, or zeros."""
    j = tl.arange(0, STRIPS * WIDTH)[None, :]
    own = (
        values + tl.cast(first_tile, tl.int64) * rank * TILE + (j // TILE * rank * TILE + j % TILE)
    )
    V = tl.load(own + k[:, None] * TILE, (j // TILE < tiles) & (k < rank)[:, None], 0)
    return tl.reshape(V, (k.shape[0], STRIPS, WIDTH)).to(tl.float32)


@triton.jit
def load_scales(
    scales: tl.tensor,
    rank: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    k: tl.tensor,
    STRIPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[directions, strips], of an int8 basis."""
    tile = tl.arange(0, STRIPS)[None, :] // (TILE // WIDTH)
    wanted = (tile < tiles) & (k < rank)[:, None]
    return tl.load(scales + (tl.cast(first_tile, tl.int64) + tile) * rank + k[:, None], wanted, 0)


@triton.jit
def find_entry(table: tl.tensor, count: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """The index of the tensor that has this piece."""
    low = tl.zeros((), tl.int64)
    high = low + count
    while high - low > 1:
        middle = (low + high) // 2
        below = tl.load(table + middle * ENTRY_WORDS + FIRST_PIECE) <= piece
        low = tl.where(below, middle, low)
        high = tl.where(below, high, middle)
    return low


@triton.jit
def tiles_of(
    entry: tl.tensor, piece: tl.tensor, end_piece: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The tensor's tiles from this piece on, as far as `end_piece`."""
    first = tl.load(entry + FIRST_ROW) // TILE + piece - tl.load(entry + FIRST_PIECE)
    return first, tl.minimum(tl.cdiv(tl.load(entry + END_ROW), TILE), first + end_piece - piece)


@triton.jit
def locate(
    entry: tl.tensor, first_tile: tl.tensor, tiles: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next rows of the basis as row-major indices, and which of them the tensor has."""
    j, first_row = tl.arange(0, COUNT), tl.cast(first_tile, tl.int64) * TILE
    first = tl.load(entry + FIRST_ROW) - first_row
    end = tl.minimum(tl.load(entry + END_ROW) - first_row, tiles * TILE)
    return j - first, (j >= tl.maximum(first, 0).to(tl.int32)) & (j < end.to(tl.int32))


@triton.jit
def offsets_of(entry: tl.tensor, index: tl.tensor) -> tl.tensor:
    rest, offsets = index, tl.zeros_like(index)
    for axis in range(tl.load(entry + AXES) - 1):
        length = tl.load(entry + LENGTHS + axis)
        offsets += rest % length * tl.load(entry + STRIDES + axis)
        rest = rest // length
    return offsets + rest * tl.load(entry + STRIDES + tl.load(entry + AXES) - 1)


@triton.jit
def pointer_at(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(word).to(tl.pointer_type(dtype))


@triton.jit
def load_values(entry: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    dtype = tl.load(entry + DTYPE)
    if dtype == FLOAT32:
        x = tl.load(pointer_at(entry + ADDRESS, tl.float32) + offsets, inside, 0)
    elif dtype == BFLOAT16:
        bits = tl.load(pointer_at(entry + ADDRESS, tl.uint16) + offsets, inside, 0)
        x = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif dtype == FLOAT16:
        x = tl.load(pointer_at(entry + ADDRESS, tl.float16) + offsets, inside, 0).to(tl.float32)
    else:
        x = tl.load(pointer_at(entry + ADDRESS, tl.float64) + offsets, inside, 0).to(tl.float32)
    return x


@triton.jit
def add_to_values(
    entry: tl.tensor, index: tl.tensor, offsets: tl.tensor, inside: tl.tensor, change: tl.tensor
) -> None:
    dtype = tl.load(entry + DTYPE)
    if dtype == FLOAT32:
        singles = pointer_at(entry + ADDRESS, tl.float32) + offsets
        tl.store(singles, tl.load(singles, inside, 0) + change, inside)
    elif dtype == FLOAT64:
        doubles = pointer_at(entry + ADDRESS, tl.float64) + offsets
        tl.store(doubles, tl.load(doubles, inside, 0) + change.to(tl.float64), inside)
    else:
        residuals = pointer_at(entry + RESIDUAL, tl.float32) + index
        before, wanted = load_values(entry, offsets, inside), change + tl.load(residuals, inside, 0)
        exact = before + wanted
        if dtype == BFLOAT16:  # rounded by hand, since the interpreter truncates
            word = exact.to(tl.uint32, bitcast=True)
            word = tl.where(exact == exact, (word + 0x7FFF + (word >> 16 & 1)) >> 16, 0x7FC0)
            tl.store(pointer_at(entry + ADDRESS, tl.uint16) + offsets, word.to(tl.uint16), inside)
            after = (word << 16).to(tl.float32, bitcast=True)
        else:
            half = exact.to(tl.float16)
            tl.store(pointer_at(entry + ADDRESS, tl.float16) + offsets, half, inside)
            after = half.to(tl.float32)
        tl.store(residuals, wanted - (after - before), inside)
