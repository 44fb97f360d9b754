"""A subspace that stays in its file, and taking some rows of a basis from there or from memory."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..backends.basis import TILE, Basis, count_tiles, decode, row_blocks
from ..files import PathLike
from .file_format import SubspaceFile

Read = Callable[[int, int], tuple[Tensor, Tensor | None]]  # as `Basis.read`


class StoredSubspace:
    """What `Subspace.open` returns. An optimizer reads the rows that its rank needs, once."""

    def __init__(self, path: PathLike) -> None:
        file = SubspaceFile(path)
        self.contents, self.rank, self.dtype = file.contents, file.rank, file.dtype
        self.read: Read = file.read
        self._path = path

    @property
    def names(self) -> list[str]:
        return list(self.contents.layout.names)

    @property
    def weights(self) -> Tensor:
        return self.contents.weights(self.rank)

    @cached_property
    def identity(self) -> str:
        """That of the loaded subspace, so optimizer state moves between the two."""
        rows = (decode(*self.read(*block)) for block in self.contents.sampled_rows())
        return self.contents.identity(self.rank, self.dtype, rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredSubspace":
        return self

    def __repr__(self) -> str:
        return f"StoredSubspace({str(self._path)!r}, rank={self.rank}, dtype={self.dtype})"


def take_rows(
    read: Read, size: int, wanted: Sequence[range], like: Basis
) -> tuple[Basis, list[int]]:
    """The tiles that hold these ascending rows, and where in them each range starts.

    Whole tiles, so that int8 keeps its scales. `like` gives the rank, the dtype and the device.
    """
    runs, starts, taken = list[range](), [], 0
    for rows in wanted:
        if rows:
            first, end = rows.start // TILE, count_tiles(rows.stop)
            if runs and first <= runs[-1].stop:
                taken -= len(runs[-1])
                first = runs.pop().start
            runs.append(range(first, end))
            starts.append(TILE * (taken - first) + rows.start)
            taken += end - first
        else:
            starts.append(-1)

    with torch.inference_mode(False):
        basis = Basis.empty(TILE * max(taken, 1), like.rank, like.values.dtype, like.values.device)
    done = 0
    for tiles in runs or [range(1)]:  # a rank that holds nothing still needs a plan
        first, end = TILE * tiles.start, min(TILE * tiles.stop, size)
        for start, stop in row_blocks(end - first, like.rank):
            basis.write(done + start, *read(first + start, first + stop))
        done += TILE * len(tiles)
    return basis, starts
