"""subgd inspect"""

import math
from argparse import Namespace
from itertools import accumulate
from typing import Any

from ..sizes import format_size
from ..subspace.subspace import Subspace
from .tables import facts, table

_SHOWN = 16


def run(args: Namespace) -> dict[str, Any]:
    space = Subspace.load(args.file)
    energy = space.energy_by_tensor()
    return {
        "file": args.file,
        "rank": space.rank,
        "effective_rank": space.effective_rank,
        "parameters": space.size,
        "task_count": space.task_count,
        "dtype": str(space.dtype).removeprefix("torch."),
        "basis_bytes": space.nbytes,
        "weighting": space.contents.weighting,
        "scaling": space.contents.scaling,
        "base_fingerprint": space.base_fingerprint,
        "trace": space.trace,
        "captured_energy": space.captured_energy,
        "eigenvalues": space.spectrum[: space.rank].tolist(),
        "tensors": [
            {"name": name, "shape": shape, "energy": energy[name]}
            for name, shape in zip(space.names, space.shapes, strict=True)
        ],
    }


def render(report: dict[str, Any]) -> str:
    summary = {
        "parameters": f"{report['parameters']:,} in {len(report['tensors'])} tensors",
        "tasks": report["task_count"],
        "rank": f"{report['rank']}, holding {report['captured_energy']:.1%} of their energy",
        "effective rank": f"{report['effective_rank']:.2f}",
        "basis": f"{format_size(report['basis_bytes'])} as {report['dtype']}",
        "weights": f"{report['weighting']}, scaling {report['scaling']}",
        "base fingerprint": report["base_fingerprint"],
    }
    shares = [value / report["trace"] for value in report["eigenvalues"]]
    columns = zip(report["eigenvalues"], shares, accumulate(shares), strict=True)
    spectrum = [
        (index, f"{value:.4g}", f"{share:.1%}", f"{total:.1%}")
        for index, (value, share, total) in enumerate(columns, start=1)
    ]
    tensors = [
        (t["name"], f"{math.prod(t['shape']) / report['parameters']:.1%}", f"{t['energy']:.1%}")
        for t in sorted(report["tensors"], key=lambda tensor: -tensor["energy"])
    ]
    return "\n\n".join(
        [
            facts(summary),
            _top(("direction", "eigenvalue", "energy", "so far"), spectrum),
            _top(("tensor", "parameters", "energy"), tensors),
        ]
    )


def _top(header: tuple[str, ...], rows: list[Any]) -> str:
    rest = f"\n... and {len(rows) - _SHOWN} more; --json lists all" if len(rows) > _SHOWN else ""
    return table(header, rows[:_SHOWN]) + rest
