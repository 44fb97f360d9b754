"""The results as tables, for a terminal or as Markdown."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from subgd_fast.sizes import format_size

from .case import Row
from .race import OURS
from .results import Results, curves, place_on_curve, title_of

_LEGEND = (
    "Ratio is a peer's time over ours, so below 1 we lose. Share is the least time that the "
    "limit allows, over the time taken. A time with * is scaled up from a part of the work."
)


def render(results: Results, every_point: bool) -> str:
    """Markdown. Without `every_point`, a curve is one line."""
    rows = results["rows"]
    parts = [_machine(results), _LEGEND]
    for heading, columns, lines in (
        ("Cases", _COLUMNS, _lines(row for row in rows if not row["curve"])),
        ("Curves, from end to end", _CURVE_COLUMNS, _curve_lines(rows)),
        ("Points of the curves", _COLUMNS, _lines(r for r in rows if r["curve"] and every_point)),
        ("Goals", ("Goal", "Target", "Measured", "Met"), map(_goal_line, results["goals"])),
        ("Not measured", ("Case", "Reason"), results["not measured"].items()),
    ):
        if body := list(lines):
            parts += [f"## {heading}", _table(columns, body)]
    return "\n\n".join(parts) + "\n"


def format_seconds(seconds: float) -> str:
    unit, size = next(((u, s) for u, s in (("s", 1), ("ms", 1e-3)) if seconds >= s), ("µs", 1e-6))
    return f"{format_number(seconds / size)} {unit}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _machine(results: Results) -> str:
    hardware = results["hardware"]
    lines = [
        f"# Benchmarks, {results['form']} form\n",
        f"- {hardware['processor']} ({hardware['instruction set']}), {hardware['threads']} threads "
        f"on {hardware['cores']} cores; GPU: {hardware['gpu'] or 'none'}",
        "- " + ", ".join(f"{name} {version}" for name, version in results["versions"].items()),
    ]
    for device, limits in results["limits"].items():
        rates = (
            f"{name} {format_number(rate / 1e9)} {'GFLOP/s' if 'gemm' in name else 'GB/s'}"
            for name, rate in limits.items()
        )
        lines.append(f"- Limits of the {device}: {', '.join(rates)}")
    return "\n".join(lines)


_COLUMNS = "Case", "Time", "Ratio", "Share", "Error", "Peak memory"
_CURVE_COLUMNS = "Curve", "Range", "Time grows", "Memory grows", "Ratio of the best peer"


def _lines(rows: Iterable[Row]) -> Iterator[Sequence[str]]:
    for row in rows:
        limit = max(row["shares"], key=row["shares"].get, default="")
        threads = f" threads={row['threads']}" if row["curve"] == "threads" else ""
        yield f"**{title_of(row)}{threads}**", "", "", limit and f"of {limit}", "", ""
        for name, entry in row["contenders"].items():
            ratio, share, error = entry["ratio"], entry["share of limit"], entry["error"]
            yield (
                f"  {name}",
                format_seconds(entry["seconds"]) + "*" * (entry["scaled by"] != 1),
                "" if name == OURS else "we lose: " * (ratio < 1) + format_number(ratio),
                "" if share is None else f"{share:.{0 if share >= 0.1 else 1}%}",
                "reference" if error is None else f"{error:.2g}",
                "" if entry["peak bytes"] is None else format_size(entry["peak bytes"]),
            )
        for name, value in row["figures"].items():
            yield f"  {name}: {value:.3g}", "", "", "", "", ""


def _curve_lines(rows: Iterable[Row]) -> Iterator[Sequence[str]]:
    for (_, axis), points in curves(rows).items():
        first, last = (points[end]["contenders"][OURS] for end in (0, -1))
        ratios = [
            min(entry["ratio"] for name, entry in row["contenders"].items() if name != OURS)
            for row in points
        ]
        yield (
            title_of(points[0], without=axis),
            f"{axis} = {place_on_curve(points[0]):,} to {place_on_curve(points[-1]):,}",
            *(
                f"{format_number(last[key] / first[key])}×" if first[key] and last[key] else ""
                for key in ("seconds", "peak bytes")
            ),
            ", ".join(map(format_number, ratios)),
        )


def _goal_line(goal: dict[str, Any]) -> Sequence[str]:
    target = f"{'≤' if goal['at_most'] else '≥'} {goal['target']:g}"
    return goal["name"], target, f"{goal['value']:.4g}", "yes" if goal["met"] else "NO"


def _table(columns: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    table = Table(*columns, box=box.MARKDOWN)
    for column in table.columns[1:]:
        column.justify = "right"
    for line in lines:
        table.add_row(*line)
    text = io.StringIO()
    Console(file=text, width=400, color_system=None, markup=False).print(table)
    return text.getvalue().strip()
