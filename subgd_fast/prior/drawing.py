"""Parts of the tasks, of sizes that do not grow with the data."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import InputError
from ..tasks.batch import Batch
from ..tasks.form import Fields
from ..tasks.task_set import TaskSet
from ..tasks.weights import along
from .judging import Episodes

_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.2, 2, 64
_EPISODES = 96  # of each size
FEWEST_TASKS = 2 * _FEWEST_HELD_OUT


def with_like_weights(tasks: TaskSet) -> TaskSet:
    """All tasks have weights or none has. They have one number of axes, and their largest is 1."""
    if not tasks.weighted:
        return tasks
    count, place = len(tasks.form.paths), tasks.form.input_count
    given = [fields[count] for fields in tasks.tasks if fields[count:]]
    axes = max(w.ndim for w in given)

    def evened(fields: Fields) -> Fields:
        ones = given[0].new_ones(fields[place].shape[:axes])
        w = ones * along(fields[count] / fields[count].max(), ones) if fields[count:] else ones
        return *fields[:count], w

    return replace(tasks, tasks=list(map(evened, tasks.tasks)))


class Drawing:
    def __init__(self, tasks: TaskSet, generator: torch.Generator) -> None:
        self.tasks, self._generator = tasks, generator

    def shuffled(self, items: Sequence[int]) -> list[int]:
        return [items[i] for i in self._order(len(items)).tolist()]

    def split(self) -> tuple[list[int], list[int]]:
        """The tasks to learn from and those to judge on, each in random order."""
        lengths, order = self.tasks.lengths, self.shuffled(range(len(self.tasks)))
        count = min(max(round(_HELD_OUT_SHARE * len(order)), _FEWEST_HELD_OUT), _MOST_HELD_OUT)
        held_out = [task for task in order if lengths[task] > 1][:count]
        if len(held_out) < _FEWEST_HELD_OUT:
            raise InputError(
                "learn_prior judges itself on held-out tasks, and fewer than two have more than "
                "one sample. Give the tasks more samples."
            )
        return [task for task in order if task not in held_out], held_out

    def rows_of(self, some: Sequence[int], most: int) -> TaskSet:
        """In memory, with at most so many samples each."""
        lengths = self.tasks.lengths
        rows = [slice(None) if lengths[t] <= most else self._order(lengths[t])[:most] for t in some]
        return self._read(some, rows)

    def full_batch(self, task: int, size: int) -> Batch:
        rows = torch.arange(size, device="cpu") % self.tasks.lengths[task]
        return Batch(self.tasks.form, self.tasks.read(task, rows))[None]

    def pooled(self, some: Sequence[int], most: int) -> TaskSet:
        """One task of about so many samples in all."""
        parts = self.rows_of(some, max(1, most // len(some))).tasks
        fields = tuple(map(torch.cat, zip(*parts, strict=True)))
        return TaskSet(self.tasks.form, [fields], ["of all samples"])

    def episodes(self, some: Sequence[int], shots: int, queries: int, in_order: bool) -> Episodes:
        """A short task gives at most half of its samples to the support. In order, the support is a
        task's first samples, and the query is drawn from all later ones."""
        owners = list(some) * (1 if in_order else -(-_EPISODES // len(some)))
        supports, others = [], []
        for length in (self.tasks.lengths[task] for task in owners):
            size, order = min(shots, length // 2), self._order(length)
            if in_order:
                order = torch.cat([torch.arange(size, device="cpu"), order[order >= size]])
            supports.append(order[:size])
            others.append(order[size : size + queries])
        return self._read(owners, supports), self._read(owners, others)

    def _order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device="cpu")

    def _read(self, some: Sequence[int], rows: Sequence[Tensor | slice]) -> TaskSet:
        fields = list(map(self.tasks.read, some, rows))
        return TaskSet(self.tasks.form, fields, [self.tasks.names[task] for task in some])
