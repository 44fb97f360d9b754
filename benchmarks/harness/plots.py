"""The results as pictures."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from subgd_fast.files import atomic_write

from .case import Row
from .race import OURS
from .results import Results, curves, place_on_curve, title_of
from .tables import format_number

_WIN, _LOSS, _PANELS_IN_A_ROW = "tab:blue", "tab:red", 4


def draw(results: Results, folder: Path) -> list[Path]:
    """Writes the pictures that the results have rows for, and removes the others."""
    rows, written = results["rows"], []
    for name, figure in (
        ("ratios", _ratios([r for r in rows if not r["curve"] and len(r["contenders"]) > 1])),
        ("curves", _curves(rows, results["hardware"]["cores"])),
    ):
        path = folder / f"{name}.png"
        if figure is None:
            path.unlink(missing_ok=True)
            continue
        with atomic_write(path) as temporary:
            figure.savefig(temporary, format="png", dpi=90)
        written.append(path)
    return written


def _ratios(rows: Sequence[Row]) -> Figure | None:
    if not rows:
        return None
    figure = Figure(figsize=(11, 1 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        peers = {name: entry["ratio"] for name, entry in row["contenders"].items() if name != OURS}
        best = min(peers, key=peers.__getitem__)
        ratio = peers[best]
        axes.barh(place, ratio - 1, left=1, color=_WIN if ratio >= 1 else _LOSS)
        axes.text(
            1.03 * max(ratio, 1), place, f"{format_number(ratio)}× {best}", va="center", size=8
        )
    axes.set_yticks(range(len(rows)), [title_of(row) for row in rows], size=8)
    axes.set(xscale="log", ylim=(len(rows), -1), xlabel="The fastest peer's time over ours")
    axes.set_xlim(right=4 * axes.get_xlim()[1])
    axes.axvline(1, color="black", linewidth=0.8)
    return figure


def _curves(rows: Sequence[Row], cores: int) -> Figure | None:
    if not (found := list(curves(rows).values())):
        return None
    across = min(len(found), _PANELS_IN_A_ROW)
    down = -(-len(found) // across)
    figure = Figure(figsize=(3.8 * across, 3 * down), layout="constrained")
    for place, points in enumerate(found, 1):
        _curve(figure.add_subplot(down, across, place), points, cores)
    return figure


def _curve(axes: Axes, points: Sequence[Row], cores: int) -> None:
    axis, places = points[0]["curve"], [place_on_curve(row) for row in points]
    for name in dict.fromkeys(name for row in points for name in row["contenders"]):
        present = [row for row in points if name in row["contenders"]]
        seconds = [row["contenders"][name]["seconds"] for row in present]
        width = 2.5 if name == OURS else 1
        axes.loglog(list(map(place_on_curve, present)), seconds, ".-", label=name, linewidth=width)
    if all(row["shares"] for row in points):
        least = [row["contenders"][OURS]["seconds"] * max(row["shares"].values()) for row in points]
        axes.loglog(places, least, "--", color="grey", label="the machine's limit")
    if axis == "threads":
        axes.axvline(cores, color="grey", linestyle=":", label="its cores")
    axes.set_xticks(places, [f"{place:,}" for place in places], size=7)
    axes.set_xticks([], minor=True)
    axes.set(xlabel=axis, ylabel="seconds")
    axes.set_title(title_of(points[0], without=axis), size=8)
    axes.legend(fontsize=6)
