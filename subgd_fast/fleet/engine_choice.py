"""Choosing an engine by trying the model on a few samples. No choice depends on a timing, so the
same call always gives the same numbers."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..errors import BackendError, check_choice
from .engines import Batch, Engine, LoopEngine, VmapEngine
from .flat_model import FlatModel
from .randomness import KeyedDropout, private_generator
from .tasks import LossFn, Task, blaming

_TRIAL_SAMPLES = 8


def choose_engine(
    name: str, model: FlatModel, loss_fn: LossFn, task: Task, tasks: int
) -> tuple[Engine, float]:
    """Returns the engine, and the bytes of activations that one entry of the inputs causes."""
    check_choice("engine", name, ("auto", "vmap", "loop"))
    inputs, targets = (part[:_TRIAL_SAMPLES].to(model.device, copy=True) for part in task)
    key = torch.zeros(1, dtype=torch.int64, device=model.device)
    batch = Batch(inputs[None], targets[None], key)
    with blaming(torch.tensor([0]), slice(None)):
        has_dropout, activation_bytes = _observe(model, inputs)
        loop = LoopEngine(model, "it was asked for", has_dropout)
        loop.gradients(loss_fn, model.base[None], batch, 0)

    engine: Engine = loop
    if name == "auto" and (reason := _why_a_loop_is_faster(model, tasks)):
        engine = replace(loop, reason=reason)
    elif name != "loop":
        reason = loop.reason if name == "vmap" else "vmap can trace the model and the loss"
        engine = VmapEngine(model, reason, has_dropout)
        if failure := _failure_of(engine, loss_fn, batch):
            if name == "vmap":
                raise BackendError(f"engine='vmap' cannot run ({failure}). Use engine='auto'.")
            engine = replace(loop, reason=f"vmap cannot trace the model or the loss ({failure})")
    return engine, activation_bytes / max(inputs.numel(), 1)


def _why_a_loop_is_faster(model: FlatModel, tasks: int) -> str | None:
    if tasks == 1:
        return "there is only one task"
    if any(isinstance(part, nn.RNNBase) for part in model.module.modules()):
        return "recurrent layers lose their fused kernels under vmap"
    return None


def _failure_of(engine: Engine, loss_fn: LossFn, batch: Batch) -> str | None:
    theta = engine.model.base[None]
    try:
        engine.gradients(loss_fn, theta, batch, 0)
        engine.losses(loss_fn, theta, batch)
    except Exception as error:  # the loop has just run the same code, so the cause is vmap
        return str(error).split(". ")[0].splitlines()[0] if str(error) else type(error).__name__
    return None


def _observe(model: FlatModel, inputs: Tensor) -> tuple[bool, int]:
    """Whether a training pass uses dropout, and how many bytes it saves for the backward pass."""
    theta = model.base.detach().requires_grad_()
    saved: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> Tensor:
        with suppress(RuntimeError):  # a sparse or opaque tensor has no one storage
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    dropout = KeyedDropout(torch.zeros((), dtype=torch.int64, device=model.device))
    hooks = torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor)
    with private_generator(model.device), torch.enable_grad(), model.training(), hooks, dropout:
        model(theta, inputs)
    for weights in (theta, *model.module.parameters()):
        saved.pop(weights.untyped_storage().data_ptr(), None)
    return dropout.draws > 0, sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
