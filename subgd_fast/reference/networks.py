"""The networks that native engines run, as descriptions that also evaluate themselves.

Values are [samples, steps, features]. A layer names its weights by where they start in w, which is
θ followed by the network's frozen values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from .randomness import dropout_factors

ABSENT = -1

ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda x, _: x.relu(),
    "tanh": lambda x, _: x.tanh(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "silu": lambda x, _: functional.silu(x),
    "elu": functional.elu,
    "leaky_relu": functional.leaky_relu,
    "softplus": functional.softplus,
    "exp": lambda x, _: x.exp(),
}


def _affine(x: Tensor, w: Tensor, weight: int, bias: int | None, outputs: int) -> Tensor:
    W = w[weight : weight + outputs * x.shape[-1]].view(outputs, -1)
    return x @ W.T + (0 if bias is None else w[bias : bias + outputs])


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    # How many layers back its operands are. Before the first layer is the network's input.
    source: int = field(default=1, kw_only=True)
    other: int = field(default=0, kw_only=True)
    other_inputs: int = field(default=0, kw_only=True)

    kept: ClassVar[int] = 1  # values for each output, at most, until the backward pass

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        """The features of any other operand follow those of `x`. `key` is None in eval mode.
        `length` counts the steps of the network's input."""
        raise NotImplementedError


