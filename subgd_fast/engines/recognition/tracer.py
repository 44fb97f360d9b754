"""Watching every torch call that a function makes, on tensors that hold no values.

Unlike torch.fx, this patches nothing that other threads share, and the function sees real tensors
of real shapes, so it takes the branches that it would take in training.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...backends.networks import Unsupported
from ...backends.strides import merged_axes

Function = Callable[..., Any]


def spellings(*names: str) -> list[Function]:
    """The functions of these names in torch and in torch.nn.functional, and the methods."""
    owners = torch, functional, Tensor
    return [getattr(owner, name) for name in names for owner in owners if hasattr(owner, name)]


def each(names: str, rule: Function) -> dict[Function, Function]:
    """One rule for all spellings of these names."""
    return dict.fromkeys(spellings(*names.split()), rule)


def _getters(*names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names]


_QUERIES = {
    *spellings("size", "dim", "ndimension", "numel", "__len__", "is_floating_point"),
    *_getters("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu"),
}
_VIEWS = {
    *spellings("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze"),
    *spellings("unsqueeze", "transpose", "swapaxes", "permute", "select", "__getitem__"),
    *spellings("t", "movedim", "narrow", "chunk", "split", "unbind", "expand", "expand_as"),
    *(Tensor.unfold, *_getters("T", "mT")),
}
_CONVERSIONS = set(
    spellings("contiguous", "float", "long", "int", "to", "cpu", "type", "type_as", "clone")
)


def geometry(view: Tensor) -> tuple[int, list[tuple[int, int]]]:
    """Equal for views that go through the same entries in the same order, whatever their shapes."""
    return int(view.storage_offset()), merged_axes(view)


def _is_plain(argument: Any) -> bool:
    """Holds no tensor, whose values could decide what an op does."""
    if isinstance(argument, tuple | list):
        return all(map(_is_plain, argument))
    if isinstance(argument, slice):
        return _is_plain((argument.start, argument.stop, argument.step))
    return not isinstance(argument, Tensor)


def shares_memory(views: Any, whole: Tensor) -> bool:
    """Whether an op gave one view or several, and copied nothing."""
    start = whole.untyped_storage().data_ptr()
    return all(
        view.untyped_storage().data_ptr() == start and view.dtype == whole.dtype
        for view in (views if isinstance(views, tuple) else [views])
    )


class Tracer(TorchFunctionMode):
    """Gives each tensor a meaning, which its views inherit. Any call without a rule is refused."""

    label: ClassVar[str]
    rules: ClassVar[dict[Function, Function]]

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.saw_shapes = False  # so it may do something else for another number of samples
        self.calls = 0
        self._meanings: dict[int, tuple[Tensor, Any]] = {}
        self._refusal: Unsupported | None = None

    def trace(self, function: Function, *args: Any) -> Any:
        try:
            with torch.enable_grad(), self:
                result = function(*args)
        except Exception as error:  # if it is the caller's fault, the general engine will say so
            raise self._refusal or Unsupported(f"{self.label} fails when traced") from error
        if self._refusal:  # the function caught it
            raise self._refusal
        return result

    def refuse(self, what: str) -> Unsupported:
        self._refusal = self._refusal or Unsupported(f"{self.label} {what}")
        return self._refusal

    def placeholder(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def mark(self, tensor: Tensor, meaning: Any) -> Tensor:
        """Gives the tensor this meaning, and returns it."""
        self._meanings[id(tensor)] = tensor, meaning
        return tensor

    def meaning_of(self, tensor: Any) -> Any:
        return self._meanings.get(id(tensor), (None, None))[1]

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, self.calls = kwargs or {}, self.calls + 1
        name = (getattr(func, "__self__", func) if func.__name__ == "__get__" else func).__name__
        if not torch.is_grad_enabled() or torch.is_autocast_enabled(self.device.type):
            raise self.refuse("runs under autocast or without gradients")
        if func in self.rules:
            try:
                return self.rules[func](self, *args, **kwargs)
            except TypeError as error:
                raise self.refuse(f"calls {name} with arguments that are not native") from error
        if func in _QUERIES:
            self.saw_shapes = True
            return func(*args, **kwargs)
        result = None
        if args and func in _CONVERSIONS and self.meaning_of(args[0]) is not None:
            # Tried on no entries, since a copy would lose the view's place in its buffer.
            converted = func(args[0].new_empty((0,) * args[0].ndim), *args[1:], **kwargs)
            if isinstance(converted, Tensor) and converted.device == args[0].device:
                result = self.converted(args[0], converted.dtype, copied=name == "clone")
        by_shape = name.endswith("_as") or _is_plain([*args[1:], *kwargs.values()])
        if args and func in _VIEWS and by_shape and self.meaning_of(args[0]) is not None:
            self.saw_shapes = True
            result = self.viewed(args[0], lambda whole: func(whole, *args[1:], **kwargs))
        if result is None:
            raise self.refuse(f"calls {name}, which is not native there")
        return result

    def converted(self, tensor: Tensor, dtype: torch.dtype, copied: bool) -> Tensor | None:
        """The tensor in this dtype, or None if the conversion is not native."""
        return tensor if dtype == tensor.dtype else None

    def viewed(self, tensor: Tensor, take: Function) -> Any:
        """One view or a tuple of them; None if that is not native."""
        if not shares_memory(views := take(tensor), tensor):
            return None
        for view in views if isinstance(views, tuple) else [views]:
            self.mark(view, self.meaning_of(tensor))
        return views
