"""Subspace files. docs/file-format.md specifies them; nothing in one is ever unpickled."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..backends.basis import TILE, Basis, count_tiles, unit_of
from ..errors import InputError
from ..files import PathLike, atomic_write
from .contents import Contents
from .layout import Layout
from .weights import SCALINGS, WEIGHTINGS

FORMAT = "subgd_fast.subspace"
VERSION = 1

# Rows per int8 scale, fixed by the format. Kernels with other tiles would have to convert.
_SCALE_ROWS = 64
assert _SCALE_ROWS == TILE

_STORAGE_TYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I8": torch.int8,
}


def write(path: PathLike, contents: Contents, basis: Basis, mean_delta: Tensor) -> None:
    stored, scales = basis.read(0, basis.size)
    tensors = {"basis": stored, "spectrum": contents.spectrum, "mean_delta": mean_delta}
    if scales is not None:
        tensors["basis_scales"] = scales
    fields = {
        "names": contents.layout.names,
        "shapes": contents.layout.shapes,
        "base_digests": contents.base_digests,
        "trace": contents.trace,
        "task_count": contents.task_count,
        "weighting": contents.weighting,
        "scaling": contents.scaling,
        "basis_unit": unit_of(stored.dtype),
        "scale_rows": _SCALE_ROWS,
    }
    metadata = {"format": FORMAT, "format_version": str(VERSION), "subspace": json.dumps(fields)}
    with atomic_write(path) as temporary:
        try:
            save_file({k: t.cpu().contiguous() for k, t in tensors.items()}, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path} ({error}). Is the disk full?") from error


def read(path: PathLike) -> tuple[Contents, Basis, Tensor]:
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Give the path of a saved subspace.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            return _read_version_1(file, json.loads(metadata["subspace"]))
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is cut off, damaged or not a subspace file ({error}). Copy it again, or make "
            "it anew with Subspace.save."
        ) from error


def _check_format(path: PathLike, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError(
            f"{path} is a safetensors file, but holds no subspace. Give a file that Subspace.save "
            "wrote."
        )
    version = int(metadata["format_version"])
    if version > VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than this release reads ({VERSION}). "
            "Upgrade subgd_fast."
        )
    _require(version >= 1, "format version")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"invalid {what}")


def _is_list_of(kind: type, items: object) -> bool:
    return isinstance(items, list) and all(type(item) is kind for item in items)


def _read_version_1(file: Any, fields: dict[str, Any]) -> tuple[Contents, Basis, Tensor]:
    names, shapes, digests = fields["names"], fields["shapes"], fields["base_digests"]
    _require(_is_list_of(str, names) and len(set(names)) == len(names), "names")
    _require(_is_list_of(str, digests) and len(digests) == len(names), "base digests")
    _require(_is_list_of(list, shapes) and len(shapes) == len(names), "shapes")
    _require(all(_is_list_of(int, s) and min(s, default=0) >= 0 for s in shapes), "shapes")
    layout = Layout(tuple(names), tuple(map(tuple, shapes)))

    basis = _read_basis(file, fields, layout.size)
    spectrum = _read_tensor(file, "spectrum", torch.float64)
    _require(spectrum.ndim == 1 and len(spectrum) >= basis.rank, "spectrum")
    descending = (spectrum.diff() <= 0).all()
    _require(descending and spectrum[-1] >= 0 and spectrum[basis.rank - 1] > 0, "spectrum")
    mean_delta = _read_tensor(file, "mean_delta", torch.float32)
    _require(mean_delta.shape == (layout.size,), "mean_delta")

    trace, task_count = fields["trace"], fields["task_count"]
    _require(type(trace) is float and float(spectrum.sum()) * 0.999 <= trace < math.inf, "trace")
    _require(type(task_count) is int and task_count >= basis.rank, "task count")
    weighting, scaling = fields["weighting"], fields["scaling"]
    _require(weighting in WEIGHTINGS and scaling in SCALINGS, "weighting")
    contents = Contents(layout, tuple(digests), spectrum, trace, task_count, weighting, scaling)
    return contents, basis, mean_delta


def _read_tensor(file: Any, name: str, dtype: torch.dtype) -> Tensor:
    tensor = file.get_tensor(name).clone()  # off the mapping, in case the file is overwritten
    _require(tensor.dtype == dtype and tensor.isfinite().all(), name)
    return tensor


def _read_basis(file: Any, fields: dict[str, Any], size: int) -> Basis:
    stored = file.get_slice("basis")
    dtype, (rows, rank) = _STORAGE_TYPES[stored.get_dtype()], stored.get_shape()
    _require(rows == size and size > 0 and rank > 0, "shape of the basis")
    _require(fields["basis_unit"] == unit_of(dtype), "unit")
    _require(fields["scale_rows"] == _SCALE_ROWS, "rows per scale")
    scales = None
    if dtype == torch.int8:
        scales = _read_tensor(file, "basis_scales", torch.float32)
        _require(scales.shape == (count_tiles(size), rank), "basis_scales")
    basis = Basis.empty(size, rank, dtype)
    for start, stop in basis.blocks():
        block = stored[start:stop]
        _require(block.sum(dtype=torch.float32).isfinite(), "values in the basis")
        tiles = slice(start // TILE, count_tiles(stop))
        basis.write(start, block, None if scales is None else scales[tiles])
    return basis
