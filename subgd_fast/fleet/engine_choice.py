"""Choosing an engine by trying the model on a few samples. No choice depends on a timing, so the
same call always gives the same numbers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import BackendError, InputError, check_choice
from .engines import Batch, Engine, LoopEngine, VmapEngine, agree, one_number
from .flat_model import FlatModel
from .per_task_ops import PerTaskOps
from .randomness import private_generator
from .tasks import LossFn, Task, blaming

_TRIAL_SAMPLES = 8

_REACHES_ORIGINAL = (
    "A copy of the model still uses the original, through a lambda or closure in the model or in "
    "loss_fn, so that part could not be trained. Use a method or a submodule in its place."
)


def choose_engine(
    name: str,
    original: nn.Module,
    model: FlatModel,
    loss_fn: LossFn,
    task: Task,
    batch_size: int | None,
    tasks: int,
) -> tuple[Engine, float]:
    """Returns the engine, and the bytes of activations that one entry of the inputs causes."""
    check_choice("engine", name, ("auto", "vmap", "loop"))
    loop = LoopEngine(model)

    def observe(samples: int | None) -> tuple[Batch, int]:
        inputs, targets = (part[None, :samples].to(model.device, copy=True) for part in task)
        batch = Batch(inputs, targets, torch.zeros(1, dtype=torch.int64, device=model.device))
        with blaming(0), _left_unchanged(original):
            return batch, _saved_bytes(loop, original, loss_fn, batch)

    try:
        batch, saved_bytes = observe(min(_TRIAL_SAMPLES, batch_size or _TRIAL_SAMPLES))
    except InputError:  # the loss may need a whole batch
        batch, saved_bytes = observe(batch_size)
    per_input = saved_bytes / max(batch.inputs.numel(), 1)

    preference = _why_a_loop_is_faster(model, tasks) if name == "auto" else None
    loop.reason = preference or loop.reason
    loop.replaces_ops = _uses_replaced_ops(loop, batch)
    wants_loop = name == "loop" or preference is not None
    if wants_loop and not loop.replaces_ops:
        return loop, per_input

    # The loop replaces the same ops as vmap would, so that dropout is the same under both.
    vmap = VmapEngine(model, loop.replaces_ops)
    if (failure := _failure_of(vmap, loop, loss_fn, batch)) is None:
        if name == "auto":
            vmap.reason = "vmap can trace the model and the loss"
        return loop if wants_loop else vmap, per_input
    if name == "vmap":
        raise BackendError(f"engine='vmap' cannot run ({failure}). Use engine='auto'.")
    loop.replaces_ops = False
    if not wants_loop:
        loop.reason = f"vmap cannot trace the model or the loss ({failure})"
    return loop, per_input


def _why_a_loop_is_faster(model: FlatModel, tasks: int) -> str | None:
    if tasks == 1:
        return "there is only one task"
    if any(isinstance(part, nn.RNNBase) for part in model.module.modules()):
        return "recurrent layers lose their fused kernels under vmap"
    return None


def _failure_of(vmap: Engine, loop: Engine, loss_fn: LossFn, one_task: Batch) -> str | None:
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
def _saved_bytes(loop: Engine, original: nn.Module, loss_fn: LossFn, batch: Batch) -> int:
    """What one forward pass saves for the backward pass. Checks the graph on the way."""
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
    if not _leaves_of(loss).isdisjoint(original.parameters()):
        raise InputError(_REACHES_ORIGINAL)
    if not loss.requires_grad:
        raise InputError(
            "The loss does not depend on any trainable parameter. Look for detach(), item() or "
            "argmax() in the model and in loss_fn."
        )
    for weights in module.parameters():
        saved.pop(weights.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


def _leaves_of(loss: Tensor) -> set[Tensor]:
    seen: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


@torch.enable_grad()
def _uses_replaced_ops(loop: Engine, batch: Batch) -> bool:
    ops = PerTaskOps(batch.keys[0])
    with private_generator(loop.model.device), suppress(NotImplementedError), ops:
        loop.working.module(batch.inputs[0].clone())
    return ops.used
