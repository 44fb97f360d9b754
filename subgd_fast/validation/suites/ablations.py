"""Figures 3 to 5, end-to-end against epoch-wise differences, and bounds 7 and 15."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from .. import bounds, plots
from .. import sinusoid_setting as setting
from ..comparison import Method, Trial, learned_subspace
from ..effective_rank import FLAT_GROWTH, last_growth, rank_curves
from ..report import Report, Row, wilcoxon
from ..study import Study


class Size(NamedTuple):
    iterations: int
    tasks: int  # for the effective rank and the sweep of ranks
    few_tasks: int  # for the eigenvalues and the epoch-wise differences
    finetuning_steps: int
    ranks: tuple[int, ...]
    tuning_tasks: int
    test_tasks: int
    max_steps: int
    bound_runs: int


FULL = Size(30_000, 1761, 256, 1200, (2, 4, 8, 16, 32, 64, 256, 512), 50, 200, 200, 20)
QUICK = Size(300, 128, 32, 600, (1, 2, 16, 64), 16, 80, 60, 2)
SHOTS, EPOCH = 5, 4
FLAT_FROM, FLAT_WITHIN = 16, 1.25


def run(study: Study) -> Report:
    study.refuse_data("ablations")
    size = QUICK if study.quick else FULL
    study.depends_on(size)
    report = Report("Ablations on sinusoids (figures 3 to 5, bounds 7 and 15)", "MSE")
    report.departures.append(
        f"MAML runs {size.iterations:,} iterations, not 50,000. Ranks go from "
        f"{size.ranks[0]} to {size.ranks[-1]:,}, not from 2 to 1,761, and are tuned on "
        f"{size.tuning_tasks} tasks, not 100."
    )
    model = setting.meta_learned(study, "MAML", sg.maml, iterations=size.iterations)[0]
    starts = {**setting.plain_starts(study), "MAML": model}
    deltas = {
        name: setting.differences(study, name, start, size.tasks, size.finetuning_steps)
        for name, start in starts.items()
    }
    _saturation(study, report, deltas, model)

    spectrum = learned_subspace(deltas["MAML"][: size.few_tasks], model, 1).spectrum
    lines = {f"{size.few_tasks} tasks": (range(1, len(spectrum) + 1), spectrum)}
    report.figures["figure-5"] = plots.curves(
        lines, xlabel="direction", ylabel="eigenvalue", xscale="log", yscale="log"
    )

    trial = setting.trial(
        study, SHOTS, size.tuning_tasks, size.test_tasks, max_steps=size.max_steps
    )
    space = learned_subspace(deltas["MAML"], model, size.ranks[-1])
    _sweep(study, report, size, trial, Method("SubGD", model, space), deltas["MAML"])
    _epoch_wise(study, report, size, trial, model, deltas["MAML"])
    _bounds(study, report, size, trial, model, space)
    return report


def _saturation(study: Study, report: Report, deltas: dict[str, Tensor], model: nn.Module) -> None:
    lines = rank_curves(study, report, deltas, model)
    report.check(
        "The effective rank saturates from each start: the last doubling of the tasks adds "
        f"under {FLAT_GROWTH - 1:.0%}",
        all(last_growth(lines[name][1]) < FLAT_GROWTH for name in deltas),
        "; ".join(f"{k} {ranks[-2]:.1f} to {ranks[-1]:.1f}" for k, (_, ranks) in lines.items()),
    )
    report.figures["figure-3"] = plots.curves(
        lines, xlabel="tasks", ylabel="effective rank", xscale="log", yscale="log"
    )


def _sweep(
    study: Study, report: Report, size: Size, trial: Trial, subgd: Method, deltas: Tensor
) -> None:
    model, space = subgd.model, subgd.space
    assert isinstance(space, sg.Subspace)
    sgd = trial.run(study, Method("SGD", model))
    sweeps: dict[str, list[Row]] = {}
    for rank in size.ranks:
        kinds: dict[str, sg.Subspace | sg.Preconditioner] = {
            "weighted": space.truncate(rank),
            "unweighted": space.truncate(rank).reweight("uniform"),
            "diagonal": sg.Diagonal.from_deltas(deltas, model, rank),
            "random": sg.Subspace.random(model, rank, seed=study.seed_for("random")),
        }
        for kind, directions in kinds.items():
            sweeps.setdefault(kind, []).append(
                trial.run(study, Method(f"{kind}, rank {rank}", model, directions))
            )
    whole_diagonal = Method("diagonal, all", model, sg.Diagonal.from_deltas(deltas, model))
    sweeps["diagonal"].append(trial.run(study, whole_diagonal))
    report.rows += [sgd, *(row for rows in sweeps.values() for row in rows)]

    unweighted, weighted = sweeps["unweighted"], sweeps["weighted"]
    best = min(unweighted[1:-1], key=lambda row: row.tuning_loss)
    report.check_beats(
        f"Unweighted SubGD has a best rank ({best.method} by the tuning tasks; the paper's is 8)",
        best,
        [unweighted[0], unweighted[-1]],
    )
    means = [row.mean for rank, row in zip(size.ranks, weighted, strict=True) if rank >= FLAT_FROM]
    report.check(
        f"Weighted SubGD stays within {FLAT_WITHIN - 1:.0%} of its best from rank {FLAT_FROM} on",
        max(means) <= FLAT_WITHIN * min(row.mean for row in weighted),
        f"means from {min(means):.3g} to {max(means):.3g}",
    )
    for kind in ("diagonal", "random"):
        best = min(sweeps[kind], key=lambda row: row.mean)
        report.check(
            f"No {kind} subspace is significantly better than SGD",
            not any(report.beats(row, sgd) for row in sweeps[kind]),
            f"the best is {best.method}: {best.mean:.3g} against {sgd.mean:.3g}, p = "
            f"{wilcoxon(best, sgd)[0]:.1g}",
        )
    rivals = [sgd, sweeps["diagonal"][-1], sweeps["random"][-1]]
    report.check_beats("Weighted SubGD beats SGD and the other subspaces", weighted[-1], rivals)
    lines = {
        kind: (size.ranks, [row.mean for row in rows[: len(size.ranks)]])
        for kind, rows in sweeps.items()
    }
    lines["SGD"] = size.ranks, [sgd.mean] * len(size.ranks)
    report.figures["figure-4"] = plots.curves(
        lines, xlabel="rank", ylabel="mean MSE", xscale="log", yscale="log"
    )


def _epoch_wise(
    study: Study, report: Report, size: Size, trial: Trial, model: nn.Module, deltas: Tensor
) -> None:
    rank = min(64, size.few_tasks)

    def stand_ins() -> dict[str, Tensor]:
        """Returns a few rows that have the same eigenpairs as the many epoch-wise differences."""
        tasks = setting.tasks(study, "training", size.few_tasks, 4096)
        space = sg.learn_subspace(
            model,
            tasks,
            mse_loss,
            size.finetuning_steps,
            1e-3,
            64,
            rank=rank,
            record_every=EPOCH,
            seed=study.seed,
        )
        return {"rows": (space.basis() * space.eigenvalues.sqrt()).T}

    sources = {
        "end-to-end differences": (deltas[: size.few_tasks], 0.067),
        "epoch-wise differences": (study.stage("Epoch-wise differences", stand_ins)["rows"], 0.182),
    }
    for name, (rows, paper) in sources.items():
        report.rows.append(
            trial.run(study, Method(name, model, learned_subspace(rows, model, rank)))
        )
        report.rows[-1].paper_mean = paper
    report.check_beats(
        "End-to-end differences beat epoch-wise ones", report.rows[-2], report.rows[-1:]
    )


def _bounds(
    study: Study, report: Report, size: Size, trial: Trial, model: nn.Module, space: sg.Subspace
) -> None:
    runs = []
    for rank in size.ranks:
        row = report.row(f"unweighted, rank {rank}", SHOTS)
        directions = space.truncate(rank).reweight("uniform")
        measure = partial(
            bounds.measure,
            model,
            directions,
            trial.test[: size.bound_runs],
            row.lr or 0,
            row.steps or 0,
        )
        runs.append(study.stage(f"Bounds at rank {rank}", measure))
    for claim, name in (
        ("Bound 15", "bound"),
        ("Its proof's tighter ‖Δθ‖₂ ≤ η ‖C‖₂ Σ‖g‖", "proof"),
    ):
        shares = torch.cat([run[f"share of {name}"] for run in runs])
        report.check(
            f"{claim} holds on every run",
            len(shares) and (shares <= 1 + 1e-4).all(),
            f"{len(shares)} of {len(runs) * size.bound_runs} runs moved and stayed finite; "
            f"they reach {max(shares.tolist(), default=0):.2g} of it at most",
        )
    gaps, terms = ([float(run[name].mean()) for run in runs] for name in ("gap", "complexity"))
    report.measurements["bound 7, unweighted"] = {
        "rank": size.ranks,
        "generalization gap": gaps,
        "complexity term": terms,
    }
    lines = {
        "generalization gap": (size.ranks, gaps),
        "bound 7's complexity term": (size.ranks, terms),
    }
    report.figures["bound-7"] = plots.curves(lines, xlabel="rank", xscale="log", yscale="log")
