"""A step that is the same every time runs as a CUDA graph, without its Python."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..errors import warn
from .process_state import PROCESS_STATE
from .randomness import may_draw

_Result = TypeVar("_Result")

_LEAST_CALLS = 16  # to pay for the two that are watched, and the one that is captured
_MOST_OPS = 50_000
_INDEXING = "index", "index_put", "index_put_", "_index_put_impl_"


class Replayed:
    """Runs a step that will come `calls` times. The step, `run`, must be the same each time, and
    may change only tensors on the device, in place.

    The first call compiles and allocates. The next two are watched. If they run the same ops with
    the same numbers, and never turn to the host, the fourth is captured. From then on each call
    returns the same tensors, filled anew.
    """

    def __init__(self, device: torch.device, calls: int) -> None:
        self._device = device
        self._runtime: Any = getattr(torch, device.type, None)
        self.has_declined = (
            calls < _LEAST_CALLS
            or not hasattr(self._runtime, "CUDAGraph")
            or os.environ.get("SUBGD_CUDA_GRAPHS") == "0"
        )
        self._calls, self._watched = 0, list[list[object]]()
        self._captured: tuple[Any, Any] | None = None

    def __call__(self, run: Callable[[], _Result]) -> _Result:
        if self._captured is None and not self.has_declined:
            self._calls += 1
            with PROCESS_STATE, self._on_the_side():
                if self._calls <= 3:
                    return run() if self._calls == 1 else self._watch(run)
                self._capture(run)
        if self._captured is None:
            return run()
        graph, result = self._captured
        graph.replay()
        return result

    @contextmanager
    def _on_the_side(self) -> Iterator[None]:
        """The default stream cannot be captured, and libraries keep a workspace for each stream."""
        own, side = self._runtime.current_stream(self._device), _side_stream(self._device)
        side.wait_stream(own)
        try:
            with self._runtime.device(self._device), self._runtime.stream(side):
                yield
        finally:
            own.wait_stream(side)

    def _watch(self, run: Callable[[], _Result]) -> _Result:
        compiles = "torch._dynamo" in sys.modules  # compiled code would hide its ops
        eager = torch.compiler.set_stance("force_eager") if compiles else nullcontext()
        with eager, _Watcher() as watcher:
            result = run()
        self._watched.append(watcher.ops)
        self.has_declined = watcher.needs_the_host or watcher.ops != self._watched[0]
        return result

    def _capture(self, run: Callable[[], object]) -> None:
        graph = self._runtime.CUDAGraph()
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = run()
            finally:
                graph.capture_end()
        except Exception as error:  # nothing has run, and any fault of the model's will recur
            self.has_declined = True
            warn(
                f"A step could not be captured in a CUDA graph ({error}), so all run without one. "
                "Set SUBGD_CUDA_GRAPHS=0 to skip the attempt."
            )
        else:
            self._captured = graph, result


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class _Watcher(TorchDispatchMode):
    """Lists the ops with all that a graph would fix: shapes, and numbers from the host."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[object] = []
        self.needs_the_host = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.needs_the_host:
            return func(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        self.ops.append((func, *map(_fixed_part, given)))
        result = func(*args, **kwargs)
        tensors = [x for x in (*given, *tree_leaves(result)) if isinstance(x, Tensor)]
        self.needs_the_host = (
            len(self.ops) > _MOST_OPS or may_draw(func, args, kwargs) or _waits(func, args, tensors)
        )
        return result


def _fixed_part(x: object) -> object:
    if not isinstance(x, Tensor):
        return repr(x)  # so that NaN equals itself
    return repr(x.item()) if x.is_cpu and not x.ndim else x.shape


def _waits(func: Any, args: Any, tensors: list[Tensor]) -> bool:
    name = getattr(func, "_opname", "")
    if any(x.is_cpu and x.ndim for x in tensors):
        return True
    if all(x.is_cpu for x in tensors):
        return False
    if name in ("copy_", "_to_copy"):
        return any(x.is_cpu for x in tensors)
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    looks_at_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # lift_fresh follows the copy in torch.tensor(..., device=...), which is not seen itself.
    return name.startswith(("lift_fresh", "_linalg")) or not looks_at_values.isdisjoint(func.tags)
