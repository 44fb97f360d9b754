"""Fine-tuning a base model on each of many tasks."""

from collections.abc import Iterable

import torch
from torch import nn

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..errors import check_choice
from ..ranks import Distributed, Ranks
from .flat_model import FlatModel
from .schedule import Schedule
from .task_models import TaskModels
from .tasks import LossFn, Task
from .training import Training
from .updates import AdamUpdate, SgdUpdate


def finetuning_update(optimizer: str, flat: FlatModel, backend: str) -> AdamUpdate | SgdUpdate:
    check_choice("optimizer", optimizer, ("adam", "sgd"))
    chosen = select(backend, flat.device, flat.dtype, FleetSteps())
    return AdamUpdate(chosen) if optimizer == "adam" else SgdUpdate(chosen)


@torch.inference_mode(False)
def finetune(
    model: nn.Module,
    tasks: Iterable[Task],
    loss_fn: LossFn,
    steps: int = 300,
    lr: float = 1e-3,
    batch_size: int | None = None,
    *,
    optimizer: str = "adam",
    validation: Iterable[Task] | None = None,
    patience: int = 10,
    validate_every: int = 10,
    record_every: int | None = None,
    seed: int = 0,
    memory: str | int | None = None,
    engine: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
    distributed: Distributed = False,
    progress: bool | None = None,
) -> TaskModels:
    """Trains a copy of `model` on each task, all at once. `model` is not changed.

    Args:
        tasks: pairs (inputs, targets) of any lengths, with samples on axis 0.
        loss_fn: (outputs, targets) to their mean loss, as torch.nn.functional.mse_loss.
        batch_size: samples per task and step. None, or a task no longer than this, uses all.
        optimizer: "adam" or "sgd".
        validation: one (inputs, targets) per task. Each task is scored on its own every
            `validate_every` steps, stops after `patience` scores without a new best, and keeps its
            best weights.
        record_every: also keep the differences over every so many steps, as `increments`.
        seed: with the task's index, decides its minibatches and dropout.
        memory: the working memory to aim for, such as "2GB"; tasks run in chunks that fit. None is
            1GB, or what one task needs.
        engine: what runs the forward and backward passes. "auto" takes "native" if it knows the
            model, and otherwise the faster of "vmap" and "loop". "compile" is vmap under
            torch.compile. A named engine runs or raises.
        backend: "auto", or a back end that must then run. It runs the update and the native engine.
        device: where to train and to keep the results. By default the model's. The data may lie
            anywhere.
        distributed: True or a process group. Its ranks all make the same call, divide the tasks,
            and each get the whole result. `memory` is then each rank's.
        progress: whether to show a bar. None shows one on a terminal.
    """
    ranks = Ranks.of(distributed)
    with ranks.together():
        schedule = Schedule(steps, lr, batch_size, patience, validate_every, seed, record_every)
        flat = FlatModel(model, device)
        update = finetuning_update(optimizer, flat, backend)
        training = Training(
            model, flat, update, tasks, validation, loss_fn, schedule, engine, memory, ranks=ranks
        )
        return TaskModels(training, None, "fine-tuning", progress)
