"""A weight that differs between the tasks of a batch, and the layers that can take one.

The model's own code runs unchanged. It finds a `TaskWeight` where its parameter was, and the torch
function that it passes that to is answered here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.nn import functional

from ...backends.networks import Unsupported
from ...subspace.terms import Change
from .segments import Segments

_DESCRIBING = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point", "stride"}
# These treat each sample on its own, so a task's weights can be given its part of the batch.
_BY_SAMPLE = {
    *(functional.conv1d, functional.conv2d, functional.conv3d, functional.embedding),
    *(functional.layer_norm, functional.group_norm, functional.rms_norm, functional.batch_norm),
    *(torch.mul, torch.add, Tensor.mul, Tensor.add, Tensor.__mul__, Tensor.__add__),
}


@dataclass
class Pass:
    """What the weights of one pass through the model have in common."""

    segments: Segments
    # Whether anything has been computed yet that a sample would not give in every task and step.
    has_varied: bool = False


@dataclass
class PerTask:
    base: Tensor
    own: Tensor | None = None  # [B, ...]: what the tasks have in place of `base`
    low_rank: Change | None = None  # and what they add to either

    def transposed(self) -> "PerTask":
        """For a weight that is a matrix."""
        if (change := self.low_rank) is not None:
            core = change.core if change.core.ndim == 2 else change.core.mT
            change = Change(core, change.right, change.left)
        return PerTask(self.base.T, None if self.own is None else self.own.mT, change)


class TaskWeight(Tensor):
    """It has the base's values, and leads autograd to the parameter if it is used unnoticed."""

    per_task: PerTask
    during: Pass

    @classmethod
    def of(cls, param: Tensor, per_task: PerTask, during: Pass) -> "TaskWeight":
        weight = param.as_subclass(cls)
        weight.per_task, weight.during = per_task, during
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", repr(func))
        with DisableTorchFunctionSubclass():
            if name in _DESCRIBING and not isinstance(found := func(*args, **kwargs), Tensor):
                return found
            if name in ("__get__", "t") and _is_transpose(func) and args[0].ndim == 2:
                return cls.of(args[0].T, args[0].per_task.transposed(), args[0].during)
            if func not in _LAYERS and func not in _BY_SAMPLE:
                use = getattr(getattr(func, "__self__", None), "__name__", name)
                raise Unsupported(f"the model passes an adapted weight to {use}")
            during = next(x.during for x in (*args, *kwargs.values()) if isinstance(x, cls))
            during.has_varied = True
            return _LAYERS.get(func, _dense_layer)(func, during.segments, *args, **kwargs)


def _is_transpose(func: Any) -> bool:
    return func is Tensor.t or getattr(func.__self__, "__name__", "") in ("T", "mT")


def _parts(weight: Tensor) -> PerTask:
    return weight.per_task if isinstance(weight, TaskWeight) else PerTask(weight)


