"""What a result holds of each task, under the task's name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..forks import ForkableLock
from ..tasks.names import Name, position, positions_of

Columns = dict[str, Any]  # each a tensor or a list, with one entry for each task


class TaskTable:
    """Reading or writing some tasks takes a time that does not depend on how many others there
    are, and is one step for other threads.

    Attributes:
        changing: held by whoever works out a change from the present rows.
    """

    def __init__(self, names: Sequence[Name], columns: Mapping[str, Any]) -> None:
        self._names, self._positions = list(names), positions_of(names)
        self._columns = dict(columns)  # a tensor may have spare rows at its end
        self._lent: set[str] = set()  # columns that a caller may hold, which a write must not touch
        self._derived: dict[str, Any] = {}
        self._lock, self.changing = ForkableLock(), ForkableLock()

    @classmethod
    def untrained(cls, names: Sequence[Name], columns: Mapping[str, Any]) -> "TaskTable":
        """For tasks that were fitted in closed form, with no steps."""
        steps = torch.zeros(len(names), dtype=torch.int64, device="cpu")
        return cls(names, {**columns, "steps": steps, "diverged": steps.bool()})

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, column: str) -> bool:
        return column in self._columns

    def has_task(self, name: Name) -> bool:
        return name in self._positions

    def name_of(self, task: Name) -> Name:
        with self._lock:
            return self._names[position(task, self._positions, len(self))]

    @property
    def names(self) -> list[Name]:
        return list(self._names)

    def column(self, name: str) -> Any:
        with self._lock:
            self._lent.add(name)
            return self._columns[name][: len(self)]

    def derived(self, name: str, compute: Callable[[], Any]) -> Any:
        """Computed once, until the next change."""
        with self._lock:
            if name not in self._derived:
                self._derived[name] = compute()
            return self._derived[name]

    def read(self, tasks: Sequence[Name] | None, *columns: str) -> tuple[list[Name], Columns]:
        """The tasks' own names, and their entries. None is all tasks; no columns is all of them."""
        with self._lock:
            columns = columns or tuple(self._columns)
            if tasks is None:
                return self.names, {name: self.column(name) for name in columns}
            rows = [position(task, self._positions, len(self)) for task in tasks]
            found = _rows_of({name: self._columns[name] for name in columns}, rows)
            return [self._names[row] for row in rows], found

    @torch.inference_mode(False)
    def write(self, tasks: Sequence[Name], values: Columns) -> None:
        """Replaces entries. An unknown name is a new task, which needs all columns."""
        with self.changing, self._lock:
            new = [task for task in tasks if isinstance(task, str) and not self.has_task(task)]
            places: dict[Name, int] = {name: len(self) + offset for offset, name in enumerate(new)}
            rows = [
                places[t] if t in places else position(t, self._positions, len(self)) for t in tasks
            ]
            for name, entries in values.items():
                column = self._columns[name] = self._with_room(name, len(self) + len(new))
                if isinstance(column, Tensor):
                    column[rows] = entries.to(column)
                else:
                    for row, entry in zip(rows, entries, strict=True):
                        column[row] = entry
            self._names += new
            self._positions.update({name: places[name] for name in new})
            self._derived.clear()

    @torch.inference_mode(False)
    def remove(self, tasks: Sequence[Name]) -> None:
        with self.changing:  # which lets others read until the new columns are ready
            gone = {position(task, self._positions, len(self)) for task in tasks}
            rows = [row for row in range(len(self)) if row not in gone]
            columns = _rows_of(self._columns, rows)
            kept = enumerate(self._names[row] for row in rows)
            names = [name if isinstance(name, str) else place for place, name in kept]
            with self._lock:
                self._columns, self._names, self._positions = columns, names, positions_of(names)
                self._derived.clear()

    def _with_room(self, name: str, count: int) -> Any:
        column = self._columns[name]
        if not isinstance(column, Tensor):
            column += [None] * (count - len(column))
        elif count > len(column) or name in self._lent:
            self._lent.discard(name)
            room = column.new_empty((count + count // 2, *column.shape[1:]))
            room[: len(self)], column = column[: len(self)], room
        return column

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskTable, self.read(None)


def _rows_of(columns: Columns, rows: list[int]) -> Columns:
    index = torch.tensor(rows, dtype=torch.int64, device="cpu")
    return {
        name: column[index] if isinstance(column, Tensor) else [column[row] for row in rows]
        for name, column in columns.items()
    }
