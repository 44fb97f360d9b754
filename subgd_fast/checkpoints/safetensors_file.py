"""safetensors files, read and written a range at a time, which the library cannot do."""

import json
import math
import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import InputError
from .entries import File, StoredTensor, check_limits
from .names import natural_order

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_FLUSH_BYTES = 64 << 20

Specs = dict[str, tuple[torch.dtype, tuple[int, ...]]]


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors and the metadata."""
    file = File(path)
    try:
        # The library checks every offset, size and dtype, touching no more than the header.
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise InputError(
            f"{path} is cut off, damaged or not a safetensors file{_first_cut(path)} ({error}). "
            "Copy it again, or leave it out."
        ) from error
    start, header = _load_json(path)
    metadata = header.pop("__metadata__", None) or {}
    check_limits(path, tensors=len(header))
    tensors = {}
    for name in sorted(header, key=natural_order):
        spec = header[name]
        offset = start + spec["data_offsets"][0]
        tensors[name] = StoredTensor(tuple(spec["shape"]), _DTYPES.get(spec["dtype"]), file, offset)
    return tensors, metadata


def _load_json(path: Path) -> tuple[int, dict]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        check_limits(path, header_bytes=length)
        return 8 + length, json.loads(file.read(length))


def _first_cut(path: Path) -> str:
    """Names the tensor in which the file ends, if the header still tells."""
    try:
        start, header = _load_json(path)
        ends = {name: s["data_offsets"][1] for name, s in header.items() if name != "__metadata__"}
        size = path.stat().st_size - start
        return f": it ends within {min((end, n) for n, end in ends.items() if end > size)[1]!r}"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return ""


def lay_out(specs: Specs, metadata: dict[str, str]) -> tuple[bytes, dict[str, int], int]:
    """A file's header, where each tensor starts, and its size."""
    header: dict[str, object] = {"__metadata__": metadata}
    offsets, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name][0].itemsize):  # keeps all aligned
        dtype, shape = specs[name]
        offsets[name], end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {
            "dtype": _CODES[dtype],
            "shape": shape,
            "data_offsets": [offsets[name], end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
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
        assert rows.dtype == dtype
        assert first_row + len(rows) <= shape[0]
        offset = self._offsets[name] + first_row * math.prod(shape[1:]) * dtype.itemsize
        self._write_bytes(offset, rows.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    def _write_bytes(self, offset: int, data: memoryview) -> None:
        self._unflushed += len(data)
        if self._unflushed > _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # Sets the disk to work now, and keeps the output from pushing the inputs out of cache.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            self._unflushed = 0
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            offset, data = offset + count, data[count:]
