"""Trying a model and a loss on a few samples, before any engine is trusted with them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import MODEL_ERRORS, InputError, SubGDError
from ..tasks.batch import Batch
from ..tasks.task_set import DATASET_ROWS, TaskSet, non_finite_rows
from .engine import Engine, agree, keys_of
from .flat_model import FlatModel
from .loop import LoopEngine
from .losses import check_weighable, size_of_outputs, task_loss
from .per_task_ops import PerTaskOps
from .process_state import PROCESS_STATE, private_generator

_TRIAL_SAMPLES = 8

_REACHES_ORIGINAL = (
    "A copy of the model still uses the original, through a lambda or closure in the model or in "
    "loss_fn, so that part could not be trained. Use a method or a submodule in its place."
)


class Observation(NamedTuple):
    """What one forward pass has shown."""

    batch: Batch
    outputs: Tensor | None  # None if they are not one tensor
    bytes_per_input: float  # saved for the backward pass, for each entry of the inputs


def observe(
    loop: Engine, original: nn.Module, tasks: TaskSet, batch_size: int | None
) -> Observation:
    """Raises InputError if the model cannot be trained on the first task."""

    def on(rows: slice) -> Observation:
        with _left_unchanged(original):
            return _observe(loop, original, tasks.piece(0, rows, loop.model.device))

    with suppress(InputError), tasks.blaming(0):  # the loss may need a whole batch
        return on(slice(min(_TRIAL_SAMPLES, batch_size or _TRIAL_SAMPLES)))
    with blaming_a_row(loop, tasks, 0, batch_size):
        return on(slice(batch_size) if batch_size else tasks.pieces(0, None)[0])


@contextmanager
def blaming_a_row(
    engine: Engine, tasks: TaskSet, task: int, batch_size: int | None
) -> Iterator[None]:
    """As `tasks.blaming`, and names the row if the model or the loss fails on only some."""
    with tasks.blaming(task):
        try:
            yield
        except (SubGDError, torch.OutOfMemoryError):
            raise
        except MODEL_ERRORS:
            _raise_for_a_row(engine, tasks, task, batch_size)
            raise


def checked_outputs(
    engine: Engine, theta: Tensor, batch: Batch, tasks: TaskSet, members: Sequence[int]
) -> list[Any]:
    """The outputs of a batch of these tasks. If the model fails, the error says on which."""
    with tasks.blaming(*members):
        try:
            return engine.outputs(theta, batch)
        except MODEL_ERRORS:
            for place, task in enumerate(members):
                with blaming_a_row(engine, tasks, task, None):
                    engine.outputs(theta[place : place + 1], batch[place : place + 1])
            raise


def _raise_for_a_row(engine: Engine, tasks: TaskSet, task: int, batch_size: int | None) -> None:
    def run(rows: range) -> None:
        batch = tasks.piece(task, slice(rows.start, rows.stop), engine.model.device)
        LoopEngine(engine.model, engine.loss_fn).losses(engine.model.base[None], batch)

    def fails(rows: range) -> bool:
        try:
            run(rows)
        except MODEL_ERRORS:
            return True
        return False

    length = tasks.lengths[task]
    most = batch_size or min(length, DATASET_ROWS) or 1
    parts = (range(start, min(start + most, length)) for start in range(0, length, most))
    rows = next(filter(fails, parts), range(0))
    while len(rows) > 1:
        rows = next(filter(fails, (rows[: len(rows) // 2], rows[len(rows) // 2 :])), range(0))
    others = (range(row, row + 1) for row in range(min(length, _TRIAL_SAMPLES)))
    if rows and not all(map(fails, others)):
        with tasks.blaming(task, row=rows[0]):
            run(rows)


def admitted(tasks: TaskSet, takes: Callable[[Batch], bool], batch_size: int | None) -> TaskSet:
    """Refuses NaN and infinity, unless `takes` finds that they do no harm."""
    for task, message in tasks.non_finite():
        rows: Tensor | slice = slice(None)
        if batch_size and tasks.lengths[task] > batch_size:  # a bad row of each field, and others
            bad = torch.zeros(tasks.lengths[task], device="cpu")
            for some in map(non_finite_rows, tasks.tasks[task]):
                bad[some] = bad[some].where(bad[some] < 0, 1)
                bad[some[:1]] = -1
            rows = bad.argsort(stable=True)[: batch_size + int((bad < 0).sum())]
        if not takes(Batch(tasks.form, tasks.read(task, rows))[None]):
            raise InputError(message)
    return replace(tasks, takes_non_finite=takes) if tasks.datasets else tasks


def evaluable(model: FlatModel, tasks: TaskSet) -> Callable[[Batch], bool]:
    """For `admitted`, where one finite target is fitted to the model's outputs."""

    def loss_fn(outputs: Any, targets: Any) -> Tensor:
        return size_of_outputs(outputs, None) + 0 * tree_leaves(targets)[0].sum()

    tasks.form.check_one_target()
    return partial(stays_finite, LoopEngine(model, loss_fn))


