"""A linear body, when the inputs shift and when the source tasks lack diversity."""

from typing import Any

import numpy as np

import subgd_fast as sg

from .. import plots
from ..report import Report
from . import common
from .families import Tasks
from .linear_setting import Setting

CONDITION = 20.0
WEAKENINGS = (1.0, 0.3, 0.1, 0.03, 0.0)


def assumptions(setting: Setting, report: Report) -> None:
    figure, (left, *others) = plots.panels(3)
    sources = setting.tasks("sources", setting.plenty // 2)
    _covariate_shift(setting, report, sources, left)
    _diversity(setting, report, sources, others)
    report.figures["assumptions"] = figure


def _covariate_shift(setting: Setting, report: Report, sources: Tasks, panel: Any) -> None:
    shots = [setting.few_shots * 2**i for i in range(4)]
    generator = setting.study.generator("shift")
    targets = setting.targets.shifted(CONDITION, generator)
    plain = setting.learn("plain sources", sources, setting.plenty)
    shifted = setting.learn(
        "shifted sources", sources.shifted(CONDITION, generator), setting.plenty
    )
    cases = {
        "no shift": (plain, setting.targets),
        "targets shifted": (plain, targets),
        "all tasks shifted": (shifted, targets),
        "shifted, all inputs": (None, targets),
    }
    risks = {
        name: [float(setting.risks(*case, n).mean()) for n in shots] for name, case in cases.items()
    }
    report.measurements["Linear: excess risk under covariate shift"] = {"n_T": shots, **risks}
    unshifted, *harmed, without = map(np.array, risks.values())
    harm, gain = (np.array(harmed) / unshifted).max(), (without / np.array(harmed)).min()
    report.check(
        "Covariate shift raises the risk by under half, and the representation still helps",
        harm < 1.5 and gain > 2,
        f"with a covariance of condition number {CONDITION:g} for each task, the risk is at most "
        f"{harm:.2f} times as high, and at least {gain:.1f} times below that on all inputs",
    )
    lines = {name: (shots, line) for name, line in risks.items()}
    common.draw(panel, lines, {}, xlabel="n_T", title="Covariate shift")


def _diversity(setting: Setting, report: Report, diverse: Tasks, panels: list[Any]) -> None:
    kept, targets, shots = setting.k // 2, setting.targets, setting.few_shots
    risks: dict[str, list[float]] = {}
    measures: dict[str, list[float]] = {}
    for factor in WEAKENINGS:
        sources = diverse.weakened(kept, factor)
        learned = setting.learn(f"sources weakened to {factor:g}", sources, setting.plenty)
        for name, some in (
            ("any target", targets),
            ("covered targets", targets.weakened(kept, factor)),
        ):
            risks.setdefault(name, []).append(float(setting.risks(learned, some, shots).mean()))
        fitted = setting.heads(learned, targets, shots)
        for name, value in (
            ("true diversity", sg.head_diversity(sources.heads)),
            ("learned diversity", sg.head_diversity(learned)),
            ("true coverage", float(sg.head_coverage(sources.heads, targets.heads).median())),
            ("learned coverage", float(sg.head_coverage(learned, fitted).median())),
        ):
            measures.setdefault(name, []).append(value)
    title = f"Linear: source heads that are weak in all but {kept} directions, at n_T = {shots}"
    report.measurements[title] = {"size of those": list(WEAKENINGS), **risks, **measures}

    (first, *_, last), covered = risks["any target"], risks["covered targets"][-1]
    report.check(
        "Without diversity the risk more than triples, unless the sources cover the target",
        last > 3 * first and covered < 1.5 * first,
        f"{first:.3f} from diverse sources; otherwise {last:.3f}, and {covered:.3f} if covered",
    )
    # A fitted head cannot show what the body lacks, so coverage is judged on the true heads.
    judged = {name: measures[name] for name in ("learned diversity", "true coverage")}
    report.check(
        "Diversity and coverage are above 0.5 for diverse sources, and otherwise below 0.2",
        all(line[0] > 0.5 and line[-1] < 0.2 for line in judged.values()),
        "; ".join(f"{name} {line[0]:.2f} and {line[-1]:.2g}" for name, line in judged.items()),
    )
    labels = (
        {"title": f"Diversity, n_T = {shots}"},
        {"title": "Its measures", "ylabel": "", "yscale": "linear"},
    )
    for panel, found, label in zip(panels, (risks, measures), labels, strict=True):
        lines = {name: (WEAKENINGS, line) for name, line in found.items()}
        common.draw(panel, lines, {}, xlabel="size of the weak directions", **label)
        panel.set_xscale("symlog", linthresh=WEAKENINGS[-2], linscale=0.5)
        panel.set_xlim(-0.005, 1.3)
        panel.set_xticks(WEAKENINGS, [f"{factor:g}" for factor in WEAKENINGS])
