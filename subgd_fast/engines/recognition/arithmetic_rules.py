"""Sums, products, concatenations, padding and means, as native layers."""

from collections.abc import Sequence
from functools import partial
from math import prod
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...reference.networks import ABSENT, Affine, MeanStep, Multiply
from .graph import NOTHING, Node, Steps, Term, applied, summed
from .tracer import Function, each, spellings
from .value_tracer import CONSTANT, Frame, Operand, Shape, Trained, ValueTracer

_PADDINGS: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _is_constant(t: ValueTracer, x: Any) -> bool:
    return not isinstance(x, Tensor) or t.meaning_of(x) is CONSTANT


def or_of_constants(rule: Function | None, func: Function) -> Function:
    """On frozen weights, buffers and numbers alone, the function really runs."""

    def either(t: ValueTracer, *args: Any, **kwargs: Any) -> Tensor:
        if all(_is_constant(t, x) for x in (*args, *kwargs.values())) and "out" not in kwargs:
            return t.mark(func(*args, **kwargs), CONSTANT)
        if rule is None:
            raise t.refuse(f"calls {func.__name__}, which is not native there")
        result: Tensor = rule(t, *args, **kwargs)
        return result

    return either


def in_place(rule: Function) -> Function:
    def overwriting(t: ValueTracer, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return t.overwritten(input, rule(t, input, *args, **kwargs))

    return overwriting


def _reflected(rule: Function) -> Function:
    return lambda t, input, other: rule(t, other, input)


def _places(t: ValueTracer, weights: Any, frame: Frame) -> np.ndarray:
    """Where each feature's weight lies in the network's w."""
    if weights is None:
        return frame.flat(np.array(ABSENT))
    if isinstance(meaning := t.meaning_of(weights), Trained):
        places = meaning.places.numpy()
    elif isinstance(weights, Real):
        places = t.places.of_constants(torch.tensor(float(weights), device="cpu"))
    elif meaning is CONSTANT and weights.dtype == torch.float32:
        places = t.places.of_constants(weights)
    else:
        raise t.refuse("computes with a tensor that is no parameter or float32 buffer")
    if any(n > 1 and row for n, row in zip(places.shape[::-1], frame.rows[::-1], strict=False)):
        raise t.refuse("has weights for each sample or step")
    return frame.flat(places)


def affine(t: ValueTracer, input: Tensor, factor: Any, shift: Any) -> Tensor:
    """input · factor + shift. Either of the two may be None."""
    if factor is None and shift is None:
        return input
    x = t.operand(input, _common_shape(input, factor, shift))
    table = np.stack([_places(t, factor, x.frame), _places(t, shift, x.frame)], axis=1)
    node = x.gathered(x.frame)
    if factor is None and isinstance(node.layer, Affine) and max(node.layer.table[1::2]) == ABSENT:
        table[:, 0] = node.layer.table[::2]  # x · a + b is one layer
        (node,) = node.operands
    return t.result(_through_affine(node, table), x.frame)


def _through_affine(node: Node, table: np.ndarray) -> Node:
    """`table` has the places of each feature's factor and shift."""
    return applied(Affine(node.width, node.width, tuple(table.ravel().tolist())), node)


def _common_shape(*operands: Any) -> Shape:
    return np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))


def _pair(t: ValueTracer, input: Tensor, other: Tensor) -> list[Operand]:
    return t.aligned([t.operand(x, _common_shape(input, other)) for x in (input, other)])


def _term(x: Operand, scale: float = 1.0) -> Term:
    return Term(x.node, x.frame.flat(x.features)[None], float(scale))


