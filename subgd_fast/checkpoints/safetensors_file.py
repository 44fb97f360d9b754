"""Checkpoints in the safetensors format."""

from pathlib import Path

import torch

from ..errors import InputError
from ..storage.safetensors_file import first_cut_tensor, read_header
from .entries import FLOAT_TYPES, StoredTensor, check_limits
from .names import natural_order

# Any other type may hold packed weights, so it is refused rather than skipped as a buffer.
_PLAIN_TYPES = {
    *FLOAT_TYPES,
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    *(torch.uint64, torch.uint32, torch.uint16),
}


def read_entries(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Returns the tensors, of which no values are read yet, and the metadata."""
    try:
        file, tensors, metadata, header_bytes = read_header(path)
    except ValueError as error:
        cut = first_cut_tensor(path)
        raise InputError(
            f"{path} is cut off, damaged or not a safetensors file"
            f"{'' if cut is None else f': it ends within {cut!r}'} ({error}). Copy it again, or "
            "leave it out."
        ) from error
    check_limits(path, header_bytes, len(tensors))
    entries = {}
    for name in sorted(tensors, key=natural_order):
        dtype, shape, offset = tensors[name]
        entries[name] = StoredTensor(shape, dtype if dtype in _PLAIN_TYPES else None, file, offset)
    return entries, metadata
