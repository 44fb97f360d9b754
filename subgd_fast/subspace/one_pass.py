"""Incremental SVD: a few rows B with BᵀB ≈ DᵀD, from differences that are seen once.

New rows fill the second half of a buffer; when it is full, it is reduced to its strongest half.
What is dropped, E = DᵀD − BᵀB, is positive semi-definite, so its size bounds the error.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..backends.basis import allocate
from ..backends.interface import Backend, Differences
from .contents import Contents
from .share import Share
from .sources import PIECE_VALUES, MatrixSource, Reader
from .spectrum import Factors, Growth, effective_rank, eigenpairs, growth_of, kept_rank, mixing_for
from .tiled import TiledBasis

# A Gram matrix from float32 sums serves if the first eigenvalue to drop is above this share of the
# largest. Its errors add up, so it is made anew in float64 after so many steps.
_RESOLVED, _STEPS_IN_FLOAT32 = 1e-5, 64


def sketch_bytes(size: int, directions: int) -> int:
    """The memory of a sketch: its rows, and the sum of the differences in float64."""
    return size * (2 * directions * 4 + 8)


class RowSketch:
    """The rows B of the incremental SVD. It sees only this process's share of the columns."""

    rows_per_task = 1  # the most of any update
    _analysis: tuple[Tensor, Tensor, Growth] | None = None  # until the rows change
    _rough_gram: Tensor | None = None  # B Bᵀ, if the last step gave it
    _rough_steps = 0

    def __init__(
        self,
        share: Share,
        directions: int,
        backend: Backend,
        device: torch.device,
        width: int = PIECE_VALUES,
    ) -> None:
        self.tasks, self.share = 0, share
        self._directions, self._backend, self._width = directions, backend, width
        self._rows = allocate((2 * directions, share.count), torch.float32, device)
        self._filled = 0
        self._sum = torch.zeros(share.count, dtype=torch.float64, device=device)
        self._dropped_trace = self._dropped_norm = 0.0  # trace(E), and a bound on ‖E‖₂
        self._growth: Growth = ()  # empty for as long as the rows are the differences themselves

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A sketch that an earlier release pickled may lack `share`. It then has all columns."""
        self.__dict__.update({"share": Share(len(state["_sum"])), **state})

    def start_from(self, contents: Contents, saved: TiledBasis) -> None:
        """Takes over a saved subspace, as if its tasks had been added."""
        basis = saved.tiles.truncate(min(saved.rank, len(self._rows)))
        self.tasks, self._filled = contents.task_count, basis.rank
        self.rows_per_task, self._analysis = contents.rows_per_task, None
        self._rough_gram = None
        squares = contents.spectrum * self.tasks
        lengths = squares[: basis.rank].sqrt().to(self._rows)
        for start, stop in basis.blocks():
            self._rows[: basis.rank, start:stop] = (basis.rows(start, stop).to(lengths) * lengths).T
        self._sum.copy_(saved.mean_delta).mul_(self.tasks)
        energy = contents.trace * self.tasks
        self._dropped_trace = max(energy - float(squares[: basis.rank].sum()), 0)
        unknown = max(energy - float(squares.sum()), 0)
        self._dropped_norm = float(squares[basis.rank : basis.rank + 1].sum()) + unknown
        self._growth = contents.growth or ((self.tasks, contents.effective_rank),)

    def add(self, reader: Reader) -> None:
        self.rows_per_task, done = max(self.rows_per_task, reader.source.rows_per_task), 0
        while done < reader.source.tasks:
            room = len(self._rows) - self._filled
            count = min(room or self._directions, self._directions, reader.source.tasks - done)
            (self._append if room else self._fold)(reader, range(done, done + count))
            self.tasks, self._analysis, done = self.tasks + count, None, done + count

    def error_bound(self, rank: int) -> float:
        # The best r directions of D hold at most `missed` more than ours, which hold `captured`.
        if not (missed := min(self._dropped_trace, rank * self._dropped_norm)):
            return 0.0
        captured = float(self._analysed()[0][:rank].sum())
        return missed / (captured + missed)

    def factor(self, rank: int) -> Factors:
        """Decomposes the rows so far. They are left unchanged, so more may be added."""
        squares, U, growth = self._analysed()
        squares = squares[: min(self.tasks, self.share.size)]
        return Factors(
            reader=self._reader(),
            mixing=mixing_for(squares, U, kept_rank(squares, rank)),
            squares=squares,
            energy=float(squares.sum()) + self._dropped_trace,
            tasks=self.tasks,
            rows_per_task=self.rows_per_task,
            growth=growth,
            mean=self._sum.float().div_(self.tasks),
            error_bound=self.error_bound(rank),
        )

    def _reader(self) -> Reader:
        rows = MatrixSource(self._rows[: self._filled])
        return Reader(rows, self._backend, self._width, self.share)

    def _analysed(self) -> tuple[Tensor, Tensor, Growth]:
        """The eigenpairs of B Bᵀ, and the growth up to now."""
        if self._analysis is None:
            gram = self._reader().gram()
            squares, U = eigenpairs(gram, self.share.processes)
            self._analysis = squares, U, self._growth_with(squares, U, gram.diagonal())
        return self._analysis

    def _growth_with(self, squares: Tensor, U: Tensor, energies: Tensor) -> Growth:
        if not self._growth:
            return growth_of(U * squares.sqrt(), energies, self.share.size)
        energy = float(squares.sum()) + self._dropped_trace
        now = self.tasks, effective_rank(squares, energy, min(self.tasks, self.share.size))
        # Points are kept about a factor of 1.5 apart, so that there are only log T of them.
        *earlier, last = self._growth
        spaced = last[0] < self.tasks and (not earlier or last[0] >= 1.5 * earlier[-1][0])
        return *earlier, *([last] if spaced else []), now

    def _append(self, reader: Reader, tasks: range) -> None:
        free = self._rows[self._filled : self._filled + len(tasks)]
        for start, piece in reader.pieces(tasks):
            columns = slice(start, start + piece.values.shape[1])
            free[:, columns] = piece.dense()
            self._sum[columns] += free[:, columns].sum(dim=0, dtype=torch.float64)
        reader.check_pass(free.sum(dim=1), tasks)
        self._filled, self._rough_gram = self._filled + len(tasks), None

    def _fold(self, reader: Reader, tasks: range) -> None:
        """B ← [Σ Vᵀ; D] in one sweep, which also gives the next Gram matrix."""
        (squares, U, growth), kept = self._analysed_roughly(), self._directions
        rotation, size = U[:, :kept], kept + len(tasks)
        cross = squares.new_zeros((size, len(tasks)))
        for start, piece in reader.pieces(tasks, made=len(self._rows)):
            columns = slice(start, start + piece.values.shape[1])
            rows = self._rows[:, columns]
            if piece.values.dtype == torch.float64:
                piece = Differences(piece.dense().float())
            cross += self._backend.fold(rows, rotation, piece, self._sum[columns])
        if not math.isfinite(cross.sum()):  # then a value is not, or the squares overflow
            reader.check_pass(self._rows[kept:size].sum(dim=1), tasks)
        cross = self.share.processes.total(cross)
        gram = torch.block_diag(squares[:kept].diag(), cross[kept:])
        gram[:, kept:], gram[kept:] = cross, cross.T
        self._dropped_trace += float(squares[kept:].sum())
        self._dropped_norm += float(squares[kept])
        self._filled, self._growth, self._rough_gram = size, growth, gram

    def _analysed_roughly(self) -> tuple[Tensor, Tensor, Growth]:
        """As `_analysed`, from the last step's Gram matrix where that is precise enough."""
        gram, self._rough_steps = self._rough_gram, self._rough_steps + 1
        if gram is not None and self._rough_steps % _STEPS_IN_FLOAT32 and math.isfinite(gram.sum()):
            squares, U = eigenpairs(gram, self.share.processes)
            if squares[self._directions] > _RESOLVED * squares[0]:
                if self.tasks < 1.5 * self._growth[-1][0]:  # too near the last point to be kept
                    return squares, U, self._growth
                return squares, U, self._growth_with(squares, U, gram.diagonal())
        return self._analysed()
