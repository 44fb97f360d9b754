"""Learning one body from many source tasks."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from ..backends.reference import least_squares_ops
from ..backends.selection import checked_device, select
from ..backends.self_checks import FleetSteps
from ..engines.losses import LossFn
from ..errors import (
    MODEL_ERRORS,
    BackendError,
    InputError,
    check_choice,
    check_count,
    check_number,
    check_seed,
    warn,
)
from ..precision import exactly
from ..tasks.form import Tasks
from ..tasks.reading import dtype_for, read_tasks
from ..tasks.sampling import check_alike
from ..tasks.task_set import TaskSet
from .alternating import train_linear
from .bodies import copy_of, device_of, has_forward_hooks, head_dtype, wide
from .features import Body, TargetForm, target_form
from .joint import Settings, train_jointly
from .learned import Representation, with_mean_head


@torch.inference_mode(False)
def learn_representation(
    body: nn.Module,
    tasks: Tasks,
    loss_fn: LossFn = mse_loss,
    steps: int = 1000,
    lr: float = 1e-2,
    batch_size: int | None = None,
    *,
    weight_decay: float = 0.0,
    bias: bool = True,
    outputs: int | None = None,
    features: str | None = None,
    optimizer: str = "auto",
    anneal: bool = True,
    tasks_per_batch: int | None = None,
    tolerance: float = 1e-6,
    seed: int = 0,
    backend: str = "auto",
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Representation:
    """Trains a copy of `body` together with a linear head for each task. `body` is not changed.

    It minimizes  (1/T) Σₜ loss_fn(φ(xₜ) wₜ + bₜ, yₜ) + weight_decay · (‖θ‖² + Σₜ ‖wₜ‖²),  where θ
    is the body's trainable parameters. Every task counts the same, whatever its length.

    Args:
        body: maps inputs to features [samples, k], or [samples, steps, k]. Dropout and BatchNorm
            run in the mode that it has, on batches that mix the tasks.
        tasks: as in `finetune`, with one tensor of targets, and samples of one shape.
        loss_fn: (outputs, targets) to their mean loss.
        steps: for "als", the most rounds.
        batch_size, tasks_per_batch: samples per task, and tasks, in a step. None is all.
        bias: whether the heads have one.
        outputs: of each head, where the targets do not show it: the number of classes.
        features: their name, if the body returns a mapping with several candidates.
        optimizer: "adam", "sgd", or "als", which is for one nn.Linear under the squared error. It
            starts from the data, not from the layer's weights, and needs neither a rate nor
            batches. "auto" takes "als" where it can run, and otherwise "adam".
        anneal: lowers the rate to 0 along a half cosine.
        tolerance: "als" stops after a round that lowers the loss by less than this share.

    The other arguments are those of `finetune`.
    """
    check_choice("optimizer", optimizer, ("auto", "als", "adam", "sgd"))
    check_count("steps", steps, 0)
    check_seed(seed)
    for name, number in (("lr", lr), ("weight_decay", weight_decay), ("tolerance", tolerance)):
        check_number(name, number)
    counts = {"batch_size": batch_size, "tasks_per_batch": tasks_per_batch, "outputs": outputs}
    for name, count in counts.items():
        if count is not None:
            check_count(name, count, 1)
    if not callable(loss_fn):
        raise InputError(f"loss_fn must be a function such as mse_loss, not {loss_fn!r}.")
    body, squared = copy_of(body, device), _is_squared_error(loss_fn)
    check_alike(read := read_tasks(tasks, dtype_for(body)))
    where = device_of(body, read.tasks[0][0].device if device is None else checked_device(device))

    def loss_takes(values: Tensor, y: Tensor) -> bool:
        shape = _form(values, y, outputs, squared).shape_for(values)
        with suppress(*MODEL_ERRORS):
            return bool(loss_fn(values.new_zeros(shape), y.clone()).isfinite())
        return False

    evaluated = Body(copy_of(body).eval(), where, features)
    read = evaluated.admitting(read, loss_takes)
    example, y, calling = evaluated.example(read)
    form = _form(example, y, outputs, squared)
    kernels = select(backend, where, wide(example.dtype), FleetSteps())

    layer, obstacle = _linear_layer(body), _obstacle_to_als(body, squared)
    if not obstacle and (calling or (read.datasets and optimizer == "auto")):
        obstacle = "the inputs are not one tensor in memory"
    if optimizer == "als" and obstacle:
        raise BackendError(f"optimizer='als' cannot run: {obstacle}. Use optimizer='auto'.")
    reason = "it was asked for"
    if optimizer == "auto":
        optimizer = "adam" if obstacle else "als"
        reason = obstacle or "the body is one linear layer, and the loss is the squared error"
    settings = Settings(
        *(optimizer, steps, float(lr), anneal, batch_size, tasks_per_batch),
        *(float(weight_decay), bool(bias), seed, progress),
    )
    if optimizer == "als":
        assert isinstance(layer, nn.Linear)
        ops = least_squares_ops(kernels)
        with exactly(where):
            trained, moments = train_linear(layer, read, form.outputs, ops, settings, tolerance)
    else:
        loss = None if squared else loss_fn
        trained = train_jointly(body, features, read, loss, example, form, kernels, settings)
        moments = _feature_moments(replace(evaluated, module=body.eval()), read, settings.bias)
    heads, biases, losses = trained
    explained = float(((heads.double() @ moments) * heads).sum(dim=2).mean())
    if weight_decay and steps and explained < 1e-8 * losses[-1]:
        warn(f"weight_decay={weight_decay:g} has shrunk the heads to nothing. Lower it.")
    network = with_mean_head(body, heads, biases, form.scalar, head_dtype(example), calling)
    names = [name for name in read.names if isinstance(name, str)] or None
    return Representation(network, heads, biases, moments, losses, optimizer, reason, names)


def _is_squared_error(loss_fn: LossFn) -> bool:
    return loss_fn is mse_loss or (type(loss_fn) is nn.MSELoss and loss_fn.reduction == "mean")


def _form(example: Tensor, targets: Tensor, outputs: int | None, squared: bool) -> TargetForm:
    if not squared and outputs is not None:
        # Outputs [n, 1] would broadcast against targets [n].
        return TargetForm(outputs, outputs == 1 and targets.shape == example.shape[:-1])
    if not squared and not targets.is_floating_point():
        raise InputError("Labels do not show how many classes there are. Pass that as outputs=.")
    form = target_form(example, targets, "the first task")
    if outputs not in (None, form.outputs):
        raise InputError(f"outputs={outputs}, but the targets have {form.outputs}. Leave it out.")
    return form


def _linear_layer(body: nn.Module) -> nn.Module:
    while type(body) is nn.Sequential and len(body) == 1:
        body = body[0]
    return body


def _obstacle_to_als(body: nn.Module, squared: bool) -> str | None:
    layer = _linear_layer(body)
    if type(layer) is not nn.Linear:
        return "the body is not one nn.Linear"
    if any(map(has_forward_hooks, body.modules())):
        return "the body has hooks"
    if not all(param.requires_grad for param in layer.parameters()):
        return "the body has frozen parameters"
    if layer.weight.dtype not in (torch.float32, torch.float64):
        return f"the body is {layer.weight.dtype}"
    return None if squared else "loss_fn is neither mse_loss nor nn.MSELoss()"


def _feature_moments(body: Body, tasks: TaskSet, centered: bool) -> Tensor:
    total = torch.zeros((), dtype=torch.float64, device=body.device)
    for features in body.features(tasks):
        rows, ragged = features.rows.double(), features.ragged
        rows = ragged.centered(rows) if centered else rows
        total = total + (rows / ragged.spread(ragged.counts)[:, None]).T @ rows
    return total / len(tasks)
