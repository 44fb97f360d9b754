"""Neighbouring tasks of one shape and type, so that most work on them is done once for all."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

Task = tuple[Tensor, Tensor]  # inputs and targets, samples on axis 0

_kind_of = attrgetter("shape", "dtype", "device", "layout", "requires_grad", "__class__")


class Stretch(NamedTuple):
    start: int
    stop: int
    stacked: Task | None = None  # a copy of its tasks, if one is at hand


class CheckedTasks(list[Task]):
    """It remembers its stretches, and so must not be changed."""

    def __init__(self, tasks: Iterable[Task], stretches: list[Stretch]) -> None:
        super().__init__(tasks)
        self.stretches = stretches

    def part(self, start: int, stop: int) -> "CheckedTasks":
        within = []
        for first, end, stacked in self.stretches:
            if (low := max(first, start)) < (high := min(end, stop)):
                rows = slice(low - first, high - first)
                copy = stacked and (stacked[0][rows], stacked[1][rows])
                within.append(Stretch(low - start, high - start, copy))
        return CheckedTasks(self[start:stop], within)


def stretches_of(tasks: Sequence[Any]) -> list[Stretch]:
    """Raises AttributeError for what is not a tensor."""
    if isinstance(tasks, CheckedTasks):
        return tasks.stretches
    stretches, start = [], 0
    for _, alike in groupby(tasks, lambda task: (_kind_of(task[0]), _kind_of(task[1]))):
        stretches.append(Stretch(start, start := start + len(list(alike))))
    return stretches


def one_of_each(tasks: Sequence[Task]) -> list[Task]:
    """The first task of each stretch."""
    return [tasks[stretch.start] for stretch in stretches_of(tasks)]
