"""A subspace that stays in its file."""

from functools import cached_property
from typing import Any

from torch import Tensor

from ..backends.basis import decode
from ..files import PathLike
from .file_format import SubspaceFile


class StoredSubspace:
    """What `Subspace.open` returns. An optimizer reads the rows that its process needs, once."""

    def __init__(self, path: PathLike) -> None:
        file = SubspaceFile(path)
        self.contents, self.rank, self.dtype = file.contents, file.rank, file.dtype
        self.read, self._path = file.read, path

    @property
    def names(self) -> list[str]:
        return list(self.contents.layout.names)

    @property
    def weights(self) -> Tensor:
        return self.contents.weights(self.rank)

    @cached_property
    def identity(self) -> str:
        """Equals the loaded subspace's identity, so optimizer state works with either."""
        rows = (decode(*self.read(*block)) for block in self.contents.sampled_rows())
        return self.contents.identity(self.rank, self.dtype, rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredSubspace":
        return self

    def __repr__(self) -> str:
        return f"StoredSubspace({str(self._path)!r}, rank={self.rank}, dtype={self.dtype})"
