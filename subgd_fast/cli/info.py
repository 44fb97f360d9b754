"""subgd info"""

import platform
from argparse import Namespace
from typing import Any

import torch

from .. import __version__
from ..backends import cpu
from ..backends.selection import availability
from .text import facts


def run(args: Namespace) -> dict[str, Any]:
    native = cpu.UNAVAILABLE is None
    return {
        "version": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "backends": {
            name: {"available": reason is None, "reason": reason}
            for name, reason in availability().items()
        },
        "instruction_set": cpu.instruction_set() if native else None,
        "instruction_sets": cpu.instruction_sets(),
        "threads": cpu.thread_count() if native else torch.get_num_threads(),
    }


def render(report: dict[str, Any]) -> str:
    compiled = [
        name if supported else f"{name} (not on this processor)"
        for name, supported in report["instruction_sets"].items()
    ]
    return facts(
        {
            "subgd_fast": "{version} (torch {torch}, Python {python})".format(**report),
            **{
                f"back end {name}": "available" if b["available"] else f"unavailable: {b['reason']}"
                for name, b in report["backends"].items()
            },
            "instruction set": report["instruction_set"] or "none",
            "compiled for": ", ".join(compiled) or "none",
            "threads": report["threads"],
        }
    )
