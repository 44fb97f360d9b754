"""The basis V [n, r] as it lies in memory: tiles of [r][64], in one of four storage types."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE = 64
STORAGE_TYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.int8,
}
CPU = torch.device("cpu")

# A unit vector's entries are near 1/√n, which float16 resolves poorly past n ≈ 10⁷. They are at
# most 1, so they are stored as multiples of this.
_FLOAT16_UNIT = 2.0**-14
_BLOCK_VALUES = 1 << 20
_HUGE_PAGE = 2 << 20


def storage_name(dtype: torch.dtype | str) -> str:
    """The key of a type in STORAGE_TYPES, which is also its name in files."""
    return str(dtype).removeprefix("torch.")


def unit_of(dtype: torch.dtype) -> float:
    """What a stored 1 stands for, before any block scale."""
    return _FLOAT16_UNIT if dtype == torch.float16 else 1.0


def count_tiles(rows: int) -> int:
    return -(-rows // TILE)


def round_rows_up(rows: int) -> int:
    """The shortest length of a block that is at least `rows`, and after which another may start."""
    return TILE * count_tiles(rows)


def round_rows_down(rows: int) -> int:
    """The longest such length within `rows`, or the shortest of all if `rows` is below that."""
    return TILE * max(1, rows // TILE)


def split_rows(size: int, parts: int) -> list[slice]:
    """Divides the rows about evenly, where a block may start. Some parts may be empty."""
    starts = [TILE * (count_tiles(size) * part // parts) for part in range(parts)]
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], size], strict=True)]


def encoded_bytes(size: int, rank: int, dtype: torch.dtype) -> int:
    """The size of what `encode` makes of a whole basis."""
    return rank * (size * dtype.itemsize + (4 * count_tiles(size) if dtype == torch.int8 else 0))


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """Like torch.empty, but on huge pages where Linux offers them: a step reads every page."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a kernel built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def encode(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Rounds rows [m, r] of V to a storage type. int8 gets a scale per TILE rows of a direction."""
    if dtype != torch.int8:
        return (rows / unit_of(dtype) if dtype == torch.float16 else rows).to(dtype), None
    tiles = _tiled(rows.float())
    scales = tiles.abs().amax(dim=1) / 127
    steps = tiles / scales.clamp_min(torch.finfo(torch.float32).tiny)[:, None]
    return steps.round_().to(dtype).flatten(0, 1)[: len(rows)], scales


def decode(stored: Tensor, scales: Tensor | None) -> Tensor:
    rows = stored.float() * unit_of(stored.dtype)
    return rows if scales is None else rows * scales.repeat_interleave(TILE, 0)[: len(rows)]


