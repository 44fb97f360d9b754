"""Adapting a base model to many new tasks."""

from collections.abc import Iterable

import torch
from torch import nn

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..subspace.subspace import Subspace
from .flat_model import FlatModel
from .schedule import Schedule
from .task_models import TaskModels
from .tasks import LossFn, Task
from .training import Training
from .updates import SgdUpdate, SubgdUpdate


def adaptation_update(
    model: nn.Module, flat: FlatModel, space: Subspace | None, backend: str
) -> SgdUpdate | SubgdUpdate:
    check = FleetSteps(space.dtype) if isinstance(space, Subspace) else FleetSteps()
    chosen = select(backend, flat.device, flat.dtype, check)
    return SgdUpdate(chosen) if space is None else SubgdUpdate(chosen, space, model, flat)


@torch.inference_mode(False)
def adapt(
    model: nn.Module,
    space: Subspace | None,
    supports: Iterable[Task],
    loss_fn: LossFn,
    lr: float,
    steps: int,
    *,
    batch_size: int | None = None,
    validation: Iterable[Task] | None = None,
    patience: int = 10,
    validate_every: int = 10,
    seed: int = 0,
    memory: str | int | None = None,
    engine: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> TaskModels:
    """Takes `steps` steps θ ← θ − lr · V diag(w) Vᵀ g on each support set, all at once.

    `space=None` is plain gradient descent. `tune` finds `lr` and `steps`. The keyword arguments
    are those of `finetune`. `model` is not changed.
    """
    schedule = Schedule(steps, lr, batch_size, patience, validate_every, seed)
    flat = FlatModel(model, device)
    update = adaptation_update(model, flat, space, backend)
    training = Training(
        model, flat, update, supports, validation, loss_fn, schedule, engine, memory
    )
    basis = update.basis if isinstance(update, SubgdUpdate) else None
    return TaskModels(training, basis, "adapting", progress)