def stays_finite(loop: Engine, batch: Batch) -> bool:
    """Whether the loss and its gradient do."""
    batch = batch.with_weights(None).map(lambda part: part.to(loop.model.device, copy=True))
    with suppress(*MODEL_ERRORS):
        return all(
            part.isfinite().all() for part in loop.gradients(loop.model.base[None], batch, 0)
        )
    return False


def check_weights_apply(loop: Engine, tasks: TaskSet, batch_size: int | None) -> None:
    """Tries the first task that has weights, near the base, where no term is zero by design."""
    if loop.loss_fn is not None and tasks.weighted:
        task = next(t for t in tasks.one_of_each if len(tasks.tasks[t]) > len(tasks.form.paths))
        most = min(batch_size or 8 * _TRIAL_SAMPLES, tasks.pieces(task, batch_size)[0].stop)
        batch = tasks.piece(task, slice(most), loop.model.device)
        with tasks.blaming(task):
            (outputs,) = loop.outputs(loop.model.near_base(1), batch)
            check_weighable(loop.loss_fn, outputs, batch[0])


def failure_of(vmap: Engine, loop: Engine, one_task: Batch) -> str | None:
    """vmap must give what the loop gives, for two tasks with different weights."""
    if any(type(part).train is not nn.Module.train for part in vmap.model.module.modules()):
        return "a layer has a train() of its own, which may rewrite its weights"
    theta, batch = vmap.model.near_base(2), one_task[keys_of(one_task).new_zeros(2)]
    tolerance = 0.1 if torch.is_autocast_enabled(theta.device.type) else vmap.model.tolerance
    try:
        results = [(*e.gradients(theta, batch, 0), e.losses(theta, batch)) for e in (vmap, loop)]
    except Exception as error:  # the loop has run this model and loss before, so the cause is vmap
        return str(error).split(". ")[0].splitlines()[0] if str(error) else type(error).__name__
    same = all(agree(ours, true, tolerance) for ours, true in zip(*results, strict=True))
    return None if same else "its gradients differ from a loop's"


@contextmanager
def _left_unchanged(original: nn.Module) -> Iterator[None]:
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
    saved: dict[int, Tensor] = {}
    outputs, batch = [], batch.map(torch.clone)

    def record(tensor: Tensor) -> Tensor:
        with suppress(RuntimeError):  # a sparse or opaque tensor has no one storage
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    def forward(samples: Batch) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            outputs.append(working.call(samples.copied_inputs()))
        return outputs[-1]

    with loop.model.working_copy() as working, private_generator(loop.model.device):
        working.load(loop.model.base)
        check_graph(task_loss(loop.loss_fn, forward, batch[0]), original)
    for weights in working.module.parameters():
        saved.pop(weights.untyped_storage().data_ptr(), None)
    saved_bytes = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    kept = outputs[0].detach() if isinstance(outputs[0], Tensor) else None
    return Observation(batch, kept, saved_bytes / max(batch.input_entries, 1))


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
    ops = PerTaskOps(keys_of(batch)[0])
    with loop.model.working_copy() as working, private_generator(loop.model.device):  # noqa: SIM117
        with suppress(NotImplementedError), ops:
            working.call(batch[0].copied_inputs())
    return ops.used


@torch.enable_grad()
def draws_in_eval(loop: Engine, batch: Batch) -> bool:
    device = loop.model.device
    runtime: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    with loop.model.working_copy() as working, private_generator(device), working.evaluating():
        before = runtime.get_rng_state()
        with suppress(*MODEL_ERRORS):  # it would then fail to predict, and say so there
            working.call(batch[0].copied_inputs())
        return not torch.equal(before, runtime.get_rng_state())
