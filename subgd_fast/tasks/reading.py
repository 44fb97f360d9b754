"""The one way in: from tasks as callers give them to a checked task set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from ..errors import InputError
from ..sizes import format_size
from .datasets import DatasetReader, is_dataset
from .form import PAIR, Fields, Form, Task, Tasks, as_tensor, parts_of
from .names import Name, aligned, named
from .stacks import Stack
from .task_set import Source, TaskSet
from .weights import check_shape, cleaned, counting_rows, read_weights

_MOST_DENSE_BYTES = 8 * 10**9


def dtype_for(model: object) -> torch.dtype:
    """What the floating-point numbers of an array are converted to."""
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())


def read_tasks(
    tasks: Tasks,
    dtype: torch.dtype,
    weights: Any = None,
    *,
    own_loss: bool = False,
    what: str = "task",
    names: Sequence[Name] | None = None,
) -> TaskSet:
    """Checks forms and shapes. Whether values may be NaN depends on the model, and is left open.

    With `names`, `tasks` and `weights` are lists with one entry for each of them.
    """
    if isinstance(tasks, TaskSet):  # from one of our own calls
        return tasks
    if names is None:
        names, tasks = named(tasks, what)
        weights = None if weights is None else aligned(weights, names, "weights")
    if isinstance(tasks, Stack):
        x, y = tasks.fields
        tasks = Stack(_fields_of(x, y, dtype, f"the stacked {what}s")[1])
    if weights is None and not own_loss and (isinstance(tasks, Stack) or _are_plain_pairs(tasks)):
        return _checked(TaskSet(PAIR, tasks, names, what))

    form, read, sources = None, [], {}
    for index, (name, task) in enumerate(zip(names, tasks, strict=True)):
        label = f"{what} {name!r}"
        if task is None:
            raise InputError(f"The {label} is missing. Pass one for each task.")
        w = None if weights is None else weights[index]
        w = None if w is None else read_weights(w, label)
        task = task.tensors if type(task) is TensorDataset else task
        if not is_dataset(task, label):
            own_form, fields = _fields_of(*parts_of(task, label, own_loss), dtype, label)
            own_form = replace(own_form, collated=isinstance(task, Mapping))
        elif len(task):
            counting = [] if w is None else counting_rows(w[: len(task)]).nonzero()[:1, 0].tolist()
            reader = DatasetReader(task, counting[0] if counting else 0, dtype, label, own_loss)
            own_form, sources[index] = reader.form, Source(reader)
            fields = tuple(part.expand(len(task), *part.shape) for part in reader.example)
        else:
            raise InputError(f"The {label} is empty. Leave it out, or give it samples.")
        (form := form or own_form).check_same(own_form, label, f"{what} {names[0]!r}")
        if w is not None:
            _check_lengths(form, fields, label)
            check_shape(w, form, fields, label)
            fields = (*fields, w) if index in sources else cleaned(form, (*fields, w))
        read.append(fields)
    assert form is not None
    return _checked(TaskSet(form, read, names, what, sources))


def read_inputs(inputs: Sequence[Any], names: Sequence[Name], dtype: torch.dtype) -> TaskSet:
    """What to predict from, which has no targets and may have no samples."""
    if set(map(type, inputs)) == {Tensor}:
        tasks = TaskSet(PAIR.only_inputs(), [(x,) for x in inputs], names)
    else:
        labels = [f"task {name!r}" for name in names]
        read = [_fields_of(x, None, dtype, label) for x, label in zip(inputs, labels, strict=True)]
        for (form, _), label in zip(read, labels, strict=True):
            read[0][0].check_same(form, label, labels[0])
        tasks = TaskSet(read[0][0], [fields for _, fields in read], names)
    return _checked(tasks, may_be_empty=True)


def read_episodes(
    episodes: Tasks, dtype: torch.dtype, weights: Any = None, *, own_loss: bool = False
) -> tuple[TaskSet, TaskSet]:
    """The supports and the queries. `weights` holds a pair for each episode."""
    names, pairs = named(episodes, "episode")
    pairs_of_weights = (
        [None] * len(names) if weights is None else aligned(weights, names, "weights")
    )
    for name, pair, w in zip(names, pairs, pairs_of_weights, strict=True):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(
                f"The episode {name!r} is not a pair (support, query). Pass a sequence of such "
                "pairs, even if there is only one. sg.make_episodes makes them from tasks."
            )
        if w is not None and (not isinstance(w, tuple | list) or len(w) != 2):
            raise InputError("weights must hold a pair (support's, query's) for each episode.")
    supports, queries = (
        read_tasks(
            [pair[side] for pair in pairs],
            dtype,
            None if weights is None else [w and w[side] for w in pairs_of_weights],
            own_loss=own_loss,
            what=f"{what} of episode",
            names=names,
        )
        for side, what in enumerate(("support", "query"))
    )
    return supports, queries


def without_zero_weights(tasks: TaskSet, *, allow_none: bool = False) -> TaskSet:
    """Drops the samples of weight 0. With `allow_none`, a task of only such keeps one, of zeros."""
    if not tasks.weighted:
        return tasks
    kept, sources = list(tasks.tasks), dict(tasks.sources)
    for task, fields in enumerate(tasks.tasks):
        if len(fields) == len(tasks.form.paths) or (counting := counting_rows(fields[-1])).all():
            continue
        if not len(rows := counting.nonzero()[:, 0].cpu()):
            if not allow_none:
                raise InputError(f"All weights of {tasks.label(task)} are 0. Leave it out.")
            kept[task] = tuple(torch.zeros_like(part[:1]) for part in fields)
            sources.pop(task, None)
            continue
        sources[task] = sources.get(task, Source())._replace(rows=rows)
        shown = slice(len(rows)) if task in tasks.datasets else rows
        kept[task] = *(part[shown] for part in fields[:-1]), fields[-1][rows]
    return replace(tasks, tasks=kept, sources=sources)


def _are_plain_pairs(tasks: Sequence[Task]) -> bool:
    return (
        set(map(type, tasks)) == {tuple}
        and set(map(len, tasks)) == {2}
        and set(map(type, chain.from_iterable(tasks))) == {Tensor}
    )


def _fields_of(inputs: Any, targets: Any, dtype: torch.dtype, label: str) -> tuple[Form, Fields]:
    form, leaves = Form.of(inputs, targets)
    pairs = zip(form.paths, leaves, strict=True)
    return form, tuple(as_tensor(leaf, dtype, f"{path} of {label}") for path, leaf in pairs)


def _checked(tasks: TaskSet, may_be_empty: bool = False) -> TaskSet:
    examples = {task: tasks.tasks[task] for task in tasks.one_of_each}
    for task, fields in examples.items():
        _check_lengths(tasks.form, fields, tasks.label(task))
        if not fields[0].shape[0] and not may_be_empty:
            raise InputError(f"The {tasks.label(task)} is empty. Leave it out, or give it samples.")
    parts = [part for fields in examples.values() for part in fields]
    if any(part.requires_grad for part in parts):
        tasks = _mapped(tasks, Tensor.detach)
    return tasks if all(part.layout == torch.strided for part in parts) else _made_dense(tasks)


def _made_dense(tasks: TaskSet) -> TaskSet:
    """Rows are cut and mixed everywhere, which torch's sparse tensors do not allow."""
    sparse = (x for fields in tasks.tasks for x in fields if x.layout != torch.strided)
    size = sum(x.numel() * x.itemsize for x in sparse)
    if size > _MOST_DENSE_BYTES:
        raise InputError(
            f"The tasks are sparse, and would take {format_size(size)} in the dense form that is "
            "needed. Reduce their width, or pass Datasets that give dense rows."
        )
    return _mapped(tasks, Tensor.to_dense)


def _mapped(tasks: TaskSet, change: Callable[[Tensor], Tensor]) -> TaskSet:
    return replace(tasks, tasks=[tuple(map(change, fields)) for fields in tasks.tasks])


def _check_lengths(form: Form, fields: Fields, label: str) -> None:
    if not form.input_count:
        raise InputError(f"The inputs of {label} hold no tensor. Pass one with samples on axis 0.")
    for path, part in zip(form.paths, fields, strict=False):
        if not part.ndim:
            raise InputError(f"The {path} of {label} are one number. Put samples on axis 0.")
        if part.shape[0] != fields[0].shape[0]:
            raise InputError(
                f"The {label} has {len(fields[0])} {form.paths[0]} and {len(part)} {path}. Put the "
                "samples on axis 0 of both."
            )
