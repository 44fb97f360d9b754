"""Choosing an engine. No choice depends on a timing, so the same call gives the same numbers."""

import copy
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn

from ..backends.interface import Backend
from ..backends.networks import Unsupported
from ..errors import BackendError, check_choice
from ..sizes import format_size
from .broadcasting import warn_of_broadcasting
from .compiled_engine import CompiledEngine
from .engines import Engine, LoopEngine, VmapEngine, one_number
from .flat_model import FlatModel
from .native_engine import NativeEngine
from .randomness import private_generator
from .recognition.recognizer import recognize_loss
from .recognition.vetting import vet_model
from .tasks import LossFn, Task, blaming, check_loss_fn, distinct_batches
from .trials import Observation, check_graph, failure_of, observe, one_batch, uses_replaced_ops

# Beside what autograd saves, there are the gradients of it and the layer at work.
_ACTIVATION_FACTOR = 3

# vmap saves a loop's overhead, but streams every task's weights and activations through memory
# where a loop keeps one task's in cache. The benchmark engine_choice shows where they cross.
_LOOP_BYTES = 1_300_000


class Work(NamedTuple):
    loss_fn: LossFn
    tasks: Sequence[Task]
    batch_size: int | None
    held_out: Sequence[Task]
    runs: int
    held_out_name: str = "validation set"
    stepwise: bool = False  # whether torch takes the steps, between the engine's passes

    def distinct_batches(self) -> list[Task]:
        return distinct_batches(self.tasks, self.batch_size, self.held_out)


def choose_engine(
    name: str, original: nn.Module, model: FlatModel, backend: Backend, work: Work
) -> Engine:
    check_choice("engine", name, ("auto", "native", "vmap", "loop", "compile"))
    check_loss_fn(work.loss_fn)
    if name not in ("auto", "native"):
        return _general_engine(name, original, model, work)
    try:
        return _native_engine(original, model, backend, work)
    except Unsupported as error:
        why_not = str(error)
    engine = _general_engine("auto", original, model, work)  # bad input is reported as such
    if name == "native":
        raise BackendError(f"engine='native' cannot run: {why_not}. Use engine='auto'.")
    engine.reason = f"{engine.reason}; not native, because {why_not}"
    return engine


def _native_engine(
    original: nn.Module, model: FlatModel, backend: Backend, work: Work
) -> NativeEngine:
    vet_model(original)
    batches = work.distinct_batches()
    engine = NativeEngine(model, backend, [x for x, _ in batches])
    if work.stepwise and not engine.plan.has_passes:
        raise Unsupported(f"the {backend.name} back end has only whole loops of its own steps")
    kinds = dict.fromkeys(type(layer).__name__ for layer in engine.recognized.network.layers)
    family = {"Lstm": "an LSTM", "Euler": "an Euler state-space network"}
    found = " and ".join(family[k] for k in kinds if k in family) or "a stack of linear layers"
    with private_generator(model.device):
        try:
            engine.loss = recognize_loss(work.loss_fn, engine.recognized, batches)
            extent = (
                "torch steps between native passes"
                if work.stepwise
                else "the whole loop is one call"
            )
            how = f"{extent}, with the {engine.loss.kind} loss".replace("_", "-")
        except Unsupported as error:
            if not engine.plan.has_passes:
                raise
            how = f"torch evaluates the loss between native passes, because {error}"
            _prepare_for_any_loss(engine, original, work.loss_fn, batches)
    engine.check_labels(work.tasks, "task")
    engine.check_labels(work.held_out, work.held_out_name)
    engine.reason = f"the model is {found}; {how}"
    return engine


@torch.enable_grad()
def _prepare_for_any_loss(
    engine: NativeEngine, original: nn.Module, loss_fn: LossFn, batches: Sequence[Task]
) -> None:
    batch = one_batch(engine.model, batches[0], None)
    (outputs,) = engine.outputs(engine.model.base[None], batch.inputs)
    with blaming(0):
        outputs = outputs.detach().requires_grad_().clone()
        check_graph(one_number(loss_fn(outputs, batch.targets[0])), original)
    warn_of_broadcasting(loss_fn, outputs.detach(), batches)
    batching = copy.copy(engine)
    batching.batches_loss = True
    engine.batches_loss = failure_of(batching, engine, loss_fn, batch) is None


def _general_engine(name: str, original: nn.Module, model: FlatModel, work: Work) -> Engine:
    loop = LoopEngine(model)
    seen = observe(loop, original, work.loss_fn, work.tasks[0], work.batch_size)
    if seen.outputs is not None:
        warn_of_broadcasting(work.loss_fn, seen.outputs, work.distinct_batches())
    engine = _vmap_or_loop(name, loop, seen, work)
    engine.bytes_per_input = _ACTIVATION_FACTOR * seen.bytes_per_input
    return engine


def _vmap_or_loop(name: str, loop: Engine, seen: Observation, work: Work) -> Engine:
    preference = _why_a_loop_is_faster(loop.model, seen, work) if name == "auto" else None
    loop.reason = preference or loop.reason
    loop.replaces_ops = uses_replaced_ops(loop, seen.batch)
    wants_loop = name == "loop" or preference is not None
    if wants_loop and not loop.replaces_ops:
        return loop

    # The loop replaces the same ops as vmap would, so that dropout is the same under both.
    vmap = VmapEngine(loop.model, loop.replaces_ops)
    if (failure := failure_of(vmap, loop, work.loss_fn, seen.batch)) is None:
        if name == "compile":
            return CompiledEngine(loop.model, loop.replaces_ops)
        if name == "auto":
            vmap.reason = "vmap can trace the model and the loss, and is expected to beat a loop"
        return loop if wants_loop else vmap
    if name in ("vmap", "compile"):
        raise BackendError(f"engine={name!r} cannot run ({failure}). Use engine='auto'.")
    loop.replaces_ops = False
    if not wants_loop:
        loop.reason = f"vmap cannot trace the model or the loss ({failure})"
    return loop


def _why_a_loop_is_faster(model: FlatModel, seen: Observation, work: Work) -> str | None:
    if work.runs == 1:
        return "there is only one task"
    if any(isinstance(part, nn.RNNBase) for part in model.module.modules()):
        return "recurrent layers lose their fused kernels under vmap"
    entries = fmean(x[: work.batch_size].numel() for x, _ in work.tasks)
    size = int(model.base.nbytes + seen.bytes_per_input * entries)
    if model.device.type == "cpu" and size > _LOOP_BYTES:
        return f"with {format_size(size)} of weights and activations to a task, a loop beats vmap"
    return None
