"""One task's differences from the base, in the form that an adapter is written from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

from ..subspace.bases import Basis, changes_of
from ..subspace.layout import Layout
from ..subspace.terms import Change


class TaskChanges(Mapping[str, Tensor | tuple[Tensor, Tensor]]):
    """By the tensor's name: a dense difference, or factors L and R of the difference LᵀR."""

    def __init__(self, basis: Basis, layout: Layout, row: Tensor) -> None:
        self._shapes = dict(zip(layout.names, layout.shapes, strict=True))
        self._changes: dict[str, list[Change]] = defaultdict(list)
        for name, change, _ in changes_of(basis, layout, row):
            self._changes[name].append(change)
        self._changes = dict(self._changes)

    def __getitem__(self, name: str) -> Tensor | tuple[Tensor, Tensor]:
        first, *others = self._changes[name]
        if first.left is not None and not others:
            return first.factors(0)
        return sum((change.dense() for change in others), first.dense()).view(self._shapes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._changes)

    def __len__(self) -> int:
        return len(self._changes)
