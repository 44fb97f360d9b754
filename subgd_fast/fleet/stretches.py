"""Tasks of one shape and type, so that most work on them is done once for all."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

Task = tuple[Tensor, Tensor]  # inputs and targets, samples on axis 0

_kind_of = attrgetter("shape", "dtype", "device", "layout", "requires_grad", "__class__")


class Stretch(NamedTuple):
    """Neighbours of one kind."""

    start: int
    stop: int
    stacked: Task | None = None  # a copy of its tasks, if one is at hand


class CheckedTasks(list[Task]):
    """It remembers its tasks' kinds and its stacked stretches, and so must not be changed."""

    def __init__(
        self, tasks: Iterable[Task] = (), kinds: Sequence[int] = (), stacked: Sequence[Stretch] = ()
    ) -> None:
        super().__init__(tasks)
        self.kinds, self.stacked = kinds, stacked

    def part(self, start: int, stop: int) -> "CheckedTasks":
        within = []
        for first, end, copy in self.stacked:
            if copy and (low := max(first, start)) < (high := min(end, stop)):
                rows = slice(low - first, high - first)
                within.append(Stretch(low - start, high - start, (copy[0][rows], copy[1][rows])))
        return CheckedTasks(self[start:stop], self.kinds[start:stop], within)


def kinds_of(tasks: Sequence[Any]) -> Sequence[int]:
    """Equal for tasks that one check covers. Raises AttributeError for what is not a tensor."""
    if isinstance(tasks, CheckedTasks):
        return tasks.kinds
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault((_kind_of(x), _kind_of(y)), len(numbers)) for x, y in tasks]


def stretches_of(tasks: Sequence[Task]) -> Iterator[Stretch]:
    copies = {s.start: s.stacked for s in tasks.stacked} if isinstance(tasks, CheckedTasks) else {}
    start = 0
    for _, alike in groupby(kinds_of(tasks)):
        stop = start + len(list(alike))
        yield Stretch(start, stop, copies.get(start))
        start = stop


def one_of_each(tasks: Sequence[Task]) -> list[Task]:
    """The first task of each kind."""
    firsts: dict[int, Task] = {}
    for kind, task in zip(kinds_of(tasks), tasks, strict=True):
        firsts.setdefault(kind, task)
    return list(firsts.values())
