"""The Jacobian of a recognized network along r directions of its weights, in closed form.

Values are [B, samples, steps, features], and their tangents [B, samples, steps, features, r]. One
sweep carries all directions, where a backward pass gives one output and a forward pass one
direction.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from ..backends.networks import flat_layers
from ..reference import networks as nets

_CACHED_VALUES = 1 << 21  # a processor works fastest on temporaries that stay in its cache


class Tangents:
    """`directions` is [n, r]. The network runs in eval mode."""

    def __init__(self, network: nets.Network, directions: Tensor) -> None:
        self._network, self._directions, self._rank = network, directions, directions.shape[1]
        self._by_input: dict[tuple[int, int], Tensor] = {}
        layers = [layer for layer in network.layers if not isinstance(layer, nets.Dropout)]
        self._stages = [
            (pointwise, list(run))
            for pointwise, run in groupby(
                layers, lambda layer: isinstance(layer, nets.Linear | nets.Activation)
            )
        ]

    @property
    def values_per_step(self) -> int:
        """About how many exist at once for one step of one sample."""
        widest = max(layer["outputs"] for layer in flat_layers(self._network.layers))
        carried = max(
            getattr(layer, "states", layer.outputs)
            for pointwise, run in self._stages
            for layer in (run[-1:] if pointwise else run)
        )
        return 2 * carried * self._rank + 16 * widest

    def __call__(self, theta: Tensor, x: Tensor) -> Tensor:
        w = torch.cat([theta, self._network.frozen.expand(len(theta), -1)], dim=1)
        dx: Tensor | None = None  # zero, until the first weights
        for pointwise, run in self._stages:
            if pointwise:
                x, by_input, by_weights = self._stack(run, w, x, dx is not None)
                dx = by_weights if dx is None else by_weights.add_(_product(by_input, dx))
                continue
            for layer in run:
                if isinstance(layer, nets.Lstm):
                    x, dx = self._lstm(layer, w, x, dx)
                elif isinstance(layer, nets.Euler):
                    x, dx = self._euler(layer, w, x, dx)
                else:
                    assert isinstance(layer, nets.LastStep)
                    x, dx = x[:, :, -1:], None if dx is None else dx[:, :, -1:]
        assert dx is not None
        return dx

    def _stack(
        self, layers: Sequence[nets.Layer], w: Tensor, x: Tensor, of_input: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """y, ∂y/∂x (empty unless `of_input`) and ∂y/∂z of linear layers and activations."""
        rows, outputs = x.flatten(1, 2), layers[-1].outputs
        per_row = max(a.outputs * max(min(outputs * a.inputs, self._rank), outputs) for a in layers)
        most = max(1, _CACHED_VALUES * (1 if x.is_cpu else 32) // per_row)
        tasks = max(1, most // rows.shape[1])
        y = x.new_empty((*rows.shape[:2], outputs))
        by_input = x.new_empty((*y.shape, layers[0].inputs * of_input))
        by_weights = x.new_empty((*y.shape, self._rank))
        for b in range(0, len(x), tasks):
            for i in range(0, rows.shape[1], most):
                part = slice(b, b + tasks), slice(i, i + most)
                y[part], slopes, by_weights[part] = self._backwards(layers, w[part[0]], rows[part])
                if of_input:
                    by_input[part] = slopes
        steps = x.shape[1:3]
        return y.unflatten(1, steps), by_input.unflatten(1, steps), by_weights.unflatten(1, steps)

    def _backwards(
        self, layers: Sequence[nets.Layer], w: Tensor, x: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Backpropagation of every output of each row of x [B, rows, features]."""
        kept = []  # a linear layer's input, or an activation's slope
        for layer in layers:
            if isinstance(layer, nets.Activation):
                with torch.enable_grad():
                    y = nets.ACTIVATIONS[layer.name](x := x.detach().requires_grad_())
                    kept.append(torch.autograd.grad(y.sum(), x)[0])
                x = y.detach()
            else:
                kept.append(x)
                x = _apply(layer, w, x)
        count, rows, outputs = x.shape
        delta = torch.eye(outputs, dtype=x.dtype, device=x.device).expand(count, rows, -1, -1)
        J = x.new_zeros((count * rows * outputs, self._rank))
        for layer, a in zip(reversed(layers), reversed(kept), strict=True):
            if not isinstance(layer, nets.Linear):
                delta = delta * a[:, :, None]
                continue
            if self._trainable(layer.bias):
                J.addmm_(delta.reshape(len(J), -1), self._rows(layer.bias, layer.outputs))
            if self._trainable(layer.weight) and outputs * layer.inputs <= self._rank:
                by_row = delta.reshape(count * rows, -1, 1) * a.reshape(count * rows, 1, -1)
                gradients = by_row.view(len(J), -1)
                J.addmm_(gradients, self._rows(layer.weight, layer.outputs * layer.inputs))
            elif self._trainable(layer.weight):  # the same product, with the smaller temporary
                moved = a @ self._matrix_directions(layer.weight, layer.outputs, layer.inputs)
                J += (delta @ moved.unflatten(2, (layer.outputs, -1))).view(J.shape)
            W = _matrix(w, layer.weight, layer.outputs, layer.inputs)
            delta = (delta.flatten(1, 2) @ W).unflatten(1, (rows, outputs))
        return x, delta, J.view(count, rows, outputs, -1)

    def _euler(
        self, layer: nets.Euler, w: Tensor, u: Tensor, du: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """dxₜ₊₁ = (I + dt · ∂f/∂x) dxₜ + dt · (∂f/∂u duₜ + ∂f/∂z)"""
        states, sequences, joined = layer.states, u.shape[:2], []

        def f(values: Tensor) -> Tensor:
            joined.append(values := values.unflatten(0, sequences))
            for inner in layer.dynamics:
                values = _apply(inner, w, values)
            return values.flatten(0, 1)

        x = nets.euler_states(f, u.flatten(0, 1), states, layer.dt, layer.initial_state)
        _, slopes, dx = self._stack(layer.dynamics, w, torch.stack(joined, dim=2), True)
        previous = dx.new_zeros((len(x), states, self._rank))
        if du is not None:
            dx += slopes[..., states:] @ du[..., : slopes.shape[-1] - states, :]
            previous = du[:, :, 0, -states:].flatten(0, 1) if layer.initial_state else previous
        A = layer.dt * slopes[..., :states] + torch.eye(states, dtype=x.dtype, device=x.device)
        A, dx = (part.flatten(0, 1).transpose(0, 1).contiguous() for part in (A, dx))
        for A_t, dx_t in zip(A, dx, strict=True):
            previous = dx_t.baddbmm_(A_t, previous, beta=layer.dt)
        observed = x[..., : layer.outputs], dx.transpose(0, 1)[:, :, : layer.outputs]
        return observed[0].unflatten(0, sequences), observed[1].unflatten(0, sequences)

    def _lstm(
        self, layer: nets.Lstm, w: Tensor, x: Tensor, dx: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        sequences, H = x.shape[:2], layer.outputs
        # The gates are W · [x, h, 1], with both matrices and both biases side by side.
        parts = [(layer.weight, layer.inputs), (layer.hidden_weight, H)]
        parts += [(place, 1) for place in (layer.bias, layer.hidden_bias) if place is not None]
        W = torch.cat([_matrix(w, place, 4 * H, width) for place, width in parts], dim=2)
        W = W.repeat_interleave(sequences[1], dim=0)
        dW = torch.cat([self._matrix_directions(place, 4 * H, width) for place, width in parts])
        W_x, W_h = (part.contiguous() for part in W.split([p[1] for p in parts], dim=2)[:2])

        # From here on the axis of steps comes first, then that of all tasks' sequences.
        x = x.flatten(0, 1).transpose(0, 1)
        joined = x.new_ones((len(x) + 1, x.shape[1], W.shape[2]))
        joined[:-1, :, : layer.inputs] = x
        hs = joined[..., layer.inputs : layer.inputs + H].zero_()
        cs, gates = torch.zeros_like(hs), x.new_empty((*x.shape[:2], 1, 4 * H))
        for t, gate in enumerate(gates):
            i, f, g, o = torch.bmm(joined[t, :, None], W.mT, out=gate)[:, 0].chunk(4, dim=1)
            c = torch.addcmul(f.sigmoid_() * cs[t], i.sigmoid_(), g.tanh_(), out=cs[t + 1])
            torch.mul(o.sigmoid_(), c.tanh(), out=hs[t + 1])

        i, f, g, o = gates.mT.chunk(4, dim=2)
        h, squashed = hs[1:, ..., None], cs[1:, ..., None].tanh()
        c_by_i, c_by_f, c_by_g = g * i * (1 - i), cs[:-1, ..., None] * f * (1 - f), i * (1 - g**2)
        h_by_c, h_by_o = o * (1 - squashed**2), h * (1 - o)
        dhs = x.new_empty((*h.shape[:3], self._rank))
        dh, dc = x.new_zeros((2, *dhs.shape[1:]))
        d_gates = x.new_empty((x.shape[1], 4 * H, self._rank))
        di, df, dg, do = d_gates.chunk(4, dim=1)
        dx = None if dx is None else dx.flatten(0, 1)
        for t in range(len(x)):
            torch.mm(joined[t], dW, out=d_gates.flatten(1))
            d_gates.baddbmm_(W_h, dh)
            if dx is not None:
                d_gates.baddbmm_(W_x, dx[:, t])
            dc.mul_(f[t]).addcmul_(di, c_by_i[t]).addcmul_(df, c_by_f[t]).addcmul_(dg, c_by_g[t])
            dh = torch.mul(dc, h_by_c[t], out=dhs[t]).addcmul_(do, h_by_o[t])
        h, dhs = (part.transpose(0, 1).unflatten(0, sequences) for part in (h[..., 0], dhs))
        return h, dhs

    def _trainable(self, place: int | None) -> bool:
        return place is not None and place < self._network.size

    def _rows(self, place: int | None, count: int) -> Tensor:
        if place is None or not self._trainable(place):
            return self._directions.new_zeros((count, self._rank))
        return self._directions[place : place + count]

    def _matrix_directions(self, place: int, outputs: int, inputs: int) -> Tensor:
        """[inputs, outputs · r], so that a row times it is the change of W · row."""
        if (place, inputs) not in self._by_input:
            rows = self._rows(place, outputs * inputs).view(outputs, inputs, -1)
            self._by_input[place, inputs] = rows.transpose(0, 1).reshape(inputs, -1)
        return self._by_input[place, inputs]


def _product(A: Tensor, B: Tensor) -> Tensor:
    """With the steps first, as a recurrent layer leaves them, so that B is not copied."""
    return (A.movedim(2, 0) @ B.movedim(2, 0)).movedim(0, 2)


def _matrix(w: Tensor, place: int, outputs: int, inputs: int) -> Tensor:
    return w[:, place : place + outputs * inputs].unflatten(1, (outputs, inputs))


def _apply(layer: nets.Layer, w: Tensor, x: Tensor) -> Tensor:
    """To x [B, rows, features], with each task's own weights."""
    if isinstance(layer, nets.Activation):
        return nets.ACTIVATIONS[layer.name](x)
    assert isinstance(layer, nets.Linear)
    y = x @ _matrix(w, layer.weight, layer.outputs, layer.inputs).mT
    return y if layer.bias is None else y.add_(w[:, None, layer.bias : layer.bias + layer.outputs])
