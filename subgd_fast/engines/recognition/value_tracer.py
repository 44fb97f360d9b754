"""Telling, from its strides, which of a node's samples, steps and features a tensor holds.

Each node has a buffer [samples, steps, features] without values, and each tensor of the forward
pass is a view of one. So no view needs a rule of its own. A row is one step of one sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends.strides import may_overlap_itself
from ...reference.networks import Layer
from .graph import Node, Steps, applied, gathered, last_step
from .places import Places
from .tracer import Function, Tracer, shares_memory

Shape = tuple[int, ...]
Lookup = tuple[tuple[int, ...], int]  # features of the input, and the rows that they may number

CONSTANT, ZEROS = "constant", "zeros"  # meanings of tensors that hold their real values
MOST_FEATURES = 1 << 22


@dataclass(eq=False)
class Memory:
    """Shared by all tensors that torch might keep in the same memory."""

    is_overwritten: bool = False


@dataclass(frozen=True)
class Value:
    node: Node
    view: Tensor
    memory: Memory
    is_truncated: bool = False  # floats that became integers


class Trained(NamedTuple):
    """A tensor of θ, or a view of one."""

    places: Tensor


class Frame(NamedTuple):
    """How the axes of a tensor run over rows and features."""

    shape: Shape
    rows: Shape  # each axis's stride in rows, and 0 on an axis of features
    order: Shape  # in which a new node's features go through the axes

    @property
    def sizes(self) -> Shape:
        """The shape of one row's features."""
        return tuple(1 if row else n for n, row in zip(self.shape, self.rows, strict=True))

    def flat(self, by_axis: np.ndarray) -> np.ndarray:
        return np.broadcast_to(by_axis, self.sizes).transpose(self.order).ravel()

    def resized(self, axis: int, size: int) -> "Frame":
        shape = list(self.shape)
        shape[axis] = size
        return self._replace(shape=tuple(shape))

    def in_order(self) -> "Frame":
        """With the features as a contiguous tensor has them."""
        return self._replace(order=tuple(range(len(self.shape))))


class Operand(NamedTuple):
    node: Node
    frame: Frame
    features: np.ndarray  # of the node, with the frame's `sizes`

    def gathered(self, frame: Frame) -> Node:
        return gathered(self.node, frame.flat(self.features))


class OtherSteps(BaseException):
    """A layer runs along an axis that was taken for features. The model must not catch this."""


