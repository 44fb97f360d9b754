"""From a module's forward pass, at one shape of input, to a chain of native layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...models import EulerStateSpace
from ...reference.networks import Activation, Dropout, Euler, LastStep, Layer, Linear, Lstm
from .tracer import Function, Tracer, geometry, spellings

Shape = tuple[int, ...]
_ZEROS = "zeros"


@dataclass(frozen=True)
class Trace:
    layers: tuple[Layer, ...]
    steps: int  # of the input, as [samples, steps, features]
    output_shape: Shape
    saw_shapes: bool


class ModelTracer(Tracer):
    """Only the latest layer's output may be used, in any view that is all of it or its last step.

    That output is `_values` [samples, steps, features]. A view's meaning is the very tensor.
    """

    label = "the forward pass"

    def __init__(self, places: dict[int, int], shape: Shape, device: torch.device) -> None:
        """`places` maps the id of each tensor of weights to its start."""
        super().__init__(device)
        self._places, self._layers = places, list[Layer]()
        self._values = self.placeholder(shape[0], 1, torch.Size(shape[1:]).numel())
        self._inputs = self.mean(self._values.view(shape), self._values)
        self._steps: int | None = None  # until a layer with weights says what the features are

    def run(self, module: nn.Module) -> Trace:
        integrators = [part for part in module.modules() if isinstance(part, EulerStateSpace)]
        for part in integrators:
            vars(part)["forward"] = partial(_integrate, part)
        try:
            output = self.trace(module, self._inputs)
        finally:
            for part in integrators:
                del vars(part)["forward"]
        if self._steps is None or self._take(output):
            raise self.refuse("does not end in a layer's output, with samples on axis 0")
        return Trace(tuple(self._layers), self._steps, tuple(output.shape), self.saw_shapes)

    def _take(self, view: Any) -> bool:
        """Makes `view` the next layer's input. Returns whether it runs step by step."""
        if self.meaning_of(view) is not self._values:
            raise self.refuse("is not one chain of layers")
        if geometry(view) == geometry(self._values):
            return False
        if geometry(view) == geometry(self._values.transpose(0, 1)):
            return True
        recurrent = [i for i, layer in enumerate(self._layers) if isinstance(layer, Lstm | Euler)]
        if not recurrent or geometry(view) != geometry(self._values[:, -1]):
            raise self.refuse("picks or reorders values in a way that is not native")
        # The layers in between need not work on steps that are dropped.
        width = self._layers[recurrent[-1]].outputs
        self._layers.insert(recurrent[-1] + 1, LastStep(width, width))
        self._values = self._values[:, -1:]
        return False

    def _take_features(self, view: Any, features: int) -> bool:
        if self._steps is None and self.meaning_of(view) is self._values:
            if not features or self._values.shape[2] % features:
                raise self.refuse("mixes samples")
            whole = self._values.view(len(self._values), -1, features)
            self._values, self._steps = whole, whole.shape[1]
            self.mean(view, whole)
            self._layers = [replace(old, inputs=features, outputs=features) for old in self._layers]
        by_step = self._take(view)
        if not view.ndim or not view.shape[-1] == features == self._values.shape[2]:
            raise self.refuse("gives a layer other features than the one before it made")
        return by_step

    def _add(self, layer: Layer, shape: Sequence[int], by_step: bool) -> Tensor:
        self._layers.append(layer)
        self._values = self.placeholder(*self._values.shape[:2], layer.outputs)
        arranged = self._values.transpose(0, 1) if by_step else self._values
        return self.mean(arranged.view(tuple(shape)), self._values)

    def _place(self, weights: Any, *shape: int) -> int:
        if id(weights) not in self._places or weights.shape != shape or not all(shape):
            raise self.refuse("uses weights that are computed, or are not the model's own")
        return self._places[id(weights)]

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs, inputs = weight.shape
        place = self._place(weight, outputs, inputs)
        layer = Linear(inputs, outputs, place, None if bias is None else self._place(bias, outputs))
        return self._add(layer, (*input.shape[:-1], outputs), self._take_features(input, inputs))

    def _activation(self, input: Tensor, inplace: bool = False, *, name: str) -> Tensor:
        by_step, width = self._take(input), self._values.shape[2]
        return self._add(Activation(width, width, name), input.shape, by_step)

    def _gelu(self, input: Tensor, approximate: str = "none") -> Tensor:
        return self._activation(input, name={"none": "gelu", "tanh": "gelu_tanh"}[approximate])

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or p == 0:
            return input
        if self._take(input) or not 0 < p <= 1:
            raise self.refuse("has dropout on values whose samples are not on axis 0")
        kinds, width = [type(layer) for layer in self._layers], self._values.shape[2]
        layer = Dropout(width, width, float(p), kinds.count(Dropout) + 1, LastStep not in kinds)
        return self._add(layer, input.shape, False)

    def _take_sequences(self, view: Tensor, features: int, by_step: bool) -> None:
        self._take_features(view, features)
        expected = self._values.transpose(0, 1) if by_step else self._values
        has_ended = any(isinstance(layer, LastStep) for layer in self._layers)
        if has_ended or view.shape != expected.shape or geometry(view) != geometry(expected):
            raise self.refuse("runs a recurrent layer along another axis than each sample's steps")

    def _lstm(
        self,
        input: Tensor,
        start: tuple[Tensor, Tensor],
        weights: list[Tensor],
        has_biases: bool,
        depth: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        each = 4 if has_biases else 2
        if bidirectional or len(weights) != each * depth or (dropout and training and depth > 1):
            raise self.refuse("has an LSTM that is bidirectional, projected or has inner dropout")
        inputs, width = weights[0].shape[1], weights[1].shape[1]
        self._take_sequences(input, inputs, not batch_first)
        samples, steps, _ = self._values.shape
        if any(
            self.meaning_of(s) is not _ZEROS or s.shape != (depth, samples, width) for s in start
        ):
            raise self.refuse("starts an LSTM from another state than zeros")
        for first in range(0, len(weights), each):
            W, U, *biases = weights[first : first + each]
            b_W, b_U = [self._place(bias, 4 * width) for bias in biases] or (None, None)
            matrices = self._place(W, 4 * width, inputs), self._place(U, 4 * width, width)
            self._layers.append(Lstm(inputs, width, *matrices, b_W, b_U))
            inputs = width
        # As in torch, the last state of the top layer is the last step of the output.
        all_layers = self.placeholder(depth, samples, steps, width)
        self._values = all_layers[-1]
        output = self._values[:] if batch_first else self._values.transpose(0, 1)
        h, c = all_layers[:, :, -1], self.placeholder(depth, samples, width)
        return self.mean(output, self._values), self.mean(h, self._values), c

    def _integrate(self, module: EulerStateSpace, inputs: Tensor) -> Tensor:
        module.check_inputs(inputs)
        self._take_sequences(inputs, inputs.shape[2], False)
        samples, steps, features = inputs.shape
        joined = samples, module.states + module.inputs
        f = ModelTracer(self._places, joined, self.device).run(module.dynamics)
        plain = all(isinstance(layer, Linear | Activation) for layer in f.layers)
        if not plain or f.steps != 1 or f.output_shape != (samples, module.states):
            raise self.refuse("has dynamics that are not a plain stack of layers")
        self.saw_shapes |= f.saw_shapes
        settings = module.states, float(module.dt), bool(module.initial_state), f.layers
        layer = Euler(features, module.outputs, *settings)
        return self._add(layer, (samples, steps, module.outputs), False)

    def _zeros(self, *args: Any, make: Function, **kwargs: Any) -> Tensor:
        zeros = make(*args, **kwargs)
        return self.mean(zeros, _ZEROS if zeros.dtype == torch.float32 else None)

    def _keep_zeros(self, zeros: Tensor, *_: Any) -> Tensor:
        if self.meaning_of(zeros) is not _ZEROS:
            raise self.refuse("changes which values get gradients")
        return zeros


def _integrate(module: EulerStateSpace, inputs: Tensor) -> Tensor:
    """Presents an Euler module to the tracer as one call."""
    return torch.overrides.handle_torch_function(_integrate, (inputs,), module, inputs)


ModelTracer.rules = {
    functional.linear: ModelTracer._linear,
    functional.gelu: ModelTracer._gelu,
    functional.dropout: ModelTracer._dropout,
    torch.lstm: ModelTracer._lstm,
    _integrate: ModelTracer._integrate,
    **{
        function: partial(ModelTracer._activation, name=name)
        for name in ("relu", "tanh", "sigmoid", "silu")
        for function in spellings(name, f"{name}_")
    },
    **{
        make: partial(ModelTracer._zeros, make=make)
        for make in spellings("zeros", "zeros_like", "new_zeros")
    },
    **dict.fromkeys(spellings("detach", "requires_grad_"), ModelTracer._keep_zeros),
}
