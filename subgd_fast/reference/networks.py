"""The networks and losses that native engines run, as descriptions that also evaluate themselves.

Values are [samples, steps, features]. A layer names its weights by where they start in w, which is
θ followed by the network's frozen values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .randomness import dropout_factors

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def _affine(x: Tensor, w: Tensor, weight: int, bias: int | None, outputs: int) -> Tensor:
    W = w[weight : weight + outputs * x.shape[-1]].view(outputs, -1)
    return x @ W.T + (0 if bias is None else w[bias : bias + outputs])


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        """`key` is None in eval mode. `length` counts the steps of the network's input."""
        raise NotImplementedError


@dataclass(frozen=True)
class Linear(Layer):
    weight: int
    bias: int | None

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        return _affine(x, w, self.weight, self.bias, self.outputs)


@dataclass(frozen=True)
class Activation(Layer):
    name: str

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        return ACTIVATIONS[self.name](x)


@dataclass(frozen=True)
class Dropout(Layer):
    rate: float
    draw: int  # counts the network's dropouts from 1
    every_step: bool = True  # the mask is drawn for all steps, even if only the last is left

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        if key is None:
            return x
        shape = torch.Size((len(x), length if self.every_step else 1, self.outputs))
        entries = torch.arange(shape.numel(), device=x.device).view(shape)[:, -x.shape[1] :]
        return x * dropout_factors(key, self.draw, entries, self.rate, x)


@dataclass(frozen=True)
class Lstm(Layer):
    weight: int
    hidden_weight: int
    bias: int | None
    hidden_bias: int | None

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


def euler_states(
    f: Callable[[Tensor], Tensor], inputs: Tensor, states: int, dt: float, initial_state: bool
) -> Tensor:
    """x₁ … x_L of xₜ₊₁ = xₜ + dt · f([xₜ, uₜ]). x₀ is zero, or the last features of step 0."""
    if initial_state:
        controls, x = inputs[..., :-states], inputs[:, 0, -states:]
    else:
        controls, x = inputs, inputs.new_zeros((len(inputs), states))
    xs = []
    for u in controls.unbind(1):
        x = x.add(f(torch.cat([x, u], dim=1)), alpha=dt)
        xs.append(x)
    return torch.stack(xs, dim=1)


@dataclass(frozen=True)
class Euler(Layer):
    states: int
    dt: float
    initial_state: bool
    dynamics: tuple[Layer, ...]

    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        def f(joined: Tensor) -> Tensor:
            for layer in self.dynamics:
                joined = layer(joined, w, None, 1)
            return joined

        return euler_states(f, x, self.states, self.dt, self.initial_state)[..., : self.outputs]


@dataclass(frozen=True)
class LastStep(Layer):
    def __call__(self, x: Tensor, w: Tensor, key: Tensor | None, length: int) -> Tensor:
        return x[:, -1:]


@dataclass(frozen=True, eq=False)
class Network:
    layers: tuple[Layer, ...]
    size: int  # the length of θ
    frozen: Tensor

    def __call__(self, theta: Tensor, x: Tensor, key: Tensor | None = None) -> Tensor:
        w, length = torch.cat([theta, self.frozen.to(theta)]), x.shape[1]
        for layer in self.layers:
            x = layer(x, w, key, length)
        return x

    @property
    def recurrent(self) -> bool:
        return any(isinstance(layer, Lstm | Euler) for layer in self.layers)

    def output_shape(self, samples: int, steps: int) -> tuple[int, int, int]:
        last_only = any(isinstance(layer, LastStep) for layer in self.layers)
        return samples, 1 if last_only else steps, self.layers[-1].outputs


@dataclass(frozen=True)
class Loss:
    kind: str  # "squared", "absolute", "huber" or "cross_entropy"
    scale: float = 1.0
    delta: float = 1.0  # Huber
    ignored: int = -100  # a label that cross-entropy leaves out

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Labels are int64 [samples, steps, 1]. If all are ignored, the loss is 0."""
        if self.kind == "cross_entropy":
            logits, labels = outputs.flatten(0, 1), targets.flatten()
            total = functional.cross_entropy(
                logits, labels, ignore_index=self.ignored, reduction="sum"
            )
            return self.scale * total / (labels != self.ignored).sum().clamp_min(1)
        r = outputs - targets
        if self.kind == "huber":
            terms = torch.where(
                r.abs() < self.delta, r**2 / 2, self.delta * (r.abs() - self.delta / 2)
            )
        else:
            terms = r**2 if self.kind == "squared" else r.abs()
        return self.scale * terms.mean()
