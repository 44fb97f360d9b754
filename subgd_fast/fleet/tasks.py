"""The data that callers hand in, and its checks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError, SubGDError, some_of
from .stretches import CheckedTasks, Stretch, kinds_of, one_of_each, stretches_of
from .stretches import Task as Task

Episode = tuple[Task, Task]  # support and query
LossFn = Callable[[Any, Tensor], Tensor]

_CONVERT = "Convert with torch.as_tensor, to the model's dtype."
_SEVERAL_TENSORS = (
    "Check how the pairs are nested. For a model of several inputs, join them into one tensor, and "
    "wrap the model in a module that takes them apart."
)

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
    except (*MODEL_ERRORS, AttributeError) as error:  # as torch's losses raise on a tuple
        cause = str(error).rstrip(".")
        raise InputError(
            f"The model or loss_fn failed on the data of task {some_of(tasks)}: {cause}. Check "
            "that loss_fn(model(inputs), targets) works there, in shapes and dtypes."
        ) from error


def check_loss_fn(loss_fn: object) -> None:
    if not callable(loss_fn) or (isinstance(loss_fn, type) and issubclass(loss_fn, nn.Module)):
        raise InputError(
            f"loss_fn={loss_fn!r} is not a function of (outputs, targets). Pass one such as "
            "torch.nn.functional.mse_loss, or an instance such as torch.nn.MSELoss()."
        )


def _pairs(items: Iterable[Any], what: str, form: str) -> list[tuple[Any, Any]]:
    if isinstance(items, Mapping) or not isinstance(items, Iterable):
        remedy = "its values()" if isinstance(items, Mapping) else f"a sequence of {form}"
        raise InputError(
            f"There is no {what} to be read from an object of type {type(items).__name__}. Pass "
            f"{remedy}, and check the order of the arguments."
        )
    pairs = list(items)
    if not pairs:
        raise InputError(f"There is no {what}. Pass a sequence of at least one {form}.")
    for index, pair in enumerate(pairs):
        if isinstance(pair, (Dataset, DataLoader)):
            raise InputError(
                f"The {what} {index} is a {type(pair).__name__}, not a pair {form}. Pass all its "
                "samples as two tensors: dataset.tensors, or default_collate(list(dataset))."
            )
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise InputError(
                f"The {what} {index} is not a pair {form}. Pass a sequence of such pairs, even if "
                "there is only one."
            )
    return pairs


def check_samples(samples: object, label: str) -> Tensor:
    if not isinstance(samples, Tensor) or samples.ndim == 0:
        remedy = _SEVERAL_TENSORS if isinstance(samples, (tuple, Mapping)) else _CONVERT
        raise InputError(
            f"{label} must be one tensor with samples on axis 0, not of type "
            f"{type(samples).__name__}. {remedy}"
        )
    return samples.detach() if samples.requires_grad else samples


def group_by(key: Callable[[int], Hashable], rows: Iterable[int]) -> list[list[int]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def check_finite(tensors: Sequence[Tensor], label: Callable[[int], str]) -> None:
    def kind(index: int) -> Hashable:
        return tensors[index].shape, tensors[index].dtype, tensors[index].device

    _check_finite(tensors, group_by(kind, range(len(tensors))), label)


def _check_finite(
    tensors: Sequence[Tensor], alike: Iterable[list[int]], label: Callable[[int], str]
) -> None:
    """Small tensors are looked at together: one by one, that would take longer than adapting."""
    suspects = []
    for indices in alike:
        step = max(1, _CHECKED_TOGETHER // max(tensors[indices[0]].numel(), 1))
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
    """Each kind of task is checked once, wherever its tasks lie."""
    pairs: list[Any] = list(map(tuple, _pairs(tasks, what, "(inputs, targets)")))
    try:
        kinds = kinds_of(pairs)
    except AttributeError:  # each is then a kind of its own, and the first bad one is named
        kinds = range(len(pairs))
    by_kind = group_by(kinds.__getitem__, range(len(pairs)))
    for rows in by_kind:
        inputs, targets = pairs[rows[0]]
        x, y = _check_task(inputs, targets, f"{what} {rows[0]}")
        if x is not inputs or y is not targets:
            for row in rows:
                pairs[row] = pairs[row][0].detach(), pairs[row][1].detach()

    stacked = list(_stacked_stretches(CheckedTasks(pairs, kinds)))
    finite = {row for start, stop, _ in stacked for row in range(start, stop)}
    others = ([row for row in rows if row not in finite] for rows in by_kind)
    _check_finite(
        list(chain.from_iterable(pairs)),
        ([2 * row + side for row in rows] for rows in others if rows for side in (0, 1)),
        lambda i: f"The {('inputs', 'targets')[i % 2]} of {what} {i // 2}",
    )
    return CheckedTasks(pairs, kinds, stacked)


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


def _stacked_stretches(tasks: Sequence[Task]) -> Iterator[Stretch]:
    """The long stretches of small tasks whose values are all finite, each with its copy."""
    room = _MOST_STACKED_VALUES
    for start, stop, _ in stretches_of(tasks):
        if stop - start < _STACKED_TASKS or not all(map(_stacks, tasks[start])):
            continue
        if (values := (stop - start) * sum(part.numel() for part in tasks[start])) <= room:
            room -= values
            x, y = (torch.stack([task[side] for task in tasks[start:stop]]) for side in (0, 1))
            if x.sum().isfinite() and y.sum().isfinite():
                yield Stretch(start, stop, (x, y))


def _stacks(part: Tensor) -> bool:
    return type(part) is Tensor and part.layout == torch.strided and part.itemsize > 1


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
            kind = count, *((p.shape[1:], p.dtype, type(p), p.layout) for p in (x, y))
            if kind not in found:
                found[kind] = (x, y) if count == len(x) else (x[:count], y[:count])
    return list(found.values())
