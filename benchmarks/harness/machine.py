"""What this machine is."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import subgd_fast as sg
from subgd_fast.backends import cpu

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
