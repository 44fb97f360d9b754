"""From a back end's name to the back end."""

import torch

from ..errors import BackendError, check_choice, warn
from . import cpu
from .interface import Backend
from .reference import ReferenceBackend


def availability() -> dict[str, str | None]:
    """For each back end, why it cannot run, or None if it can."""
    return {
        "reference": None,
        "cpu": cpu.UNAVAILABLE,
        "triton": "this release has no Triton kernels",
        "cuda": "this release has no CUDA kernels",
    }


def select(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Backend:
    """`dtype` is that of the arithmetic. "auto" takes the kernels wherever there are any."""
    reasons = availability()
    check_choice("backend", name, ["auto", *reasons])
    has_kernels = device.type == "cpu" and dtype == torch.float32
    if name == "auto":
        if has_kernels and reasons["cpu"]:
            warn(f"Using the slower reference back end: {reasons['cpu']}.")
        name = "cpu" if has_kernels and not reasons["cpu"] else "reference"
    if name == "cpu" and not has_kernels:
        reasons["cpu"] = f"it computes in float32 on the CPU, not in {dtype} on {device}"
    if reasons[name]:
        raise BackendError(f"backend={name!r} cannot run: {reasons[name]}. Use backend='auto'.")
    return cpu.CpuBackend() if name == "cpu" else ReferenceBackend()
