"""Noticing ranks that were handed different work, whose results must not be joined."""

import hashlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..ranks import Ranks
from .engine_choice import Work
from .engines import Engine
from .schedule import Schedule
from .stretches import Task, stretches_of
from .updates import PreconditionedUpdate, SubgdUpdate, Update


def check_same_work(
    ranks: Ranks, engine: Engine, update: Update, work: Work, schedule: Schedule
) -> None:
    step: object = update.rule
    if isinstance(update, SubgdUpdate):
        step = update.space.identity
    elif isinstance(update, PreconditionedUpdate):
        step = _fingerprint(update.preconditioner.state_dict().values())
    state = engine.model.module.state_dict().values()
    ranks.check_same(
        {
            "the model": _fingerprint(value for value in state if isinstance(value, Tensor)),
            "the subspace or the optimizer": step,
            "the settings": schedule,
            "the tasks": _fingerprint_of_tasks(work.tasks),
            "the validation sets": _fingerprint_of_tasks(work.held_out),
            "the engine": engine.name,
        }
    )


def _fingerprint_of_tasks(tasks: Sequence[Task]) -> tuple[list[object], str]:
    """Of their shapes and first samples. Reading all the data could take longer than training."""
    stretches, firsts = list(stretches_of(tasks)), list[Tensor]()
    for start, stop, stacked in stretches:
        firsts += stacked or [part[:1] for task in tasks[start:stop] for part in task]
    return [(stop, len(tasks[start][0])) for start, stop, _ in stretches], _fingerprint(firsts)


def _fingerprint(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        values = tensor.detach().to_dense().cpu().flatten()
        digest.update(
            values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()
