"""Cutting tasks into supports and queries."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from ..errors import InputError, check_choice, check_count, check_seed
from .datasets import is_dataset
from .form import Form, Task, Tasks, filled, parts_of
from .names import named
from .reading import read_tasks
from .sampling import check_long_enough, task_generator


def make_episodes(
    tasks: Tasks,
    shots: int,
    queries: int | None = None,
    *,
    order: str = "random",
    repeats: int = 1,
    seed: int = 0,
) -> Any:
    """Cuts each task into a pair (support, query) with no sample in common, for `tune`.

    The parts keep the form of their task, and a Dataset is not read. A sequence of tasks gives a
    list, and a mapping gives a dict with the same names.

    Args:
        shots: the number of samples in a support.
        queries: the number in a query. None takes all the others.
        order: "random", or "time": the first `shots` samples are then the support, and the query
            follows them.
        repeats: random episodes from each task. Above 1, their names end in " #1", " #2" and so on.
        seed: with the task's position, decides the random samples.
    """
    check_choice("order", order, ("random", "time"))
    check_seed(seed)
    check_count("shots", shots, 1)
    check_count("repeats", repeats, 1)
    if queries is not None:
        check_count("queries", queries, 1)
    if order == "time" and repeats > 1:
        raise InputError("A task has only one episode in time order. Leave `repeats` out.")
    episodes = {}
    for index, (name, task) in enumerate(zip(*named(tasks, "task"), strict=True)):
        label = f"task {name!r}"
        if is_dataset(task, label):
            length = len(task)
        else:
            whole = isinstance(task, Mapping)
            (length,) = read_tasks([task], torch.float64, own_loss=whole, names=[name]).lengths
        check_long_enough(label, length, shots + (queries or 1))
        end, generator = shots + (queries or length - shots), task_generator(seed, index)
        for repeat in range(repeats):
            parts: list[Any] = [slice(shots), slice(shots, end)]
            if order == "random":
                rows = generator.choice(length, end, replace=False)
                parts = [rows[part] for part in parts]
            key = name if repeats == 1 else f"{name} #{repeat + 1}"
            episodes[key] = tuple(_rows_of(task, part, label) for part in parts)
    return episodes if isinstance(tasks, Mapping) else list(episodes.values())


def _rows_of(task: Task, rows: slice | np.ndarray, label: str) -> Task:
    if is_dataset(task, label):
        return Subset(task, range(len(task))[rows] if isinstance(rows, slice) else rows.tolist())
    form, leaves = Form.of(*parts_of(task, label, own_loss=isinstance(task, Mapping)))
    # Arrays stay arrays, so that they still get the dtype of whichever model takes them.
    some = [(leaf if isinstance(leaf, Tensor) else np.asarray(leaf))[rows] for leaf in leaves]
    inputs = filled(form.inputs, some)
    return inputs if form.targets is None else (inputs, filled(form.targets, some))
