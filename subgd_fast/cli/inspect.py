"""subgd inspect"""

import math
from argparse import Namespace
from itertools import accumulate
from typing import Any

from matplotlib.figure import Figure

from ..diagnosis.diagnosing import of_contents
from ..diagnosis.plots import figure_of
from ..diagnosis.verdict import Diagnosis
from ..sizes import format_size
from ..subspace.spectrum import NOISE_FLOOR
from ..subspace.subspace_file import SubspaceFile
from .pictures import check_picture_path, save_picture
from .text import facts, form_of, table

_SHOWN = 16


def run(args: Namespace) -> dict[str, Any]:
    """Reads the basis a block at a time: it may be larger than memory."""
    file = SubspaceFile(args.file)
    picture = None if args.plot is None else args.plot or f"{args.file}.png"
    if picture:
        check_picture_path(picture)
    contents, diagnosis = file.contents, of_contents(file.contents)
    energy = file.energy_by_tensor()
    if picture:
        save_picture(_draw(file, diagnosis), picture)
    return {
        "file": args.file,
        "rank": file.rank,
        "effective_rank": contents.effective_rank,
        "parameters": contents.layout.size,
        "task_count": contents.task_count,
        "dtype": str(file.dtype).removeprefix("torch."),
        "form": file.form,
        "per_tensor": contents.per_tensor,
        "compression_loss": contents.compression_loss,
        "basis_bytes": file.basis_bytes,
        "weighting": contents.weighting,
        "scaling": contents.scaling,
        "method": contents.method,
        "error_bound": contents.error_bound,
        "base_fingerprint": contents.base_fingerprint,
        "trace": contents.trace,
        "captured_energy": contents.captured_energy(file.rank),
        "eigenvalues": contents.spectrum[: file.rank].tolist(),
        "effective_rank_by_tasks": contents.growth,
        "tensors": [
            {"name": name, "shape": shape, "energy": energy[name]}
            for name, shape in zip(contents.layout.names, contents.layout.shapes, strict=True)
        ],
        "diagnosis": diagnosis.as_dict(),
        "picture": picture,
    }


def _draw(file: SubspaceFile, diagnosis: Diagnosis) -> Figure:
    figure = figure_of(diagnosis, spare_panels=1)
    spectrum = figure.axes[0]
    known = file.contents.spectrum
    shares = (known[known > known[0] * NOISE_FLOOR**2] / file.contents.trace).tolist()
    places = range(1, len(shares) + 1)
    spectrum.semilogy(places, shares, ".-", color="0.6", label="dropped")
    spectrum.semilogy(places[: file.rank], shares[: file.rank], "o-", label="kept")
    spectrum.set(xlabel="direction", ylabel="eigenvalue / trace", title="Spectrum")
    spectrum.legend()
    return figure


def render(report: dict[str, Any]) -> str:
    summary = {
        "parameters": f"{report['parameters']:,} in {len(report['tensors'])} tensors",
        "tasks": report["task_count"],
        "rank": f"{report['rank']}, holding {report['captured_energy']:.1%} of their energy",
        "effective rank": f"{report['effective_rank']:.2f}",
        "basis": f"{format_size(report['basis_bytes'])} as {report['dtype']}, {form_of(report)}",
        "weights": f"{report['weighting']}, scaling {report['scaling']}",
        "base fingerprint": report["base_fingerprint"],
        "method": report["method"],
    }
    if report["error_bound"] is not None:
        summary["error"] = f"at most {report['error_bound']:.1%} of the best subspace's energy"
    if report["picture"]:
        summary["picture"] = report["picture"]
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
            f"Will it help?\n{report['diagnosis']['explanation']}",
            _top(("direction", "eigenvalue", "energy", "so far"), spectrum),
            _top(("tensor", "parameters", "energy"), tensors),
        ]
    )


def _top(header: tuple[str, ...], rows: list[Any]) -> str:
    rest = f"\n... and {len(rows) - _SHOWN} more; --json lists all" if len(rows) > _SHOWN else ""
    return table(header, rows[:_SHOWN]) + rest
