"""What all subspace files share: the header, the spectrum and the writing in pieces.

docs/file-format.md specifies them.
"""

import json
import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..files import PathLike
from ..ranks import ALONE, Ranks
from ..storage.container import Format, StreamChecksum, StreamedFile
from ..storage.safetensors_file import Specs, Writer, lay_out
from .contents import Contents
from .held_out import HeldOut
from .layout import Layout
from .weights import SCALINGS, WEIGHTINGS

FORMAT = Format("subspace", 2, "Subspace.save or `subgd extract`")

_PLAIN_FIELDS = (
    *("base_digests", "trace", "task_count", "weighting", "scaling"),
    *("method", "method_reason", "growth", "error_bound", "rows_per_task"),
)

# A queue evens out the pauses of the disk and of the arithmetic.
_QUEUED_PIECES, _SMALL_PIECE = 3, 1 << 24

Piece = dict[str, tuple[int, Tensor]]  # by the tensor's name: a first row, and the rows from there


class Payload(NamedTuple):
    """A basis on its way into a file."""

    fields: dict[str, Any]
    specs: Specs
    pieces: Iterable[Piece]  # this process's


def write(path: PathLike, contents: Contents, payload: Payload, processes: Ranks = ALONE) -> None:
    """Writes each piece while the next is being made."""
    fields = {
        "names": contents.layout.names,
        "shapes": contents.layout.shapes,
        "aliases": contents.layout.aliases,
        **payload.fields,
        **{key: getattr(contents, key) for key in _PLAIN_FIELDS},
        **({"held_out": contents.held_out._asdict()} if contents.held_out else {}),
    }
    if contents.compression_loss is not None:
        fields["compression_loss"] = contents.compression_loss
    # One dense basis needs nothing of version 2, so earlier releases can read it too.
    format = FORMAT if "form" in fields else replace(FORMAT, version=1)
    # All take the first process's text, since one more digit would move every offset.
    metadata = format.metadata(processes.texts(json.dumps(fields))[0])
    checksum = StreamChecksum()
    metadata["checksum"] = checksum.text(format, metadata)  # holds the place of the final one
    specs: Specs = {"spectrum": (torch.float64, (len(contents.spectrum),)), **payload.specs}
    with (
        processes.shared_file(path, lay_out(specs, metadata)[2]) as file,
        ThreadPoolExecutor(1) as thread,
    ):
        writer = Writer(file.fileno(), specs, metadata)

        def write_piece(piece: Piece) -> None:
            for name, (start, rows) in piece.items():
                checksum.add(start, rows := rows.contiguous())
                writer.write(name, start, rows)

        spectrum = {"spectrum": (0, contents.spectrum.cpu())} if processes.index == 0 else {}
        pending = deque([thread.submit(write_piece, spectrum)])
        for piece in payload.pieces:
            # The other thread has its own CUDA stream, which would not wait for this one.
            on_host = {name: (start, rows.cpu()) for name, (start, rows) in piece.items()}
            size = sum(rows.nbytes for _, rows in on_host.values())
            while len(pending) >= (_QUEUED_PIECES if size <= _SMALL_PIECE else 1):
                pending.popleft().result()
            pending.append(thread.submit(write_piece, on_host))
        for each in pending:
            each.result()
        whole = StreamChecksum(sum(map(int, processes.texts(str(checksum.total)))))
        # Every process does this, since an NFS client may send its first header late.
        writer.replace_metadata({**metadata, "checksum": whole.text(format, metadata)})


def finite_rows(
    file: StreamedFile, name: str, rows: slice, checksum: StreamChecksum | None = None
) -> Tensor:
    start, stop, _ = rows.indices(file.spec(name)[1][0])
    values = file.rows(name, start, stop)
    if not _is_finite(values):
        raise file.damaged(f"invalid values in {name}")
    if checksum is not None:
        checksum.add(start, values)
    return values


def read_contents(file: StreamedFile, layout: Layout, rank: int) -> Contents:
    """Raises a ValueError, or the like, for a field that is missing or wrong."""
    fields = file.fields
    digests, per_tensor = fields["base_digests"], "direction_tensors" in fields
    require(is_list_of(str, digests) and len(digests) == len(layout.names), "base digests")

    dtype, (known,) = file.spec("spectrum")
    require(layout.size and 0 < rank <= known, "basis")
    require(dtype == torch.float64, "spectrum")
    spectrum = finite_rows(file, "spectrum", slice(None))
    runs = spectrum.tensor_split([rank]) if per_tensor else [spectrum]
    descending = all((run.diff() <= 0).all() for run in runs)
    require(descending and spectrum[-1] >= 0 and spectrum[rank - 1] > 0, "spectrum")
    trace, tasks = fields["trace"], fields["task_count"]
    require(type(trace) is float and float(spectrum.sum()) * 0.999 <= trace < math.inf, "trace")
    require(type(tasks) is int and tasks >= (1 if per_tensor else rank), "task count")
    weighting, scaling = fields["weighting"], fields["scaling"]
    require(weighting in WEIGHTINGS and scaling in SCALINGS, "weighting")

    method, reason = fields.get("method", "exact"), fields.get("method_reason", "")
    require(is_list_of(str, [method, reason]), "method")
    growth = tuple((int(count), float(rank)) for count, rank in fields.get("growth", []))
    require(bool(growth) or not per_tensor, "growth")
    bound, loss = fields.get("error_bound"), fields.get("compression_loss")
    require(bound is None or 0 <= bound <= 1, "error bound")
    require(loss is None or 0 <= loss <= 1, "compression loss")
    rows_per_task = fields.get("rows_per_task", 1)
    require(type(rows_per_task) is int and rows_per_task >= 1, "rows per task")
    return Contents(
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
        per_tensor=per_tensor,
        compression_loss=loss,
    )


def _is_finite(values: Tensor) -> bool:
    """A finite sum is the quickest proof. If it overflows, the extremes decide."""
    if not values.is_floating_point() or values.sum().isfinite():
        return True
    return all(bound.isfinite() for bound in values.aminmax())


def read_layout(fields: dict[str, Any]) -> Layout:
    names, shapes = fields["names"], fields["shapes"]
    require(is_list_of(str, names) and len(set(names)) == len(names), "names")
    require(is_list_of(list, shapes) and len(shapes) == len(names), "shapes")
    require(all(is_list_of(int, s) and min(s, default=0) >= 0 for s in shapes), "shapes")
    aliases = fields.get("aliases", {})
    require(
        isinstance(aliases, dict) and all(is_list_of(str, a) for a in aliases.values()), "aliases"
    )
    return Layout(tuple(names), tuple(map(tuple, shapes)), aliases)


def _read_held_out(fields: Any) -> HeldOut:
    by_rank = tuple((int(rank), float(fraction)) for rank, fraction in fields["by_rank"])
    found = HeldOut(int(fields["tasks"]), float(fields["by_mean"]), by_rank)
    in_range = all(rank > 0 and 0 <= fraction <= 1 for rank, fraction in by_rank)
    require(in_range and by_rank[0][0] == 1 and found.by_mean <= 1.001, "held-out record")
    return found


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"invalid {what}")


def is_list_of(kind: type, items: object) -> bool:
    return isinstance(items, list) and all(type(item) is kind for item in items)
