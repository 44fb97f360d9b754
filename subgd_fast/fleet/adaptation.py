"""Adapting a base model to many new tasks."""

from collections.abc import Iterable

import torch
from torch import nn

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..errors import InputError
from ..preconditioners.base import Preconditioner
from ..ranks import Distributed, Ranks
from ..subspace.subspace import Subspace
from .finetuning import finetuning_update
from .flat_model import FlatModel
from .schedule import Schedule
from .task_models import TaskModels
from .tasks import LossFn, Task
from .training import Training
from .updates import PreconditionedUpdate, SubgdUpdate, Update


def adaptation_update(
    model: nn.Module,
    flat: FlatModel,
    space: Subspace | Preconditioner | None,
    optimizer: str,
    backend: str,
) -> Update:
    if space is None:
        return finetuning_update(optimizer, flat, backend)
    if optimizer != "sgd":
        raise InputError(
            f"optimizer={optimizer!r} needs space=None. In a subspace, use sg.SubAdam on one model."
        )
    check = FleetSteps(space.dtype) if isinstance(space, Subspace) else FleetSteps()
    chosen = select(backend, flat.device, flat.dtype, check)
    if isinstance(space, Preconditioner):
        return PreconditionedUpdate(chosen, space, model, flat)
    return SubgdUpdate(chosen, space, model, flat)


@torch.inference_mode(False)
def adapt(
    model: nn.Module,
    space: Subspace | Preconditioner | None,
    supports: Iterable[Task],
    loss_fn: LossFn,
    lr: float,
    steps: int,
    *,
    optimizer: str = "sgd",
    batch_size: int | None = None,
    validation: Iterable[Task] | None = None,
    patience: int = 10,
    validate_every: int = 10,
    seed: int = 0,
    memory: str | int | None = None,
    engine: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
    distributed: Distributed = False,
    progress: bool | None = None,
) -> TaskModels:
    """Takes `steps` steps θ ← θ − lr · V diag(w) Vᵀ g on each support set, all at once.

    `space=None` is plain gradient descent, or Adam with optimizer="adam". A `Preconditioner` may
    stand in for the subspace. `tune` finds `lr` and `steps`. The keyword arguments are
    those of `finetune`. `model` is not changed.
    """
    ranks = Ranks.of(distributed)
    with ranks.together():
        schedule = Schedule(steps, lr, batch_size, patience, validate_every, seed)
        flat = FlatModel(model, device)
        update = adaptation_update(model, flat, space, optimizer, backend)
        training = Training(
            model,
            flat,
            update,
            supports,
            validation,
            loss_fn,
            schedule,
            engine,
            memory,
            ranks=ranks,
        )
        basis = update.basis if isinstance(update, SubgdUpdate) else None
        return TaskModels(training, basis, "adapting", progress)
