"""Tasks that lie in one tensor for each field. No step looks at them one by one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .form import Fields


class Stack(Sequence[Any]):
    """Each of `fields` is [tasks, samples, ...]. A task is the tuple of their rows."""

    def __init__(self, fields: tuple[Any, ...]) -> None:
        self.fields = fields

    def __len__(self) -> int:
        return len(self.fields[0])

    def __getitem__(self, task: Any) -> Any:
        some = tuple(field[task] for field in self.fields)
        return Stack(some) if isinstance(task, slice) else some

    def __iter__(self) -> Iterator[Any]:
        return zip(*self.fields, strict=True)

    def subset(self, tasks: Sequence[int]) -> "Stack":
        if isinstance(tasks, range) and tasks.step == 1:
            return self[tasks.start : tasks.stop]
        index = torch.tensor(tasks, dtype=torch.int64, device="cpu")
        return Stack(tuple(field[index] for field in self.fields))


def as_stack(tasks: Any) -> Any:
    """A `Stack` for a pair of inputs [T, m, features, ...] and targets [T, m, ...].

    Anything else is returned as it is. So is one task of rows, which has an axis less.
    """
    if isinstance(tasks, tuple) and len(tasks) == 2:
        x, y = tasks
        arrays = isinstance(x, Tensor | np.ndarray) and isinstance(y, Tensor | np.ndarray)
        if arrays and x.ndim >= 3 and x.shape[:2] == y.shape[:2]:
            return Stack(tasks)
    return tasks


def copied_together(tasks: Sequence[Fields], device: torch.device) -> list[Fields]:
    """The tasks on `device`, by one copy for each dtype. Each copy would make the host wait."""
    parts = [part for fields in tasks for part in fields]
    alike: dict[object, list[int]] = {}
    for place, part in enumerate(parts):
        if part.device != device and type(part) is Tensor:
            alike.setdefault((part.dtype, part.device), []).append(place)
    for places in alike.values():
        flat = [parts[place].reshape(-1) for place in places]
        arrived = torch.cat(flat).to(device).split([len(values) for values in flat])
        for place, values in zip(places, arrived, strict=True):
            parts[place] = values.view(parts[place].shape)
    rest = iter(parts)
    return [tuple(next(rest) for _ in fields) for fields in tasks]
