"""How far memory rises during a call."""

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path

import torch

_STATUS, _CLEAR = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def watch_peak(device: torch.device) -> Callable[[], int | None]:
    """Returns a function that gives the highest rise since now, or None where nothing tells."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - allocated
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
        _CLEAR.write_text("5")  # forgets the peak
    except (OSError, AttributeError):  # not Linux, or not glibc
        return lambda: None
    resident = _bytes_of("VmRSS")
    return lambda: max(0, _bytes_of("VmHWM") - resident)


def _bytes_of(field: str) -> int:
    return 1024 * int(_STATUS.read_text().split(f"{field}:")[1].split()[0])
