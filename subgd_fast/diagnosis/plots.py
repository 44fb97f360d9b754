"""The evidence of a diagnosis, drawn."""

from __future__ import annotations

from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from .verdict import Diagnosis


def figure_of(found: Diagnosis, spare_panels: int = 0) -> Figure:
    """The spare panels come first, for the caller to fill."""
    drawers = [_growth] + [_held_out] * (found.held_out is not None)
    drawers += [_losses] * (found.measurement is not None)
    count = spare_panels + len(drawers)
    figure = Figure(figsize=(4.5 * count, 3.6), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for draw, panel in zip(drawers, panels[spare_panels:], strict=True):
        draw(found, panel)
    figure.suptitle(f"Will the subspace help? {found.verdict.capitalize()}")
    return figure


def _growth(found: Diagnosis, panel: Axes) -> None:
    tasks, ranks = zip(*found.ranks_by_tasks or [(found.tasks, found.effective_rank)], strict=True)
    panel.plot([1, tasks[-1]], [1, tasks[-1]], ":", color="0.4", label="unrelated tasks")
    panel.plot(tasks, ranks, "o-", label="these tasks")
    panel.set(xlabel="tasks", ylabel="effective rank", ylim=(0, 1.3 * max(ranks)))
    panel.set_title("It flattens if the tasks share a subspace")
    panel.legend()


def _held_out(found: Diagnosis, panel: Axes) -> None:
    assert found.held_out is not None
    ranks, shares = zip(*found.held_out.by_rank, strict=True)
    panel.semilogx(ranks, shares, ".-", label="the other tasks' subspace")
    panel.axhline(found.captured_by_mean or 0, color="tab:orange", ls="--", label="their mean")
    chance = [min(rank / found.size, 1) for rank in ranks]
    panel.plot(ranks, chance, ":", color="0.4", label="a random subspace")
    panel.plot(found.suggested_rank or 1, found.captured or 0, "k*", ms=10, label="suggested rank")
    panel.set(xlabel="rank", ylabel="share of the energy", ylim=(-0.03, 1.03))
    panel.set_title("What it holds of a held-out task")
    panel.legend()


def _losses(found: Diagnosis, panel: Axes) -> None:
    assert found.measurement is not None
    losses = found.measurement.losses
    bars = panel.barh(list(losses), list(losses.values()), color=["0.7"] * 3 + ["tab:blue"])
    panel.bar_label(bars, fmt="%.3g")
    panel.set(xlabel=f"{found.measurement.statistic} loss", title="On held-out episodes")
    panel.margins(x=0.15)
    panel.invert_yaxis()
