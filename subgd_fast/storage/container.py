"""A stored file has a kind, a version, JSON fields and tensors. docs/file-format.md specifies it.

`write` and `StoredFile` handle a file whole. `StreamedFile` reads rows of one that may not fit in
memory.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..files import PathLike, atomic_write
from .safetensors_file import DTYPE_CODES, Writer, bytes_of, read_header


@dataclass(frozen=True)
class Format:
    """A kind of file.

    Attributes:
        kind: its name in the metadata and in messages, such as "fleet".
        version: the one that is written. Every version from 1 up to it is read.
        writer: the call that writes such files, for messages.
    """

    kind: str
    version: int
    writer: str

    @property
    def tag(self) -> str:
        """The value of the metadata key `format`."""
        return f"subgd_fast.{self.kind}"

    def metadata(self, fields_json: str) -> dict[str, str]:
        return {"format": self.tag, "format_version": str(self.version), self.kind: fields_json}


def write(
    path: PathLike, format: Format, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Writes a file atomically. Tensors may have any device and strides, and may share memory."""
    on_host = {name: _storable(name, tensor) for name, tensor in tensors.items()}
    metadata = format.metadata(json.dumps(dict(fields)))
    metadata["checksum"] = _checksum(format, metadata, on_host)
    specs = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in on_host.items()}
    with atomic_write(path) as temporary, temporary.open("rb+") as file:
        writer = Writer(file.fileno(), specs, metadata)
        for name, tensor in on_host.items():
            writer.write(name, 0, tensor)


class StreamChecksum:
    """The checksum of a file whose rows pass in any order, and perhaps through several processes.

    It adds up 64-bit words. A CRC would need the bytes in order, and slows loading by a third.
    """

    def __init__(self, total: int = 0) -> None:
        self.total = total

    def add(self, first_row: int, rows: Tensor) -> None:
        """Takes contiguous rows of any of the file's tensors. Each row must come once."""
        data = np.frombuffer(bytes_of(rows), np.uint8)
        skipped = first_row * math.prod(rows.shape[1:]) * rows.itemsize % 8  # of the first word
        start = min(-skipped % 8, len(data))
        stop = len(data) - (len(data) - start) % 8
        self.total += int.from_bytes(data[:start].tobytes(), "little") << 8 * skipped
        self.total += int(data[start:stop].view("<u8").sum())
        self.total += int.from_bytes(data[stop:].tobytes(), "little")

    def text(self, format: Format, metadata: dict[str, str]) -> str:
        """The value for the metadata. Its length is fixed, so it can be filled in last."""
        return f"sum64:{(self.total + _crc_of_fields(format, metadata)) % 2**64:016x}"


