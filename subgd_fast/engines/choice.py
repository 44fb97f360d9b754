"""Choosing an engine. No choice depends on a timing, so the same call gives the same numbers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..backends.interface import Backend
from ..backends.networks import Unsupported
from ..errors import BackendError, check_choice
from ..sizes import format_size
from ..tasks.batch import Batch
from ..tasks.task_set import TaskSet
from . import trials
from .blame import blaming_a_row
from .broadcasting import warn_of_broadcasting
from .compiled import CompiledEngine
from .engine import Engine
from .flat_model import FlatModel
from .held_buffers import warn_of_held_buffers
from .loop import LoopEngine
from .losses import LossFn, loss_of_outputs, size_of_outputs
from .native import NativeEngine
from .native_checks import check_lookups, check_outputs, check_targets
from .process_state import PROCESS_STATE
from .randomness import TrialGenerator
from .recognition.eligibility import check_eligible
from .recognition.loss_recognizer import recognize_loss
from .recognition.recognizer import RecognizedModel
from .vmap import VmapEngine

ENGINES = "auto", "native", "vmap", "loop", "compile"

# Beside what autograd saves, there are the gradients of it and the layer at work.
_ACTIVATION_FACTOR = 3

# vmap saves a loop's overhead, but streams every task's weights and activations through memory
# where a loop keeps one task's in cache. The benchmark engine_choice shows where they cross.
_LOOP_BYTES = 1_300_000


class Work:
    """What an engine will be asked to do.

    Attributes:
        runs: how many tasks could share a batch.
        stepwise: whether torch takes the steps, between the engine's passes.
        examples: one task's batch of each shape that will come.
    """

    def __init__(
        self,
        loss_fn: LossFn | None,
        tasks: TaskSet,
        runs: int,
        batch_size: int | None = None,
        held_out: TaskSet | None = None,
        stepwise: bool = True,
    ) -> None:
        self.loss_fn, self.tasks, self.held_out = loss_fn, tasks, held_out
        self.runs, self.batch_size, self.stepwise = runs, batch_size, stepwise
        self.sets, self.examples = [tasks], tasks.examples(batch_size, sampled=True)
        if held_out is not None:
            self.sets.append(held_out)
            self.examples += held_out.examples(batch_size, sampled=False)


def choose_engine(
    name: str, original: nn.Module, model: FlatModel, backend: Backend, work: Work
) -> Engine:
    check_choice("engine", name, ENGINES)
    if name not in ("auto", "native"):
        return _general_engine(name, original, model, work)
    try:
        return _with_loss(_native_engine(original, model, backend, work), original, backend, work)
    except Unsupported as error:
        why_not = str(error)
    engine = _general_engine("auto", original, model, work)  # bad input is reported as such
    if name == "native":
        raise BackendError(f"engine='native' cannot run: {why_not}. Use engine='auto'.")
    return replace(engine, reason=f"{engine.reason}; not native, because {why_not}")


def evaluation_engine(
    name: str, original: nn.Module, model: FlatModel, backend: Backend, tasks: TaskSet, runs: int
) -> Engine:
    """For a model that is evaluated and differentiated, but has no loss to train on."""
    work = Work(size_of_outputs, tasks, runs)
    if name in ("auto", "native"):
        with suppress(Unsupported):  # `choose_engine` will say why
            return _native_engine(original, model, backend, work)
    return choose_engine(name, original, model, backend, work)


def _native_engine(
    original: nn.Module, model: FlatModel, backend: Backend, work: Work
) -> NativeEngine:
    with PROCESS_STATE:  # another thread's trial may have a hook on the original
        check_eligible(original)
    if work.loss_fn is None:
        raise Unsupported("the loss is the model's own")
    recognized = RecognizedModel(model, work.examples)
    reason, plan = "the model is made of native layers", backend.network(recognized.network)
    engine = NativeEngine(model, work.loss_fn, reason, recognized=recognized, plan=plan)
    for tasks in work.sets:
        check_lookups(engine, tasks, work.examples[0])
    return engine


def _with_loss(engine: NativeEngine, original: nn.Module, backend: Backend, work: Work) -> Engine:
    if work.stepwise and not engine.plan.has_passes:
        raise Unsupported(f"the {backend.name} back end has only whole loops of its own steps")
    assert work.loss_fn is not None
    try:
        if work.loss_fn is size_of_outputs:
            raise Unsupported("there is none")
        if any(tasks.datasets for tasks in work.sets):
            raise Unsupported("some tasks are Datasets")
        with TrialGenerator(engine.model.device):
            loss = recognize_loss(work.loss_fn, engine.recognized, work.examples)
        engine.plan.check_loss(loss)
        for tasks in work.sets:
            check_targets(loss, engine.network.layers[-1].outputs, tasks)
        check_outputs(with_loss := replace(engine, loss=loss), work.examples[0])
        engine = with_loss
        steps = "torch steps between native passes"
        how = f"{steps if work.stepwise else 'the whole loop is one call'}, with the "
        how += f"{loss.kind.replace('_', '-')} loss"
    except Unsupported as error:
        if not engine.plan.has_passes:
            raise
        how = f"torch evaluates the loss between native passes, because {error}"
        engine = _with_any_loss(engine, original, work.loss_fn, work)
    if work.loss_fn is not size_of_outputs:
        warn_of_held_buffers(engine.model, ())
    kinds = dict.fromkeys(type(layer).__name__ for layer in engine.network.layers)
    family = {"Lstm": "an LSTM", "Gru": "a GRU", "Euler": "an Euler state-space network"}
    is_stack = engine.network.is_chain and set(kinds) <= {"Linear", "Activation", "Dropout"}
    found = " and ".join(family[k] for k in kinds if k in family)
    found = found or ("a stack of linear layers" if is_stack else "a graph of native layers")
    return replace(engine, reason=f"the model is {found}; {how}")


@torch.enable_grad()
def _with_any_loss(
    engine: NativeEngine, original: nn.Module, loss_fn: LossFn, work: Work
) -> NativeEngine:
    def on(batch: Batch) -> trials.Observation:
        (outputs,) = engine.outputs(engine.model.base[None], batch)
        with TrialGenerator(device) as generator:
            leaves = tree_map(lambda part: part.detach().requires_grad_().clone(), outputs)
            loss = loss_of_outputs(loss_fn, leaves, batch[0])
            loss = trials.without_graph(loss, original)
            return trials.Observation(batch, outputs, loss, draws=generator.has_drawn)

    tasks, device = work.tasks, engine.model.device
    with blaming_a_row(engine, tasks, 0, work.batch_size):
        first = on(work.examples[0].to(device, copy=True))
    size = first.batch.fields[0].shape[1]
    seen = trials.telling(first, lambda t, rows: on(tasks.piece(t, rows, device)), tasks, size)
    engine = replace(engine, draws=seen.draws)
    if isinstance(first.outputs, Tensor):
        warn_of_broadcasting(loss_fn, first.outputs, work.examples)
    batching = replace(engine, batches_loss=True)
    return engine if _failure(batching, engine, seen.batch, work.examples) else batching


def _general_engine(name: str, original: nn.Module, model: FlatModel, work: Work) -> Engine:
    loop = LoopEngine(model, work.loss_fn)
    seen = trials.observe(loop, original, work.tasks, work.batch_size)
    if seen.outputs is not None and work.loss_fn is not None:
        warn_of_broadcasting(work.loss_fn, seen.outputs, work.examples)
    if work.loss_fn is not size_of_outputs:
        warn_of_held_buffers(model, seen.written)
    preference = _why_a_loop_is_faster(model, seen, work) if name == "auto" else None
    draws, with_graph = trials.habits_in_eval(loop, seen.batch)
    replaces_ops, still_draws = trials.uses_replaced_ops(loop, seen.batch)
    # The loop replaces the same ops as vmap would, so that dropout is the same under both.
    loop = LoopEngine(
        model,
        work.loss_fn,
        preference or loop.reason,
        replaces_ops=replaces_ops,
        draws=still_draws,
        draws_in_eval=draws,
        predicts_with_graph=with_graph,
        bytes_per_input=_ACTIVATION_FACTOR * seen.bytes_per_input,
    )
    wants_loop = name == "loop" or preference is not None
    if wants_loop and not loop.replaces_ops:
        return loop

    vmap = VmapEngine(**vars(loop))
    if (failure := _failure(vmap, loop, seen.batch, work.examples)) is None:
        if name == "compile":
            return CompiledEngine(**vars(loop))
        reason = "vmap can trace the model and the loss, and is expected to beat a loop"
        return loop if wants_loop else replace(vmap, reason=reason) if name == "auto" else vmap
    if name in ("vmap", "compile"):
        raise BackendError(f"engine={name!r} cannot run ({failure}). Use engine='auto'.")
    reason = loop.reason if wants_loop else f"vmap cannot trace the model or the loss ({failure})"
    return replace(loop, replaces_ops=False, draws=seen.draws, reason=reason)


def _failure(vmap: Engine, loop: Engine, first: Batch, examples: Sequence[Batch]) -> str | None:
    """Why `vmap` does not give what `loop` gives, or None if it does.

    The loss is called in one way with weights and in another without, so both are tried.
    """
    others = [b for b in examples if (b.weights is None) != (first.weights is None)][:1]
    batches = first, *(batch.to(vmap.model.device) for batch in others)
    return next(filter(None, (trials.failure_of(vmap, loop, batch) for batch in batches)), None)


def _why_a_loop_is_faster(model: FlatModel, seen: trials.Observation, work: Work) -> str | None:
    if work.runs == 1:
        return "there is only one task"
    if any(isinstance(part, nn.RNNBase) for part in model.module.modules()):
        return "recurrent layers lose their fused kernels under vmap"
    tasks, count = work.tasks, work.tasks.form.input_count
    entries = {
        kind: sum(x[: work.batch_size].numel() for x in tasks.tasks[kind][:count])
        for kind in tasks.one_of_each
    }
    size = int(model.base.nbytes + seen.bytes_per_input * fmean(entries[k] for k in tasks.kinds))
    if model.device.type == "cpu" and size > _LOOP_BYTES:
        return f"with {format_size(size)} of weights and activations to a task, a loop beats vmap"
    return None
