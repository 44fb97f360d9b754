"""Whether a model and a loss can take the tasks' values and weights, found by trying them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import MODEL_ERRORS, InputError
from ..tasks.batch import Batch
from ..tasks.reading import without_zero_weights
from ..tasks.task_set import TaskSet, non_finite_rows
from .engine import Engine
from .flat_model import FlatModel
from .loop import LoopEngine
from .losses import LossFn, check_loss_fn, size_of_outputs
from .shares import with_shares

_TRIAL_SAMPLES = 8


def trainable_on(
    model: FlatModel, loss_fn: LossFn | None, tasks: TaskSet, batch_size: int | None
) -> TaskSet:
    """The tasks, less their samples of weight 0, once their values and weights are found sound."""
    check_loss_fn(loss_fn)
    loop = LoopEngine(model, loss_fn)
    tasks = without_idle_samples(tasks, at_base(model))
    return with_shares(admitted(tasks, partial(stays_finite, loop), batch_size), loop, batch_size)


def admitted(tasks: TaskSet, takes: Callable[[Batch], bool], batch_size: int | None) -> TaskSet:
    """Refuses NaN and infinity, unless `takes` finds that they do no harm."""
    for task, message in tasks.non_finite():
        rows: Tensor | slice = slice(None)
        if batch_size and tasks.lengths[task] > batch_size:  # a bad row of each field, and others
            bad = torch.zeros(tasks.lengths[task], device="cpu")
            for some in map(non_finite_rows, tasks.tasks[task]):
                bad[some] = bad[some].where(bad[some] < 0, 1)
                bad[some[:1]] = -1
            rows = bad.argsort(stable=True)[: batch_size + int((bad < 0).sum())]
        if not takes(Batch(tasks.form, tasks.read(task, rows))[None]):
            raise InputError(message)
    return replace(tasks, takes_non_finite=takes) if tasks.datasets else tasks


def evaluable(model: FlatModel, tasks: TaskSet) -> Callable[[Batch], bool]:
    """The `takes` of `admitted` for a call that fits the outputs to one tensor of targets."""

    def loss_fn(outputs: Any, targets: Any) -> Tensor:
        return size_of_outputs(outputs, None) + 0 * tree_leaves(targets)[0].sum()

    tasks.form.check_one_target()
    return partial(stays_finite, LoopEngine(model, loss_fn))


def stays_finite(loop: Engine, batch: Batch) -> bool:
    """Whether the loss and its gradient are finite on this batch.

    A loss that masks all targets is a mean of nothing, so it is also tried with one finite sample
    added.
    """

    def finite(samples: Batch) -> bool:
        with suppress(*MODEL_ERRORS):
            results = loop.gradients(loop.model.base[None], samples, 0)
            return all(part.isfinite().all() for part in results)
        return False

    batch = batch.with_weights(None).to(loop.model.device, copy=True)
    return finite(batch) or finite(
        batch.map(lambda x: torch.cat([x, x[:, :1].nan_to_num(0.5, 0.5, 0.5)], dim=1))
    )


def without_idle_samples(
    tasks: TaskSet, forward: Callable[[Batch], Any], allow_none: bool = False
) -> TaskSet:
    """Drops the samples of weight 0, unless the model runs along its samples as along time.

    `forward` gives the outputs for a batch of one task.
    """
    dropped = without_zero_weights(tasks, allow_none=allow_none)
    if dropped is tasks or dropped.lengths == tasks.lengths:
        return dropped
    longest = max(dropped.one_of_each, key=dropped.lengths.__getitem__)
    fields = replace(dropped, takes_non_finite=lambda _: True).read(longest, slice(_TRIAL_SAMPLES))
    batch = Batch(tasks.form, fields)[None]
    try:
        results = forward(batch.map(torch.clone)), forward(batch.map(lambda part: part.flip(1)))
    except (*MODEL_ERRORS, AttributeError):  # it may need all of a task; a fault will recur
        return tasks
    for ahead, back in zip(*map(tree_leaves, results), strict=False):
        if (
            isinstance(ahead, Tensor)
            and ahead.is_floating_point()
            and ahead.shape[:1] == fields[0].shape[:1]
        ):
            tolerance = (
                max(1e-4, 16 * torch.finfo(ahead.dtype).eps) * ahead.nan_to_num(0, 0, 0).abs().max()
            )
            if ((ahead - back.flip(0)).abs() > tolerance).any():
                return tasks
    return dropped


def at_base(model: FlatModel) -> Callable[[Batch], Any]:
    """The `forward` of `without_idle_samples`: the model's outputs at the base's weights."""
    loop = LoopEngine(model, None)
    return lambda batch: loop.outputs(model.base[None], batch.to(model.device))[0]
