"""Files of torch.save, Lightning's among them. Only `weights_only` loading is ever used."""

import pickle
import re
import struct
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path, PosixPath, PurePosixPath

import torch
from torch import Tensor

from ..errors import InputError
from ..storage.safetensors_file import File
from .entries import Entry, HeldTensor, StoredTensor, check_limits

# Mere data, which Lightning's save_hyperparameters() often stores.
_INERT: list = [Namespace, PosixPath, PurePosixPath]
_NESTS = ("state_dict", "model_state_dict", "model", "module")
_MOST_NESTS = 16


def read_entries(path: Path) -> Mapping[str, Entry]:
    file = File(path)
    records = _records(path)
    if records is not None:
        located = {name: _locate(file, t, records) for name, t in _load(path, "meta").items()}
        if all(located.values()):
            return {name: entry for name, entry in located.items() if entry}
    # A file from before torch 1.6, or a torch that does not say where the values lie.
    mapped = records is not None
    return {n: HeldTensor.of(t, counted=not mapped) for n, t in _load(path, "cpu", mapped).items()}


def _records(path: Path) -> dict[int, int] | None:
    """The size of each stored record by its offset, or None unless all can be read in place."""
    records = {}
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            for record in archive.infolist():
                if record.filename.endswith("/data.pkl"):
                    check_limits(path, header_bytes=record.file_size)
                if record.compress_type != zipfile.ZIP_STORED:
                    return None
                if record.filename.endswith("/byteorder") and archive.read(record) != b"little":
                    return None
                file.seek(record.header_offset + 26)  # to the lengths of the name and the extras
                start = record.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                records[start] = min(record.file_size, path.stat().st_size - start)
    except InputError:
        raise
    except Exception:  # not a sound archive: torch.load will say so, or read the old format
        return None
    return records


def _load(path: Path, device: str, mapped: bool = False) -> dict[str, Tensor]:
    try:
        with warnings.catch_warnings(), torch.serialization.safe_globals(_INERT):
            warnings.simplefilter("ignore")
            saved = torch.load(path, map_location=device, weights_only=True, mmap=mapped)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle raises almost anything
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise InputError(
                f"{path} holds a {needed[1]} object, and unpickling that could run any code. If "
                "you trust the file, load it yourself and save its state dict alone."
            ) from error
        raise InputError(
            f"{path} is cut off, damaged or not a checkpoint ({type(error).__name__} from "
            "torch.load). Copy it again, or leave it out."
        ) from error

    items = _innermost(saved).items() if isinstance(saved, Mapping) else ()
    tensors = {k: t for k, t in items if isinstance(k, str) and isinstance(t, Tensor)}
    if not tensors:
        raise InputError(
            f"{path} holds no state dict, at the top or under one of {list(_NESTS)}. Save "
            "model.state_dict(), or leave this file out."
        )
    check_limits(path, tensors=len(tensors))
    if odd := [name for name, t in tensors.items() if t.layout != torch.strided or t.is_nested]:
        raise InputError(f"{path} holds {odd[0]!r} as a sparse tensor. Save it dense.")
    return tensors


def _innermost(saved: Mapping) -> Mapping:
    for _ in range(_MOST_NESTS):  # a dict may hold itself
        saved = next((saved[key] for key in _NESTS if isinstance(saved.get(key), Mapping)), saved)
    return saved


def _locate(file: File, tensor: Tensor, records: dict[int, int]) -> StoredTensor | None:
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if start not in records or tensor.is_neg():
        return None
    skipped = int(tensor.storage_offset()) * tensor.itemsize
    strides = None if tensor.is_contiguous() else tensor.stride()
    entry = StoredTensor(tuple(tensor.shape), tensor.dtype, file, start + skipped, strides)
    end = skipped + entry.extent(entry.shape) * tensor.itemsize
    return entry if end <= records[start] else None
