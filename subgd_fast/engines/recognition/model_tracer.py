"""From a module's forward pass, at one shape of its inputs, to a graph of native layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...backends.networks import Unsupported
from ...models import EulerStateSpace
from ...reference.networks import Dropout, EndOfSteps, Euler, Layer, Recurrent
from ...tasks.form import filled
from ..calling import call_model
from . import arithmetic_rules, layer_rules
from .graph import NOTHING, Node, Steps, Term, applied, gathered, layers_of, summed
from .places import Places
from .value_tracer import Lookup, OtherSteps, Shape, ValueTracer


class Signature(NamedTuple):
    """One task's inputs, less their values."""

    samples: int
    fields: tuple[tuple[Shape, torch.dtype], ...]  # of a sample


@dataclass(frozen=True)
class Trace:
    """The network's input holds the features of all fields side by side. A field that has fewer
    `steps` than another is repeated. Its output holds `parts` tensors of one shape likewise."""

    layers: tuple[Layer, ...]
    steps: tuple[int, ...]
    output_shape: Shape
    parts: int | None  # None if the model returns a tensor, and not a tuple
    lookups: frozenset[Lookup]
    holds_for_any_samples: bool


def trace_model(
    module: nn.Module,
    template: Any,
    signature: Signature,
    places: Places,
    starts: dict[int, int],
    device: torch.device,
) -> Trace:
    """`template` is a form's inputs.

    A sample is first taken as one row. If a layer then runs along some axis, that is tried as the
    steps: rows are shorter so, and sequences may be of any length.
    """

    def tracer(steps: int | None) -> ModelTracer:
        return ModelTracer(places, starts, signature.samples, steps, device)

    try:
        return tracer(None).run(module, template, signature)
    except OtherSteps as proposal:
        tracers, refusals = [tracer(proposal.args[0]), tracer(1)], []
    for attempt in tracers:
        try:
            return attempt.run(module, template, signature)
        except Unsupported as error:
            refusals.append(error)
    raise refusals[tracers[1].calls > tracers[0].calls]  # of the one that came further


def _integrate(module: EulerStateSpace, inputs: Tensor) -> Tensor:
    """Presents a state-space module to the tracer as one call."""
    return torch.overrides.handle_torch_function(_integrate, (inputs,), module, inputs)


class ModelTracer(ValueTracer):
    def run(self, module: nn.Module, template: Any, signature: Signature) -> Trace:
        steps = [self._steps_of(shape, len(signature.fields)) for shape, _ in signature.fields]
        inputs = filled(template, self._fields(signature, steps))
        integrators = [part for part in module.modules() if isinstance(part, EulerStateSpace)]
        for part in integrators:
            vars(part)["forward"] = partial(_integrate, part)
        try:
            output = self.trace(call_model, module, inputs)
        finally:
            for part in integrators:
                del vars(part)["forward"]
        parts = output if type(output) is tuple and output else [output]
        layers = layers_of(self._side_by_side(parts))
        kinds = {kind for kind in (Recurrent, EndOfSteps) for x in layers if isinstance(x, kind)}
        if not layers or kinds == {EndOfSteps}:
            raise self.refuse("has no layer, or picks a step where nothing is recurrent")
        return Trace(
            layers,
            tuple(steps),
            tuple(parts[0].shape),
            len(parts) if parts is output else None,
            frozenset(self.lookups),
            not self.saw_shapes and self.samples > 1,
        )

    def _steps_of(self, shape: Shape, fields: int) -> int:
        if fields == 1 and prod(shape) % self.steps:
            raise self.refuse("has more steps than its input")
        return self.steps if fields == 1 or self.steps in accumulate(shape, mul) else 1

    def _fields(self, signature: Signature, steps: Sequence[int]) -> list[Tensor]:
        if max(steps) < self.steps:
            raise self.refuse("has more steps than its inputs")
        widths = [prod(shape) // n for (shape, _), n in zip(signature.fields, steps, strict=True)]
        joined, tensors = Node(None, (), sum(widths), Steps.EVERY), []
        for i, (shape, dtype) in enumerate(signature.fields):
            node = joined
            if len(widths) > 1:
                node = gathered(joined, sum(widths[:i]) + np.arange(widths[i]))
            node.steps = Steps.EVERY if steps[i] == self.steps else Steps.SAME
            tensors.append(self.tensor(node, self.buffer(node, dtype).view(self.samples, *shape)))
        return tensors

    def _side_by_side(self, parts: Sequence[Any]) -> Node:
        if not all(map(self.is_value, parts)) or len({part.shape for part in parts}) > 1:
            raise self.refuse("returns neither a layer's output nor a tuple of like ones")
        values = [self.contiguous(self.value(part)) for part in parts]
        (steps, width), *others = {(value.node.steps, value.node.width) for value in values}
        in_order = all(value.view.is_contiguous() for value in values)
        if others or steps is Steps.SAME or not in_order:
            raise self.refuse("does not end in a layer's output, with samples on axis 0")
        if len(values) == 1:
            return values[0].node
        features = np.arange(len(parts) * width)[None]
        return summed(
            [
                Term(value.node, np.where(features // width == i, features % width, NOTHING))
                for i, value in enumerate(values)
            ]
        )

    def _integrate(self, module: EulerStateSpace, inputs: Tensor) -> Tensor:
        module.check_inputs(inputs)
        node, frame, _ = layer_rules.sequences(self, inputs, inputs.shape[2], False)
        joined = Signature(self.samples, (((module.states + module.inputs,), torch.float32),))
        inner = ModelTracer(self.places, self.starts, self.samples, 1, self.device)
        f = inner.run(module.dynamics, 0, joined)
        plain = not f.lookups and not any(isinstance(x, Recurrent | Dropout) for x in f.layers)
        if not plain or f.parts or f.output_shape != (self.samples, module.states):
            raise self.refuse("has dynamics with dropout, an embedding or a recurrent layer")
        self.saw_shapes |= inner.saw_shapes
        settings = module.states, float(module.dt), bool(module.initial_state)
        layer = Euler(node.width, module.outputs, *settings, f.layers, module.stages)
        return self.result(applied(layer, node), frame.resized(-1, module.outputs))


ModelTracer.rules = {
    **arithmetic_rules.RULES,
    **layer_rules.RULES,
    _integrate: ModelTracer._integrate,
}