def row_blocks(size: int, rank: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows small enough for temporaries."""
    rows = round_rows_down(_BLOCK_VALUES // rank)
    return ((start, min(start + rows, size)) for start in range(0, size, rows))


def _tiled(rows: Tensor) -> Tensor:
    """[m, r] as [tiles, TILE, r], filled up with zeros."""
    if len(rows) % TILE:
        rows = pad(rows, (0, 0, 0, -len(rows) % TILE))
    return rows.unflatten(0, (len(rows) // TILE, TILE))


@dataclass(frozen=True, eq=False)
class Tiles:
    """V[i, k] = unit · scales[i // TILE, k] · values[i // TILE, k, i % TILE].

    Rows are read and written in blocks that start at a multiple of TILE.
    """

    size: int
    values: Tensor
    scales: Tensor | None

    @classmethod
    def empty(cls, size: int, rank: int, dtype: torch.dtype, device: torch.device = CPU) -> "Tiles":
        tiles = count_tiles(size)
        scales = allocate((tiles, rank), torch.float32, device) if dtype == torch.int8 else None
        return cls(size, allocate((tiles, rank, TILE), dtype, device), scales)

    @classmethod
    def from_dense(cls, V: Tensor, dtype: torch.dtype = torch.float32) -> "Tiles":
        basis = cls.empty(len(V), V.shape[1], dtype, V.device)
        for start, stop in basis.blocks():
            basis.write(start, *encode(V[start:stop], dtype))
        return basis

    @property
    def rank(self) -> int:
        return self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def blocks(self) -> Iterator[tuple[int, int]]:
        return row_blocks(self.size, self.rank)

    def write(self, start: int, stored: Tensor, scales: Tensor | None) -> None:
        """Takes rows as `encode` gives them."""
        tiles = slice(start // TILE, count_tiles(start + len(stored)))
        whole = len(stored) // TILE  # only the last tile may need padding, which copies
        self.values[tiles][:whole] = _tiled(stored[: whole * TILE]).mT
        if len(stored) % TILE:
            self.values[tiles][whole:] = _tiled(stored[whole * TILE :]).mT
        if self.scales is not None:
            assert scales is not None
            self.scales[tiles] = scales

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        """Gives rows as `write` takes them."""
        tiles = slice(start // TILE, count_tiles(stop))
        stored = self.values[tiles].mT.flatten(0, 1)[: stop - start]
        return stored, None if self.scales is None else self.scales[tiles]

    def rows(self, start: int, stop: int) -> Tensor:
        """V[start:stop] in float32."""
        return decode(*self.read(start, stop))

    def dense(self) -> Tensor:
        V = self.values.new_empty((self.size, self.rank), dtype=torch.float32)
        self.write_dense(V)
        return V

    def write_dense(self, out: Tensor) -> None:
        for start, stop in self.blocks():
            out[start:stop] = self.rows(start, stop)

    def cast(self, dtype: torch.dtype) -> "Tiles":
        if dtype == self.values.dtype:
            return self
        cast = Tiles.empty(self.size, self.rank, dtype, self.values.device)
        for start, stop in self.blocks():
            cast.write(start, *encode(self.rows(start, stop), dtype))
        return cast

    def to(self, device: torch.device) -> "Tiles":
        return self if device == self.values.device else self._copy(self.rank, device)

    def part(self, rows: slice) -> "Tiles":
        """A view."""
        tiles = slice(rows.start // TILE, count_tiles(rows.stop))
        scales = None if self.scales is None else self.scales[tiles]
        return Tiles(rows.stop - rows.start, self.values[tiles], scales)

    def truncate(self, rank: int) -> "Tiles":
        return self if rank == self.rank else self._copy(rank, self.values.device)

    def _copy(self, rank: int, device: torch.device) -> "Tiles":
        copy = Tiles.empty(self.size, rank, self.values.dtype, device)
        copy.values.copy_(self.values[:, :rank])
        if copy.scales is not None and self.scales is not None:
            copy.scales.copy_(self.scales[:, :rank])
        return copy


def take_rows(
    read: Callable[[int, int], tuple[Tensor, Tensor | None]],
    wanted: Sequence[range],
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tiles, list[int]]:
    """Copies ascending ranges of rows out of a basis of this shape, which `read` reads.

    Returns a smaller basis, and the row in it at which each range starts (-1 for an empty one).
    Whole tiles are copied, so that int8 keeps its scales.
    """
    (size, rank), runs, starts, taken = shape, list[range](), [], 0
    for rows in wanted:
        if rows:
            first, end = rows.start // TILE, count_tiles(rows.stop)
            if runs and first <= runs[-1].stop:
                taken -= len(runs[-1])
                first = runs.pop().start
            runs.append(range(first, end))
            starts.append(TILE * (taken - first) + rows.start)
            taken += end - first
        else:
            starts.append(-1)

    with torch.inference_mode(False):
        basis, done = Tiles.empty(TILE * max(taken, 1), rank, dtype, device), 0
    for tiles in runs or [range(1)]:  # the kernels take no empty basis
        first, end = TILE * tiles.start, min(TILE * tiles.stop, size)
        for start, stop in row_blocks(end - first, rank):
            basis.write(done + start, *read(first + start, first + stop))
        done += TILE * len(tiles)
    return basis, starts


Basis = Tiles  # the name that pickled optimizers know it by
