"""One network for all the shapes of data that a call will meet."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...backends.networks import Unsupported, flat_layers
from ...reference.networks import Dropout, Layer, Network
from ...tasks.batch import Batch
from ..flat_model import FlatModel, WorkingCopy
from .graph import at_one_step, without
from .model_tracer import Signature, Trace, trace_model
from .places import Places
from .state import stateless

_PLACES = "weight", "bias", "hidden_weight", "hidden_bias"
_WHOLE_NUMBERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool


def check_plain(tensor: object, *dtypes: torch.dtype) -> None:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.numel():
        raise Unsupported("some data is empty or not one plain tensor")
    if tensor.dtype not in dtypes:
        raise Unsupported(f"some data is {tensor.dtype}, not {dtypes[0]}")


def _signature_of(fields: Sequence[Tensor]) -> Signature:
    for field in fields:
        check_plain(field, torch.float32, *_WHOLE_NUMBERS)
    return Signature(fields[0].shape[1], tuple((tuple(x.shape[2:]), x.dtype) for x in fields))


def _same(layers: Sequence[Layer], trace: Trace) -> bool:
    return trace.layers == (at_one_step(layers) if max(trace.steps) == 1 else tuple(layers))


class RecognizedModel:
    """Raises Unsupported unless the model is one network on all these batches, in both modes.

    Inputs are the fields of a batch, each [B, samples, ...].
    """

    def __init__(self, model: FlatModel, examples: Sequence[Batch]) -> None:
        self._model, self.device, self._template = model, model.device, examples[0].form.inputs
        self._traces: dict[tuple[Signature, bool], Trace] = {}
        self._checked: dict[Hashable, Trace] = {}  # by the kinds of the fields
        if not examples[0].input_fields:
            raise Unsupported("the model has no inputs")
        signatures = list(dict.fromkeys(_signature_of(x.input_fields) for x in examples))
        with model.working_copy() as working:
            self._places = Places(working)
            with stateless(working.module, "the forward pass"):
                traces = [self._trace(signature, True, working) for signature in signatures]
                for signature in signatures:
                    self._trace(signature, False, working)
        longest = max(traces, key=lambda trace: max(trace.steps))
        self.network = Network(longest.layers, len(model.base), self._places.frozen(model.base))
        self.parts = longest.parts
        if not all(_same(longest.layers, trace) for trace in traces):
            raise Unsupported("the forward pass depends on the shape of its input")
        for signature, trace in zip(signatures, traces, strict=True):
            if self._in_eval(signature).output_shape != trace.output_shape:
                raise Unsupported("the forward pass differs between training and evaluation")
        places = [
            place
            for layer in flat_layers(longest.layers)
            for place in (layer["table"] if layer["kind"] == "Affine" else map(layer.get, _PLACES))
        ]
        if not any(place is not None and 0 <= place < len(model.base) for place in places):
            raise Unsupported("the forward pass uses no trainable weights")

    def is_native_on(self, batch: Batch) -> bool:
        """Whether the network holds for these inputs, which may be unlike those of training."""
        try:
            self.trace(batch.input_fields)
        except Unsupported:
            return False
        return batch.form.inputs == self._template and len(batch) > 0

    def trace(self, inputs: Sequence[Tensor]) -> Trace:
        """The trace in eval mode. Raises Unsupported if the model is another network there."""
        kinds = tuple([(type(x), x.layout, x.dtype, x.shape[1:]) for x in inputs])
        if (trace := self._checked.get(kinds)) is None:
            trace = self._checked[kinds] = self._in_eval(_signature_of(inputs))
        return trace

    def sequences(self, inputs: Sequence[Tensor]) -> Tensor:
        """The network's input [B, samples, steps, features]. One field of floats is not copied.

        Raises IndexError, as torch would, for a row that an embedding does not have.
        """
        trace, leading = self.trace(inputs), inputs[0].shape[:2]
        parts = [
            x.resolve_neg().reshape(*leading, steps, -1).float()
            for x, steps in zip(inputs, trace.steps, strict=True)
        ]
        x = parts[0]
        if len(parts) > 1:
            x = torch.cat([part.expand(-1, -1, max(trace.steps), -1) for part in parts], dim=3)
        for columns, rows in trace.lookups:
            low, high = torch.aminmax(x[..., list(columns)])
            if not -1 < float(low) <= float(high) < rows:
                raise IndexError(f"index out of range in an embedding of {rows} rows")
        return x

    def as_returned(self, outputs: Tensor, inputs: Sequence[Tensor]) -> Any:
        """From the network's outputs [..., samples, steps, features] to the model's."""
        shape = *outputs.shape[:-3], *self.trace(inputs).output_shape
        if self.parts is None:
            return outputs.reshape(shape)
        return tuple(part.reshape(shape) for part in outputs.chunk(self.parts, dim=-1))

    def _in_eval(self, signature: Signature) -> Trace:
        trace = self._trace(signature, training=False)
        if not _same(without(Dropout, self.network.layers), trace) or trace.parts != self.parts:
            raise Unsupported("the forward pass differs between training and evaluation")
        return trace

    def _trace(
        self, signature: Signature, training: bool, working: WorkingCopy | None = None
    ) -> Trace:
        any_samples = signature._replace(samples=-1)
        if trace := self._traces.get((signature, training)):
            return trace
        if trace := self._traces.get((any_samples, training)):
            return replace(trace, output_shape=(signature.samples, *trace.output_shape[1:]))
        if working is None:
            with self._model.working_copy() as working:
                return self._trace(signature, training, working)
        weights = self._places, self._places.starts_in(working)
        with nullcontext() if training else working.evaluating():
            trace = trace_model(working.module, self._template, signature, *weights, self.device)
        self._traces[any_samples if trace.holds_for_any_samples else signature, training] = trace
        return trace
