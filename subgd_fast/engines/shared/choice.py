"""Whether the shared-base engine suits a model, and how much of it gives the right results."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...backends.networks import Unsupported
from ...checkpoints.peft_model import has_adapters
from ...errors import MODEL_ERRORS, BackendError, check_choice
from ...subspace.bases import Basis, coordinates_in, subspace_in
from ...tasks.batch import Batch
from ...tasks.task_set import TaskSet
from .. import trials
from ..broadcasting import warn_of_broadcasting
from ..choice import ENGINES, Work
from ..engine import Engine, agree, bytes_in
from ..flat_model import FlatModel
from ..held_buffers import buffers_written, warn_of_held_buffers
from ..losses import size_of_outputs
from ..randomness import TrialGenerator
from ..shares import labels_of, terms_of
from .engine import SharedEngine
from .padding import length_of, padded_texts, with_other_padding
from .prefix import Prefix, PrefixCache, PrefixFinder
from .wide import Scratch

# Beside what autograd saves, there is the layer at work. The frozen weights have no gradients.
_ACTIVATION_FACTOR = 2
# On the CPU a longer pass makes the products no faster, and only leaves the caches.
_CPU_PASS_BYTES = 1 << 29
# A plain model is worth sharing if it is large, and so little of it is trained.
_LEAST_BYTES, _MOST_TRAINED = 8_000_000, 0.1
_PADDING_TOLERANCE, _SAME_BITS = 1e-4, 1e-6
_TRIAL_ROWS = 32
_MOST_CACHED = 1 << 32  # bytes, which are reserved at once


class _Trial(NamedTuple):
    """The results of the last task of a pass."""

    loss: Tensor
    grad: Tensor
    outputs: Any
    written: Sequence[str] = ()  # the buffers that it changed


def choose_for_coefficients(
    name: str,
    original: nn.Module,
    model: FlatModel,
    basis: Basis,
    moving: slice,
    work: Work,
    memory: str | int | None,
    other: Callable[[str], Engine],
) -> Engine:
    """The shared engine if it suits, and otherwise what `other` chooses among the rest."""
    check_choice("engine", name, (*ENGINES, "shared"))
    if name != "shared" and not (name == "auto" and _suits(model, basis)):
        return other(name)
    try:
        return _shared_engine(original, model, basis, moving, work, memory)
    except Unsupported as error:
        why_not = str(error)
    engine = other("auto")  # bad input is reported as such
    if name == "shared":
        raise BackendError(f"engine='shared' cannot run: {why_not}. Use engine='auto'.")
    return replace(engine, reason=f"{engine.reason}; the base is not shared, because {why_not}")


def _suits(model: FlatModel, basis: Basis) -> bool:
    """Whether engine="auto" should try it."""
    if subspace := subspace_in(basis):
        return subspace.form == "factored"
    mostly_frozen = 4 * model.layout.size <= _MOST_TRAINED * model.nbytes
    return has_adapters(model.module) or (mostly_frozen and model.nbytes >= _LEAST_BYTES)


def _shared_engine(
    original: nn.Module,
    model: FlatModel,
    basis: Basis,
    moving: slice,
    work: Work,
    memory: str | int | None,
) -> SharedEngine:
    """Raises Unsupported if it cannot run, for whatever cause. Another engine reports bad input."""
    if (subspace := subspace_in(basis)) and subspace.form != "factored":
        raise Unsupported("the subspace is dense")
    for part in model.module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise Unsupported("a layer is scripted")
        if type(part).train is not nn.Module.train and list(part.parameters(recurse=False)):
            raise Unsupported("a layer has a train() of its own, which may rewrite its weights")
    room = max(bytes_in(memory) - model.nbytes * (memory is not None), 0)
    if memory is None and model.device.type == "cuda":
        room = torch.cuda.get_device_properties(model.device).total_memory // 4
    most = min(room // 2, _CPU_PASS_BYTES) if model.device.type == "cpu" else room // 2
    engine = SharedEngine(
        model, work.loss_fn, basis=basis, moving=moving, room=room, pass_bytes=most
    )
    with _failing_as_unsupported(), torch.enable_grad(), trials.left_unchanged(original):
        engine = _tried(engine, original, work)
    return engine if work.loss_fn is size_of_outputs else replace(engine, scratch=Scratch())


def with_padding(engine: SharedEngine, tasks: TaskSet) -> TaskSet:
    """With texts of similar lengths padded alike, if that leaves the loss and its gradient.

    Not under dropout, since a task's masks would then depend on the other tasks' lengths.
    """
    usable = engine.together and not engine.draws
    if not (found := usable and padded_texts(tasks, engine.model.module)):
        return tasks
    (padded, task), plain, theta = found, replace(engine, cache=None), _near_origin(engine)[:1]
    longer, own = (some.piece(task, slice(2), theta.device) for some in (padded, tasks))
    with suppress(Unsupported), _failing_as_unsupported(), torch.enable_grad():
        ours, true = _run(plain, theta, longer), _run(plain, theta, own)
        tolerance = _tolerance(engine, _PADDING_TOLERANCE)
        # In 16 bits that tolerance hides much. What the padding holds must not show in any bit.
        other = _run(plain, theta, with_other_padding(longer, length_of(own)))
        same = agree(ours.loss, true.loss, tolerance) and agree(ours.grad, true.grad, tolerance)
        if same and agree(other.grad, ours.grad, _SAME_BITS):
            return padded
    return tasks


def _tried(engine: SharedEngine, original: nn.Module, work: Work) -> SharedEngine:
    """Two samples under different weights must give together what the second gives alone."""
    theta, pair = _near_origin(engine), _two_samples(work.tasks, engine.model.device)
    engine, alone = _observed(engine, original, theta[1:], pair[1:])
    if engine.loss_fn is not size_of_outputs:
        warn_of_held_buffers(engine.model, alone.written)
    if isinstance(alone.outputs, Tensor) and engine.loss_fn is not None:
        warn_of_broadcasting(engine.loss_fn, alone.outputs.detach(), work.examples)

    reason = "the tasks share one copy of the frozen weights"
    failure_together = functools.cache(lambda: _failure(engine, theta, pair, alone))
    if engine.loss_fn is not size_of_outputs and (prefix := _prefix(engine, theta[:1], pair[:1])):
        cache = PrefixCache(prefix, min(engine.room // 4, _MOST_CACHED), theta.device)
        reason_with_cache = f"{reason}, and what lies below the first adapted layer is cached"
        cached = replace(engine, cache=cache, reason=reason_with_cache)
        # The cache takes each sample of the trial alone, so it would hide a prefix that mixes them.
        if not _failure(cached, theta, pair, alone) and not failure_together():
            return cached
    why_not: str | None = "no two would be in one pass"
    if work.runs > 1 and any(engine.working_bytes(batch)[1] > 1 for batch in work.examples):
        why_not = failure_together()
    if why_not:
        return replace(engine, together=False, reason=f"{reason}, and take turns: {why_not}")
    return replace(engine, reason=reason)


def _observed(
    engine: SharedEngine, original: nn.Module, theta: Tensor, one: Batch
) -> tuple[SharedEngine, _Trial]:
    """The engine with what a pass of one sample shows, and that pass's results."""
    watching = nullcontext() if engine.draws else TrialGenerator(theta.device)
    with watching as generator, engine.running(theta.requires_grad_(), one) as run:
        module = run.working.module
        with trials.saved_tensors(module) as saved, buffers_written(module) as written:
            outputs = engine.forward(run, run.samples)
            loss = engine.losses_of(run, outputs)
        trials.check_trainable(trials.without_graph(loss, original))
        needs_seeding = generator is not None and generator.has_drawn
        if not needs_seeding:
            alone = _Trial(loss.detach(), engine.backward(run, loss), outputs, written)
    if needs_seeding:
        return _observed(replace(engine, draws=True), original, theta, one)
    bytes_per_input = _ACTIVATION_FACTOR * sum(saved.values()) / one.input_entries
    return replace(engine, bytes_per_input=bytes_per_input), alone


