"""Trying a model and a loss on a few samples, before any engine is trusted with them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import MODEL_ERRORS, InputError
from ..tasks.batch import Batch
from ..tasks.task_set import TaskSet
from .blame import blaming_a_row
from .engine import Engine, agree, keys_of
from .held_buffers import buffers_written
from .losses import task_loss
from .per_task_ops import PerTaskOps
from .process_state import PROCESS_STATE
from .randomness import TrialGenerator

_TRIAL_SAMPLES, _MOST_WINDOWS = 8, 128

_REACHES_ORIGINAL = (
    "A copy of the model still uses the original, through a lambda or closure in the model or in "
    "loss_fn, so that part could not be trained. Use a method or a submodule in its place."
)


class Observation(NamedTuple):
    """What one forward pass has shown."""

    batch: Batch
    outputs: Tensor | None  # None if they are not one tensor
    loss: Tensor
    bytes_per_input: float = 0  # saved for the backward pass, for each entry of the inputs
    written: Sequence[str] = ()  # the buffers that it changed
    draws: bool = False  # whether the model or the loss drew random numbers

    @property
    def is_telling(self) -> bool:
        return self.loss.requires_grad and bool(self.loss.abs() > 0)


def observe(
    loop: Engine, original: nn.Module, tasks: TaskSet, batch_size: int | None
) -> Observation:
    """Raises InputError if the model cannot be trained on the first task."""

    def on(task: int, rows: slice) -> Observation:
        with left_unchanged(original):
            return _observe(loop, original, tasks.piece(task, rows, loop.model.device))

    size, seen = min(_TRIAL_SAMPLES, batch_size or _TRIAL_SAMPLES), None
    with suppress(InputError), tasks.blaming(0):  # the loss may need a whole batch
        seen = on(0, slice(size))
    if seen is None:
        size = batch_size or tasks.pieces(0, None)[0].stop
        with blaming_a_row(loop, tasks, 0, batch_size):
            seen = on(0, slice(size))
    return telling(seen, on, tasks, size)


def telling(
    first: Observation, on: Callable[[int, slice], Observation], tasks: TaskSet, size: int
) -> Observation:
    """The first observation with a loss to learn from, or else `first`.

    The first samples may have no targets, and would then show nothing about an engine.
    """
    if first.is_telling:
        return first
    for task, rows in tasks.windows(size, _MOST_WINDOWS):
        with suppress(InputError), tasks.blaming(task):  # a fault will recur in training
            if (seen := on(task, rows)).is_telling:
                return seen
    check_trainable(first.loss)
    return first


def failure_of(vmap: Engine, loop: Engine, one_task: Batch) -> str | None:
    """vmap must give what the loop gives, for two tasks with different weights."""
    if any(type(part).train is not nn.Module.train for part in vmap.model.module.modules()):
        return "a layer has a train() of its own, which may rewrite its weights"
    theta, batch = vmap.model.near_base(2), one_task[keys_of(one_task).new_zeros(2)]
    tolerance = 0.1 if torch.is_autocast_enabled(theta.device.type) else vmap.model.tolerance
    try:
        results = [(*e.gradients(theta, batch, 0), e.losses(theta, batch)) for e in (vmap, loop)]
    except Exception as error:  # the loop has run this model and loss before, so the cause is vmap
        return first_sentence(error)
    same = all(agree(ours, true, tolerance) for ours, true in zip(*results, strict=True))
    return None if same else "its gradients differ from a loop's"


def first_sentence(error: Exception) -> str:
    return str(error).split(". ")[0].splitlines()[0] if str(error) else type(error).__name__


@contextmanager
def saved_tensors(module: nn.Module) -> Iterator[dict[int, int]]:
    """Gathers the bytes that autograd saves in the block, by address. Weights do not count."""
    saved: dict[int, int] = {}
    alive = []  # or an address could be used twice

    def record(tensor: Tensor) -> Tensor:
        with suppress(RuntimeError):  # a sparse or opaque tensor has no one storage
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage.nbytes()
        alive.append(tensor.detach())
        return alive[-1]

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        yield saved
    alive.clear()
    with torch._C.DisableTorchFunctionSubclass():
        for weights in module.parameters():
            saved.pop(weights.untyped_storage().data_ptr(), None)


@contextmanager
def left_unchanged(original: nn.Module) -> Iterator[None]:
    """Stops a trial before it can update the running statistics of the caller's model."""

    def refuse(*_: Any) -> None:
        raise InputError(_REACHES_ORIGINAL)

    with PROCESS_STATE, ExitStack() as hooks:
        for part in original.modules():
            changes_itself = part.training and any(True for _ in part.buffers(recurse=False))
            if changes_itself and not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_pre_hook(refuse))
        yield


