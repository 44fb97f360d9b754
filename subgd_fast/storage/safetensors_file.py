"""safetensors files, read and written a range at a time, which the library cannot do."""

import json
import math
import os
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import InputError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FLUSH_BYTES = 64 << 20

_TORCH_NAMES = {
    **{"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"},
    **{"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8"},
    **{"U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{"BOOL": "bool", "C64": "complex64"},
}
_DTYPES = {code: getattr(torch, n) for code, n in _TORCH_NAMES.items() if hasattr(torch, n)}
DTYPE_CODES: dict[torch.dtype, str] = {dtype: code for code, dtype in _DTYPES.items()}

Specs = dict[str, tuple[torch.dtype, tuple[int, ...]]]


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    assert tensor.is_contiguous()
    # view(-1) may keep another stride than 1 if there is at most one value.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


class File:
    """Read with plain sequential calls: a mapping fails beyond memory, and crawls on a network.

    It is opened anew for each read, so that thousands of checkpoints need no file descriptors.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # the working folder may change before the last read
        self._stamp = self._stamp_of(path.stat())

    def read_into(self, offset: int, out: Tensor) -> None:
        """Fills a contiguous tensor with the bytes from `offset` on."""
        if not out.numel():
            return
        remaining = bytes_of(out)
        with self.path.open("rb", buffering=0) as file:
            file.seek(offset)
            while remaining and (count := file.readinto(remaining)):
                remaining = remaining[count:]
            if remaining or self._stamp_of(os.fstat(file.fileno())) != self._stamp:
                raise InputError(f"{self.path} changed while it was being read. Run this again.")

    @staticmethod
    def _stamp_of(status: os.stat_result) -> tuple[int, int]:
        return status.st_size, status.st_mtime_ns


class TensorInfo(NamedTuple):
    dtype: torch.dtype | None  # None for one that torch lacks
    shape: tuple[int, ...]
    offset: int  # in bytes, from the start of the file


class Header(NamedTuple):
    file: File
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    length: int  # of its JSON text, in bytes


def read_header(path: Path) -> Header:
    """Raises a ValueError with the cause if this is not a whole safetensors file."""
    file = File(path)
    try:
        # The library checks every offset, size and dtype, touching no more than the header.
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise ValueError(error) from error
    start, header = _load_json(path)
    metadata = header.pop("__metadata__", None) or {}
    tensors = {
        name: TensorInfo(_DTYPES.get(s["dtype"]), tuple(s["shape"]), start + s["data_offsets"][0])
        for name, s in header.items()
    }
    return Header(file, tensors, metadata, start - 8)


def first_cut_tensor(path: Path) -> str | None:
    """The name of the tensor within which a cut-off file ends, if its header is still readable."""
    try:
        start, header = _load_json(path)
        ends = {name: s["data_offsets"][1] for name, s in header.items() if name != "__metadata__"}
        size = path.stat().st_size - start
        return min((end, name) for name, end in ends.items() if end > size)[1]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _load_json(path: Path) -> tuple[int, dict]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError("its header is too long")
        return 8 + length, json.loads(file.read(length))


def lay_out(specs: Specs, metadata: dict[str, str]) -> tuple[bytes, dict[str, int], int]:
    """Returns a file's header, the offset at which each tensor starts, and the file's size."""
    header: dict[str, object] = {"__metadata__": metadata}
    offsets, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name][0].itemsize):  # keeps all aligned
        dtype, shape = specs[name]
        offsets[name], end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {
            "dtype": DTYPE_CODES[dtype],
            "shape": shape,
            "data_offsets": [offsets[name], end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:  # such a file could never be opened
        raise InputError(
            f"The names and fields take {len(text):,} bytes, and a safetensors file allows "
            f"{MAX_HEADER_BYTES:,}. Use fewer or shorter names."
        )
    start = 8 + len(text)
    starts = {name: start + offset for name, offset in offsets.items()}
    return len(text).to_bytes(8, "little") + text, starts, start + end


class Writer:
    """Fills an empty file whose tensors are declared first, and then written in any order."""

    def __init__(self, descriptor: int, specs: Specs, metadata: dict[str, str]) -> None:
        self._descriptor, self._specs, self._unflushed = descriptor, specs, 0
        header, self._offsets, _ = lay_out(specs, metadata)
        self._write_bytes(0, memoryview(header))

    def write(self, name: str, first_row: int, rows: Tensor) -> None:
        dtype, shape = self._specs[name]
        skipped = first_row * math.prod(shape[1:])
        assert rows.dtype == dtype
        assert skipped + rows.numel() <= math.prod(shape)
        offset = self._offsets[name] + skipped * dtype.itemsize
        self._write_bytes(offset, bytes_of(rows.cpu().contiguous()))

    def replace_metadata(self, metadata: dict[str, str]) -> None:
        """Writes the header again. It must keep its length, or the tensors would have to move."""
        header, offsets, _ = lay_out(self._specs, metadata)
        assert offsets == self._offsets
        self._write_bytes(0, memoryview(header))

    def _write_bytes(self, offset: int, data: memoryview) -> None:
        self._unflushed += len(data)
        if self._unflushed > _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # Sets the disk to work now, and keeps the output from pushing the inputs out of cache.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            self._unflushed = 0
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            offset, data = offset + count, data[count:]
