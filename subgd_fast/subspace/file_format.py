"""Reads and writes subspace files by blocks of rows. docs/file-format.md specifies them."""

import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.basis import STORAGE_TYPES, Tiles, encoded_bytes, row_blocks, unit_of
from ..files import PathLike
from ..ranks import ALONE, Ranks
from ..storage.container import Format, StreamChecksum, StreamedFile
from ..storage.safetensors_file import Specs, Writer, lay_out
from .contents import Contents
from .held_out import HeldOut
from .layout import Layout
from .weights import SCALINGS, WEIGHTINGS

FORMAT = Format("subspace", 1, "Subspace.save or `subgd extract`")

# Rows per int8 scale, fixed by the format. `encode` must group its rows in the same way.
_SCALE_ROWS = 64

_PLAIN_FIELDS = (
    *("base_digests", "trace", "task_count", "weighting", "scaling"),
    *("method", "method_reason", "growth", "error_bound", "rows_per_task"),
)


class Block(NamedTuple):
    """Rows of the basis, as `encode` gives them, and of the mean difference."""

    start: int
    stored: Tensor
    scales: Tensor | None
    mean: Tensor


_Rows = dict[str, tuple[int, Tensor]]  # by the tensor's name: a first row, and the rows from there


def _rows_of(block: Block) -> _Rows:
    rows = {"basis": (block.start, block.stored), "mean_delta": (block.start, block.mean)}
    if block.scales is not None:
        rows["basis_scales"] = block.start // _SCALE_ROWS, block.scales
    return rows


