"""Sources give the differences D [T, n] to every decomposition, in blocks of columns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..backends.basis import round_rows_down
from ..backends.interface import Backend, Differences
from ..backends.selection import select
from ..errors import InputError, some_of
from .share import Share

# Arithmetic is done on pieces of at most this many values, which bounds its temporaries.
PIECE_VALUES = 1 << 22
BYTES_PER_PIECE_VALUE = 32  # float64 copies, its part of the basis, the rounding


class Source(Protocol):
    tasks: int
    size: int
    rows_per_task: int  # above 1 if the rows are increments, which `tasks` counts
    device: torch.device
    dtype: torch.dtype  # of the arithmetic on a block: float32 or float64

    def buffer_bytes(self, tasks: int, width: int) -> int:
        """The memory needed to yield blocks of this many tasks and columns."""

    def blocks(self, tasks: range, width: int) -> Iterator[Differences]:
        """Those tasks' columns, left to right. A block is valid until the next is asked for."""

    def blame(self, tasks: list[int], start: int, stop: int) -> InputError:
        """The error for values that are not finite in these columns of these tasks."""


class MatrixSource:
    """Differences in memory: [T, n], or increments [T, K, n]."""

    def __init__(self, D: Tensor) -> None:
        self._D, self.device = D.flatten(0, -2), D.device
        self.tasks, self.size = self._D.shape
        self.rows_per_task = D.shape[1:-1].numel()
        self.dtype = torch.promote_types(D.dtype, torch.float32)

    def buffer_bytes(self, tasks: int, width: int) -> int:
        return 0

    def blocks(self, tasks: range, width: int) -> Iterator[Differences]:
        return map(Differences, self._D[tasks.start : tasks.stop].split(width, dim=1))

    def blame(self, tasks: list[int], start: int, stop: int) -> InputError:
        broken = [index for index, row in enumerate(self._D) if not row.isfinite().all()]
        return InputError(
            f"The differences of tasks {some_of(broken or tasks)} are not finite (NaN or "
            "infinity). Leave those tasks out, or fine-tune them at a lower learning rate."
        )


def checked_deltas(deltas: Tensor, size: int) -> Tensor:
    """Refuses anything but a floating-point tensor [..., size] with at least two axes."""
    if not isinstance(deltas, Tensor) or not deltas.is_floating_point() or deltas.ndim < 2:
        raise InputError(
            "The differences must be one floating-point tensor [tasks, parameters], such as "
            "finetune(...).deltas."
        )
    if deltas.shape[-1] != size:
        raise InputError(
            f"The differences have {deltas.shape[-1]} columns, but the model has {size} trainable "
            "parameters. Pass the model that was fine-tuned, with the same layers frozen."
        )
    return deltas.detach()


@dataclass(frozen=True)
class Reader:
    """Makes passes over a source, which has this process's share of the columns."""

    source: Source
    backend: Backend
    width: int  # columns per block, as `round_rows_up` gives them
    share: Share
    advance: Callable[[int], object] = lambda values: None

    @classmethod
    def of_all(cls, source: Source, backend: str) -> "Reader":
        """A reader for a single process that has all the columns, and no limit on its memory."""
        chosen = select(backend, source.device, source.dtype)
        return cls(source, chosen, PIECE_VALUES // 32, Share(source.size))

    def pieces(
        self, tasks: range | None = None, made: int | None = None
    ) -> Iterator[tuple[int, Differences]]:
        """Makes one pass. Yields a first column, where a block of V may start, and a piece.

        `made` is how many temporary values the caller makes of a column: by default one per task.
        """
        tasks, done = range(self.source.tasks) if tasks is None else tasks, 0
        for block in self.source.blocks(tasks, self.width):
            # A back end may subtract in two float32 copies, a quarter of what a value may take.
            is_plain = block.base is None and block.values.dtype == self.source.dtype
            converted = 0 if is_plain else len(tasks) // 4
            step = round_rows_down(PIECE_VALUES // max(made or len(tasks), converted))
            for start in range(0, block.values.shape[1], step):
                piece = block.columns(start, start + step)
                yield done, piece
                done += piece.values.shape[1]
                self.advance(piece.values.numel())

    def check_piece(self, per_task: Tensor, start: int, piece: Differences) -> None:
        """Ends a pass at a piece with NaN or infinity, which shows in a sum for each task. A GPU
        would have to be waited for, and leaves that to `check_pass`."""
        if per_task.is_cpu and (tasks := _not_finite(per_task)):
            raise self.source.blame(tasks, start, start + piece.values.shape[1])

    def check_pass(self, per_task: Tensor, tasks: range | None = None) -> None:
        """Like `check_piece`, after a pass over all tasks or these. Reads again to say where."""
        if not (rows := _not_finite(per_task)):
            return
        first, place = tasks.start if tasks else 0, (0, 0)
        for start, piece in self.pieces(tasks):
            if found := _not_finite(piece.dense().float().sum(dim=1)):
                rows, place = found, (start, start + piece.values.shape[1])
                break
        raise self.source.blame([first + row for row in rows], *place)

    def gram(self) -> Tensor:
        """Computes D Dᵀ in float64, in one pass."""
        tasks = self.source.tasks
        sums = torch.zeros(tasks, tasks, dtype=torch.float64, device=self.source.device)
        for start, piece in self.pieces():
            self.backend.gram(piece, sums)
            self.check_piece(sums.diagonal(), start, piece)
        self.check_pass(sums.diagonal())
        return self.share.processes.total(sums)


def _not_finite(per_task: Tensor) -> list[int]:
    return np.flatnonzero(~np.isfinite(per_task.cpu().numpy())).tolist()
