"""A dense basis in a subspace file, by blocks of rows. One tensor's has a prefix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.basis import CPU, STORAGE_TYPES, Tiles, encode, row_blocks, unit_of
from ..storage.container import StreamChecksum, StreamedFile
from ..storage.safetensors_file import Specs
from .file_format import Payload, Piece, finite_rows, require
from .spectrum import Factors
from .tiled import TiledBasis

# Rows per int8 scale, fixed by the format. `encode` must group its rows in the same way.
_SCALE_ROWS = 64


class Rows(NamedTuple):
    """Rows of the basis, as `encode` gives them, and of the mean difference."""

    start: int
    stored: Tensor
    scales: Tensor | None
    mean: Tensor


@dataclass(frozen=True)
class PendingRows:
    """A basis that one more pass over the differences will give."""

    factors: Factors
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return self.factors.mixing.shape[1]

    def gathered(self) -> TiledBasis:
        share, device = self.factors.reader.share, self.factors.reader.source.device
        basis = _gather(self._blocks(), share.size, self.rank, self.dtype, device)
        share.complete(basis.tiles, basis.mean_delta)
        return basis

    def payload(self, prefix: str) -> Payload:
        size = self.factors.reader.share.size
        return _payload(prefix, size, self.rank, self.dtype, self._blocks())

    def _blocks(self) -> Iterator[Rows]:
        """This process's rows, rounded to the storage type."""
        for start, rows, mean in self.factors.rows():
            yield Rows(start, *encode(rows, self.dtype), mean)


def dense_payload(prefix: str, basis: TiledBasis) -> Payload:
    blocks = (
        Rows(start, *basis.tiles.read(start, stop), basis.mean_delta[start:stop])
        for start, stop in basis.tiles.blocks()
    )
    return _payload(prefix, basis.size, basis.rank, basis.dtype, blocks)


class DenseReader:
    """Making one checks the header, and raises a ValueError if that is wrong."""

    def __init__(self, file: StreamedFile, prefix: str, size: int) -> None:
        self._file, self._prefix, self.size = file, prefix, size
        self.dtype, (_, self.rank) = file.spec(f"{prefix}basis")
        require(self.dtype in STORAGE_TYPES.values(), "basis")
        for name, spec in _specs(prefix, size, self.rank, self.dtype).items():
            require(file.spec(name) == spec, name)
        require(file.fields["basis_unit"] == unit_of(self.dtype), "unit")
        require(file.fields["scale_rows"] == _SCALE_ROWS, "rows per scale")

    def read(
        self, start: int, stop: int, checksum: StreamChecksum | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Reads rows of the basis as they are stored, and their scales if they are int8."""
        scales = None
        if self.dtype == torch.int8:
            groups = slice(start // _SCALE_ROWS, _count_scales(stop))
            scales = finite_rows(self._file, f"{self._prefix}basis_scales", groups, checksum)
        return finite_rows(self._file, f"{self._prefix}basis", slice(start, stop), checksum), scales

    def blocks(self, rows: slice, checksum: StreamChecksum | None) -> Iterator[Rows]:
        """Reads these rows, such as a `Share` has. Each block's `start` is relative to them."""
        first, end, _ = rows.indices(self.size)
        for start, stop in row_blocks(end - first, self.rank):
            own = slice(first + start, first + stop)
            mean = finite_rows(self._file, f"{self._prefix}mean_delta", own, checksum)
            yield Rows(start, *self.read(own.start, own.stop, checksum), mean)

    def load(self, checksum: StreamChecksum | None, rows: slice = slice(None)) -> TiledBasis:
        count = len(range(self.size)[rows])
        return _gather(self.blocks(rows, checksum), count, self.rank, self.dtype, CPU)


def _payload(
    prefix: str, size: int, rank: int, dtype: torch.dtype, blocks: Iterable[Rows]
) -> Payload:
    def piece_of(block: Rows) -> Piece:
        piece = {"basis": (block.start, block.stored), "mean_delta": (block.start, block.mean)}
        if block.scales is not None:
            piece["basis_scales"] = block.start // _SCALE_ROWS, block.scales
        return {prefix + name: rows for name, rows in piece.items()}

    fields = {"basis_unit": unit_of(dtype), "scale_rows": _SCALE_ROWS}
    return Payload(fields, _specs(prefix, size, rank, dtype), map(piece_of, blocks))


def _count_scales(rows: int) -> int:
    return -(-rows // _SCALE_ROWS)


def _specs(prefix: str, size: int, rank: int, dtype: torch.dtype) -> Specs:
    specs: Specs = {"mean_delta": (torch.float32, (size,)), "basis": (dtype, (size, rank))}
    if dtype == torch.int8:
        specs["basis_scales"] = (torch.float32, (_count_scales(size), rank))
    return {prefix + name: spec for name, spec in specs.items()}


def _gather(
    blocks: Iterable[Rows], size: int, rank: int, dtype: torch.dtype, device: torch.device
) -> TiledBasis:
    tiles = Tiles.empty(size, rank, dtype, device)
    mean = torch.empty(size, dtype=torch.float32, device=device)  # the host waits for each copy
    for block in blocks:
        tiles.write(block.start, block.stored, block.scales)
        mean[block.start : block.start + len(block.mean)] = block.mean
    return TiledBasis(tiles, mean.cpu())
