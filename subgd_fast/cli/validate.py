"""subgd validate"""

import json
import math
import sys
import time
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import InputError, check_seed
from ..files import atomic_write, check_destination
from ..validation.study import Study
from .pictures import save_picture
from .text import table

_HEADER = "shots", "mean", "95%", "paper", "median", "95%", "paper", "p", "lr", "steps", "diverged"
_LEGEND = (
    "p is Wilcoxon's signed-rank test against the best median at that support size.\n"
    "A test task that diverges is counted, and scored unadapted."
)


def run(args: Namespace) -> dict[str, Any]:
    check_seed(args.seed)
    data = [Path(folder) for folder in args.data or ()]
    for folder in data:
        if not folder.is_dir():
            raise InputError(f"--data {folder} is not a folder. Name the one that holds the data.")
    out = Path(args.out or "subgd-validation")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Name a folder.")
    out.mkdir(parents=True, exist_ok=True)
    prefix = out / (f"{args.suite}-quick" if args.quick else args.suite)
    check_destination(f"{prefix}.json")

    start = time.perf_counter()

    def announce(stage: str) -> None:
        print(f"[{time.perf_counter() - start:5.0f} s] {stage}", file=sys.stderr, flush=True)

    study = Study(out, args.seed, args.quick, data, announce)
    study.depends_on(args.suite)
    found = import_module(f"..validation.suites.{args.suite}", __package__).run(study)
    pictures = {f"{prefix}-{name}.png": figure for name, figure in found.figures.items()}
    for path, figure in pictures.items():
        save_picture(figure, path)
    report = {
        "suite": args.suite,
        "title": found.title,
        "score": found.score,
        "quick": args.quick,
        "seed": args.seed,
        "departures": found.departures,
        "rows": found.described_rows(),
        "measurements": found.measurements,
        "checks": found.checks,
        "passed": all(check["passed"] for check in found.checks),
        "pictures": list(pictures),
        "file": f"{prefix}.json",
        "seconds": time.perf_counter() - start,
    }
    report = _without_nan(report)
    with atomic_write(report["file"]) as temporary:
        temporary.write_text(json.dumps(report, indent=2))
    return report


def _without_nan(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _without_nan(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def _cells(row: dict[str, Any]) -> list[object]:
    cells = [row["method"], row["shots"]]
    for statistic in ("mean", "median"):
        interval = " to ".join(map(_number, row[f"{statistic}_interval"]))
        cells += [_number(row[statistic]), interval, _number(row[f"paper_{statistic}"])]
    p = "best" if row["p"] is None else _number(row["p"], 1)
    return [*cells, p, _number(row["lr"], 2), _number(row["steps"]), row["diverged"]]


def render(report: dict[str, Any]) -> str:
    parts = [f"\n{report['title']}" + (": the quick form" if report["quick"] else "")]
    for name in dict.fromkeys(row["table"] for row in report["rows"]):
        label = report["score"] + ("" if name == "main" else f", {name}")
        rows = (_cells(row) for row in report["rows"] if row["table"] == name)
        filled = [c for c in zip((label, *_HEADER), *rows, strict=True) if set(c[1:]) != {""}]
        header, *cells = zip(*filled, strict=True)
        parts.append(table(header, cells))
    parts.append(_LEGEND)
    for name, columns in report["measurements"].items():
        lines = zip(*(map(_number, values) for values in columns.values()), strict=True)
        parts.append(f"{name}\n{table(list(columns), lines)}")
    if report["departures"]:
        parts.append("\n- ".join(["Where this run departs from the paper:", *report["departures"]]))
    parts.append("\n".join(map(_worded, report["checks"])))
    beside = ", with pictures beside it" if report["pictures"] else ""
    parts.append(f"It took {report['seconds']:.0f} s. The results are in {report['file']}{beside}.")
    return "\n\n".join(parts)


def _worded(check: dict[str, Any]) -> str:
    outcome = "passed" if check["passed"] else "FAILED"
    return f"{outcome}  {check['claim']}\n        {check['evidence']}"
