"""What a solved fleet keeps of a task to solve it again, and how a file holds that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import InputError
from ..storage.container import StoredFile
from ..tasks.buckets import group_by
from ..tasks.form import Fields, Form
from ..tasks.task_set import TaskSet
from ..tasks.weights import along


@dataclass(slots=True, eq=False)
class Record:
    """An update gives a task a new one, so a contraction never outlives its samples."""

    samples: Fields | None  # None if a file left them out
    contraction: Tensor | None = None  # worked out when an error bar first needs it


def records_of(tasks: TaskSet) -> list[Record]:
    """With copies, since the caller may fill the same buffers again."""
    if tasks.stacked is not None:
        return [Record(fields) for fields in zip(*map(Tensor.clone, tasks.stacked), strict=True)]
    return [Record(tuple(map(Tensor.clone, fields))) for fields in tasks.tasks]


def joined(earlier: Sequence[Fields | None], tasks: TaskSet) -> TaskSet:
    """Each task's earlier samples, and then its new ones."""
    count, result = len(tasks.form.paths), []
    for task, (old, new) in enumerate(zip(earlier, tasks.tasks, strict=True)):
        if old is None:
            result.append(new)
            continue
        for path, before, part in zip(tasks.form.paths, old, new, strict=False):
            if (part.shape[1:], part.dtype) != (before.shape[1:], before.dtype):
                raise InputError(
                    f"The {path} in the new samples of {tasks.label(task)} are {part.dtype} "
                    f"{list(part.shape[1:])}, and its old ones {before.dtype} "
                    f"{list(before.shape[1:])}. Convert them; pad sequences to one length, with "
                    "weights of 0."
                )
        if count < max(len(old), len(new)):
            old, new = (_with_entry_weights(fields, count) for fields in (old, new))
        result.append(tuple(torch.cat([a, b.to(a.device)]) for a, b in zip(old, new, strict=True)))
    # Messages number the new rows as the caller did.
    sources = {
        task: tasks.source(task, earlier=len(old[0])) for task, old in enumerate(earlier) if old
    }
    return replace(tasks, tasks=result, sources={**tasks.sources, **sources})


def _with_entry_weights(fields: Fields, count: int) -> Fields:
    ones = torch.ones_like(fields[count - 1], dtype=torch.float64)
    return *fields[:count], ones * along(fields[count], ones) if fields[count:] else ones


def stored_samples(samples: Sequence[Fields]) -> dict[str, Tensor]:
    """Tasks whose samples are of one kind share their tensors."""
    kinds = [tuple((part.shape[1:], part.dtype) for part in fields) for fields in samples]
    groups = torch.zeros(len(samples), dtype=torch.int64, device="cpu")
    tensors = {
        "sample_groups": groups,
        "sample_counts": groups.new_tensor([len(s[0]) for s in samples]),
    }
    for group, tasks in enumerate(group_by(kinds.__getitem__, range(len(samples)))):
        groups[tasks] = group
        for place, column in enumerate(zip(*(samples[task] for task in tasks), strict=True)):
            tensors[f"samples.{group}.{place}"] = torch.cat([part.cpu() for part in column])
    return tensors


def read_samples(file: StoredFile, form: Form, count: int) -> list[Fields]:
    groups, lengths = (
        file.tensor(name, count, dtype=torch.int64).tolist()
        for name in ("sample_groups", "sample_counts")
    )
    found: dict[int, Fields] = {}
    for tasks in group_by(groups.__getitem__, range(count)):
        names = [f"samples.{groups[tasks[0]]}.{place}" for place in range(len(form.paths) + 1)]
        columns = [
            file.unchecked(name) for name in names[: None if names[-1] in file.names else -1]
        ]
        sizes = [lengths[task] for task in tasks]
        if min(sizes) < 1 or any(column.shape[:1] != (sum(sizes),) for column in columns):
            raise file.damaged("invalid samples")
        parts = zip(*(column.split(sizes) for column in columns), strict=True)
        found.update(zip(tasks, parts, strict=True))
    return [found[task] for task in range(count)]
