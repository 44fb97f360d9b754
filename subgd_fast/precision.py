"""Our own products are in full float32, whatever the caller allows for those of a model.

Torch's switches for TF32 and bfloat16 products hold for the whole process. Those that are on are
off from the first thread's entry to the last one's exit, and are then as they were.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import backends

from .forks import ForkableLock

_LOCK, _RESTORING = ForkableLock(), ExitStack()
_users = 0

_HAS_NARROW_SWITCHES = hasattr(backends, "fp32_precision")  # as from torch 2.9 on


def _restore(switch: Any, precision: str) -> None:
    switch.fp32_precision = "none"  # which follows the wider switch, as it may have done before
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


def _switch_off() -> None:
    b: Any = backends
    has_gpu = torch.cuda.is_initialized()  # cuDNN allows TF32 by default
    with suppress(RuntimeError):  # which torch raises if the caller has used the narrow switches
        if (allowed := torch.get_float32_matmul_precision()) != "highest":
            for switch in (b.cuda.matmul, b.mkldnn.matmul) if _HAS_NARROW_SWITCHES else ():
                _RESTORING.callback(_restore, switch, switch.fp32_precision)
            _RESTORING.callback(torch.set_float32_matmul_precision, allowed)
            torch.set_float32_matmul_precision("highest")
    if not _HAS_NARROW_SWITCHES:
        if has_gpu:
            _RESTORING.callback(setattr, b.cudnn, "allow_tf32", b.cudnn.allow_tf32)
            b.cudnn.allow_tf32 = False
        return
    if has_gpu:  # the wide one first, since a narrow one that is set can never be a default again
        _set_to_ieee(b.cudnn)
    narrow = [b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn]
    for switch in narrow + [b.cudnn.conv, b.cudnn.rnn] * has_gpu:
        if switch.fp32_precision not in ("none", "ieee"):
            _set_to_ieee(switch)


def _set_to_ieee(switch: Any) -> None:
    _RESTORING.callback(_restore, switch, switch.fp32_precision)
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
