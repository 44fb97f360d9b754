"""One network and one loss for all the shapes of data that a call will meet."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from ...backends.networks import Unsupported, flat_layers
from ...reference.networks import Dropout, LastStep, Layer, Loss, Network
from ..flat_model import FlatModel, WorkingCopy
from ..tasks import MODEL_ERRORS, LossFn, Task
from .loss_tracer import LossTracer
from .model_tracer import ModelTracer, Shape, Trace
from .state import stateless
from .vetting import has_hooks

_PLACES = "weight", "bias", "hidden_weight", "hidden_bias"
_TRACING = threading.RLock()  # it alters the module, and threads may predict with one result


def check_plain(tensor: Tensor, dtype: torch.dtype) -> None:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.numel():
        raise Unsupported("some data is empty or not a plain tensor")
    if tensor.dtype != dtype:
        raise Unsupported(f"some data is {tensor.dtype}, not {dtype}")


def _without(kind: type[Layer], layers: Iterable[Layer]) -> list[Layer]:
    return [layer for layer in layers if not isinstance(layer, kind)]


def _same(layers: Sequence[Layer], trace: Trace) -> bool:
    if trace.steps == 1:  # then the last step is every step
        layers = [
            replace(layer, every_step=True) if isinstance(layer, Dropout) else layer
            for layer in _without(LastStep, layers)
        ]
    return tuple(layers) == trace.layers


class RecognizedModel:
    """Raises Unsupported unless the model is one network at all these shapes, in both modes."""

    def __init__(self, model: FlatModel, working: WorkingCopy, shapes: Iterable[Shape]) -> None:
        self._working, self.device = working, model.device
        module = working.module
        frozen: list[Tensor] = [p for p in module.parameters() if not p.requires_grad]
        frozen += [b for b in module.buffers() if b.dtype == torch.float32]
        self._weights = [*working.params.values(), *frozen]
        self._traces: dict[tuple[Shape, bool], Trace] = {}

        shapes = list(dict.fromkeys(shapes))
        with stateless(module, "the forward pass"):
            traces = [self._trace(shape, training=True) for shape in shapes]
            for shape in shapes:
                self._trace(shape, training=False)
        layers = max(traces, key=lambda trace: trace.steps).layers
        values = torch.cat([model.base[:0], *(t.detach().flatten() for t in frozen)])
        self.network = Network(layers, len(model.base), values)
        if not all(_same(layers, trace) for trace in traces):
            raise Unsupported("the forward pass depends on the shape of its input")
        for shape, trace in zip(shapes, traces, strict=True):
            if self.output_shape(shape) != trace.output_shape:
                raise Unsupported("the forward pass differs between training and evaluation")
        places = [layer.get(name) for layer in flat_layers(layers) for name in _PLACES]
        if not any(place is not None and place < len(model.base) for place in places):
            raise Unsupported("the forward pass uses no trainable weights")

    @property
    def saw_shapes(self) -> bool:
        return any(trace.saw_shapes for trace in self._traces.values())

    def output_shape(self, shape: Shape) -> Shape:
        """In eval mode. Raises Unsupported if the model is another network there."""
        trace = self._trace(shape, training=False)
        if not _same(_without(Dropout, self.network.layers), trace):
            raise Unsupported("the forward pass differs between training and evaluation")
        return trace.output_shape

    def _trace(self, shape: Shape, training: bool) -> Trace:
        if trace := self._traces.get((shape, training)):
            return trace
        if trace := self._traces.get(((-1, *shape[1:]), training)):
            return replace(trace, output_shape=(shape[0], *trace.output_shape[1:]))
        starts = accumulate((tensor.numel() for tensor in self._weights), initial=0)
        places = dict(zip(map(id, self._weights), starts, strict=False))
        with _TRACING, nullcontext() if training else self._working.evaluating():
            trace = ModelTracer(places, shape, self.device).run(self._working.module)
        self._traces[shape if trace.saw_shapes else (-1, *shape[1:]), training] = trace
        return trace


def recognize_loss(loss_fn: LossFn, model: RecognizedModel, batches: Sequence[Task]) -> Loss:
    """Raises Unsupported unless `loss_fn` is one native loss on all these batches."""
    if isinstance(loss_fn, nn.Module) and any(map(has_hooks, loss_fn.modules())):
        raise Unsupported("loss_fn has a hook")
    losses, seen = set(), set()
    with stateless(loss_fn, "loss_fn"):
        for inputs, targets in batches:
            kind = inputs.shape[1:], targets.shape[1:], targets.dtype
            if kind in seen or (len(inputs), kind) in seen:
                continue
            shape, tracer = model.output_shape(tuple(inputs.shape)), LossTracer(model.device)
            losses.add(tracer.run(loss_fn, shape, targets))
            if tracer.classes not in (None, model.network.layers[-1].outputs):
                raise Unsupported("loss_fn takes other values than the features as its classes")
            seen.add((len(inputs), kind) if tracer.saw_shapes or model.saw_shapes else kind)
    if len(losses) > 1:
        raise Unsupported("loss_fn depends on the shape of its input")
    loss = losses.pop()
    for _, targets in batches:
        check_plain(targets, torch.int64 if loss.kind == "cross_entropy" else torch.float32)
    _check_by_trial(loss, loss_fn, model, max(batches, key=lambda batch: len(batch[0]) > 1))
    return loss


def _check_by_trial(loss: Loss, loss_fn: LossFn, model: RecognizedModel, batch: Task) -> None:
    """Some versions of torch hide an argument, such as l1_loss's weight, from a tracer."""
    shape, classes = model.output_shape(tuple(batch[0].shape)), model.network.layers[-1].outputs
    generator = torch.Generator().manual_seed(0)
    outputs = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    targets = torch.randint(classes, batch[1].shape, generator=generator, device="cpu")
    outputs, targets = outputs.to(model.device), targets.to(model.device, batch[1].dtype)
    ours = loss(outputs.view(-1, 1, classes), targets.view(outputs.numel() // classes, 1, -1))
    try:
        same = torch.allclose(loss_fn(outputs, targets), ours, rtol=1e-5, atol=0, equal_nan=True)
    except MODEL_ERRORS:
        same = False
    if not same:
        raise Unsupported("loss_fn gives other values than it traces to")
