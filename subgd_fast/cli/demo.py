"""subgd demo"""

import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from matplotlib.figure import Figure

from ..errors import check_seed
from ..files import check_destination
from ..validation import demo
from .pictures import check_picture_path, save_picture
from .text import table

_STYLES: dict[str, dict[str, Any]] = {
    "truth": {"color": "0.8", "linewidth": 5},
    "unadapted": {"color": "0.4", "linestyle": ":"},
    "SGD": {"color": "tab:orange", "linestyle": "--"},
    "SubGD": {"color": "tab:blue"},
    "solve": {"color": "tab:green"},
}


def run(args: Namespace) -> dict[str, Any]:
    check_seed(args.seed)
    check_picture_path(args.out)
    if args.save_subspace:
        check_destination(args.save_subspace)
    result = demo.run(args.seed, announce=lambda stage: print(stage, file=sys.stderr))
    save_picture(_draw(result.fits), args.out)
    if args.save_subspace:
        result.space.save(args.save_subspace)
    return {
        "rows": [asdict(row) for row in result.rows],
        "intervals": [
            {"shots": shots, "level": demo.LEVEL, "coverage": share}
            for shots, share in result.coverage.items()
        ],
        "test_tasks": demo.TEST_TASKS,
        "parameters": result.space.size,
        "rank": result.space.rank,
        "effective_rank": result.space.effective_rank,
        "backend": result.backend,
        "seed": args.seed,
        "seconds": result.seconds,
        "picture": args.out,
    }


def _cells(row: dict[str, Any]) -> list[object]:
    errors = f"{row['mean']:.3f}", f"{row['median']:.3f}"
    rate = "" if row["lr"] is None else f"{row['lr']:.2g}"
    return [row["method"], row["shots"], *errors, rate, row["steps"], row["diverged"]]


def render(report: dict[str, Any]) -> str:
    rows = map(_cells, report["rows"])
    covered = " and ".join(
        f"{i['coverage']:.0%} at {i['shots']} shots" for i in report["intervals"]
    )
    return (
        f"\nMean squared error on {report['test_tasks']} new sinusoids\n\n"
        + table(("method", "shots", "mean", "median", "lr", "steps", "diverged"), rows)
        + f"\n\nSubGD moved in {report['rank']} of {report['parameters']} directions "
        f"(effective rank {report['effective_rank']:.1f}), on the {report['backend']} back end.\n"
        f"solve was not tuned. Its {demo.LEVEL:.0%} intervals covered {covered}.\n"
        f"It all took {report['seconds']:.0f} s. The fits are drawn in {report['picture']}."
    )


def _draw(fits: list[demo.Fit]) -> Figure:
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(fits), sharey=True)
    for panel, fit in zip(panels, fits, strict=True):
        for name, curve in fit.curves.items():
            panel.plot(fit.x, curve, label=name, **_STYLES[name])
        low, high = (bound[:, 0] for bound in fit.interval)
        band = {"alpha": 0.25, "linewidth": 0, "zorder": 2, **_STYLES["solve"]}
        panel.fill_between(fit.x[:, 0], low, high, label=f"its {demo.LEVEL:.0%} interval", **band)
        panel.plot(*fit.support, "ko", label=f"{len(fit.support[0])} samples")
        panel.set(xlabel="x", ylim=(-6, 6))
    panels[0].set_ylabel("f(x)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=7)
    return figure
