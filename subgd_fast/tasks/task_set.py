"""Checked tasks of one form and any lengths, in memory or in Datasets."""

import cmath
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import MODEL_ERRORS, InputError, SubGDError, some_of
from .batch import Batch
from .buckets import even_chunks, group_by, length_band, padded_places
from .form import Fields, Form
from .names import Name
from .stacks import Stack, copied_together
from .weights import cleaned

DATASET_ROWS = 1024  # the most that are read at a time, unless a batch size says otherwise

_SMALL_TASK, _MOST_STACKED = 1 << 12, 1 << 20  # values: of a task to copy, and of all to keep so
_kind_of = attrgetter("shape", "dtype", "device", "layout", "requires_grad", "__class__")


class Source(NamedTuple):
    """Where a task's samples come from, if they are not simply the caller's tensors."""

    read: Callable[[Sequence[int]], Fields] | None = None  # rows of a Dataset
    rows: Tensor | None = None  # the caller's rows that are left, if some were dropped


_PLAIN = Source()


@dataclass(frozen=True, eq=False)
class TaskSet:
    """A Dataset's fields here only show its shapes. `read` and `batch` give its samples.

    Work on each of many small tasks would take longer than adapting them. So tasks of one kind,
    which have the same shapes and types, are handled together.
    """

    form: Form
    tasks: Sequence[Fields]
    names: Sequence[Name]
    what: str = "task"  # as messages call one
    sources: Mapping[int, Source] = field(default_factory=dict)
    # Is asked about rows of a Dataset that are not finite. By default they are refused.
    takes_non_finite: Callable[[Batch], bool] | None = None

    def __len__(self) -> int:
        return len(self.tasks)

    @cached_property
    def kinds(self) -> list[int]:
        """For each task, the first task of its kind."""
        if isinstance(self.tasks, Stack):
            return [0] * len(self)
        firsts: dict[Hashable, int] = {}
        # A list of all keys would set off Python's full collection, which outlasts a small call.
        keys: Iterable[Hashable] = (tuple(map(_kind_of, fields)) for fields in self.tasks)
        if datasets := self.datasets:
            keys = ((key, task in datasets) for task, key in enumerate(keys))
        elif len(self.form.paths) == 2 and set(map(len, self.tasks)) == {2}:  # twice as quick
            keys = ((_kind_of(x), _kind_of(y)) for x, y in self.tasks)
        return [firsts.setdefault(key, task) for task, key in enumerate(keys)]

    @cached_property
    def one_of_each(self) -> list[int]:
        return sorted(set(self.kinds))

    @cached_property
    def lengths(self) -> list[int]:
        by_kind = {task: self.tasks[task][0].shape[0] for task in self.one_of_each}
        return [by_kind[kind] for kind in self.kinds]

    @cached_property
    def datasets(self) -> set[int]:
        return {task for task, source in self.sources.items() if source.read}

    @property
    def weighted(self) -> bool:
        return any(len(self.tasks[task]) > len(self.form.paths) for task in self.one_of_each)

    @cached_property
    def stacked(self) -> Fields | None:
        """All tasks in one tensor for each field, if they came so, or are small and of one kind."""
        if isinstance(self.tasks, Stack):
            return self.tasks.fields
        first = self.tasks[0] if len(self.one_of_each) == 1 and not self.datasets else ()
        plain = first and all(type(f) is Tensor and f.layout == torch.strided for f in first)
        if not plain or len(self) * sum(f.numel() for f in first) > _MOST_STACKED:
            return None
        return tuple(map(torch.stack, zip(*self.tasks, strict=True)))

    def subset(self, tasks: Sequence[int]) -> "TaskSet":
        if tasks == range(len(self)):
            return self
        given = self.tasks
        return replace(
            self,
            tasks=given.subset(tasks) if isinstance(given, Stack) else [given[t] for t in tasks],
            names=[self.names[task] for task in tasks],
            sources={i: self.sources[task] for i, task in enumerate(tasks) if task in self.sources},
        )

    def to(self, device: torch.device) -> "TaskSet":
        """The tasks on a GPU, by few copies, since the host waits for each. Datasets stay."""
        if device.type == "cpu":
            return self
        if self.stacked is not None:
            return replace(self, tasks=Stack(tuple(part.to(device) for part in self.stacked)))
        held = [() if task in self.datasets else fields for task, fields in enumerate(self.tasks)]
        pairs = zip(copied_together(held, device), self.tasks, strict=True)
        return replace(self, tasks=[moved or fields for moved, fields in pairs])

    def in_memory(self) -> "TaskSet":
        """With all rows of its Datasets read."""
        if not self.datasets:
            return self
        sources = {task: source._replace(read=None) for task, source in self.sources.items()}
        return replace(self, tasks=[self.read(task) for task in range(len(self))], sources=sources)

    def read(self, task: int, rows: Tensor | slice = slice(None)) -> Fields:
        fields, source = self.tasks[task], self.sources.get(task, _PLAIN)
        if source.read is None:
            return fields if isinstance(rows, slice) and rows == slice(None) else _at(fields, rows)
        origins = self._origins(task)[rows]
        weights = _at(fields[len(self.form.paths) :], rows)
        fields = cleaned(self.form, (*source.read(origins.tolist()), *weights))
        if message := self._non_finite_message(task, fields, origins):
            batch = Batch(self.form, fields)[None]
            if not (self.takes_non_finite and self.takes_non_finite(batch)):
                raise InputError(message)
        return fields

    def piece(self, task: int, rows: Tensor | slice, device: torch.device) -> Batch:
        """These rows of one task, as a batch."""
        return Batch(self.form, tuple(part[None].to(device) for part in self.read(task, rows)))

    def pieces(self, task: int, batch_size: int | None) -> list[slice]:
        """The rows of a task, in the parts in which they are evaluated. Only a Dataset is cut."""
        length = self.lengths[task]
        most = (batch_size or DATASET_ROWS) if task in self.datasets else max(length, 1)
        return [slice(start, min(start + most, length)) for start in range(0, length or 1, most)]

    def windows(self, size: int, most: int) -> Iterator[tuple[int, slice]]:
        """Tasks and runs of up to `size` of their rows, from all over the set."""
        tasks = range(0, len(self), -(-len(self) // (most // 8)))
        for task in tasks:
            stride = max(size, -(-self.lengths[task] // (most // len(tasks))))
            yield from ((task, slice(i, i + size)) for i in range(0, self.lengths[task], stride))

    def buckets(self, tasks: Iterable[int] | None = None, padded: bool = False) -> list[list[int]]:
        """Groups of tasks that `batch` can stack: as they are, or with some padding."""
        keys: dict[int, Hashable] = {task: task for task in self.one_of_each}
        if padded:
            keys = {
                task: (length_band(self.lengths[task]), self.sample_kind(task)) for task in keys
            }
        tasks, kinds = range(len(self)) if tasks is None else tasks, self.kinds
        if len(keys) == 1:
            return [some] if (some := list(tasks)) else []
        return group_by(lambda t: keys[kinds[t]], tasks)

    def sample_kind(self, task: int) -> Hashable:
        return tuple((f.shape[1:], f.dtype, f.device, f.layout, type(f)) for f in self.tasks[task])

    def batch(self, tasks: Sequence[int], device: torch.device) -> tuple[Batch, Tensor | None]:
        """Tasks of one bucket, and if any is padded, which samples [B, m] are real."""
        real = None
        if self.stacked is not None:
            # A stack may be the caller's own, which is not handed on.
            whole = not isinstance(self.tasks, Stack) and list(tasks) == list(range(len(self)))
            fields = self.stacked if whole else _at(self.stacked, torch.tensor(tasks, device="cpu"))
        else:
            columns = zip(*self._whole(tasks))  # noqa: B905
            if len(set(lengths := [self.lengths[task] for task in tasks])) == 1:
                fields = tuple(map(torch.stack, columns))
            else:
                places, real = padded_places(lengths)
                fields, real = _at(map(torch.cat, columns), places), real.to(device)
        return Batch(self.form, tuple(part.to(device) for part in fields)), real

    def joined(self, tasks: Sequence[int], device: torch.device) -> Batch:
        """A copy of these tasks' samples, one task after another, with no axis of tasks."""
        if self.stacked is not None:
            index = torch.tensor(tasks, device="cpu")
            fields = (part.flatten(0, 1) for part in _at(self.stacked, index))
        else:
            fields = (torch.cat(column) for column in zip(*self._whole(tasks), strict=True))
        return Batch(self.form, tuple(part.to(device) for part in fields))

    def _whole(self, tasks: Sequence[int]) -> Iterator[Fields]:
        """`read` for each, without its cost where all tasks are in memory."""
        return map(self.read if self.datasets else self.tasks.__getitem__, tasks)

    def blocks(self) -> Iterator[Fields]:
        """All tasks in order, each block [tasks, samples, ...]. Small neighbours of one kind are
        stacked. The rest are views, so overlapping windows of a series stay that series."""
        assert not self.datasets
        if self.stacked is not None:
            yield self.stacked
            return
        for kind, run in groupby(range(len(self)), self.kinds.__getitem__):
            alike = [self.tasks[task] for task in run]
            if sum(part.numel() for part in self.tasks[kind]) <= _SMALL_TASK:
                yield tuple(map(torch.stack, zip(*alike, strict=True)))
            else:
                yield from (tuple(part[None] for part in fields) for fields in alike)

    def examples(self, batch_size: int | None, sampled: bool) -> list[Batch]:
        """One task's batch of each shape that the tasks give: as minibatches if `sampled`."""
        found: dict[Hashable, Batch] = {}
        for task in self.one_of_each:
            sizes = {some.stop - some.start for some in self.pieces(task, batch_size)}
            if sampled and batch_size:
                sizes = {min(batch_size, self.lengths[task])}
            for size in sorted(sizes, reverse=True):
                if (kind := (size, self.sample_kind(task))) not in found:
                    found[kind] = Batch(self.form, self.read(task, slice(size)))[None]
        return list(found.values())

    def non_finite(self) -> Iterator[tuple[int, str]]:
        """The tasks in memory that hold NaN or infinity, each with a message that says where."""
        if self.stacked is not None and all(map(_surely_finite, self.stacked)):
            return
        groups, sums = [], []
        for alike in self.buckets(t for t in range(len(self)) if t not in self.datasets):
            values = sum(part.numel() for part in self.tasks[alike[0]])
            for some in even_chunks(alike, 16 * _SMALL_TASK // max(values, 1)):
                columns = zip(*(self.tasks[task] for task in some), strict=True)
                for column in columns:
                    groups.append(some)
                    sums.append((_telling_sum(torch.cat(column) if column[1:] else column[0]),))
        found = zip(groups, copied_together(sums, torch.device("cpu")), strict=True)
        suspects = {
            task for some, (total,) in found if not cmath.isfinite(total.item()) for task in some
        }
        for task in sorted(suspects):
            if message := self._non_finite_message(task, self.tasks[task], self._origins(task)):
                yield task, message

    def check_finite(self) -> None:
        for _, message in self.non_finite():
            raise InputError(message)

    def _non_finite_message(self, task: int, fields: Fields, origins: Tensor) -> str | None:
        """NaN may mark a missing value, and −∞ a mask. +∞ marks nothing, and is refused at once."""
        messages = []
        for path, values in zip(self.form.paths, fields, strict=False):
            if len(rows := non_finite_rows(values)):
                messages.append(
                    f"The {path} of {self.label(task)} are not finite (NaN or infinity) in row "
                    f"{int(origins[rows[0]])}. Drop or fill those samples, or give them weight 0."
                )
                if (values.to_dense() == torch.inf).any():
                    raise InputError(messages[-1])
        return " ".join(messages) or None

    def label(self, *tasks: int) -> str:
        return f"{self.what} {some_of([self.names[task] for task in tasks])}"

    def source(self, task: int, earlier: int) -> Source:
        """This task's source with `earlier` rows put before it, which get negative numbers."""
        return Source(
            rows=torch.cat([torch.arange(-earlier, 0, device="cpu"), self._origins(task)])
        )

    def origin(self, task: int, row: int) -> int:
        """The number that this row had for the caller."""
        return int(self._origins(task)[row])

    @contextmanager
    def blaming(self, *tasks: int, row: int | None = None) -> Iterator[None]:
        """Says on which tasks the caller's model or loss failed."""
        try:
            yield
        except (SubGDError, torch.OutOfMemoryError):
            raise
        except (*MODEL_ERRORS, AttributeError, KeyError) as error:
            where = "" if row is None else f" Row {self.origin(tasks[0], row)} is at fault."
            raise InputError(
                f"The model or loss_fn failed on the data of {self.label(*tasks)}: "
                f"{str(error).rstrip('.')}.{where} Check that loss_fn(model(inputs), targets) "
                "works there, in shapes and dtypes."
            ) from error

    def _origins(self, task: int) -> Tensor:
        rows = self.sources.get(task, _PLAIN).rows
        return torch.arange(self.lengths[task], device="cpu") if rows is None else rows


def non_finite_rows(values: Tensor) -> Tensor:
    if _surely_finite(values):
        return torch.empty(0, dtype=torch.int64, device="cpu")
    return (~values.to_dense().isfinite()).reshape(len(values), -1).any(dim=1).nonzero()[:, 0].cpu()


def _surely_finite(values: Tensor) -> bool:
    return cmath.isfinite(_telling_sum(values).item())


def _telling_sum(values: Tensor) -> Tensor:
    """Finite only if all values are, and quicker than a look at each. 8-bit floats have no sum."""
    is_whole = not values.is_floating_point() and not values.is_complex()
    if is_whole or values.itemsize == 1:
        return torch.tensor(0.0 if is_whole else torch.nan, device="cpu")
    return values.sum()


def _at(fields: Iterable[Tensor], rows: Tensor | slice) -> Fields:
    return tuple(part[rows] for part in fields)
