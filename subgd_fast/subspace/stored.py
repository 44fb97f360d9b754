"""A subspace that stays in its file."""

from functools import cached_property
from typing import Any

from torch import Tensor

from ..files import PathLike
from .subspace_file import SubspaceFile


class StoredSubspace:
    """What `Subspace.open` returns. An optimizer reads the rows that its process needs, once."""

    def __init__(self, path: PathLike) -> None:
        self.file, self._path = (file := SubspaceFile(path)), path
        self.contents, self.rank, self.dtype = file.contents, file.rank, file.dtype
        self.form = file.form
        self.read: Any = file.reader.read  # of one dense basis, a range of its rows

    @property
    def names(self) -> list[str]:
        return list(self.contents.layout.names)

    @property
    def weights(self) -> Tensor:
        return self.contents.weights(self.rank)

    @cached_property
    def identity(self) -> str:
        """Equals the loaded subspace's identity, so optimizer state works with either."""
        return self.file.identity()

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredSubspace":
        return self

    def __repr__(self) -> str:
        return f"StoredSubspace({str(self._path)!r}, rank={self.rank}, dtype={self.dtype})"
