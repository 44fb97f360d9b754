"""Noticing ranks that were handed different work, whose results must not be joined."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from ..engines.choice import Work
from ..engines.engine import Engine
from ..preconditioners.base import Preconditioner
from ..ranks import Ranks
from ..subspace.subspace import Subspace
from ..tasks.task_set import TaskSet
from .setup import Setup


def check_same_work(ranks: Ranks, engine: Engine, setup: Setup, work: Work) -> None:
    space, o = setup.space, setup.options
    step = space.identity if isinstance(space, Subspace) else o.optimizer
    if isinstance(space, Preconditioner):
        step = _fingerprint(space.state_dict().values())
    state = engine.model.module.state_dict().values()
    ranks.check_same(
        {
            "the model": _fingerprint(value for value in state if isinstance(value, Tensor)),
            "the subspace or the optimizer": step,
            "the settings": (o.lr, o.seed, o.guard, o.loop_settings(held_out=True, stopping=True)),
            "the tasks": _fingerprint_of_tasks(work.tasks),
            "the validation sets": work.held_out and _fingerprint_of_tasks(work.held_out),
            "the start": setup.starts is not None and _fingerprint([setup.starts]),
            "the engine": engine.name,
        }
    )


def _fingerprint_of_tasks(tasks: TaskSet) -> str:
    """By their names, lengths and first samples. To read all could take longer than training.

    A Dataset may change its samples at random, so only its length counts.
    """
    in_memory = (fields for task, fields in enumerate(tasks.tasks) if task not in tasks.datasets)
    firsts = tasks.stacked or [part[:1] for fields in in_memory for part in fields]
    listing = hashlib.sha256(repr((tasks.names, tasks.lengths)).encode())
    return listing.hexdigest() + _fingerprint(firsts)


def _fingerprint(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        values = tensor.detach().to_dense().cpu().flatten()
        digest.update(
            values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()
