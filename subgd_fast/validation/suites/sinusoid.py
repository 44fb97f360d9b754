"""Tables 1 and 4 and figure 2: sinusoid regression against five meta-learning methods."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

import subgd_fast as sg

from .. import plots
from .. import sinusoid_setting as setting
from ..comparison import PRIOR, Method, learned_subspace
from ..report import Report
from ..study import Study
from ..untuned import Untuned


class Size(NamedTuple):
    iterations: int
    meta_shots: tuple[int, ...]  # each method is meta-learned on episodes of each size
    training_tasks: int
    finetuning_steps: int
    tuning_tasks: int
    test_tasks: int
    max_steps: int
    shots: tuple[int, ...]


FULL = Size(50_000, (5, 10), 256, 4800, 100, 200, 200, (5, 10, 20))
QUICK = Size(100, (5,), 64, 600, 12, 60, 60, (10,))
RANK = 64

# Table 5.
LEARNERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "MAML": (sg.maml, {}),
    "Reptile": (sg.reptile, {"inner_lr": 0.005}),
    "MetaSGD": (sg.meta_sgd, {}),
    "MT-net": (sg.mt_net, {"tasks_per_batch": 4}),
    "Meta-Curvature": (sg.meta_curvature, {"inner_lr": 0.001}),
}
AS_MANY_QUERIES_AS_SHOTS = "MT-net", "Meta-Curvature"

# The paper's means and medians at 5, 10 and 20 shots.
PAPER = {
    "main": {
        "MAML": (0.301, 0.153, 0.102, 0.049, 0.022, 0.013),
        "Reptile": (0.673, 0.468, 0.103, 0.049, 0.013, 0.008),
        "MetaSGD": (0.410, 0.230, 0.249, 0.043, 0.143, 0.086),
        "MT-net": (0.203, 0.083, 0.069, 0.024, 0.025, 0.010),
        "Meta-Curvature": (0.989, 0.406, 0.678, 0.219, 0.118, 0.060),
        "SubGD": (0.065, 0.031, 0.028, 0.016, 0.023, 0.017),
    },
    "one step": {
        "MAML": (0.550, 0.341, 0.382, 0.250, 0.214, 0.120),
        "Reptile": (0.989, 0.777, 0.548, 0.378, 0.342, 0.238),
        "MetaSGD": (0.410, 0.230, 0.268, 0.123, 0.143, 0.086),
        "MT-net": (0.554, 0.330, 0.371, 0.264, 0.166, 0.094),
        "Meta-Curvature": (1.998, 1.203, 2.487, 1.589, 2.732, 1.816),
        "SubGD": (0.807, 0.358, 0.780, 0.567, 0.625, 0.474),
    },
}


def run(study: Study) -> Report:
    study.refuse_data("sinusoid")
    size = QUICK if study.quick else FULL
    study.depends_on(size, RANK, [options for _, options in LEARNERS.values()])
    report = Report("Sinusoids (tables 1 and 4, figure 2)", "MSE")
    report.departures += [
        f"Each method is meta-learned for {size.iterations:,} iterations, on episodes of "
        f"{' and of '.join(map(str, size.meta_shots))} shots, and the tuning tasks choose among "
        "its versions. The paper runs 50,000 to 70,000, on episodes of the size that it tests.",
        "Episodes are drawn from a fixed pool of tasks, not afresh.",
        f"SubGD has rank {RANK}, from {size.training_tasks} tasks of "
        f"{size.finetuning_steps:,} steps. There are {size.test_tasks} test tasks, not 100.",
        "MT-net adapts with its masks' probabilities in place of drawn masks.",
    ]

    methods = _methods(study, size)
    chosen: dict[str, list[Any]] = {"shots": list(size.shots)}
    untuned, prior = Untuned(study, report), setting.prior(study, size.training_tasks)
    for shots in size.shots:
        for table, max_steps in (("main", size.max_steps), ("one step", 1)):
            trial = setting.trial(
                study, shots, size.tuning_tasks, size.test_tasks, table, max_steps=max_steps
            )
            for name, versions in methods.items():
                paper = PAPER[table].get(name)
                if not paper and table != "main":
                    continue
                rows = [trial.run(study, version) for version in versions]
                best = min(range(len(rows)), key=lambda i: rows[i].tuning_loss)
                report.rows.append(row := replace(rows[best], method=name))
                if paper:
                    row.paper_mean, row.paper_median = paper[2 * FULL.shots.index(shots) :][:2]
                if paper and table == "main":
                    chosen.setdefault(name, []).append(size.meta_shots[best])
                if table == "main" and name in ("SubGD", "Supervised+SubGD"):
                    report.rows.append(untuned.beside(row, trial, versions[best]))
            if table == "main":
                report.rows.append(untuned.alone(trial, prior))
    report.measurements["The episodes' size in the chosen versions"] = chosen

    _check(report, size, study.quick)
    untuned.check("sinusoids", shared=True)
    groups = {start: [f"{start}+SGD", f"{start}+SubGD"] for start in ("Random", "Supervised")}
    report.figures["figure-2"] = plots.over_shots(
        report, {**groups, "Meta-learned": list(PAPER["main"])}, "mean"
    )
    return report


def _methods(study: Study, size: Size) -> dict[str, list[Method]]:
    """Returns the methods for each row of the table. A meta-learned row has one for each of
    `meta_shots`."""

    def subspace(start: str, model: nn.Module) -> sg.Subspace:
        steps = size.finetuning_steps
        deltas = setting.differences(study, start, model, size.training_tasks, steps)
        return learned_subspace(deltas, model, RANK)

    methods: dict[str, list[Method]] = {name: [] for name in PAPER["main"]}
    for name, (learn, options) in LEARNERS.items():
        for shots in size.meta_shots:
            version = f"{shots}-shot {name}"
            episodes = {"shots": shots, "iterations": size.iterations}
            if name in AS_MANY_QUERIES_AS_SHOTS:
                episodes["queries"] = shots
            model, step = setting.meta_learned(study, version, learn, **episodes, **options)
            inner_lr = options.get("inner_lr", 0.01)
            methods[name].append(Method(version, model, step, trained_lr=inner_lr))
            if name == "MAML":
                methods["SubGD"].append(Method(f"{version}+SubGD", model, subspace(version, model)))
    for start, model in setting.plain_starts(study).items():
        for name, space in ((f"{start}+SGD", None), (f"{start}+SubGD", subspace(start, model))):
            methods[name] = [Method(name, model, space)]
    return methods


def _check(report: Report, size: Size, quick: bool) -> None:
    for shots in size.shots:
        ours = report.row("SubGD", shots)
        if shots < 20:
            rivals = [report.row(name, shots) for name in LEARNERS]
            report.check_beats(f"SubGD is significantly the best at {shots} shots", ours, rivals)
        if not quick:
            assert ours.paper_mean is not None
            claim = f"SubGD's mean MSE at {shots} shots is at most the paper's {ours.paper_mean}"
            report.check(claim, ours.mean <= ours.paper_mean, f"{ours.mean:.4f}")
    if not quick:
        mean = report.row(PRIOR, 5).mean
        claim = "A learned prior's mean MSE at 5 shots is under a hundredth of the paper's SubGD"
        report.check(claim, mean < PAPER["main"]["SubGD"][0] / 100, f"{mean:.2g}")
    for start in ("Random", "Supervised"):
        report.check_ahead(f"{start}+SubGD", f"{start}+SGD", size.shots, "mean")
