"""Our own products are in full float32, whatever the caller allows for those of a model.

Torch's switches for TF32 and bfloat16 products hold for the whole process. Those that are on are
off from the first thread's entry to the last one's exit, and are then as they were.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import backends

from .forks import ForkableLock

_LOCK, _RESTORING = ForkableLock(), ExitStack()
_users = 0

# From torch 2.9 on, each kind of op has a switch of its own beside the two older ones.
_SWITCHES: list[Any] = [
    switch
    for library in (backends.cuda, backends.cudnn, backends.mkldnn)
    for op in ("matmul", "conv", "rnn")
    if hasattr(switch := getattr(library, op, None), "fp32_precision")
]
_OLDER: list[tuple[Callable[[], Any], Callable[[Any], None], object]] = [
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    (lambda: backends.cudnn.allow_tf32, partial(setattr, backends.cudnn, "allow_tf32"), False),
]


def _restore(switch: Any, precision: str) -> None:
    switch.fp32_precision = "none"  # which follows the wider switch, as it may have done before
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


def _switch_off() -> None:
    """Torch refuses to read an older switch that disagrees with the newer ones, so both are set."""
    before = [(switch, switch.fp32_precision) for switch in _SWITCHES]
    for switch, precision in before:
        _RESTORING.callback(_restore, switch, precision)
    for read, write, full in _OLDER:
        with suppress(RuntimeError):  # the caller has used the newer ones
            if (allowed := read()) != full:
                _RESTORING.callback(write, allowed)
                write(full)
    for switch in _SWITCHES:
        if switch.fp32_precision not in ("none", "ieee"):
            switch.fp32_precision = "ieee"


@contextmanager
def full_precision() -> Iterator[None]:
    global _users
    with _LOCK:
        if not _users:
            _switch_off()
        _users += 1
    try:
        yield
    finally:
        with _LOCK:
            _users -= 1
            if not _users:
                _RESTORING.close()


@contextmanager
def exactly(device: torch.device) -> Iterator[None]:
    """With autocast off too. torch.compile cannot trace the switches, and leaves them alone."""
    with torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
        if torch.compiler.is_compiling():
            yield
        else:
            with full_precision():
                yield
