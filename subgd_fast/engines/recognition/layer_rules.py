"""torch's layers, as native ones."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...reference import networks as nets
from .arithmetic_rules import affine, in_place, or_of_constants, pad
from .graph import Node, Steps, Term, applied, input_columns, last_step, summed
from .tracer import Function, each, spellings
from .value_tracer import CONSTANT, ZEROS, Frame, Operand, ValueTracer

_SOFTPLUS_THRESHOLD = 20  # from here on, torch's default is the same function in float32


def _along_last_axes(t: ValueTracer, input: Tensor, *sizes: int) -> tuple[Operand, int]:
    """The operand with its last axes, of `sizes`, innermost; and how many such groups a row has."""
    x = t.operand(input)
    if not sizes or x.frame.shape[-len(sizes) :] != sizes:
        raise t.refuse("gives a layer other features than the one before it made")
    axes = [t.axis_of_features(x.frame, axis) for axis in range(-len(sizes), 0)]
    order = *(axis for axis in x.frame.order if axis not in axes), *axes
    return x._replace(frame=x.frame._replace(order=order)), x.features.size // prod(sizes)


def _grouped_linear(
    t: ValueTracer, x: Operand, groups: int, place: int, bias: Any, outputs: int
) -> Tensor:
    layer = nets.Linear(
        x.features.size, groups * outputs, place, t.optional_place(bias, outputs), groups
    )
    return t.result(applied(layer, x.gathered(x.frame)), x.frame.resized(-1, outputs))


def _linear(t: ValueTracer, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    if t.is_whole(value := t.value(input)) and input.shape[-1:] == (inputs,) == (value.node.width,):
        places = t.place(weight, outputs, inputs), t.optional_place(bias, outputs)
        return t.in_order(
            nets.Linear(inputs, outputs, *places), value, (*input.shape[:-1], outputs)
        )
    x, groups = _along_last_axes(t, input, inputs)
    t.propose_steps(groups)
    return _grouped_linear(t, x, groups, t.place(weight, outputs, inputs), bias, outputs)


def _conv1d(
    t: ValueTracer,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """A linear layer on the patch at each position."""
    outputs, channels, taps = weight.shape
    if groups != 1 or input.ndim != 3:
        raise t.refuse("has a convolution in groups, or without an axis of samples")
    (stride,), (dilation,) = np.atleast_1d(stride).tolist(), np.atleast_1d(dilation).tolist()
    reach = dilation * (taps - 1)
    named = {"same": (reach // 2, reach - reach // 2), "valid": (0, 0)}
    widths = named[padding] if isinstance(padding, str) else np.atleast_1d(padding).tolist() * 2
    patches = t.viewed(
        pad(t, input, widths),
        lambda whole: whole.unfold(2, reach + 1, stride)[..., ::dilation].transpose(1, 2),
    )
    (node, frame, features), positions = _along_last_axes(t, patches, channels, taps)
    frame = Frame(
        (*frame.shape[:2], channels * taps), frame.rows[:3], tuple(filter((3).__ne__, frame.order))
    )
    x, place = Operand(node, frame, features.reshape(frame.sizes)), t.place(weight, *weight.shape)
    return t.viewed(_grouped_linear(t, x, positions, place, bias, outputs), lambda y: y.mT)


def _activation(
    t: ValueTracer, input: Tensor, inplace: bool = False, *, name: str, parameter: float = 1.0
) -> Tensor:
    y = t.mapped(input, lambda width: nets.Activation(width, width, name, float(parameter)))
    return t.overwritten(input, y) if inplace else y


def _gelu(t: ValueTracer, input: Tensor, approximate: str = "none") -> Tensor:
    return _activation(t, input, name={"none": "gelu", "tanh": "gelu_tanh"}[approximate])


def _elu(t: ValueTracer, input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activation(t, input, inplace, name="elu", parameter=alpha)


def _leaky_relu(
    t: ValueTracer, input: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> Tensor:
    return _activation(t, input, inplace, name="leaky_relu", parameter=negative_slope)


def is_smooth_softplus(beta: float, threshold: float) -> bool:
    return beta > 0 and threshold >= _SOFTPLUS_THRESHOLD


def _softplus(t: ValueTracer, input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    if not is_smooth_softplus(beta, threshold):
        raise t.refuse("has a softplus with a low threshold")
    return _activation(t, input, name="softplus", parameter=beta)


def _dropout(
    t: ValueTracer, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not training or p == 0:
        return input
    value, t.dropouts = t.contiguous(t.value(input)), t.dropouts + 1
    node, width = value.node, value.node.width
    if not value.view.is_contiguous() or node.steps is Steps.SAME or not 0 < p <= 1:
        raise t.refuse("has dropout on values whose samples are not on axis 0, or that lack steps")
    layer = nets.Dropout(width, width, float(p), t.dropouts, node.steps is Steps.EVERY)
    y = t.in_order(layer, value, input.shape)
    return t.overwritten(input, y) if inplace else y


def _normalize(
    t: ValueTracer,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    centered: bool = True,
) -> Tensor:
    x, groups = _along_last_axes(t, input, *normalized_shape)
    layer = nets.Normalize(x.features.size, x.features.size, groups, float(eps), centered)
    return affine(t, t.result(applied(layer, x.gathered(x.frame)), x.frame), weight, bias)


def _rms_norm(
    t: ValueTracer,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalize(t, input, normalized_shape, weight, None, eps, centered=False)


def _batch_norm(
    t: ValueTracer,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training or any(t.meaning_of(x) is not CONSTANT for x in (running_mean, running_var)):
        raise t.refuse("normalizes by the statistics of its batch")
    y = t.viewed(input, lambda whole: whole.movedim(1, -1))
    # Subtracting first keeps the digits of inputs that lie far from 0.
    y = affine(t, y, None, t.mark(-running_mean, CONSTANT))
    y = affine(t, y, t.mark((running_var + eps).rsqrt(), CONSTANT), None)
    return t.viewed(affine(t, y, weight, bias), lambda whole: whole.movedim(-1, 1))


def _embedding(
    t: ValueTracer,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    rows, size = weight.shape
    if max_norm is not None or scale_grad_by_freq or rows > 1 << 24:
        raise t.refuse("has an embedding with max_norm, scale_grad_by_freq or over 2²⁴ rows")
    value = t.value(input, whole_numbers=True)
    x = t.located(value.node, value.view)
    node, columns = x.gathered(x.frame), input_columns(value.node, x.features.ravel())
    if input.dtype not in (torch.int64, torch.int32) or columns is None:
        raise t.refuse("looks up other values than whole numbers among its inputs")
    t.lookups.add((tuple(np.unique(columns).tolist()), rows))
    padding = None if padding_idx is None else range(rows)[padding_idx]
    layer = nets.Embedding(
        node.width, node.width * size, t.place(weight, rows, size), rows, padding
    )
    shape, strides, order = x.frame
    return t.result(
        applied(layer, node), Frame((*shape, size), (*strides, 0), (*order, len(shape)))
    )


def sequences(t: ValueTracer, input: Tensor, features: int, steps_first: bool) -> Operand:
    """Its frame is that of a recurrent layer's input, and its node has just those features."""
    x, _ = _along_last_axes(t, input, features)
    t.propose_steps(input.shape[1 - steps_first])
    shape, rows = (t.samples, t.steps), (t.steps * (t.samples > 1), int(t.steps > 1))
    expected = (shape[::-1], rows[::-1]) if steps_first else (shape, rows)
    if x.node.steps is not Steps.EVERY or (x.frame.shape[:-1], x.frame.rows[:-1]) != expected:
        raise t.refuse("runs a recurrent layer along another axis than each sample's steps")
    return x._replace(node=x.gathered(x.frame))


