"""Noticing that Python code keeps state, so that its next call could do something else."""

import gc
import io
import logging
import random
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...backends.networks import Unsupported

_DEPTH, _MOST_ITEMS, _MOST_OBJECTS = 6, 256, 100_000
_COLLECTIONS = dict, OrderedDict, set  # of hooks, which are mostly empty
_LSTM_CACHES = "_flat_weights", "_flat_weight_refs"


@contextmanager
def stateless(function: Any, label: str) -> Iterator[None]:
    """Refuses a function that meanwhile draws random numbers or changes what it can reach."""
    before = _Snapshot(function, label)
    yield
    if _Snapshot(function, label).state != before.state:
        raise Unsupported(f"{label} changes Python state or draws random numbers when it runs")


class _Snapshot:
    def __init__(self, root: Any, label: str) -> None:
        self._label = label
        self._seen: dict[int, Any] = {}  # held, so that no id is used again
        self.state: list[Any] = [random.getstate()]
        self._visit(np.random.get_state(legacy=False), _DEPTH)
        self._visit(root, _DEPTH)

    def _visit(self, value: Any, depth: int) -> None:
        kind = type(value)  # isinstance would ask a proxy for its class
        if value is None or issubclass(kind, float | int | str | bytes):
            self.state.append(repr(value) if issubclass(kind, float) else value)  # NaN != NaN
        elif issubclass(kind, Tensor):  # storing one is how a model hands it to a loss
            self._seen[id(value)] = value
            self.state.append(id(value))
        elif issubclass(kind, np.ndarray | np.generic):
            self.state.append(np.asarray(value).flat[:1024].tobytes())
        elif kind is random.Random:
            self.state.append(value.getstate())
        elif issubclass(kind, np.random.RandomState):
            self._visit(value.get_state(legacy=False), _DEPTH)
        elif issubclass(kind, np.random.Generator):
            self._visit(value.bit_generator.state, _DEPTH)
        elif issubclass(kind, ModuleType | io.IOBase | logging.Logger):
            return
        elif issubclass(kind, random.Random) or hasattr(kind, "__next__"):
            raise Unsupported(f"{self._label} holds a {kind.__name__}, whose state cannot be read")
        elif depth and id(value) not in self._seen:
            if len(self._seen) > _MOST_OBJECTS:
                raise Unsupported(f"{self._label} reaches too much Python state to check")
            self._seen[id(value)] = value
            parts = _parts_of(value)
            self.state.append(len(parts))
            half = _MOST_ITEMS // 2
            for part in parts if len(parts) <= _MOST_ITEMS else parts[:half] + parts[-half:]:
                # Nesting of modules costs no depth, or that of a deep model would go unseen.
                self._visit(part, _DEPTH if issubclass(type(part), nn.Module) else depth - 1)


def _parts_of(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, FunctionType | type):
        if str(value.__module__).split(".")[0] in ("torch", "builtins", "subgd_fast"):
            return []
        if kind is not FunctionType:
            return [*vars(value).values(), *value.__bases__]
        named = [value.__globals__.get(name) for name in _globals_of(value.__code__)]
        cells = gc.get_referents(*value.__closure__ or ())
        return [*named, *cells, value.__defaults__, value.__kwdefaults__, *vars(value).values()]
    if issubclass(kind, nn.Module):
        held = [part for name, part in vars(value).items() if name not in _LSTM_CACHES]
        return [kind, *(part for part in held if type(part) not in _COLLECTIONS or part)]
    return gc.get_referents(value)  # the one way to see into slots, deques and partials alike


def _globals_of(code: CodeType) -> list[str]:
    """With the names of attributes among them, which at worst adds a global to look at."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _globals_of(nested))]
