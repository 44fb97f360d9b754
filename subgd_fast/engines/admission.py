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
from ..tasks.form import IGNORED, LABELS
from ..tasks.reading import without_zero_weights
from ..tasks.task_set import TaskSet, non_finite_rows
from .engine import Engine
from .flat_model import FlatModel
from .loop import LoopEngine
from .losses import LossFn, check_loss_fn, size_of_outputs

_TRIAL_SAMPLES = 32


def trainable_on(
    model: FlatModel, loss_fn: LossFn | None, tasks: TaskSet, batch_size: int | None
) -> TaskSet:
    """The tasks, less their samples of weight 0, once their values and weights are found sound."""
    check_loss_fn(loss_fn)
    loop = LoopEngine(model, loss_fn)
    tasks = admitted(without_zero_weights(tasks), partial(stays_finite, loop), batch_size)
    return _with_shares(tasks, loop, batch_size) if tasks.weighted else tasks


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
    """For `admitted`, where one finite target is fitted to the model's outputs."""

    def loss_fn(outputs: Any, targets: Any) -> Tensor:
        return size_of_outputs(outputs, None) + 0 * tree_leaves(targets)[0].sum()

    tasks.form.check_one_target()
    return partial(stays_finite, LoopEngine(model, loss_fn))


def stays_finite(loop: Engine, batch: Batch) -> bool:
    """Whether the loss and its gradient do."""
    batch = batch.with_weights(None).map(lambda part: part.to(loop.model.device, copy=True))
    with suppress(*MODEL_ERRORS):
        return all(
            part.isfinite().all() for part in loop.gradients(loop.model.base[None], batch, 0)
        )
    return False


def _with_shares(tasks: TaskSet, loop: Engine, batch_size: int | None) -> TaskSet:
    """Each task's weights add up to 1, and are left out where they are all the same."""
    count = len(tasks.form.paths)
    shared = [fields[:count] for fields in tasks.tasks]
    uneven = [t for t, f in enumerate(tasks.tasks) if f[count:] and f[-1].min() < f[-1].max()]
    skipped = _labels_skipped(tasks, uneven[0], loop, batch_size) if uneven else None
    for task in uneven:
        w = tasks.tasks[task][-1] / tasks.tasks[task][-1].max()
        for rows in [] if skipped is None else tasks.pieces(task, batch_size):
            w[rows] *= _terms(Batch(tasks.form, tasks.read(task, rows)), skipped)
        shared[task] += ((w / w.sum()).to(loop.model.dtype),)
    return replace(tasks, tasks=shared)


def _labels_skipped(tasks: TaskSet, task: int, loop: Engine, batch_size: int | None) -> int | None:
    """The argument of `_terms` with which equal weights leave the loss as it is. Weights have a
    meaning only for such a mean. It is tried near the base, where no term is zero by design."""
    most = min(batch_size or _TRIAL_SAMPLES, tasks.pieces(task, batch_size)[0].stop)
    batch, theta = (
        tasks.piece(task, slice(max(most, 2)), loop.model.device),
        loop.model.near_base(1),
    )
    labels, candidates = _labels(batch[0]), list[int | None]([None])
    if isinstance(labels, Tensor) and labels.dtype == torch.int64:
        candidates = [1, 0, None] if loop.loss_fn is None and labels.ndim > 1 else [0, None]
    with tasks.blaming(task):
        whole = float(loop.losses(theta, batch.with_weights(None)))
        shares = (terms / terms.sum() for terms in map(partial(_terms, batch[0]), candidates))
        means = [float(loop.losses(theta, batch.with_weights(w[None]))) for w in shares]
    errors = torch.tensor(means, device="cpu").sub(whole).abs().nan_to_num(torch.inf)
    if errors.min() > loop.model.tolerance * abs(whole):
        raise InputError(
            f"weights need a loss that is a mean over its samples. This one is {whole:.4g} on some "
            f"samples together, and {means[-1]:.4g} as the mean of each alone. Take out any sum, "
            "root, class weights or masking, and let the weights do that."
        )
    return candidates[int(errors.argmin())]


def _labels(samples: Batch) -> Any:
    return samples.inputs.get(LABELS) if samples.form.targets is None else samples.targets


def _terms(samples: Batch, skipped: int | None) -> Tensor:
    """How many terms of the mean each weight stands for: 1 for None, and otherwise its labels that
    are not ignored, apart from the first `skipped`. A language model does not predict its first."""
    assert samples.weights is not None
    if skipped is None:
        return torch.ones_like(samples.weights)
    labels = _labels(samples).reshape(*samples.weights.shape, -1)[..., skipped:]
    return (labels != IGNORED).sum(dim=-1).to(samples.weights)
