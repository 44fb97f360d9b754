"""One native loss for all the shapes of data that a call will meet."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...backends.networks import Unsupported
from ...errors import MODEL_ERRORS
from ...reference.losses import Loss
from ...tasks.batch import Batch
from ...tasks.weights import along
from ..losses import LossFn, loss_of_outputs
from .eligibility import has_hooks
from .loss_tracer import LossTracer
from .recognizer import RecognizedModel, check_plain
from .state import stateless


def recognize_loss(loss_fn: LossFn, model: RecognizedModel, examples: Sequence[Batch]) -> Loss:
    """Raises Unsupported unless `loss_fn` is one native loss on all these batches."""
    if isinstance(loss_fn, nn.Module) and any(map(has_hooks, loss_fn.modules())):
        raise Unsupported("loss_fn has a hook")
    if not all(isinstance(example.targets, Tensor) for example in examples):
        raise Unsupported("the targets are not one tensor")
    losses, seen, width = set(), set(), model.network.layers[-1].outputs
    with stateless(loss_fn, "loss_fn"):
        for example in examples:
            trace, targets = model.trace(example.input_fields), example.targets[0]
            kind = trace.output_shape[1:], targets.shape[1:], targets.dtype
            if kind in seen or (len(targets), kind) in seen:
                continue
            tracer = LossTracer(model.device)
            losses.add(tracer.run(loss_fn, trace, width, targets))
            is_general = trace.holds_for_any_samples and not tracer.saw_shapes
            seen.add(kind if is_general else (len(targets), kind))
    if len(losses) > 1:
        raise Unsupported("loss_fn depends on the shape of its input")
    loss = losses.pop()
    for example in examples:
        check_plain(example.targets, torch.int64 if loss.takes_labels else torch.float32)

    by_weights = {}  # an example for each number of axes that the weights have
    for example in sorted(examples, key=lambda example: example.targets.shape[1] > 1):
        by_weights[None if example.weights is None else example.weights.ndim] = example
    loss = replace(loss, weighted=set(by_weights) != {None})
    for example in by_weights.values():
        _check_by_trial(loss, loss_fn, model, example)
    return loss


def native_targets(loss: Loss, batch: Batch, steps: int) -> Tensor:
    """[B, samples, steps, features], as the loss takes them."""
    targets: Tensor = batch.targets.resolve_neg()
    shape = *targets.shape[:2], steps, -1
    if not loss.weighted:
        return targets.reshape(shape)
    w = batch.weights
    factors = targets.new_ones(()) if w is None else along(w * w[0].numel(), targets)
    return torch.cat([x.float().expand_as(targets).reshape(shape) for x in (targets, factors)], 3)


def _check_by_trial(loss: Loss, loss_fn: LossFn, model: RecognizedModel, batch: Batch) -> None:
    """Some versions of torch hide an argument, such as l1_loss's weight, from a tracer. And with
    weights, loss_fn gets one entry at a time."""
    generator, trace = torch.Generator().manual_seed(0), model.trace(batch.input_fields)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    device, samples = model.device, batch.targets.shape[1]
    _, steps, width = shape = model.network.output_shape(samples, max(trace.steps))
    outputs, targets = draw(*shape), draw(*batch.targets.shape)
    if loss.kind not in ("binary", "poisson_rate", "gaussian"):
        outputs = 6 * outputs - 3
    weights = None if batch.weights is None else draw(*batch.weights.shape)
    targets = (width * targets).long() if loss.kind == "cross_entropy" else targets
    trial = batch.with_targets(targets).with_weights(weights)
    ours = loss(outputs, native_targets(loss, trial, steps)[0])
    try:
        theirs = loss_of_outputs(loss_fn, model.as_returned(outputs, batch.input_fields), trial[0])
        same = torch.allclose(theirs, ours, rtol=1e-5, atol=0, equal_nan=True)
    except MODEL_ERRORS:
        same = False
    if not same:
        raise Unsupported("loss_fn gives other values than it traces to")
