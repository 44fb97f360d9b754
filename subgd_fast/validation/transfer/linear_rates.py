"""A linear body: the excess risk is about σ² (d k / (n_S T) + k / n_T)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import subgd_fast as sg

from .. import plots
from ..report import Report, Row
from ..study import Tensors
from . import common
from .linear_setting import NOISE, Setting

SLOPE_TOLERANCE = 0.2


def rates(setting: Setting, report: Report) -> None:
    figure, (left, right) = plots.panels(2)
    _source_rate(setting, report, left)
    _target_rate(setting, report, right)
    report.figures["linear-rates"] = figure


def _check_slope(report: Report, claim: str, sizes: Sequence[int], risks: Sequence[float]) -> None:
    fitted = common.slope(sizes, risks)
    report.check(
        f"{claim}, with a log-log slope within {SLOPE_TOLERANCE} of −1",
        abs(fitted + 1) <= SLOPE_TOLERANCE,
        f"{fitted:.3f}, from {sizes[0]:,} to {sizes[-1]:,}",
    )


def _source_rate(setting: Setting, report: Report, panel: Any) -> None:
    study, size, targets = setting.study, setting.size, setting.tasks("targets", 20)
    supports = targets.sample(size.many_shots, study.generator("many shots"))

    def risks(tasks: int, samples: int) -> Tensors:
        found = []
        for repeat in range(size.repeats):
            name = f"{tasks} tasks of {samples} samples, draw {repeat}"
            data = setting.tasks(name, tasks).sample(samples, study.generator(name))
            fleet = sg.fit_heads(common.learn(setting.body(), data, bias=False), supports)
            found.append(targets.excess_risks(setting.weights(fleet)))
        return {"risks": torch.stack(found)}

    def mean_risk(tasks: int, samples: int) -> float:
        name = f"linear, {tasks} tasks of {samples} samples: the representation's risk"
        return float(study.stage(name, partial(risks, tasks, samples))["risks"].mean())

    first = size.source_sizes[0]
    totals = [first * count for count in size.source_sizes]
    means = {
        "more tasks": [mean_risk(count, first) for count in size.source_sizes],
        "more samples": [mean_risk(first, count) for count in size.source_sizes],
    }
    for what, line in means.items():
        _check_slope(
            report, f"With {what} at the source, the risk falls as 1/(n_S·T)", totals, line
        )
    report.measurements["Linear: excess risk against n_S·T"] = {"n_S·T": totals, **means}
    rate = [NOISE**2 * setting.d * setting.k / total for total in totals]
    common.draw(
        panel,
        {what: (totals, line) for what, line in means.items()},
        {"σ² d k / (n_S·T)": (totals, rate)},
        xlabel="n_S·T",
        title=f"n_T = {size.many_shots:,}",
    )


def _target_rate(setting: Setting, report: Report, panel: Any) -> None:
    d, k, plenty = setting.d, setting.k, setting.plenty
    shots = [4 * k * 2**i for i in range(8)]
    learned = setting.learn("diverse sources", setting.tasks("sources", plenty), plenty)
    means = {}
    for method, body in (("Representation", learned), ("All inputs", None)):
        risks = {n: setting.risks(body, setting.targets, n) for n in shots}
        rows = [Row(method, n, scores, table="excess, linear") for n, scores in risks.items()]
        report.rows += rows
        means[method] = [row.mean for row in rows]

    # Least squares on p features has the risk σ² p / (n − p − 1), which is σ² p / n for n ≫ p.
    ours, theirs = means.values()
    _check_slope(report, "With the representation, the risk falls as k/n_T", shots[1:6], ours[1:6])
    _check_slope(report, "Without it, the risk falls as d/n_T", shots[4:], theirs[4:])
    levels = ours[4] * shots[4] / NOISE**2, theirs[4] * shots[4] / NOISE**2
    report.check(
        "The two risks are within a factor of 1.5 of σ²k/n_T and σ²d/n_T",
        all(1 / 1.5 < level / p < 1.5 for level, p in zip(levels, (k, d), strict=True)),
        f"at n_T = {shots[4]}, risk · n_T / σ² is {levels[0]:.2f} for k = {k}, and "
        f"{levels[1]:.1f} for d = {d}",
    )
    widths = {"σ² k / n_T": k, "σ² d / n_T": d}
    common.draw(
        panel,
        {method: (shots, line) for method, line in means.items()},
        {label: (shots, [NOISE**2 * p / n for n in shots]) for label, p in widths.items()},
        xlabel="n_T",
        title=f"n_S = T = {plenty:,}",
    )