def _linear(
    _: Any, segments: Segments, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return _affine(segments, input, _parts(weight), bias)


def _addmm(_: Any, segments: Segments, bias: Tensor, x: Tensor, weight: Tensor, **k: Any) -> Tensor:
    """Transformers' Conv1D, whose weight is [inputs, outputs]."""
    if k or bias.ndim != 1 or isinstance(x, TaskWeight):
        raise Unsupported("the model passes an adapted weight to addmm, and not as a layer")
    return _affine(segments, x, _parts(weight).transposed(), bias)


def _matmul(_: Any, segments: Segments, x: Tensor, weight: Tensor) -> Tensor:
    if isinstance(x, TaskWeight) or weight.ndim != 2:
        raise Unsupported("the model passes an adapted weight to matmul, and not as a layer")
    return _affine(segments, x, _parts(weight).transposed(), None)


def _affine(segments: Segments, x: Tensor, W: PerTask, bias: Tensor | None) -> Tensor:
    b = None if bias is None else _parts(bias)
    shared_bias = b.base if b and b.own is None and W.own is None else None
    if W.own is None:
        y = functional.linear(x, W.base, shared_bias)
    else:
        y = segments.unstacked(segments.stacked(x) @ W.own.mT, x)
    if b and b.own is not None:
        y = segments.unstacked(segments.stacked(y) + b.own[:, None].to(y.dtype), y)
    elif b and shared_bias is None:
        y = y + b.base.to(y.dtype)
    if W.low_rank is None:
        return y
    core, left, right = _factors(W.low_rank, x)
    mixed = _through_core(segments, functional.linear(x, right), core)
    return torch.addmm(y.reshape(-1, y.shape[-1]), mixed.reshape(-1, len(left)), left).view(y.shape)


def _convolution(
    func: Any,
    segments: Segments,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    *rest: Any,
    **k: Any,
) -> Tensor:
    y = _by_sample(func, segments, (input, weight, bias, *rest), k)
    if (change := (W := _parts(weight)).low_rank) is None:
        return y
    if input.ndim != W.base.ndim or input.shape[1] != W.base.shape[1]:
        raise Unsupported("a convolution with a low-rank change is grouped, or has no batch")
    core, left, right = _factors(change, input)
    inner = func(input, right.view(-1, *W.base.shape[1:]), None, *rest, **k)
    return y + (_through_core(segments, inner.movedim(1, -1), core) @ left).movedim(-1, 1)


def _embedding(
    func: Any, segments: Segments, input: Tensor, weight: Tensor, *rest: Any, **k: Any
) -> Tensor:
    settings = dict(zip(("padding_idx", "max_norm", "norm_type"), rest, strict=False), **k)
    if settings.get("max_norm") is not None or any(rest[3:]) or k.get("scale_grad_by_freq"):
        raise Unsupported("an adapted embedding has max_norm, scale_grad_by_freq or sparse")
    y = _by_sample(func, segments, (input, weight, *rest), k)
    if (change := _parts(weight).low_rank) is None:
        return y
    core, left, right = _factors(change, y)
    added = _through_core(segments, left.T[input], core if core.ndim == 2 else core.mT) @ right
    if (padding := settings.get("padding_idx")) is not None:  # that row has no gradient
        added = torch.where(input[..., None] == padding % left.shape[1], added.detach(), added)
    return y + added


def _dense_layer(func: Any, segments: Segments, *args: Any, **kwargs: Any) -> Tensor:
    if any(isinstance(x, TaskWeight) and x.per_task.low_rank for x in (*args, *kwargs.values())):
        raise Unsupported(f"the model passes a weight with a low-rank change to {func.__name__}")
    return _by_sample(func, segments, args, kwargs)


def _by_sample(func: Any, segments: Segments, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Without the low-rank changes. The first plain tensor among the arguments is the samples."""
    plain = [i for i, x in enumerate(args) if isinstance(x, Tensor) and type(x) is not TaskWeight]
    if not plain:
        raise Unsupported(f"the model passes an adapted weight to {func.__name__} without samples")

    def for_task(task: int, samples: Tensor) -> Tensor:
        def own(x: Any) -> Any:
            if not isinstance(x, TaskWeight):
                return x
            return x.per_task.base if x.per_task.own is None else rows[x.per_task.own][task]

        given = (samples if i == plain[0] else own(x) for i, x in enumerate(args))
        return func(*given, **{name: own(x) for name, x in kwargs.items()})

    weights = (x.per_task.own for x in (*args, *kwargs.values()) if isinstance(x, TaskWeight))
    if not (rows := {own: own.unbind() for own in weights if own is not None}):
        return for_task(0, args[plain[0]])
    return torch.cat([for_task(*part) for part in enumerate(segments.split(args[plain[0]]))])


def _factors(change: Change, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    core, left, right = change
    assert left is not None
    assert right is not None
    return core, left.to(like.dtype), right.to(like.dtype)


def _through_core(segments: Segments, inner: Tensor, core: Tensor) -> Tensor:
    """The one place where a low-rank change differs between the tasks: [..., q] to [..., p]."""
    stacked = segments.stacked(inner).to(core.dtype)
    mixed = stacked * core[:, None] if core.ndim == 2 else stacked @ core.mT
    return segments.unstacked(mixed.to(inner.dtype), inner)


_LAYERS: dict[Any, Callable[..., Tensor]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    functional.embedding: _embedding,
    **dict.fromkeys((functional.conv1d, functional.conv2d, functional.conv3d), _convolution),
}