def _count_scales(rows: int) -> int:
    return -(-rows // _SCALE_ROWS)


def _specs(size: int, rank: int, dtype: torch.dtype, eigenvalues: int) -> Specs:
    specs: Specs = {
        "spectrum": (torch.float64, (eigenvalues,)),
        "mean_delta": (torch.float32, (size,)),
        "basis": (dtype, (size, rank)),
    }
    if dtype == torch.int8:
        specs["basis_scales"] = (torch.float32, (_count_scales(size), rank))
    return specs


def write(
    path: PathLike,
    contents: Contents,
    rank: int,
    dtype: torch.dtype,
    blocks: Iterable[Block],
    processes: Ranks = ALONE,
) -> None:
    """Writes each block while the next is being made. Each process brings its own blocks."""
    fields = {
        "names": contents.layout.names,
        "shapes": contents.layout.shapes,
        "aliases": contents.layout.aliases,
        "basis_unit": unit_of(dtype),
        "scale_rows": _SCALE_ROWS,
        **{key: getattr(contents, key) for key in _PLAIN_FIELDS},
        **({"held_out": contents.held_out._asdict()} if contents.held_out else {}),
    }
    # All take the first process's text, since one more digit would move every offset.
    metadata = FORMAT.metadata(processes.texts(json.dumps(fields))[0])
    checksum = StreamChecksum()
    metadata["checksum"] = checksum.text(FORMAT, metadata)  # holds the place of the final one
    specs = _specs(contents.layout.size, rank, dtype, len(contents.spectrum))
    with (
        processes.shared_file(path, lay_out(specs, metadata)[2]) as file,
        ThreadPoolExecutor(1) as thread,
    ):
        writer = Writer(file.fileno(), specs, metadata)

        def write_rows(parts: _Rows) -> None:
            for name, (start, rows) in parts.items():
                checksum.add(start, rows := rows.contiguous())
                writer.write(name, start, rows)

        spectrum = {"spectrum": (0, contents.spectrum.cpu())} if processes.index == 0 else {}
        pending = thread.submit(write_rows, spectrum)
        for block in blocks:
            # The other thread has its own CUDA stream, which would not wait for this one.
            scales = None if block.scales is None else block.scales.cpu()
            on_host = Block(block.start, block.stored.cpu(), scales, block.mean.cpu())
            pending.result()
            pending = thread.submit(write_rows, _rows_of(on_host))
        pending.result()
        whole = StreamChecksum(sum(map(int, processes.texts(str(checksum.total)))))
        # Every process does this, since an NFS client may send its first header late.
        writer.replace_metadata({**metadata, "checksum": whole.text(FORMAT, metadata)})


class SubspaceFile:
    """Opening checks the header. Values are checked as they are read, and against the checksum
    once `blocks` has gone through them all."""

    def __init__(self, path: PathLike) -> None:
        self._file = StreamedFile(path, FORMAT)
        with self._file.refusing_damage():
            self._read_version_1(self._file.fields)

    @property
    def basis_bytes(self) -> int:
        return encoded_bytes(self.contents.layout.size, self.rank, self.dtype)

    def blocks(self, rows: slice = slice(None)) -> Iterator[Block]:
        """Reads these rows, such as a `Share` has. Each block's `start` is relative to them."""
        first, end, _ = rows.indices(self.contents.layout.size)
        whole, checksum = (first, end) == (0, self.contents.layout.size), StreamChecksum()
        for start, stop in row_blocks(end - first, self.rank):
            mean = self._rows("mean_delta", first + start, first + stop)
            block = Block(start, *self.read(first + start, first + stop), mean)
            if whole:
                for part in _rows_of(block).values():
                    checksum.add(*part)
            yield block
        if whole:
            checksum.add(0, self.contents.spectrum)
            self._file.verify(checksum)

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        """Reads rows of the basis as they are stored, and their scales if they are int8."""
        scales = None
        if self.dtype == torch.int8:
            scales = self._rows("basis_scales", start // _SCALE_ROWS, _count_scales(stop))
        return self._rows("basis", start, stop), scales

    def _rows(self, name: str, start: int, stop: int) -> Tensor:
        rows = self._file.rows(name, start, stop)
        if not _is_finite(rows):
            raise self._file.damaged(f"invalid values in {name}")
        return rows

    def _read_version_1(self, fields: dict[str, Any]) -> None:
        layout = _read_layout(fields)
        digests = fields["base_digests"]
        _require(_is_list_of(str, digests) and len(digests) == len(layout.names), "base digests")

        dtype, (_, self.rank) = self._file.spec("basis")
        _, (known,) = self._file.spec("spectrum")
        _require(
            dtype in STORAGE_TYPES.values() and layout.size and 0 < self.rank <= known, "basis"
        )
        self.dtype, self._specs = dtype, _specs(layout.size, self.rank, dtype, known)
        for name, spec in self._specs.items():
            _require(self._file.spec(name) == spec, name)
        _require(fields["basis_unit"] == unit_of(dtype), "unit")
        _require(fields["scale_rows"] == _SCALE_ROWS, "rows per scale")

        spectrum = self._rows("spectrum", 0, known)
        descending = (spectrum.diff() <= 0).all()
        _require(descending and spectrum[-1] >= 0 and spectrum[self.rank - 1] > 0, "spectrum")
        trace, tasks = fields["trace"], fields["task_count"]
        _require(
            type(trace) is float and float(spectrum.sum()) * 0.999 <= trace < math.inf, "trace"
        )
        _require(type(tasks) is int and tasks >= self.rank, "task count")
        weighting, scaling = fields["weighting"], fields["scaling"]
        _require(weighting in WEIGHTINGS and scaling in SCALINGS, "weighting")

        method, reason = fields.get("method", "exact"), fields.get("method_reason", "")
        _require(_is_list_of(str, [method, reason]), "method")
        growth = tuple((int(count), float(rank)) for count, rank in fields.get("growth", []))
        bound = fields.get("error_bound")
        _require(bound is None or 0 <= bound <= 1, "error bound")
        rows_per_task = fields.get("rows_per_task", 1)
        _require(type(rows_per_task) is int and rows_per_task >= 1, "rows per task")
        self.contents = Contents(
            layout=layout,
            base_digests=tuple(digests),
            spectrum=spectrum,
            trace=trace,
            task_count=tasks,
            weighting=weighting,
            scaling=scaling,
            method=method,
            method_reason=reason,
            growth=growth,
            error_bound=bound,
            recorded_held_out=_read_held_out(fields["held_out"]) if "held_out" in fields else None,
            rows_per_task=rows_per_task,
        )


def gather(
    blocks: Iterable[Block], size: int, rank: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tiles, Tensor]:
    """Joins blocks into the basis and the mean difference, in memory."""
    basis = Tiles.empty(size, rank, dtype, device)
    mean = torch.empty(size, dtype=torch.float32, device="cpu")
    for block in blocks:
        basis.write(block.start, block.stored, block.scales)
        mean[block.start : block.start + len(block.mean)] = block.mean
    return basis, mean


def _is_finite(values: Tensor) -> bool:
    """A finite sum is the quickest proof. If it overflows, the extremes decide."""
    if not values.is_floating_point() or values.sum().isfinite():
        return True
    return all(bound.isfinite() for bound in values.aminmax())


def _read_layout(fields: dict[str, Any]) -> Layout:
    names, shapes = fields["names"], fields["shapes"]
    _require(_is_list_of(str, names) and len(set(names)) == len(names), "names")
    _require(_is_list_of(list, shapes) and len(shapes) == len(names), "shapes")
    _require(all(_is_list_of(int, s) and min(s, default=0) >= 0 for s in shapes), "shapes")
    aliases = fields.get("aliases", {})
    _require(
        isinstance(aliases, dict) and all(_is_list_of(str, a) for a in aliases.values()), "aliases"
    )
    return Layout(tuple(names), tuple(map(tuple, shapes)), aliases)


def _read_held_out(fields: Any) -> HeldOut:
    by_rank = tuple((int(rank), float(fraction)) for rank, fraction in fields["by_rank"])
    found = HeldOut(int(fields["tasks"]), float(fields["by_mean"]), by_rank)
    in_range = all(rank > 0 and 0 <= fraction <= 1 for rank, fraction in by_rank)
    _require(in_range and by_rank[0][0] == 1 and found.by_mean <= 1.001, "held-out record")
    return found


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"invalid {what}")


def _is_list_of(kind: type, items: object) -> bool:
    return isinstance(items, list) and all(type(item) is kind for item in items)
