"""The few kinds of picture that the suites draw."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from .report import Report


def panels(count: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(1 + 3.6 * count, 3.4), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False, **options)[0]


def over_shots(
    report: Report, groups: Mapping[str, Sequence[str]], statistic: str, scale: str = "log"
) -> Figure:
    """A panel for each group of methods, with 95% intervals."""
    figure, axes = panels(len(groups), sharey=scale == "log")
    for panel, (title, methods) in zip(axes, groups.items(), strict=True):
        for method in methods:
            rows = [row for row in report.rows if (row.method, row.table) == (method, "main")]
            shots = [row.shots for row in rows]
            panel.plot(shots, [getattr(row, statistic) for row in rows], "o-", label=method)
            low, high = zip(*(getattr(row, f"{statistic}_interval") for row in rows), strict=True)
            panel.fill_between(shots, low, high, alpha=0.15)
        panel.set(title=title, xlabel="support size", xscale="log", yscale=scale)
        panel.set_xticks(shots, map(str, shots))
        panel.set_xticks([], minor=True)
        panel.legend(fontsize="small")
    axes[0].set_ylabel(f"{statistic} {report.score}")
    return figure


def curves(lines: Mapping[str, tuple[Any, Any]], **settings: Any) -> Figure:
    figure, (panel,) = panels(1)
    for label, (x, y) in lines.items():
        panel.plot(x, y, "--" if "Gaussian" in label else "-", label=label)
    panel.set(**settings)
    panel.legend(fontsize="small")
    return figure


def traces(series: Any, **settings: Any) -> Figure:
    """`series` is [lines, steps]."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    panel = figure.subplots()
    panel.plot(series.T, linewidth=0.5, alpha=0.6)
    panel.set(**settings)
    return figure
