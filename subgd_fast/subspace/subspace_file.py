"""Saving and opening a subspace file of any version."""

from collections.abc import Iterator

from ..backends.basis import CPU, decode, encoded_bytes
from ..files import PathLike
from ..storage.container import StreamChecksum, StreamedFile
from .bases import SubspaceBasis
from .block_file import BlockReader, block_payload
from .blocks import Block, energies_of, sample_of
from .contents import Contents
from .dense_file import DenseReader, dense_payload
from .file_format import FORMAT, read_contents, read_layout, write
from .tiled import TiledBasis


def save(path: PathLike, contents: Contents, V: SubspaceBasis) -> None:
    write(path, contents, dense_payload("", V) if isinstance(V, TiledBasis) else block_payload(V))


class SubspaceFile:
    """Opening checks the header. Values are checked as they are read, and against the checksum
    whenever all are read."""

    def __init__(self, path: PathLike) -> None:
        self._file = file = StreamedFile(path, FORMAT)
        self.reader: BlockReader | DenseReader
        with file.refusing_damage():
            layout = read_layout(file.fields)
            dense = file.version == 1
            self.reader = DenseReader(file, "", layout.size) if dense else BlockReader(file, layout)
            self.rank, self.dtype = self.reader.rank, self.reader.dtype
            self.contents = read_contents(file, layout, self.rank)

    @property
    def form(self) -> str:
        return self.reader.arrangement.form if isinstance(self.reader, BlockReader) else "dense"

    @property
    def asked_rank(self) -> int:
        """The `rank=` that gives these directions. If they are per tensor, the most of any."""
        if isinstance(self.reader, DenseReader):
            return self.rank
        return max(map(len, self.reader.arrangement.columns.values()))

    @property
    def basis_bytes(self) -> int:
        if isinstance(self.reader, DenseReader):
            return encoded_bytes(self.contents.layout.size, self.rank, self.dtype)
        names = (n for n in self._file.names if not n.endswith(("spectrum", "mean_delta")))
        return sum(map(self._file.nbytes, names))

    def load(self, rows: slice | None = None) -> SubspaceBasis:
        """`rows` are those of a `Share`, and only for one dense basis."""
        layout, checksum, reader = self.contents.layout, StreamChecksum(), self.reader
        V: SubspaceBasis
        if isinstance(reader, BlockReader):
            V = reader.arrangement.filled(layout.sizes, lambda i: reader.read(i, checksum), CPU)
        elif rows not in (None, slice(0, layout.size)):
            return reader.load(None, rows)
        else:
            V = reader.load(checksum)
        self._verify(checksum)
        return V

    def energy_by_tensor(self) -> dict[str, float]:
        """Reads the basis a piece at a time, since it may be larger than memory."""
        contents, checksum = self.contents, StreamChecksum()
        if isinstance(self.reader, BlockReader):
            found = contents.fractions(energies_of(self.blocks(checksum), contents.spectrum))
        else:
            blocks = self.reader.blocks(slice(None), checksum)
            found = contents.energy_by_tensor(decode(rows.stored, rows.scales) for rows in blocks)
        self._verify(checksum)
        return found

    def verify(self) -> None:
        """Reads all values, and keeps none."""
        self.energy_by_tensor()

    def identity(self) -> str:
        if isinstance(self.reader, BlockReader):
            sample = sample_of(self.blocks())
        else:
            sample = (decode(*self.reader.read(*rows)) for rows in self.contents.sampled_rows())
        return self.contents.identity(self.rank, self.dtype, sample)

    def blocks(self, checksum: StreamChecksum | None = None) -> Iterator[Block | None]:
        """Reads the blocks of a factored or per-tensor subspace, one after another."""
        assert isinstance(self.reader, BlockReader)
        columns = self.reader.arrangement.columns
        for index in range(len(self.contents.layout.names)):
            yield (
                Block(self.reader.read(index, checksum), columns[index])
                if index in columns
                else None
            )

    def _verify(self, checksum: StreamChecksum) -> None:
        checksum.add(0, self.contents.spectrum)
        self._file.verify(checksum)
