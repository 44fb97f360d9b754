"""Getting work and small tables to a device without waiting for it.

On the CPU, where the GPU kernels run under emulation, all of this is trivial.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..errors import BackendError

_Value = TypeVar("_Value")
_ARENA_WORDS = 1 << 20
_KEPT_UPLOADS = 8


def on_device(device: torch.device) -> AbstractContextManager[object]:
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return nullcontext()
    return torch.cuda.device(device)


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Stream")


def stream_getter(device: torch.device) -> Callable[[int], int]:
    """Returns a function that maps a device's index to the handle of its current stream."""
    # The public current_stream() builds a Python object, which a small step would feel.
    return torch._C._cuda_getCurrentRawStream if device.type == "cuda" else lambda _: 0


def current_stream(device: torch.device) -> int:
    return stream_getter(device)(device.index)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class _Arena:
    """Pinned memory for the uploads of CUDA graphs.

    A graph reads its source again at each replay, so that may never be reused. And none can be
    pinned during a capture, so it is set aside beforehand.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int64, device="cpu")
        self._given: list[Tensor] = []

    def refill(self, words: int) -> None:
        if len(self._free) < max(_ARENA_WORDS // 2, 2 * words):
            with torch.inference_mode(False):
                size = max(_ARENA_WORDS, 4 * words)
                self._free = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True)

    def hold(self, words: Tensor) -> Tensor:
        if len(self._free) < words.numel():
            raise BackendError(
                "No pinned memory is set aside for this CUDA graph. Run the same call once before "
                "you capture it, and capture fewer steps at a time."
            )
        held, self._free = self._free[: words.numel()], self._free[words.numel() :]
        self._given.append(held)
        return held.view(words.shape).copy_(words)


@cache
def _arena() -> _Arena:
    return _Arena()


def upload(words: Tensor, device: torch.device) -> Tensor:
    """Copies int64 `words` on the current stream."""
    if device.type != "cuda":
        return words.clone()
    if is_capturing(device):
        return _arena().hold(words).to(device, non_blocking=True)
    _arena().refill(words.numel())
    return words.pin_memory().to(device, non_blocking=True)


class Uploads(Generic[_Value]):
    """A cache of the last few uploads. It pays because gradients mostly reuse their addresses."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: OrderedDict[Hashable, _Value] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if is_capturing(self._device):  # a graph needs a copy that lives as long as it does
            return make()
        key = key, current_stream(self._device)  # another stream may not have seen the upload
        if (value := self._recent.get(key)) is None:
            value = self._recent[key] = make()
            if len(self._recent) > _KEPT_UPLOADS:
                self._recent.popitem(last=False)
        return value
