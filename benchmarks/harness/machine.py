"""What this machine is, and what it can do at best."""

import os
import platform
import subprocess
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import subgd_fast as sg
from subgd_fast.backends import cpu
from subgd_fast.backends.basis import allocate

from .timing import CPU, seconds_per_call

Limits = dict[str, float]  # bytes or floating-point operations per second

_PEERS = "numpy", "scipy", "scikit-learn", "dask", "torchopt", "higher", "triton", "safetensors"


def describe() -> dict[str, Any]:
    versions = {"subgd_fast": sg.__version__, "torch": str(torch.__version__)}
    for name in (*_PEERS, "pytest-benchmark"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    hardware = {
        "processor": _processor(),
        "instruction set": cpu.instruction_set(),
        "cores": core_count(),
        "threads": torch.get_num_threads(),
        "memory bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "system": f"{platform.system()} {platform.machine()}",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }
    versions |= {"python": platform.python_version(), "commit": _commit()}
    return {"hardware": hardware, "versions": versions}


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def measure_limits(device: torch.device, folder: Path, size: int) -> Limits:
    """The best of several tries, on `size` bytes. That should be far more than the caches hold."""
    side = round((size / 256) ** 0.5) * (1 if device == CPU else 4)
    limits = {"bandwidth": _bandwidth(device, size)}
    for name, dtype in (("sgemm", torch.float32), ("dgemm", torch.float64)):
        limits[name] = _product_rate(torch.randn(side, side, dtype=dtype, device=device))
    return limits | _disk_rates(folder / "limit", size) if device == CPU else limits


def evict(*files: Path) -> None:
    """Drops them from the page cache, where the system can."""
    if hasattr(os, "posix_fadvise"):
        for file in files:
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _least_seconds(function: Callable[[], object], device: torch.device) -> float:
    return min(seconds_per_call(function, 1, device) for _ in range(7))


def _bandwidth(device: torch.device, size: int) -> float:
    """Of reading on a processor, and of copying on a GPU."""
    memory = allocate((size // 4,), torch.float32, device).fill_(1)
    first, second = memory.chunk(2)
    readers = memory.sum, memory.amax, lambda: torch.dot(first, second)
    ways = readers if device == CPU else (lambda: second.copy_(first),)
    return size / min(_least_seconds(way, device) for way in ways)


def _product_rate(square: torch.Tensor) -> float:
    out = torch.empty_like(square)
    seconds = _least_seconds(lambda: torch.mm(square, square, out=out), square.device)
    return 2 * len(square) ** 3 / seconds


def _disk_rates(file: Path, size: int) -> Limits:
    block = bytearray(os.urandom(min(size, 4 << 20)))

    def write() -> None:
        with file.open("wb", buffering=0) as opened:
            for _ in range(size // len(block)):
                opened.write(block)
            os.fsync(opened.fileno())

    def read() -> None:
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(block):
                pass

    writes, reads = [], []
    for _ in range(2):
        writes.append(seconds_per_call(write))
        evict(file)
        reads.append(seconds_per_call(read))
        file.unlink()
    return {"disk read": size / min(reads), "disk write": size / min(writes)}


def _processor() -> str:
    with suppress(OSError, IndexError):
        line = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0]
        return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _commit() -> str:
    command = "git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return "unknown"
