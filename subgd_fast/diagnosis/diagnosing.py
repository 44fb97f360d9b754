"""Gathering the evidence, from whatever the caller has."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.selection import checked_device
from ..engines.losses import LossFn
from ..errors import InputError, check_choice, check_count
from ..files import PathLike
from ..fleet.task_models import TaskModels
from ..subspace.contents import Contents
from ..subspace.extraction import DEFAULT_MEMORY, Extraction
from ..subspace.held_out import cross_validate, sampled
from ..subspace.layout import Layout, trainable
from ..subspace.sources import MatrixSource, Reader, checked_deltas
from ..subspace.spectrum import check_moved, growth_of_gram
from ..subspace.stored import StoredSubspace
from ..subspace.subspace import Subspace, check_subspace
from ..subspace.transfer import streamed_to
from ..tasks.form import Tasks
from .measurement import checked_episodes, measure
from .verdict import Diagnosis


@torch.inference_mode(False)
def diagnose(
    differences: Tensor | TaskModels | Subspace | PathLike | Iterable[PathLike],
    base: nn.Module | PathLike | None = None,
    episodes: Tasks | None = None,
    loss_fn: LossFn | None = None,
    *,
    max_steps: int = 200,
    statistic: str = "mean",
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    buffers: bool = False,
    memory: str | int | None = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Diagnosis:
    """Tells whether the tasks share a subspace, by holding some out. Print the result.

    Args:
        differences: a tensor [T, n], the result of `finetune`, a `Subspace`, or checkpoints as for
            `Subspace.from_checkpoints`, which are read once.
        base: the model from before fine-tuning, or its checkpoint. Checkpoints need either, and
            episodes need the model.
        episodes, loss_fn: as for `tune`, from other tasks than the differences. SGD and SubGD are
            then tuned on the first half, and compared on the second.
        max_steps, statistic: of that tuning.
        include, exclude, buffers: as for `Subspace.from_checkpoints`.
    """
    check_count("max_steps", max_steps, 1)
    check_choice("statistic", statistic, ("mean", "median"))
    if episodes is not None and not isinstance(base, nn.Module):
        raise InputError("Episodes need the base model and a loss. Pass base=model and loss_fn=.")
    checked = None if episodes is None else checked_episodes(episodes, base, loss_fn)
    options: dict[str, Any] = {"backend": backend, "device": device, "progress": progress}
    choice: dict[str, Any] = {"include": include, "exclude": exclude, "buffers": buffers}

    if isinstance(differences, StoredSubspace):
        check_subspace(differences)  # which says how to read it instead
    if isinstance(differences, Tensor | TaskModels | Subspace) and any(choice.values()):
        raise InputError("include, exclude and buffers are for checkpoints. Leave them out.")
    if isinstance(differences, Subspace):
        found, space = of_contents(differences.contents), differences
    elif isinstance(differences, Tensor | TaskModels):
        D = _one_row_per_task(differences, base)
        found = _of_gram(_gram(D[sampled(len(D))], backend, device), len(D), D.shape[1])
        if checked and isinstance(base, nn.Module):
            space = Subspace.from_deltas(D, base, found.suggested_rank, memory=memory, **options)
    else:
        if base is None or isinstance(differences, nn.Module):
            raise InputError(
                "diagnose takes the differences or the checkpoints first, and then the base, "
                "which checkpoints need. Call diagnose(tuned.deltas) or diagnose(files, base)."
            )
        choice["memory"] = DEFAULT_MEMORY if memory is None else memory
        files = Extraction(base, differences, backend=backend, device=device, **choice)
        gram, some = files.gram(progress), sampled(len(files.files))
        found = _of_gram(gram[some, some], len(gram), files.source.layout.size)
        if checked:
            rank = found.suggested_rank
            space = Subspace.from_checkpoints(base, files.files, rank, **choice, **options)

    if not (checked and isinstance(base, nn.Module)):
        return found
    settings = loss_fn, max_steps, statistic
    return replace(
        found, measurement=measure(base, space, checked, *settings, memory=memory, **options)
    )


def of_contents(c: Contents) -> Diagnosis:
    rank = c.growth[-1][1] if c.per_tensor else c.effective_rank  # that of the whole differences
    return Diagnosis(c.task_count, c.layout.size, rank, c.growth, c.held_out)


def _one_row_per_task(differences: Tensor | TaskModels, base: object) -> Tensor:
    if isinstance(differences, TaskModels):
        if differences.coefficients is not None:
            raise InputError(
                "These tasks were adapted within a subspace, so they share it whatever their data. "
                "Diagnose the result of finetune."
            )
        sound = sorted(set(range(len(differences))) - set(differences.diverged))
        differences = differences.deltas[sound] if differences.diverged else differences.deltas
    if isinstance(base, nn.Module):
        size = Layout.of(trainable(base)).size
    else:
        size = differences.shape[-1] if differences.ndim else 0
    D = checked_deltas(differences, size)
    if not D.numel():
        raise InputError("There are no differences. Fine-tune on several tasks.")
    if not D.sum().isfinite() and not D.isfinite().all():
        raise MatrixSource(D).blame([], 0, size)
    # A task's increments add up to its difference.
    return D.flatten(1, -2).sum(dim=1) if D.ndim > 2 else D


def _gram(D: Tensor, backend: str, device: torch.device | str | None) -> Tensor:
    source = streamed_to(MatrixSource(D), None if device is None else checked_device(device))
    return Reader.of_all(source, backend).gram()


def _of_gram(gram: Tensor, tasks: int, size: int) -> Diagnosis:
    check_moved(float(gram.trace()))
    growth = growth_of_gram(gram := gram.cpu(), size)
    return Diagnosis(tasks, size, growth[-1][1], growth, cross_validate(gram))