def _lstm_layer(t: ValueTracer, x: Node, W: Tensor, U: Tensor, *biases: Tensor) -> Node:
    inputs, width = x.width, U.shape[1]
    matrices = t.place(W, 4 * width, inputs), t.place(U, 4 * width, width)
    b_W, b_U = (t.optional_place(bias, 4 * width) for bias in biases or (None, None))
    return applied(nets.Lstm(inputs, width, *matrices, b_W, b_U), x)


def _gru_layer(t: ValueTracer, x: Node, W: Tensor, U: Tensor, *biases: Tensor) -> Node:
    gates, width = U.shape
    b_W, b_U = (t.optional_place(bias, gates) for bias in biases or (None, None))
    driven = applied(nets.Linear(x.width, gates, t.place(W, gates, x.width), b_W), x)
    return applied(nets.Gru(gates, width, t.place(U, 3 * width, width), b_U), driven)


def _recurrent(
    t: ValueTracer,
    input: Tensor,
    start: Any,
    weights: list[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    add_layer: Function,
) -> tuple[Tensor, ...]:
    count, width = 4 if has_biases else 2, weights[1].shape[1]
    if bidirectional or len(weights) != count * depth or (dropout and training and depth > 1):
        raise t.refuse(
            "has a recurrent layer that is bidirectional, projected or has inner dropout"
        )
    node, frame, _ = sequences(t, input, weights[0].shape[1], not batch_first)
    starts, shape = [start] if isinstance(start, Tensor) else start, (depth, t.samples, width)
    if any(t.meaning_of(state) is not ZEROS or state.shape != shape for state in starts):
        raise t.refuse("starts a recurrent layer from another state than zeros")
    lasts = []
    for level, own in enumerate(np.eye(depth, dtype=int).repeat(width, axis=1)):
        node = add_layer(t, node, *weights[level * count : (level + 1) * count])
        features = own * (1 + np.tile(np.arange(width), depth)) - 1
        lasts.append(Term(last_step(node) if t.steps > 1 else node, features[None]))
    h = t.result(summed(lasts), Frame(shape, (0, t.steps, 0), (0, 1, 2)))
    cells = [t.placeholder(*shape) for _ in starts[1:]]  # which no rule takes
    return t.result(node, frame.resized(-1, width)), h, *cells


def _zeros(t: ValueTracer, *args: Any, make: Function, **kwargs: Any) -> Tensor:
    zeros = make(*args, **kwargs)
    return t.mark(zeros, ZEROS if zeros.dtype == torch.float32 else None)


def _keep_fixed(t: ValueTracer, input: Tensor, *_: Any) -> Tensor:
    if t.meaning_of(input) not in (ZEROS, CONSTANT):
        raise t.refuse("changes which values get gradients")
    return input


RULES: dict[Function, Function] = {
    functional.linear: _linear,
    functional.conv1d: _conv1d,
    functional.gelu: _gelu,
    functional.elu: _elu,
    functional.leaky_relu: _leaky_relu,
    functional.softplus: _softplus,
    functional.dropout: _dropout,
    functional.layer_norm: _normalize,
    functional.batch_norm: _batch_norm,
    functional.embedding: _embedding,
    torch.lstm: partial(_recurrent, add_layer=_lstm_layer),
    torch.gru: partial(_recurrent, add_layer=_gru_layer),
    **each("rms_norm", _rms_norm),
    **each("detach requires_grad_", _keep_fixed),
    **{make: partial(_zeros, make=make) for make in spellings("zeros", "zeros_like", "new_zeros")},
}
for _name in "relu", "tanh", "sigmoid", "silu", "exp":
    _rule = partial(_activation, name=_name)
    RULES |= each(_name, _rule) | each(f"{_name}_", in_place(_rule))
RULES |= {func: or_of_constants(RULES[func], func) for func in spellings("exp")}