def _add(t: ValueTracer, input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    if t.is_value(input) and t.is_value(other):
        x, y = _pair(t, input, other)
        return t.result(summed([_term(x), _term(y, alpha)]), x.frame)
    if alpha != 1:
        other = (
            t.mark(other * alpha, CONSTANT) if _is_constant(t, other) else _times(t, other, alpha)
        )
    return affine(t, input, None, other) if t.is_value(input) else affine(t, other, None, input)


def _subtract(t: ValueTracer, input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return _add(t, input, other, alpha=-alpha)


def _times(t: ValueTracer, input: Any, other: Any) -> Tensor:
    if t.is_value(input) and t.is_value(other):
        x, y = _pair(t, input, other)
        layer = Multiply(x.features.size, x.features.size)
        return t.result(applied(layer, x.gathered(x.frame), y.gathered(x.frame)), x.frame)
    return affine(t, input, other, None) if t.is_value(input) else affine(t, other, input, None)


def _divide(t: ValueTracer, input: Tensor, other: Any) -> Tensor:
    if not _is_constant(t, other):
        raise t.refuse("divides by what is not a constant")
    return _times(t, input, t.mark(1 / other, CONSTANT))


def _power(t: ValueTracer, input: Tensor, exponent: Any = 2) -> Tensor:
    if isinstance(exponent, Tensor) or exponent != 2:
        raise t.refuse("takes another power than 2")
    return _times(t, input, input)


def _concatenate(t: ValueTracer, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    some = t.aligned([t.operand(x) for x in tensors if t.is_value(x)] or [t.operand(None)])
    axis = t.axis_of_features(some[0].frame, dim)
    frame = some[0].frame.resized(axis, total := sum(x.shape[axis] for x in tensors))
    if any(x.ndim != len(frame.shape) for x in tensors) or any(
        frame.resized(axis, x.shape[axis]).shape != x.shape for x in tensors
    ):
        raise t.refuse("concatenates tensors of other shapes")
    terms, shifts, start, values = [], np.full(prod(frame.sizes), ABSENT), 0, iter(some)

    def in_its_part(by_axis: np.ndarray, size: int) -> np.ndarray:
        widths = [
            (start, total - start - size) if i == axis else (0, 0) for i in range(by_axis.ndim)
        ]
        return frame.flat(np.pad(by_axis, widths, constant_values=NOTHING))

    for x in tensors:
        if t.is_value(x):
            operand = next(values)
            terms.append(Term(operand.node, in_its_part(operand.features, x.shape[axis])[None]))
        else:  # such as one learned variance for all samples
            own = frame.resized(axis, x.shape[axis]).in_order()
            places = _places(t, _without_repeats(t, x), own).reshape(own.sizes)
            shifts = np.maximum(shifts, in_its_part(places, x.shape[axis]))
        start += x.shape[axis]
    return t.result(_shifted(summed(terms), shifts), frame)


def _without_repeats(t: ValueTracer, weights: Tensor) -> Any:
    """The weights as they were before `expand` repeated them."""
    first = tuple(slice(None if stride else 1) for stride in weights.stride())
    return t.meaning_of(weights) and t.viewed(weights, lambda whole: whole[first])


def _shifted(node: Node, shifts: np.ndarray) -> Node:
    if (shifts == ABSENT).all():
        return node
    table = np.stack([np.full_like(shifts, ABSENT), shifts], axis=1)
    return _through_affine(node, table)


def _stack(t: ValueTracer, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _concatenate(t, [t.viewed(x, lambda whole: whole.unsqueeze(dim)) for x in tensors], dim)


def _repeat(t: ValueTracer, input: Tensor, *counts: Any) -> Tensor:
    """`Tensor.repeat`, which is native only along axes of length 1."""
    counts = tuple(counts[0]) if isinstance(counts[0], Sequence) else counts
    value = t.value(input, whole_numbers=True)
    sizes = (1,) * (len(counts) - input.ndim) + tuple(input.shape)
    shape = [size * count for size, count in zip(sizes, counts, strict=True)]
    repeated = t.viewed(input, lambda whole: whole.expand(shape))
    if repeated is None:
        raise t.refuse("repeats an axis that is longer than 1")
    copy = t.converted(repeated, value.view.dtype, copied=True)
    assert copy is not None
    return copy


def pad(
    t: ValueTracer, input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Tensor:
    if value:
        raise t.refuse("pads with another value than 0")
    node, frame, features = t.operand(input)
    widths = [(0, 0)] * input.ndim
    for back, pair in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        if any(pair):
            widths[axis := t.axis_of_features(frame, -back)] = pair
            frame = frame.resized(axis, frame.shape[axis] + sum(pair))
    t.check_width(prod(frame.sizes))
    if mode == "constant":
        features = np.pad(features, widths, constant_values=NOTHING)
    else:
        features = np.pad(features, widths, _PADDINGS[mode])
    return t.result(Operand(node, frame, features).gathered(frame), frame)


def _reduce(
    t: ValueTracer, input: Tensor, dim: Any, keepdim: bool = False, *, averages: bool
) -> Tensor:
    node, frame, features = t.operand(input)
    axes = sorted({range(input.ndim)[axis] for axis in np.atleast_1d(dim)})
    if of_steps := [axis for axis in axes if frame.rows[axis]]:
        within = all(frame.rows[axis] * frame.shape[axis] <= t.steps for axis in of_steps)
        if not (averages and within and prod(frame.shape[axis] for axis in of_steps) == t.steps):
            raise t.refuse("sums over samples or steps")
        assert node.steps is Steps.EVERY
        node = applied(MeanStep(node.width, node.width), node)
    if not axes:
        raise t.refuse("sums over samples or steps")
    for axis in axes:
        frame = frame.resized(axis, 1)
    frame = frame._replace(rows=tuple(0 if i in axes else row for i, row in enumerate(frame.rows)))
    kept = [axis for axis in frame.order if axis not in axes]
    summands = features.transpose(*axes, *kept).reshape(-1, prod(frame.sizes))
    result = t.result(summed([Term(node, summands, 1 / len(summands) if averages else 1)]), frame)
    return result if keepdim else t.viewed(result, lambda whole: whole.squeeze(axes))


def _average_pool(t: ValueTracer, input: Tensor, kernel_size: Any, stride: Any = None) -> Tensor:
    (size,), (step,) = np.atleast_1d(kernel_size), np.atleast_1d(stride or kernel_size)
    windows = t.viewed(input, lambda whole: whole.unfold(-1, int(size), int(step)))
    return _reduce(t, windows, -1, averages=True)


def _avg_pool1d(
    t: ValueTracer,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    if np.any(padding) or ceil_mode:
        raise t.refuse("pools with padding")
    return _average_pool(t, input, kernel_size, stride)


def _adaptive_avg_pool1d(t: ValueTracer, input: Tensor, output_size: Any) -> Tensor:
    size, rest = divmod(input.shape[-1], int(np.atleast_1d(output_size)[0]))
    if rest:
        raise t.refuse("pools windows of unequal lengths")
    return _average_pool(t, input, size)


def _arithmetic(names: str, rule: Function | None) -> dict[Function, Function]:
    return {func: or_of_constants(rule, func) for func in spellings(*names.split())}


RULES: dict[Function, Function] = {
    **_arithmetic("add __add__ __radd__", _add),
    **_arithmetic("sub __sub__", _subtract),
    **_arithmetic("rsub __rsub__", _reflected(_subtract)),
    **_arithmetic("mul __mul__ __rmul__", _times),
    **_arithmetic("div __truediv__", _divide),
    **_arithmetic("neg __neg__", lambda t, input: _times(t, input, -1)),
    **_arithmetic("square pow __pow__", _power),
    **_arithmetic("sqrt rsqrt reciprocal __rtruediv__ log abs clamp clamp_min", None),
    **each("add_ __iadd__", in_place(_add)),
    **each("sub_ __isub__", in_place(_subtract)),
    **each("mul_ __imul__", in_place(_times)),
    **each("div_ __itruediv__", in_place(_divide)),
    **each("cat concat concatenate", _concatenate),
    **each("stack", _stack),
    **each("repeat", _repeat),
    **each("mean", partial(_reduce, averages=True)),
    **each("sum", partial(_reduce, averages=False)),
    **each("avg_pool1d", _avg_pool1d),
    **each("adaptive_avg_pool1d", _adaptive_avg_pool1d),
    functional.pad: pad,
}