class StreamedFile:
    """A file of which only the header has been read. Opening checks its kind and version.

    Attributes:
        version: that of this file, which may be older than the format's.
        fields: the JSON object that was stored.
        names: those of the tensors.
    """

    def __init__(self, path: PathLike, format: Format) -> None:
        self.path, self._format = path, format
        if not Path(path).is_file():
            raise InputError(
                f"There is no file {path}{': it is a folder' if Path(path).is_dir() else ''}. "
                f"Give the path of a saved {format.kind}."
            )
        with self.refusing_damage():
            self._header = read_header(Path(path))
            self.version, self.fields = self._version_and_fields(self._header.metadata)
        self.names = list(self._header.tensors)

    def spec(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """A tensor's dtype and shape."""
        info = self._header.tensors.get(name)
        if info is None or info.dtype is None:
            raise self.damaged(f"invalid {name}")
        return info.dtype, info.shape

    def nbytes(self, name: str) -> int:
        dtype, shape = self.spec(name)
        return math.prod(shape) * dtype.itemsize

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Reads tensor[start:stop]. The values are not checked."""
        _, (length, *row) = self.spec(name)
        assert 0 <= start <= stop <= length
        return self._read(name, (stop - start, *row), skipped=start * math.prod(row))

    def verify(self, checksum: StreamChecksum) -> None:
        """Compares the checksum of all rows with the file's own, if it has one."""
        self._compare(lambda metadata: checksum.text(self._format, metadata))

    def damaged(self, cause: object) -> InputError:
        """The error to raise when the file's contents make no sense."""
        return InputError(
            f"{self.path} is cut off, damaged or not a {self._format.kind} file ({cause}). Copy it "
            "again, or make it anew."
        )

    @contextmanager
    def refusing_damage(self) -> Iterator[None]:
        """Turns the errors that a missing or wrong field causes in the block into `damaged`."""
        try:
            yield
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise self.damaged(error) from error

    def _compare(self, checksum_of: Callable[[dict[str, str]], str]) -> None:
        metadata = self._header.metadata
        if "checksum" in metadata and metadata["checksum"] != checksum_of(metadata):
            raise self.damaged("its checksum does not match")

    def _read(self, name: str, shape: tuple[int, ...], skipped: int = 0) -> Tensor:
        dtype, _, offset = self._header.tensors[name]
        assert dtype is not None
        out = torch.empty(shape, dtype=dtype, device="cpu")
        self._header.file.read_into(offset + skipped * dtype.itemsize, out)
        return out

    def _version_and_fields(self, metadata: dict[str, str]) -> tuple[int, dict[str, Any]]:
        format = self._format
        if metadata.get("format") == f"{format.tag}/1":  # as version 1 of representations has it
            return 1, {key: text for key, text in metadata.items() if key != "format"}
        if metadata.get("format") != format.tag:
            raise InputError(
                f"{self.path} is a safetensors file, but holds no {format.kind}. Give a file that "
                f"{format.writer} wrote."
            )
        if (version := int(metadata["format_version"])) > format.version:
            raise InputError(
                f"{self.path} has format version {version}, newer than this release reads "
                f"({format.version}). Upgrade subgd_fast."
            )
        if version < 1:
            raise self.damaged("invalid format version")
        if not isinstance(fields := json.loads(metadata[format.kind]), dict):
            raise self.damaged("invalid fields")
        return version, fields


class StoredFile(StreamedFile):
    """A file read whole onto the CPU, and compared with its checksum if it has one."""

    def __init__(self, path: PathLike, format: Format) -> None:
        super().__init__(path, format)
        with self.refusing_damage():
            self._tensors = {name: self._read(name, self.spec(name)[1]) for name in self.names}
            self._compare(lambda metadata: _checksum(format, metadata, self._tensors))

    def tensor(self, name: str, *shape: int | None, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that must have this shape and dtype, and only finite values.

        None in `shape` allows any length, and `dtype=None` allows float32 and float64.
        """
        found = self.unchecked(name)
        fits = (
            found.ndim == len(shape)
            and all(wanted in (None, n) for n, wanted in zip(found.shape, shape, strict=True))
            and found.dtype in ((dtype,) if dtype else (torch.float32, torch.float64))
        )
        # torch has no isfinite for some 8-bit floats.
        if not fits or not (found.float() if found.itemsize == 1 else found).isfinite().all():
            raise self.damaged(f"invalid {name}")
        return found

    def unchecked(self, name: str) -> Tensor:
        """A tensor as it was stored, whatever its shape, dtype and values."""
        if name not in self._tensors:
            raise self.damaged(f"invalid {name}")
        return self._tensors[name]


def _storable(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in DTYPE_CODES:
        raise InputError(f"{name!r} is {tensor.dtype}, which safetensors cannot store. Cast it.")
    return tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()


def _crc_of_fields(format: Format, metadata: dict[str, str]) -> int:
    return zlib.crc32(f"{metadata['format_version']}\n{metadata[format.kind]}\n".encode())


def _checksum(format: Format, metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    """A CRC over the tensors sorted by name, since other tools may reorder them in the file."""
    crc = _crc_of_fields(format, metadata)
    for name, tensor in sorted(tensors.items()):
        label = " ".join([name, DTYPE_CODES[tensor.dtype], *map(str, tensor.shape)])
        crc = zlib.crc32(bytes_of(tensor), zlib.crc32(f"{label}\n".encode(), crc))
    return f"crc32:{crc:08x}"
