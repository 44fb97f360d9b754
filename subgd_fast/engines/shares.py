"""Splitting a task's loss into the shares of its samples, for weights and for long Datasets.

A mean over labels leaves out those that are ignored, and a language model's also each sample's
first. Which of these a loss does is found by trying it.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..tasks.batch import Batch
from ..tasks.buckets import group_by
from ..tasks.form import IGNORED, LABELS, Fields
from ..tasks.task_set import TaskSet
from .engine import Engine

_MOST_TRIAL_ROWS, _FIRST_ROWS = 32, 4


def with_shares(tasks: TaskSet, loop: Engine, batch_size: int | None) -> TaskSet:
    """Each task's weights add up to 1, and are left out where they are all the same."""
    if not tasks.weighted:
        return tasks
    count = len(tasks.form.paths)
    shared = [fields[:count] for fields in tasks.tasks]
    uneven = [t for t, f in enumerate(tasks.tasks) if f[count:] and f[-1].min() < f[-1].max()]
    for alike in group_by(tasks.sample_kind, uneven):
        trial = _telling_samples(tasks, alike, batch_size)
        with tasks.blaming(*alike):
            skipped, error = labels_skipped(loop, trial, batch_size)
        if error > loop.model.tolerance:
            raise InputError(
                f"weights need a loss that is a mean over its samples. On {tasks.label(*alike)}, "
                "this one differs from the mean of each sample's loss alone. Take out any sum, "
                "root, class weights or masking, and let the weights do that."
            )
        for task in alike:
            w = tasks.tasks[task][-1] / tasks.tasks[task][-1].max()
            for rows in [] if skipped is None else tasks.pieces(task, batch_size):
                w[rows] *= terms_of(Batch(tasks.form, tasks.read(task, rows)), skipped)
            shared[task] += ((w / w.sum()).to(loop.model.dtype),)
    return replace(tasks, tasks=shared)


def labels_skipped(
    loop: Engine, samples: Batch, batch_size: int | None
) -> tuple[int | None, float]:
    """The argument of `terms_of` with which the mean of the samples' losses comes nearest to their
    loss together, and the relative error. It is tried near the base, which may hide a term."""
    labels, candidates = labels_of(samples), list[int | None]([None])
    if isinstance(labels, Tensor) and labels.dtype == torch.int64:
        candidates = [0, 1, None] if loop.loss_fn is None and labels.ndim > 1 else [0, None]
    theta, most = loop.model.near_base(1), max(batch_size or len(samples), 2)
    samples, errors = samples.to(theta.device), [0.0] * len(candidates)
    for start in range(0, max(len(samples) - 1, 1), most - 1):  # they overlap, to compare all rows
        some = samples[start : start + most]
        if not (whole := loop.losses(theta, some.with_weights(None)[None])).isfinite():
            continue
        for place, skipped in enumerate(candidates):
            terms = terms_of(some, skipped)
            mean = loop.losses(theta, some.with_weights(terms / terms.sum())[None])
            error = ((mean - whole).abs() / whole.abs().clamp_min(1e-30)).nan_to_num(torch.inf)
            errors[place] = max(errors[place], float(error))
    return candidates[errors.index(min(errors))], min(errors)


def terms_of(samples: Batch, skipped: int | None) -> Tensor:
    """How many terms of the mean each sample, or each weight, stands for: 1 for None, and otherwise
    its labels that are not ignored, apart from the first `skipped`."""
    like = samples.weights
    shape = samples.fields[0].shape[:1] if like is None else like.shape
    if skipped is None:
        return torch.ones(shape, device=samples.fields[0].device)
    return (labels_of(samples).reshape(*shape, -1)[..., skipped:] != IGNORED).sum(dim=-1).float()


def labels_of(samples: Batch) -> Any:
    if samples.form.targets is None:
        return samples.inputs.get(LABELS) if isinstance(samples.inputs, dict) else None
    return samples.targets


def _telling_samples(tasks: TaskSet, alike: list[int], batch_size: int | None) -> Batch:
    """The first few, and one of each sort that a loss might count differently."""
    found: dict[Hashable, Fields] = {}
    for task, rows in ((t, rows) for t in alike for rows in tasks.pieces(t, batch_size)):
        samples = Batch(tasks.form, tasks.read(task, rows))
        for row, sort in enumerate(_sorts(samples)):
            key = (sort, len(found)) if len(found) < _FIRST_ROWS else sort
            if key not in found and len(found) < _MOST_TRIAL_ROWS:
                found[key] = samples[row].fields
        if len(found) == _MOST_TRIAL_ROWS:
            break
    return Batch(tasks.form, tuple(map(torch.stack, zip(*found.values(), strict=True))))


def _sorts(samples: Batch) -> list[Hashable]:
    """For each sample: its highest label and how many are ignored, or how many targets are NaN."""
    if not isinstance(labels := labels_of(samples), Tensor):
        return [None] * len(samples)
    labels = labels.reshape(len(labels), -1)
    if labels.dtype != torch.int64:
        return labels.isnan().sum(dim=1).tolist()
    return list(
        zip(labels.amax(dim=1).tolist(), (labels == IGNORED).sum(dim=1).tolist(), strict=True)
    )
