"""One network and one loss for all the shapes of data that a call will meet."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from ...backends.networks import Unsupported, flat_layers
from ...errors import MODEL_ERRORS
from ...reference.networks import Dropout, LastStep, Layer, Loss, Network
from ...tasks.batch import Batch
from ..flat_model import FlatModel, WorkingCopy
from ..losses import LossFn
from .eligibility import has_hooks
from .loss_tracer import LossTracer
from .model_tracer import ModelTracer, Shape, Trace
from .state import stateless

_PLACES = "weight", "bias", "hidden_weight", "hidden_bias"


def plain_inputs(batch: Batch) -> Tensor:
    return _plain(batch.inputs, torch.float32)


def _plain(tensor: object, dtype: torch.dtype) -> Tensor:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.numel():
        raise Unsupported("some data is empty or not one plain tensor")
    if tensor.dtype != dtype:
        raise Unsupported(f"some data is {tensor.dtype}, not {dtype}")
    return tensor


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

    def __init__(self, model: FlatModel, shapes: Iterable[Shape]) -> None:
        self._model, self.device = model, model.device
        self._traces: dict[tuple[Shape, bool], Trace] = {}
        self._output_shapes: dict[Shape, Shape] = {}
        shapes = list(dict.fromkeys(shapes))
        with model.working_copy() as working:
            frozen = _weights_of(working)[len(working.params) :]
            with stateless(working.module, "the forward pass"):
                traces = [self._trace(shape, True, working) for shape in shapes]
                for shape in shapes:
                    self._trace(shape, False, working)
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
        if shape not in self._output_shapes:
            trace = self._trace(shape, training=False)
            if not _same(_without(Dropout, self.network.layers), trace):
                raise Unsupported("the forward pass differs between training and evaluation")
            self._output_shapes[shape] = trace.output_shape
        return self._output_shapes[shape]

    def _trace(self, shape: Shape, training: bool, working: WorkingCopy | None = None) -> Trace:
        if trace := self._traces.get((shape, training)):
            return trace
        if trace := self._traces.get(((-1, *shape[1:]), training)):
            return replace(trace, output_shape=(shape[0], *trace.output_shape[1:]))
        if working is None:
            with self._model.working_copy() as working:
                return self._trace(shape, training, working)
        weights = _weights_of(working)
        starts = accumulate((tensor.numel() for tensor in weights), initial=0)
        places = dict(zip(map(id, weights), starts, strict=False))
        with nullcontext() if training else working.evaluating():
            trace = ModelTracer(places, shape, self.device).run(working.module)
        self._traces[shape if trace.saw_shapes else (-1, *shape[1:]), training] = trace
        return trace


def _weights_of(working: WorkingCopy) -> list[Tensor]:
    """The trainable ones, and then the frozen ones."""
    frozen = [p for p in working.module.parameters() if not p.requires_grad]
    buffers = [b for b in working.module.buffers() if b.dtype == torch.float32]
    return [*working.params.values(), *frozen, *buffers]


def recognize_loss(loss_fn: LossFn, model: RecognizedModel, examples: Sequence[Batch]) -> Loss:
    """Raises Unsupported unless `loss_fn` is one native loss on all these batches."""
    if isinstance(loss_fn, nn.Module) and any(map(has_hooks, loss_fn.modules())):
        raise Unsupported("loss_fn has a hook")
    if not all(isinstance(example.targets, Tensor) for example in examples):
        raise Unsupported("the targets are not one tensor")
    batches = [(example.inputs[0], example.targets[0]) for example in examples]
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
        _plain(targets, torch.int64 if loss.kind == "cross_entropy" else torch.float32)
    _check_by_trial(loss, loss_fn, model, max(batches, key=lambda batch: len(batch[0]) > 1))
    return loss


def _check_by_trial(
    loss: Loss, loss_fn: LossFn, model: RecognizedModel, batch: tuple[Tensor, Tensor]
) -> None:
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