@dataclass(frozen=True)
class Linear(Layer):
    weight: int
    bias: int | None
    groups: int = 1  # runs of the features that get the same weights: a convolution's positions

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        x = x.unflatten(-1, (self.groups, -1))
        return _affine(x, w, self.weight, self.bias, self.outputs // self.groups).flatten(-2)


@dataclass(frozen=True)
class Activation(Layer):
    name: str
    parameter: float = 1.0  # ELU's α, LeakyReLU's slope or Softplus's β

    kept = 2

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        return ACTIVATIONS[self.name](x, self.parameter)


@dataclass(frozen=True)
class Dropout(Layer):
    rate: float
    draw: int  # counts the network's dropouts from 1
    every_step: bool = True  # the mask is drawn for all steps, even if only the last is left

    kept = 2

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        if key is None:
            return x
        shape = torch.Size((len(x), length if self.every_step else 1, self.outputs))
        entries = torch.arange(shape.numel(), device=x.device).view(shape)[:, -x.shape[1] :]
        return x * dropout_factors(key, self.draw, entries, self.rate, x)


@dataclass(frozen=True)
class Mix(Layer):
    """Sums, slices, concatenations, means, padding and a convolution's patches.

    Each four numbers of `table` are (to, from, count, is_other): y[to + i] gains the operand's
    entry [from + i] times its scale, for i < count.
    """

    table: tuple[int, ...]
    scale: float = 1.0
    other_scale: float = 1.0

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        runs = [self.table[i : i + 4] for i in range(0, len(self.table), 4)]
        pairs = [(a + i, b + i + self.inputs * o) for a, b, count, o in runs for i in range(count)]
        to, sources = torch.tensor(pairs, dtype=torch.int64, device=x.device).view(-1, 2).T
        scales = x.new_tensor([self.scale] * self.inputs + [self.other_scale] * self.other_inputs)
        zeros = x.new_zeros((*x.shape[:-1], self.outputs))
        return zeros.index_add(-1, to, (scales * x).index_select(-1, sources))


@dataclass(frozen=True)
class Multiply(Layer):
    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        return x[..., : self.inputs] * x[..., self.inputs :]


@dataclass(frozen=True)
class Affine(Layer):
    table: tuple[int, ...]  # the places of each feature's factor and shift, or ABSENT

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        factors, shifts = torch.tensor(self.table, device=x.device).view(-1, 2).T
        return x * w[factors].where(factors != ABSENT, 1) + w[shifts].where(shifts != ABSENT, 0)


@dataclass(frozen=True)
class Normalize(Layer):
    groups: int
    parameter: float  # ε
    centered: bool  # as LayerNorm is, and RMSNorm is not

    kept = 2

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        x = x.unflatten(-1, (self.groups, -1))
        x = x - x.mean(-1, keepdim=True) if self.centered else x
        return (x * (x.square().mean(-1, keepdim=True) + self.parameter).rsqrt()).flatten(-2)


@dataclass(frozen=True)
class Embedding(Layer):
    """Each feature numbers a row of the weights."""

    weight: int
    rows: int
    padding: int | None  # a row that gets no gradient

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        size, rows = self.outputs // self.inputs, x.long()[..., None]
        y = w[self.weight + size * rows + torch.arange(size, device=x.device)]
        if self.padding is not None:
            y = y.where(rows != self.padding, y.detach())
        return y.flatten(-2)


@dataclass(frozen=True)
class Recurrent(Layer):
    """Its output at a step depends on the steps before."""


@dataclass(frozen=True)
class Lstm(Recurrent):
    weight: int
    hidden_weight: int
    bias: int | None
    hidden_bias: int | None

    kept = 7

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        h = c = x.new_zeros((len(x), self.outputs))
        hs, gates = [], 4 * self.outputs
        for driven in _affine(x, w, self.weight, self.bias, gates).unbind(1):
            recurrent = _affine(h, w, self.hidden_weight, self.hidden_bias, gates)
            i, f, g, o = (driven + recurrent).chunk(4, dim=1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            hs.append(h)
        return torch.stack(hs, dim=1)


@dataclass(frozen=True)
class Gru(Recurrent):
    """x is the inputs' share of the three gates."""

    hidden_weight: int
    hidden_bias: int | None

    kept = 2

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        h, hs = x.new_zeros((len(x), self.outputs)), []
        for driven in x.unbind(1):
            recurrent = _affine(h, w, self.hidden_weight, self.hidden_bias, self.inputs)
            (x_r, x_z, x_n), (h_r, h_z, h_n) = driven.chunk(3, dim=1), recurrent.chunk(3, dim=1)
            r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
            h = (1 - z) * (x_n + r * h_n).tanh() + z * h
            hs.append(h)
        return torch.stack(hs, dim=1)


def integrated_states(
    f: Callable[[Tensor], Tensor],
    inputs: Tensor,
    states: int,
    dt: float,
    initial_state: bool,
    stages: int,
) -> Tensor:
    """x₁ … x_L of dx/dt = f([x, uₜ]), by Euler's one stage or Runge and Kutta's four. x₀ is zero,
    or the last features of step 0."""
    if initial_state:
        controls, x = inputs[..., :-states], inputs[:, 0, -states:]
    else:
        controls, x = inputs, inputs.new_zeros((len(inputs), states))
    xs = []
    for u in controls.unbind(1):
        slope = f(torch.cat([x, u], dim=1))
        if stages == 4:
            k2 = f(torch.cat([x.add(slope, alpha=dt / 2), u], dim=1))
            k3 = f(torch.cat([x.add(k2, alpha=dt / 2), u], dim=1))
            k4 = f(torch.cat([x.add(k3, alpha=dt), u], dim=1))
            slope = (slope + k4).add(k2 + k3, alpha=2) / 6
        x = x.add(slope, alpha=dt)
        xs.append(x)
    return torch.stack(xs, dim=1)


@dataclass(frozen=True)
class Euler(Recurrent):
    states: int
    dt: float
    initial_state: bool
    dynamics: tuple[Layer, ...]
    stages: int = 1

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        def f(joined: Tensor) -> Tensor:
            return _evaluate(self.dynamics, joined, w, None)

        states = integrated_states(f, x, self.states, self.dt, self.initial_state, self.stages)
        return states[..., : self.outputs]


@dataclass(frozen=True)
class EndOfSteps(Layer):
    """It leaves one step."""


@dataclass(frozen=True)
class LastStep(EndOfSteps):
    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        return x[:, -1:]


@dataclass(frozen=True)
class MeanStep(EndOfSteps):
    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        return x.mean(dim=1, keepdim=True)


def _evaluate(layers: Sequence[Layer], x: Tensor, w: Tensor, key: Tensor | None) -> Tensor:
    values = [x]
    for layer in layers:
        operands = values[-layer.source]
        if layer.other:
            operands = torch.cat([operands, values[-layer.other]], dim=-1)
        values.append(layer(operands, w, key, x.shape[1]))
    return values[-1]


@dataclass(frozen=True, eq=False)
class Network:
    layers: tuple[Layer, ...]  # each after its operands. The last gives the output
    size: int  # the length of θ
    frozen: Tensor

    def __call__(self, theta: Tensor, x: Tensor, key: Tensor | None = None) -> Tensor:
        return _evaluate(self.layers, x, torch.cat([theta, self.frozen.to(theta)]), key)

    @cached_property
    def recurrent(self) -> bool:
        return any(isinstance(layer, Recurrent) for layer in self.layers)

    @property
    def is_chain(self) -> bool:
        return all(layer.source == 1 and not layer.other for layer in self.layers)

    @cached_property
    def has_dropout(self) -> bool:
        return any(isinstance(layer, Dropout) for layer in self.layers)

    @cached_property
    def _leaves_one_step(self) -> bool:
        return any(isinstance(layer, EndOfSteps) for layer in self.layers)

    def output_shape(self, samples: int, steps: int) -> tuple[int, int, int]:
        return samples, 1 if self._leaves_one_step else steps, self.layers[-1].outputs
