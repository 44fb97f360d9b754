"""A head alone, SubGD, and both together, on the sinusoids and on real rivers."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from .. import plots, rivers, sinusoid_setting, sinusoids
from ..comparison import PRIOR, QUICK_PRIOR, Method, Trial, learned_prior, learned_subspace
from ..report import Report, Row
from ..study import Study, Tensors
from ..tasks import Episode, Task
from ..untuned import Untuned
from . import common

Fit = Callable[[Sequence[Task]], sg.HeadModels]


class Size(NamedTuple):
    steps: int  # for learning the representation
    decays: tuple[float, ...]
    finetuning_steps: int
    max_steps: int
    tuning_episodes: int
    ridges: tuple[float, ...]


FULL = Size(4000, (1e-6, 1e-5, 1e-4), 2400, 200, 50, tuple(10 ** (i / 2) for i in range(-12, 7)))
QUICK = Size(300, (1e-5,), 300, 20, 8, (1e-4, 1e-2, 1.0))
RANK = 64
HEAD, TUNED, BOTH = "Head only", "Head + fine-tuning", "Head + SubGD"


class Family(NamedTuple):
    name: str
    network: nn.Sequential  # untrained
    base: nn.Module  # SubGD's usual start
    sources: Sequence[Task]
    trials: Sequence[Trial]
    episodes_per_task: int = 1


def on_sinusoids(study: Study, report: Report) -> None:
    size = QUICK if study.quick else FULL
    count, test, shots = (32, 30, (5,)) if study.quick else (256, 200, (2, 5, 10, 20, 50))
    trials = [
        sinusoid_setting.trial(study, n, size.tuning_episodes, test, "sinusoids") for n in shots
    ]
    family = Family(
        "sinusoids",
        sinusoids.network(study.seed_for("network")),
        sinusoid_setting.plain_starts(study)["Supervised"],
        sinusoid_setting.tasks(study, "training", count, 4096),
        trials,
    )
    _compare(study, report, family, size)


def on_rivers(study: Study, report: Report, basins: Sequence[Task]) -> None:
    size, shots = (QUICK, (5,)) if study.quick else (FULL, (5, 20, 100, 250))
    count, generator = len(basins) // 2, study.generator("basins")
    sources, held_out = rivers.split(basins, count, generator)
    tuning, test = held_out[: len(held_out) // 3], held_out[len(held_out) // 3 :]
    repeats = 1 if study.quick else 5
    report.departures.append(
        f"The rivers are {count} source, {len(tuning)} tuning and {len(test)} test basins of "
        f"CAMELS-US. A test basin's score is its mean over {repeats} support sets."
    )

    def episodes(some: Sequence[Task], each: int, shots: int, queries: int) -> list[Episode]:
        return [rivers.episode(b, shots, queries, generator) for b in some for _ in range(each)]

    each = -(-size.tuning_episodes // len(tuning))
    trials = [
        Trial(
            n,
            episodes(tuning, each, n, 200),
            episodes(test, repeats, n, 500),
            mse_loss,
            mse_loss,
            table="rivers",
        )
        for n in shots
    ]
    with study.seeded("rivers"):
        network = rivers.network(sources[0][0].shape[1])
    base = study.trained(
        "rivers: pre-training", network, partial(rivers.pretrained, network, sources, size.steps)
    )
    # As in examples/rivers.py.
    size = size._replace(finetuning_steps=min(size.finetuning_steps, 500))
    _compare(study, report, Family("rivers", network, base, sources, trials, repeats), size)


def _compare(study: Study, report: Report, family: Family, size: Size) -> None:
    def subspace(name: str, model: nn.Module) -> sg.Subspace:
        def finetune() -> sg.TaskModels:
            steps = size.finetuning_steps
            return sg.finetune(model, family.sources, mse_loss, steps, 1e-3, 64, seed=study.seed)

        deltas = study.differences(f"{family.name}: fine-tuning {name}", finetune)
        return learned_subspace(deltas, model, min(RANK, len(deltas)))

    grid: list[dict[str, Any]] = [
        {"ridge": r, "prior": p} for p in ("zero", "mean", "sources") for r in size.ridges
    ]
    learned = _best_representation(study, family, size, grid)
    usual = subspace("the usual start", family.base)
    ours = subspace("the learned body", learned.model())
    methods = [
        Method("SGD", family.base),
        Method("SubGD", family.base, usual),
        Method("SubGD, learned body", learned.model(), ours),
    ]
    rows, settings, untuned = [], [], Untuned(study, report)
    quick = QUICK_PRIOR if study.quick else {}
    prior = learned_prior(study, family.name, family.network, lambda: family.sources, **quick)
    for trial in family.trials:
        trial = replace(trial, options={"max_steps": size.max_steps, "score_every": 2})
        rows += [trial.run(study, method) for method in methods]
        if family.name == "rivers":
            rows.append(untuned.beside(rows[-2], trial, methods[1]))
        rows.append(untuned.alone(trial, prior))
        options, _ = common.best_options(learned, trial.tuning, grid)
        settings.append(f"{options['ridge']:.2g} to {options['prior']!r} at {trial.shots}")
        fit: Fit = partial(sg.fit_heads, learned, **options)
        scores = trial.scores_of(fit([support for support, _ in trial.test]), trial.test)
        rows.append(Row(HEAD, trial.shots, scores, table=family.name))
        rows += [
            _refined(study, n, fit, space, trial) for n, space in ((TUNED, None), (BOTH, ours))
        ]
    for row in rows:  # a task's episodes are not independent, so they count as one
        row.scores = row.scores.view(-1, family.episodes_per_task).mean(dim=1)
    report.rows += rows
    report.departures.append(
        f"On the {family.name}, the heads' ridge is {'; '.join(settings)} shots."
    )
    _check(report, family)
    if family.name == "rivers":
        untuned.check(family.name)
    alone = replace(report, rows=[replace(row, table="main") for row in rows])
    groups = {
        "Gradient steps": [m.name for m in methods],
        "From a fitted head": [HEAD, TUNED, BOTH],
        "By solve": [PRIOR],
    }
    report.figures[family.name] = plots.over_shots(alone, groups, "mean")


def _best_representation(
    study: Study, family: Family, size: Size, grid: Sequence[dict[str, Any]]
) -> sg.Representation:
    """Learns a representation whose weight decay is chosen on the tuning tasks, at the middle
    support size."""
    body, tuning = family.network[:-1], family.trials[len(family.trials) // 2].tuning
    options = {"steps": size.steps, "batch_size": 16}
    candidates = [
        common.learned(
            study,
            f"{family.name}, decay {decay:g}",
            body,
            lambda: family.sources,
            weight_decay=decay,
            **options,
        )
        for decay in size.decays
    ]
    return min(candidates, key=lambda learned: common.best_options(learned, tuning, grid)[1])


def _refined(
    study: Study,
    name: str,
    fit: Fit,
    space: sg.Subspace | None,
    trial: Trial,
) -> Row:
    def compute() -> Tensors:
        tuning, test = ([support for support, _ in part] for part in (trial.tuning, trial.test))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* tasks diverged")  # the row counts them
            best = sg.tune_refinement(fit(tuning), space, trial.tuning, mse_loss, **trial.options)
            fleet = sg.refine(fit(test), space, test, mse_loss, best.lr, best.steps)
        return {
            "scores": trial.scores_of(fleet, trial.test),
            "lr": torch.tensor(best.lr, dtype=torch.float64),
            "counts": torch.tensor([best.steps, len(fleet.diverged)]),
        }

    found = study.stage(f"{trial.table}: {name} from {trial.shots} samples", compute)
    steps, diverged = found["counts"].tolist()
    return Row(
        name, trial.shots, found["scores"], float(found["lr"]), steps, diverged, table=trial.table
    )


def _check(report: Report, family: Family) -> None:
    shots = [trial.shots for trial in family.trials]
    row = partial(report.row, table=family.name)
    fewest = min(n for n in shots if n >= 5)
    for method in (HEAD, "SubGD", BOTH):
        claim = f"On the {family.name}, {method} beats SGD at {fewest} shots"
        report.check_beats(claim, row(method, fewest), [row("SGD", fewest)])