def _prefix(engine: SharedEngine, theta: Tensor, one: Batch) -> Prefix:
    with engine.running(theta.requires_grad_(), one) as run:
        finder = PrefixFinder(run.working.module, theta.device)
        with finder.watching(run.during):
            return finder.found(engine.losses_of(run))
    return {}  # `watching` left the block early


def _failure(engine: SharedEngine, theta: Tensor, pair: Batch, alone: _Trial) -> str | None:
    """The first task has weights of NaN, which shows in any precision if it reaches the second."""
    diverged = torch.stack([theta[0] * torch.nan, theta[1]])
    try:
        with _failing_as_unsupported():
            # A hook within the prefix may leave state behind, which must not be the whole pair's.
            with engine.running(theta[1:], pair[1:]) as run:
                engine.replay_prefix(run, run.samples)
            try:
                ours = _run(engine, diverged, pair)
            except MODEL_ERRORS:  # the model or the loss refuses NaN
                ours = _run(engine, theta, pair)
    except Unsupported as error:
        return str(error)
    pairs = [(ours.loss, alone.loss), (ours.grad, alone.grad)]
    outputs = [[x for x in tree_leaves(t.outputs) if isinstance(x, Tensor)] for t in (ours, alone)]
    if [x.shape for x in outputs[0]] != [x.shape for x in outputs[1]]:
        return "the outputs' samples do not lie on axis 0"
    if engine.cache is None:  # which leaves zeros in outputs that the loss does not read
        pairs += [(x[None].float(), y[None].float()) for x, y in zip(*outputs, strict=True)]
    same = all(agree(x, y, _tolerance(engine, 1e-3)) for x, y in pairs)
    return None if same else "in one batch they would affect each other"