@torch.enable_grad()
def _observe(loop: Engine, original: nn.Module, batch: Batch) -> Observation:
    outputs, batch, saved_bytes = list[Any](), batch.map(torch.clone), 0

    def forward(samples: Batch) -> Any:
        nonlocal saved_bytes
        with saved_tensors(working.module) as saved:
            outputs.append(working.call(samples.copied_inputs()))
        saved_bytes += sum(saved.values())
        return outputs[-1]

    with loop.model.working_copy() as working, TrialGenerator(loop.model.device) as generator:
        working.load(loop.model.base)
        with buffers_written(working.module) as written:
            loss = task_loss(loop.loss_fn, forward, batch[0])
        draws = generator.has_drawn
    kept = outputs[0].detach() if isinstance(outputs[0], Tensor) else None
    each = saved_bytes / max(batch.input_entries, 1)
    return Observation(batch, kept, without_graph(loss, original), each, written, draws)


def leaves_of(loss: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from it would give a gradient."""
    seen: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def without_graph(loss: Tensor, original: nn.Module) -> Tensor:
    """The loss detached, with its `requires_grad`. Refuses a graph that reaches `original`."""
    if not leaves_of(loss).isdisjoint(original.parameters()):
        raise InputError(_REACHES_ORIGINAL)
    return loss.detach().requires_grad_(loss.requires_grad)


def check_trainable(loss: Tensor) -> None:
    if not loss.requires_grad:
        raise InputError(
            "The loss does not depend on any trainable parameter. Look for detach(), item() or "
            "argmax() in the model and in loss_fn."
        )


@torch.enable_grad()
def uses_replaced_ops(loop: Engine, batch: Batch) -> tuple[bool, bool]:
    """Whether the model uses an op of `PerTaskOps`, and whether it draws apart from those."""
    ops = PerTaskOps(keys_of(batch)[0])

    def forward(samples: Batch) -> Any:
        with ops:
            return working.call(samples.copied_inputs())

    with loop.model.working_copy() as working, TrialGenerator(loop.model.device) as generator:
        with suppress(NotImplementedError):
            task_loss(loop.loss_fn, forward, batch[0])
        return ops.used, generator.has_drawn


@torch.enable_grad()
def habits_in_eval(loop: Engine, batch: Batch) -> tuple[bool, bool]:
    """An engine's `draws_in_eval` and `predicts_with_graph`."""
    device, with_graph = loop.model.device, True
    with (
        loop.model.working_copy() as working,
        TrialGenerator(device) as generator,
        working.evaluating(),
    ):
        with suppress(*MODEL_ERRORS):  # a fault will recur, and be reported, in predicting
            leaves = tree_leaves(working.call(batch[0].copied_inputs()))
            # Such as a Transformers cache, which cannot be detached and would keep the graph.
            if not all(isinstance(leaf, Tensor | Number | None) for leaf in leaves):
                with torch.no_grad():
                    working.call(batch[0].copied_inputs())
                with_graph = False
        return generator.has_drawn, with_graph
