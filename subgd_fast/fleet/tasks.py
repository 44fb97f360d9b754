"""The data that callers hand in, and its checks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError, SubGDError, some_of
from .stretches import CheckedTasks, Stretch, one_of_each, stretches_of
from .stretches import Task as Task

Episode = tuple[Task, Task]  # support and query
LossFn = Callable[[Any, Tensor], Tensor]

_CHECKED_TOGETHER = 1 << 16  # values
_STACKED_TASKS, _MOST_STACKED_VALUES = 16, 1 << 20  # the least in a stretch, and in all


class Runs(NamedTuple):
    """A run is a task at a rate. `ids` number the tasks as the caller does, and seed them."""

    tasks: Sequence[Task]
    held_out: Sequence[Task]  # one for each run, or none
    ids: Sequence[int]
    rates: Sequence[float]
    seed: int


# What a model or a loss raises when it is given something that it cannot take.
MODEL_ERRORS = (RuntimeError, ValueError, TypeError, IndexError)


@contextmanager
def blaming(*tasks: int) -> Iterator[None]:
    """Says on which tasks the caller's model or loss failed."""
    try:
        yield
    except (SubGDError, torch.OutOfMemoryError):
        raise
    except MODEL_ERRORS as error:
        raise InputError(
            f"The model or loss_fn failed on the data of task {some_of(tasks)}: {error}. Check "
            "that loss_fn(model(inputs), targets) works there, in shapes and dtypes."
        ) from error


def _pairs(items: Iterable[Any], what: str, form: str) -> list[tuple[Any, Any]]:
    pairs = list(items) if isinstance(items, Iterable) else []
    if not pairs:
        raise InputError(f"There is no {what}. Pass a sequence of at least one {form}.")
    for index, pair in enumerate(pairs):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise InputError(
                f"The {what} {index} is not a pair {form}. Pass a sequence of such pairs, even if "
                "there is only one."
            )
    return pairs


def check_samples(samples: object, label: str) -> Tensor:
    if not isinstance(samples, Tensor) or samples.ndim == 0:
        raise InputError(
            f"{label} must be a tensor with samples on axis 0. Convert with torch.as_tensor."
        )
    return samples.detach() if samples.requires_grad else samples


def check_finite(tensors: Sequence[Tensor], label: Callable[[int], str]) -> None:
    """Small tensors are looked at together: one by one, that would take longer than adapting."""
    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.shape, tensor.dtype, tensor.device].append(index)
    suspects = []
    for (shape, *_), indices in alike.items():
        step = max(1, _CHECKED_TOGETHER // max(shape.numel(), 1))
        for some in (indices[start : start + step] for start in range(0, len(indices), step)):
            joined = torch.cat([tensors[i] for i in some]) if step > 1 else tensors[some[0]]
            # A sum is quicker, but may overflow, and 8-bit floats have none.
            if joined.itemsize == 1 or not joined.sum().isfinite():
                suspects += some
    for index in sorted(suspects):
        if not tensors[index].isfinite().all():
            raise InputError(
                f"{label(index)} are not finite (NaN or infinity). Drop or fill those samples."
            )


def check_tasks(tasks: Iterable[Task], what: str = "task") -> CheckedTasks:
    pairs = _pairs(tasks, what, "(inputs, targets)")
    try:
        stretches = stretches_of(pairs)
    except AttributeError:
        stretches = [Stretch(index, index + 1) for index in range(len(pairs))]

    checked, unstacked, room = CheckedTasks([], []), list[int](), _MOST_STACKED_VALUES
    for start, stop, _ in stretches:
        x, y = _check_task(*pairs[start], f"{what} {start}")
        alike: list[Any] = list(map(tuple, pairs[start:stop]))
        if x is not alike[0][0] or y is not alike[0][1]:
            alike = [(inputs.detach(), targets.detach()) for inputs, targets in alike]
        stacked, values = None, len(alike) * (x.numel() + y.numel())
        if len(alike) >= _STACKED_TASKS and values <= room:
            stacked, room = _stacked_if_finite(alike), room - values
        if stacked is None:
            unstacked += range(start, stop)
        checked.extend(alike)
        checked.stretches.append(Stretch(start, stop, stacked))
    parts = [part for index in unstacked for part in checked[index]]
    check_finite(
        parts, lambda i: f"The {('inputs', 'targets')[i % 2]} of {what} {unstacked[i // 2]}"
    )
    return checked


def _check_task(inputs: object, targets: object, name: str) -> Task:
    x = check_samples(inputs, f"The inputs of {name}")
    y = check_samples(targets, f"The targets of {name}")
    if x.shape[0] != y.shape[0]:
        raise InputError(
            f"The {name} has {len(x)} inputs and {len(y)} targets. Put the samples on axis 0 of "
            "both."
        )
    if not x.shape[0]:
        raise InputError(f"The {name} is empty. Leave it out, or give it samples.")
    return x, y


def _stacked_if_finite(tasks: Sequence[Task]) -> Task | None:
    if any(type(p) is not Tensor or p.layout != torch.strided or p.itemsize == 1 for p in tasks[0]):
        return None
    x, y = torch.stack([x for x, _ in tasks]), torch.stack([y for _, y in tasks])
    return (x, y) if x.sum().isfinite() and y.sum().isfinite() else None


def check_episodes(episodes: Iterable[Episode]) -> tuple[list[Task], list[Task]]:
    supports, queries = zip(*_pairs(episodes, "episode", "(support, query)"), strict=True)
    return check_tasks(supports, "support of episode"), check_tasks(queries, "query of episode")


def distinct_batches(
    tasks: Sequence[Task], batch_size: int | None, evaluated: Sequence[Task]
) -> list[Task]:
    """One batch of each shape and type that training on `tasks` and scoring `evaluated` meet."""
    found: dict[Hashable, Task] = {}
    for some, size in ((tasks, batch_size), (evaluated, None)):
        for x, y in one_of_each(some):
            count = min(x.shape[0], size or x.shape[0])
            kind = (
                count,
                x.shape[1:],
                y.shape[1:],
                x.dtype,
                y.dtype,
                type(x),
                type(y),
                x.layout,
                y.layout,
            )
            if kind not in found:
                found[kind] = (x, y) if count == len(x) else (x[:count], y[:count])
    return list(found.values())