class ValueTracer(Tracer):
    label = "the forward pass"

    def __init__(
        self,
        places: Places,
        starts: dict[int, int],
        samples: int,
        steps: int | None,
        device: torch.device,
    ) -> None:
        """`starts` are by the id of each tensor of weights. Without `steps`, a sample is one step
        until a layer proposes more."""
        super().__init__(device)
        self.places, self.starts, self.samples = places, starts, samples
        self.steps, self._takes_proposals = steps or 1, steps is None
        self.dropouts = 0
        self.lookups: set[Lookup] = set()

    def propose_steps(self, steps: int) -> None:
        if self._takes_proposals and steps > 1:
            raise OtherSteps(steps)

    def meaning_of(self, tensor: Any) -> Any:
        if (meaning := super().meaning_of(tensor)) is not None or id(tensor) not in self.starts:
            return meaning
        if (start := self.starts[id(tensor)]) >= self.places.size:
            return CONSTANT
        return Trained(torch.arange(start, start + tensor.numel(), device="cpu").view(tensor.shape))

    def place(self, weights: Any, *shape: int) -> int:
        if id(weights) not in self.starts or weights.shape != shape or not all(shape):
            raise self.refuse("uses weights that are computed, or are not the model's own")
        return self.starts[id(weights)]

    def optional_place(self, weights: Any, *shape: int) -> int | None:
        return None if weights is None else self.place(weights, *shape)

    def is_value(self, tensor: Any) -> bool:
        return isinstance(super().meaning_of(tensor), Value)

    def value(self, tensor: Any, whole_numbers: bool = False) -> Value:
        if not isinstance(value := super().meaning_of(tensor), Value):
            raise self.refuse("gives a layer values that do not come from the inputs")
        if value.memory.is_overwritten:
            raise self.refuse("uses a view of values that it has changed in place")
        if not whole_numbers and value.view.dtype != torch.float32:
            raise self.refuse(f"computes with {value.view.dtype}")
        return value

    def operand(self, tensor: Any, shape: Shape | None = None) -> Operand:
        """Broadcast to `shape`."""
        value = self.value(tensor)
        return self.located(value.node, value.view if shape is None else value.view.expand(shape))

    def is_whole(self, value: Value) -> bool:
        """Whether it is all of its buffer, in order."""
        rows = self.samples * (self.steps if value.node.steps is Steps.EVERY else 1)
        return value.view.is_contiguous() and value.view.numel() == rows * value.node.width

    def in_order(self, layer: Layer, value: Value, shape: Sequence[int]) -> Tensor:
        """The layer's output, for a value that `is_whole`."""
        node = applied(layer, value.node)
        return self.tensor(node, self.buffer(node).view(tuple(shape)))

    def located(self, node: Node, view: Tensor) -> Operand:
        shape, width = tuple(view.shape), node.width
        strides = [stride * (n > 1) for n, stride in zip(shape, view.stride(), strict=True)]
        rows = [0 if stride % width else stride // width for stride in strides]
        first_row, first = divmod(int(view.storage_offset()), width)
        order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        count, span = 1, 0  # of the rows so far, and their stride
        for axis in reversed(order):
            if rows[axis]:
                span = span or rows[axis]
                count = count * shape[axis] if rows[axis] == count * span else 0

        steps = self.steps if node.steps is Steps.EVERY else 1
        if (first_row, count) == (0, self.samples * steps) and span <= 1:
            rows = [row * self.steps // steps for row in rows]
        elif (first_row, count) == (steps - 1, self.samples) and span in (0, steps):
            node = last_step(node)
        else:
            count = 0
        frame = Frame(shape, tuple(rows), order)
        axes = [(n, stride) for n, stride in zip(frame.sizes, strides, strict=True) if n != 1]
        if not count or not view.numel() or first + sum((n - 1) * s for n, s in axes) >= width:
            raise self.refuse("picks or reorders values in a way that is not native")
        self.check_width(prod(frame.sizes))
        features = np.array(first)
        for n, stride in axes:
            features = features[..., None] + stride * np.arange(n)
        return Operand(node, frame, features.reshape(frame.sizes))

    def aligned(self, operands: list[Operand]) -> list[Operand]:
        """With the same rows. What is the same at each step may be repeated along the steps."""
        lead = next((x for x in operands if x.node.steps is Steps.EVERY), operands[0])
        result = []
        for node, frame, features in operands:
            for axis, (own, row) in enumerate(zip(frame.rows, lead.frame.rows, strict=True)):
                if own != row:
                    repeats = not own and (features == features.take([0], axis)).all()
                    within_a_sample = row * frame.shape[axis] <= self.steps
                    if not (repeats and within_a_sample and node.steps is Steps.SAME):
                        raise self.refuse("combines values of different samples or steps")
                    features = features.take([0], axis)
            result.append(Operand(node, lead.frame._replace(shape=frame.shape), features))
        return result

    def check_width(self, width: int) -> None:
        if not 0 < width <= MOST_FEATURES:
            raise self.refuse(f"has a layer of {width:,} features")

    def axis_of_features(self, frame: Frame, axis: int) -> int:
        if not -len(frame.shape) <= axis < len(frame.shape) or frame.rows[axis]:
            raise self.refuse("works along the samples or the steps, in a way that is not native")
        return axis % len(frame.shape)

    def buffer(self, node: Node, dtype: torch.dtype = torch.float32) -> Tensor:
        self.check_width(node.width)
        steps = self.steps if node.steps is Steps.EVERY else 1
        return self.placeholder(self.samples, steps, node.width, dtype=dtype)

    def tensor(self, node: Node, view: Tensor) -> Tensor:
        """Marks `view` as this node's values, in memory of their own."""
        return self.mark(view, Value(node, view, Memory()))

    def result(self, node: Node, frame: Frame, dtype: torch.dtype = torch.float32) -> Tensor:
        strides, sizes, stride = [0] * len(frame.shape), frame.sizes, 1
        steps = 1 if node.steps is Steps.EVERY else self.steps
        for axis in reversed(frame.order):
            strides[axis] = frame.rows[axis] // steps * node.width or stride
            stride *= sizes[axis]
        return self.tensor(node, self.buffer(node, dtype).as_strided(frame.shape, strides))

    def mapped(self, tensor: Tensor, make: Function) -> Tensor:
        """make(width) is a layer that treats each entry alone."""
        if self.is_whole(value := self.value(tensor)):
            return self.in_order(make(value.node.width), value, tensor.shape)
        x = self.operand(tensor)
        layer: Layer = make(x.features.size)
        return self.result(applied(layer, x.gathered(x.frame)), x.frame)

    def contiguous(self, value: Value) -> Value:
        """Its features are in the order of the tensor's axes, and it has no others."""
        if self.is_whole(value):
            return value
        x = self.located(value.node, view := value.view)
        node = x.gathered(frame := x.frame.in_order())
        return replace(value, node=node, view=self.result(node, frame, view.dtype))

    def overwritten(self, tensor: Tensor, new: Tensor) -> Tensor:
        if new.shape != tensor.shape or may_overlap_itself(self.value(tensor).view):
            raise self.refuse("changes values in place that are broadcast or overlap")
        self.value(tensor).memory.is_overwritten = True
        return self.mark(tensor, self.value(new))

    def converted(self, tensor: Tensor, dtype: torch.dtype, copied: bool) -> Tensor | None:
        if not self.is_value(tensor):
            return super().converted(tensor, dtype, copied)
        value = self.value(tensor, whole_numbers=True)
        view, truncates = value.view, value.view.dtype == torch.float32 != dtype
        if dtype != view.dtype:
            if dtype not in (torch.float32, torch.int64, torch.int32) or value.is_truncated:
                return None
            offset = int(view.storage_offset())
            view = self.buffer(value.node, dtype).as_strided(view.shape, view.stride(), offset)
        # A new object, because torch may have copied, and a later change in place is then its own.
        memory = Memory() if copied else value.memory
        return self.mark(
            view[...], Value(value.node, view, memory, value.is_truncated or truncates)
        )

    def viewed(self, tensor: Tensor, take: Function) -> Any:
        meaning = self.meaning_of(tensor)
        if isinstance(meaning, Trained):
            views = take(tensor)
            if not isinstance(views, Tensor) or views.dtype != tensor.dtype:
                return None
            return self.mark(views, Trained(take(meaning.places)))
        if not isinstance(meaning, Value):
            return super().viewed(tensor, take)
        value = self.value(tensor, whole_numbers=True)
        if (views := _views_of(value.view, take)) is None:
            value = self.contiguous(value)
            if (views := _views_of(value.view, take)) is None:
                return None
        for view in views if isinstance(views, tuple) else [views]:
            if view is not tensor:
                self.mark(view, replace(value, view=view))
        return views


def _views_of(whole: Tensor, take: Function) -> Any:
    """`take(whole)`, or None if that is no view with these strides, which may not be torch's."""
    try:
        views = take(whole[...])
    except RuntimeError:
        return None
    return views if shares_memory(views, whole) else None
