"""Trying a model and a loss on a few samples, before any engine is trusted with them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError
from .engines import Batch, Engine, agree, one_number
from .flat_model import FlatModel
from .per_task_ops import PerTaskOps
from .randomness import private_generator
from .tasks import LossFn, Task, blaming

_TRIAL_SAMPLES = 8

_REACHES_ORIGINAL = (
    "A copy of the model still uses the original, through a lambda or closure in the model or in "
    "loss_fn, so that part could not be trained. Use a method or a submodule in its place."
)


class Observation(NamedTuple):
    """Of one forward pass."""

    batch: Batch
    outputs: Tensor | None  # None if they are not one tensor
    bytes_per_input: float  # saved for the backward pass, for each entry of the inputs


def one_batch(model: FlatModel, task: Task, samples: int | None) -> Batch:
    inputs, targets = (part[None, :samples].to(model.device, copy=True) for part in task)
    return Batch(inputs, targets, torch.zeros(1, dtype=torch.int64, device=model.device))


def observe(
    loop: Engine, original: nn.Module, loss_fn: LossFn, task: Task, batch_size: int | None
) -> Observation:
    """Raises InputError if the model cannot be trained on this task."""

    def on(samples: int | None) -> Observation:
        with blaming(0), _left_unchanged(original):
            return _observe(loop, original, loss_fn, one_batch(loop.model, task, samples))

    try:
        return on(min(_TRIAL_SAMPLES, batch_size or _TRIAL_SAMPLES))
    except InputError:  # the loss may need a whole batch
        return on(batch_size)


def failure_of(vmap: Engine, loop: Engine, loss_fn: LossFn, one_task: Batch) -> str | None:
    """vmap must give what the loop gives, for two tasks with different weights."""
    parts = list(vmap.model.module.modules())
    if any(type(part).train is not nn.Module.train for part in parts):
        return "a layer has a train() of its own, which may rewrite its weights"
    theta, batch = vmap.model.near_base(2), one_task[one_task.keys.new_zeros(2)]
    coarsest = max(torch.finfo(param.dtype).eps for param in vmap.working.params.values())
    tolerance = 0.1 if torch.is_autocast_enabled(theta.device.type) else max(1e-3, 16 * coarsest)
    try:
        results = [
            (*engine.gradients(loss_fn, theta, batch, 0), engine.losses(loss_fn, theta, batch))
            for engine in (vmap, loop)
        ]
    except Exception as error:  # the loop has run this model and loss before, so the cause is vmap
        return str(error).split(". ")[0].splitlines()[0] if str(error) else type(error).__name__
    same = all(agree(ours, true, tolerance) for ours, true in zip(*results, strict=True))
    return None if same else "its gradients differ from a loop's"


@contextmanager
def _left_unchanged(original: nn.Module) -> Iterator[None]:
    """Stops a trial before it can update the running statistics of the caller's model."""

    def refuse(*_: Any) -> None:
        raise InputError(_REACHES_ORIGINAL)

    with ExitStack() as hooks:
        for part in original.modules():
            changes_itself = part.training and any(True for _ in part.buffers(recurse=False))
            if changes_itself and not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_pre_hook(refuse))
        yield


@torch.enable_grad()
def _observe(loop: Engine, original: nn.Module, loss_fn: LossFn, batch: Batch) -> Observation:
    saved: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> Tensor:
        with suppress(RuntimeError):  # a sparse or opaque tensor has no one storage
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    module = loop.working.module
    with private_generator(loop.model.device):
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            outputs = module(batch.inputs[0].clone())
        loss = one_number(loss_fn(outputs, batch.targets[0]))
    check_graph(loss, original)
    for weights in module.parameters():
        saved.pop(weights.untyped_storage().data_ptr(), None)
    saved_bytes = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    kept = outputs.detach() if isinstance(outputs, Tensor) else None
    return Observation(batch, kept, saved_bytes / max(batch.inputs.numel(), 1))


def check_graph(loss: Tensor, original: nn.Module) -> None:
    seen: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    leaves = {node.variable for node in seen if hasattr(node, "variable")}
    if not leaves.isdisjoint(original.parameters()):
        raise InputError(_REACHES_ORIGINAL)
    if not loss.requires_grad:
        raise InputError(
            "The loss does not depend on any trainable parameter. Look for detach(), item() or "
            "argmax() in the model and in loss_fn."
        )


@torch.enable_grad()
def uses_replaced_ops(loop: Engine, batch: Batch) -> bool:
    ops = PerTaskOps(batch.keys[0])
    with private_generator(loop.model.device), suppress(NotImplementedError), ops:
        loop.working.module(batch.inputs[0].clone())
    return ops.used
