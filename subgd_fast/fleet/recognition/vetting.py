"""What tracing cannot see: hooks, overridden methods, and state that Python code keeps."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...backends.networks import Unsupported
from ...models import EulerStateSpace

_KNOWN = {
    *(nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict),
    *(nn.Linear, nn.LSTM, EulerStateSpace, nn.Dropout, nn.Identity, nn.Flatten, nn.Unflatten),
    *(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU),
}
_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_MACHINERY = "__call__", "_call_impl", "_wrapped_call_impl", "train", "eval"
_DEPTH = 6


def vet_model(model: nn.Module) -> None:
    if any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS):
        raise Unsupported("a hook is registered for all modules")
    for name, part in model.named_modules():
        label = f"{type(part).__name__} {name!r}" if name else type(part).__name__
        stock: Any = next(kind for kind in type(part).__mro__ if _is_stock(kind))
        if stock not in _KNOWN:
            raise Unsupported(f"{label} is not a native layer")
        if has_hooks(part):
            raise Unsupported(f"{label} has a hook")
        # A container has no forward pass to override.
        methods = [*_MACHINERY, *(["forward"] * (stock.forward is not nn.Module.forward))]
        if stock is EulerStateSpace:
            methods.append("check_inputs")
        for method in methods:
            if getattr(type(part), method) is not getattr(stock, method):
                raise Unsupported(f"{label} is a subclass with its own {method}()")
        if not {"forward", *methods}.isdisjoint(vars(part)) or part._compiled_call_impl:
            raise Unsupported(f"{label} has a method replaced or compiled")
    for name, param in model.named_parameters():
        if param._backward_hooks or param._post_accumulate_grad_hooks:
            raise Unsupported(f"parameter {name!r} has a hook")
        if type(param) is not nn.Parameter or param.layout != torch.strided:
            raise Unsupported(f"parameter {name!r} is not a plain tensor")
        if param.dtype != torch.float32:
            raise Unsupported(f"parameter {name!r} is {param.dtype}, not float32")


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, f"_{kind}") for kind in _HOOKS)


def _is_stock(kind: type) -> bool:
    return kind is EulerStateSpace or kind.__module__.startswith("torch.")


@contextmanager
def stateless(function: Any, label: str) -> Iterator[None]:
    """Refuses a function that draws random numbers or changes what it can reach meanwhile, since
    its next call could then do something else."""

    def snapshot() -> list[Any]:
        roots = [function, np.random.get_state(legacy=False)]
        return [random.getstate(), *_state_of(roots, _DEPTH + 1, set())]

    before = snapshot()
    yield
    if snapshot() != before:
        raise Unsupported(f"{label} changes Python state or draws random numbers when it runs")


def _state_of(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, float | int | str | bytes | None):
        yield repr(value) if isinstance(value, float) else value  # NaN differs from itself
    elif isinstance(value, np.ndarray | np.generic):
        yield value.flat[:1024].tobytes()
    elif isinstance(value, random.Random):
        yield value.getstate() if type(value) is random.Random else object()
    elif isinstance(value, np.random.Generator):
        yield repr(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState):
        yield from _state_of(value.get_state(legacy=False), _DEPTH, set())
    elif isinstance(value, Iterator):
        yield object()  # its place cannot be read, so it counts as changed
    elif depth and id(value) not in seen and not isinstance(value, Tensor | ModuleType):
        seen.add(id(value))
        if isinstance(value, list | tuple | dict | set):
            yield len(value)
        # Nesting of modules costs no depth, or that of a deep model would go unseen.
        for part in _parts_of(value):
            yield from _state_of(part, _DEPTH if isinstance(part, nn.Module) else depth - 1, seen)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        items = list(value.values() if isinstance(value, dict) else value)
        return items if len(items) < 256 else items[-256:]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, FunctionType | type) and (value.__module__ or "").startswith("torch."):
        return []
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        return [*named, *cells, value.__defaults__, *vars(value).values()]
    fields = list(getattr(value, "__dict__", {}).values())
    return [*fields, *value.__bases__] if isinstance(value, type) else [*fields, type(value)]
