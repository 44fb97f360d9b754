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
from .names import aligned, named
from .reading import read_tasks
from .sampling import check_long_enough, task_generator
from .weights import counting_rows, read_weights


def make_episodes(
    tasks: Tasks,
    shots: int,
    queries: int | None = None,
    *,
    weights: Any = None,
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
        weights: as in `finetune`. Samples of weight 0 are then passed over, and the result is a
            pair: the episodes, and their `weights` for `tune` or `calibrate`.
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
    names, given = named(tasks, "task")
    by_name = isinstance(names[0], str)
    episodes, cut_weights = {}, {}
    each = [None] * len(names) if weights is None else aligned(weights, names, "weights")
    for index, (name, task, w) in enumerate(zip(names, given, each, strict=True)):
        label, whole = f"task {name!r}", isinstance(task, Mapping)
        if is_dataset(task, label):
            length = len(task)
        else:
            (length,) = read_tasks([task], torch.float64, own_loss=whole, names=[name]).lengths
        usable: Any = range(length)
        if w is not None:
            if len(w := read_weights(w, label)) != length:
                raise InputError(f"The {label} has {length} samples and {len(w)} weights.")
            usable = counting_rows(w).nonzero()[:, 0].tolist()
        check_long_enough(label, len(usable), shots + (queries or 1))
        end, generator = shots + (queries or len(usable) - shots), task_generator(seed, index)
        for repeat in range(repeats):
            rows = usable[:end]
            if order == "random":
                rows = [
                    usable[place] for place in generator.choice(len(usable), end, replace=False)
                ]
            key = name if repeats == 1 else f"{name} #{repeat + 1}"
            parts = rows[:shots], rows[shots:]
            episodes[key] = tuple(_rows_of(task, part, label) for part in parts)
            cut_weights[key] = None if w is None else tuple(w[list(part)] for part in parts)
    results = [r if by_name else list(r.values()) for r in (episodes, cut_weights)]
    return results[0] if weights is None else tuple(results)


def _rows_of(task: Task, rows: range | list[int], label: str) -> Task:
    if is_dataset(task, label):
        return Subset(task, rows)
    form, leaves = Form.of(*parts_of(task, label, own_loss=isinstance(task, Mapping)))
    index = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
    # Arrays stay arrays, so that they still get the dtype of whichever model takes them.
    some = [(leaf if isinstance(leaf, Tensor) else np.asarray(leaf))[index] for leaf in leaves]
    inputs = filled(form.inputs, some)
    return inputs if form.targets is None else (inputs, filled(form.targets, some))