def _run(engine: SharedEngine, theta: Tensor, batch: Batch) -> _Trial:
    with engine.running(theta.detach().requires_grad_(), batch) as run:
        outputs = engine.forward(run, run.samples)
        losses, last = engine.losses_of(run, outputs), engine.divided_outputs(run, outputs)[-1]
        return _Trial(losses[-1:].detach(), engine.backward(run, losses)[-1:], last)


def _two_samples(tasks: TaskSet, device: torch.device) -> Batch:
    """As two tasks: a sample of the first task, and one of the last like it that has labels."""
    kinds = {task: tasks.sample_kind(task) for task in tasks.one_of_each}
    last = max(t for t, kind in enumerate(tasks.kinds) if kinds[kind] == kinds[0])
    rows = Batch(tasks.form, tasks.read(last, slice(_TRIAL_ROWS))).with_weights(None)
    row = len(rows) - 1
    if isinstance(labels := labels_of(rows), Tensor) and labels.dtype == torch.int64:
        row -= int(terms_of(rows, 0).flip(0).argmax())
    parts = tasks.read(0, slice(1)), rows[row : row + 1].fields
    fields = tuple(torch.stack(pair).to(device) for pair in zip(*parts, strict=False))
    return Batch(tasks.form, fields, torch.arange(2, device=device))


def _near_origin(engine: SharedEngine) -> Tensor:
    """Two rows of coefficients that move each weight a little. LoRA's zeros would hide anything."""
    generator, head = torch.Generator().manual_seed(0), coordinates_in(engine.basis)
    theta = 0.02 * torch.randn(2, engine.basis.rank, generator=generator, device="cpu")
    if subspace := subspace_in(engine.basis):
        theta[:, head.rank if head else 0 :] *= 0.1 * (subspace.size / subspace.rank) ** 0.5
    return theta.to(engine.origin)


def _tolerance(engine: SharedEngine, in_float32: float) -> float:
    halves = any(p.itemsize < 4 for p in engine.model.module.parameters())
    return 0.1 if halves or torch.is_autocast_enabled(engine.model.device.type) else in_float32


@contextmanager
def _failing_as_unsupported() -> Iterator[None]:
    try:
        yield
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except (*MODEL_ERRORS, AttributeError, KeyError, AssertionError) as error:
        raise Unsupported(trials.first_sentence(error)) from error
