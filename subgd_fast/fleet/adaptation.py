"""Fine-tuning a base model on each of many tasks, and adapting it to new ones."""

from typing import Any

import torch
from torch import nn

from ..engines.losses import LossFn
from ..preconditioners.base import Preconditioner
from ..ranks import Distributed, Ranks
from ..subspace.subspace import Subspace
from ..tasks.form import Tasks
from .options import Options
from .setup import set_up
from .start import paired
from .task_models import TaskModels
from .training import Training, read_training_data


@torch.inference_mode(False)
def finetune(
    model: nn.Module,
    tasks: Tasks,
    loss_fn: LossFn | None,
    steps: int = 300,
    lr: float = 1e-3,
    batch_size: int | None = None,
    *,
    start: TaskModels | None = None,
    optimizer: str = "adam",
    weights: Any = None,
    validation: Tasks | None = None,
    validation_weights: Any = None,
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
        tasks: a sequence, or a mapping from names to tasks of any lengths. A task is a pair
            (inputs, targets), a collator's mapping or a map-style Dataset. Inputs and targets are
            tensors or arrays with samples on axis 0, or tuples or mappings of those.
        loss_fn: (outputs, targets) to their mean loss, as torch.nn.functional.mse_loss. None is
            the `loss` that the model itself returns for a collator's mapping.
        batch_size: samples per task and step. None, or a task no longer than this, uses all.
        start: an earlier result on the same base. Each task goes on from its model there, found by
            name or else by position. What that has added to weights that `model` freezes stays.
        optimizer: "adam" or "sgd".
        weights, validation_weights: for each task, a number for each sample or for each entry of
            the targets. The loss is then the weighted mean. What has weight 0 may hold anything.
        validation: one held-out task for each task. Each is scored on its own every
            `validate_every` steps, stops after `patience` scores without a new best, and keeps its
            best weights.
        record_every: also keep the differences over every so many steps, as `increments`.
        seed: with the task's position, decides its minibatches and dropout.
        memory: the working memory to aim for, such as "2GB"; tasks run in chunks that fit. None is
            1GB, or what one task needs.
        engine: what runs the forward and backward passes. "auto" takes "shared" for a PeftModel
            or a factored subspace, "native" if it knows the model, and otherwise the faster of
            "vmap" and "loop". "compile" is vmap under torch.compile. A named engine runs or raises.
        backend: "auto", or a back end that must then run. It runs the update and the native engine.
        device: where to train and to keep the results. By default the model's. The data may lie
            anywhere.
        distributed: True or a process group. Its ranks all make the same call, divide the tasks,
            and each get the whole result. `memory` is then each rank's.
        progress: whether to show a bar. None shows one on a terminal.
    """
    with Ranks.of(distributed).together():
        options = Options.among(locals())
        begin, tasks = paired(start, tasks, "to train")
        setup = set_up(model, None, options, begin)
        data = read_training_data(model, loss_fn, tasks, weights, validation, validation_weights)
        return TaskModels(*Training(setup, *data, loss_fn).result("fine-tuning"))


@torch.inference_mode(False)
def adapt(
    model: nn.Module,
    space: Subspace | Preconditioner | None,
    supports: Tasks,
    loss_fn: LossFn | None,
    lr: float,
    steps: int,
    *,
    start: TaskModels | str | None = None,
    guard: bool = True,
    optimizer: str = "sgd",
    batch_size: int | None = None,
    weights: Any = None,
    validation: Tasks | None = None,
    validation_weights: Any = None,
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

    Parameters that the subspace does not cover are left alone. `space=None` is plain gradient
    descent, or Adam with optimizer="adam". A `Preconditioner` may stand in for the subspace. `tune`
    finds `lr` and `steps`. `start="mean"` begins at the known tasks' mean difference, as far as
    that lies in the subspace. With `guard`, a task whose loss spikes or ends above its start counts
    as diverged. The other arguments are those of `finetune`. `model` is not changed.
    """
    with Ranks.of(distributed).together():
        options = Options.among(locals())
        begin, supports = paired(start, supports, "support sets")
        setup = set_up(model, space, options, begin)
        data = read_training_data(model, loss_fn, supports, weights, validation, validation_weights)
        return TaskModels(*Training(setup, *data, loss_fn).result("adapting"))
