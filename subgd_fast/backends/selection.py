"""Finds a back end by its name, or chooses one for "auto"."""

from collections.abc import Callable
from functools import cache, partial

import torch

from ..errors import BackendError, InputError, check_choice, warn
from . import cpu, cuda, triton
from .interface import Backend
from .reference import ReferenceBackend
from .self_checks import Check, products

NAMES = "reference", "cpu", "triton", "cuda"


def checked_device(device: torch.device | str | int) -> torch.device:
    """Checks a device, and returns it with its index, as tensors report it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"device={device!r} cannot be used ({cause}). Name one that torch has here."
        ) from error


def why_unavailable(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if name == "reference":
        return None
    if name == "cpu" and (device.type != "cpu" or dtype != torch.float32):
        return f"it computes in float32 on the CPU, not in {dtype} on {device}"
    if dtype != torch.float32:
        return f"it computes in float32, not in {dtype}"
    if name == "cpu":
        return cpu.UNAVAILABLE
    return (triton if name == "triton" else cuda).unavailable(device)


def availability() -> dict[str, str | None]:
    """For each back end, why it cannot run on any device here, or None if it can."""
    host = torch.device("cpu")
    gpu = checked_device("cuda") if torch.cuda.is_available() else host
    return {
        name: why_unavailable(name, host if name == "cpu" else gpu, torch.float32) for name in NAMES
    }


def select(
    name: str, device: torch.device, dtype: torch.dtype = torch.float32, check: Check = products
) -> Backend:
    """`dtype` is that of the arithmetic. "auto" takes the kernels wherever there are any; those of
    a GPU must first pass `check`, which covers the ops that the caller needs."""
    check_choice("backend", name, ["auto", *NAMES])
    if name != "auto":
        if reason := why_unavailable(name, device, dtype):
            raise BackendError(f"backend={name!r} cannot run: {reason}. Use backend='auto'.")
        return _build(name, device)
    if dtype != torch.float32 or device.type not in ("cpu", "cuda"):
        return ReferenceBackend()
    if device.type == "cuda":
        return first_sound(("cuda", "triton"), device, check)
    if cpu.UNAVAILABLE:
        warn(f"Using the slower reference back end: {cpu.UNAVAILABLE}.")
        return ReferenceBackend()
    return cpu.CpuBackend()


def _build(name: str, device: torch.device) -> Backend:
    if name == "cuda":
        rest = "reference" if triton.unavailable(device) else "triton"
        return cuda.CudaBackend(_build(rest, device))
    if name == "triton":
        return triton.TritonBackend()
    return cpu.CpuBackend() if name == "cpu" else ReferenceBackend()


@cache
def first_sound(names: tuple[str, ...], device: torch.device, check: Check) -> Backend:
    reasons, candidates = [], list[tuple[str, Callable[[], Backend]]]()
    for name in names:
        if reason := why_unavailable(name, device, torch.float32):
            reasons.append(f"{name} cannot run: {reason}")
        else:
            candidates.append((name, partial(_build, name, device)))
    if [name for name, _ in candidates] == ["cuda", "triton"]:  # Triton may be what fails
        candidates.append(("cuda without Triton", lambda: cuda.CudaBackend(ReferenceBackend())))

    backend: Backend = ReferenceBackend()
    failed = False
    for label, build in candidates:
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast("cpu", enabled=False),
            ):
                check(candidate := build(), device)
        except Exception as error:  # a compiler, a driver or the comparison failed
            reasons.append(f"{label} failed its check: {type(error).__name__}: {error}")
            failed = True
        else:
            backend = candidate
            break
    if failed or backend.name == "reference":
        warn(f"Using the {backend.name} back end on {device}, because {'; '.join(reasons)}.")
    return backend
