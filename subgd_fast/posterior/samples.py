"""The samples that a solved fleet keeps, so that it can add to them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, some_of
from ..fleet.tasks import Task, check_tasks
from .observations import Weights, check_weights


@dataclass(frozen=True)
class Samples:
    tasks: list[Task]
    weights: list[Tensor] | None

    @classmethod
    def of(cls, tasks: Sequence[Task], weights: Weights) -> "Samples":
        """Copies, since the caller may fill the same buffers again."""
        copied = None if weights is None else [w.clone() for w in weights]
        return cls([(x.clone(), y.clone()) for x, y in tasks], copied)

    def plus(self, samples: Any, weights: Any) -> "Samples":
        new, new_weights = self._by_task(samples, "samples"), self._by_task(weights, "weights")
        new = {index: task for index, task in new.items() if not _is_empty(task)}
        if stray := sorted(new_weights.keys() - new.keys()):
            raise InputError(f"The tasks {some_of(stray)} have weights, but no new samples.")
        # The old samples stand in for the tasks with none, so that messages name the right task.
        added = check_tasks([new.get(i, old) for i, old in enumerate(self.tasks)])
        tasks = list(self.tasks)
        for index in new:
            for old, part in zip(tasks[index], added[index], strict=True):
                if (part.shape[1:], part.dtype) != (old.shape[1:], old.dtype):
                    raise InputError(
                        f"The new samples of task {index} are {part.dtype} {list(part.shape[1:])}, "
                        f"and its old ones {old.dtype} {list(old.shape[1:])}. Convert them; pad "
                        "sequences to one length, with weights of 0."
                    )
            x, y = (_joined(*parts) for parts in zip(tasks[index], added[index], strict=True))
            tasks[index] = x, y
        if self.weights is None and not new_weights:
            return Samples(tasks, None)
        more = [new_weights.get(i, torch.ones(len(y))) for i, (_, y) in enumerate(added)]
        before = self.weights or [torch.ones_like(y, dtype=torch.float64) for _, y in self.tasks]
        pairs = zip(before, check_weights(more, added) or [], strict=True)
        return Samples(
            tasks, [_joined(*pair) if i in new else pair[0] for i, pair in enumerate(pairs)]
        )

    def _by_task(self, given: Any, what: str) -> dict[int, Any]:
        count = len(self.tasks)
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            given = dict(enumerate(given)) if isinstance(given, Iterable) else {}
            if len(given) != count:
                raise InputError(
                    f"There are {count} tasks and {what} for {len(given)}. Pass one entry per "
                    "task, None for a task with nothing new, or a dict by index."
                )
        if odd := [i for i in given if not isinstance(i, Integral) or not 0 <= int(i) < count]:
            raise InputError(f"There is no task {some_of(odd)} among {count}. Count from 0.")
        return {int(index): entry for index, entry in given.items() if entry is not None}


def _is_empty(task: Any) -> bool:
    return isinstance(task, tuple | list) and all(
        isinstance(part, Tensor) and part.shape[:1] == (0,) for part in task
    )


def _joined(old: Tensor, new: Tensor) -> Tensor:
    return torch.cat([old, new.to(old.device)])
