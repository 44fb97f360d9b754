"""Table 2 and figures 7 and 9: identifying non-linear RLC circuits from a few time steps."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, pad

import subgd_fast as sg

from .. import circuits, plots
from ..comparison import PRIOR, QUICK_PRIOR, Method, Trial, learned_prior, learned_subspace
from ..report import Report, Row
from ..study import Study
from ..tasks import Episode, Task
from ..untuned import Untuned


class Size(NamedTuple):
    training_tasks: int
    tuning_tasks: int
    test_tasks: int
    length: int
    iterations: int
    finetuning_steps: int
    max_steps: int
    shots: tuple[int, ...]


FULL = Size(512, 96, 256, 2000, 9000, 600, 500, (10, 20, 30, 50, 70, 100))
QUICK = Size(32, 16, 96, 400, 20, 100, 60, (30,))
NOISE, WINDOW, META_WINDOW, FINETUNING_LR = 0.1, 256, 50, 1e-4
STARTS = {"Supervised": "Supervised+SGD", "foMAML": "foMAML", "Reptile": "Reptile"}
TRACE = "RLC_data_train_nl.csv"

_FIRST_ORDER = {"first_order": True, "max_grad_norm": 1.0, "queries": 1, "lr": 1e-3}
LEARNERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "foMAML": (
        sg.maml,
        {"tasks_per_batch": 16, "inner_steps": 5, "inner_lr": 1e-3, **_FIRST_ORDER},
    ),
    "Reptile": (
        sg.reptile,
        {
            "tasks_per_batch": 10,
            "inner_steps": 5,
            "inner_lr": 1e-3,
            "lr": 0.3,
            "max_grad_norm": 0.01,
        },
    ),
    "MetaSGD": (sg.meta_sgd, {"tasks_per_batch": 6, "inner_lr": 3e-4, **_FIRST_ORDER}),
    "Meta-Curvature": (
        sg.meta_curvature,
        {"tasks_per_batch": 6, "inner_steps": 5, "inner_lr": 1e-4, **_FIRST_ORDER},
    ),
}

PAPER_MEDIANS = {
    "JFR": (2.673, 2.334, 0.400, 0.157, 0.126, 0.103),
    "MetaSGD": (0.072, 0.048, 0.035, 0.021, 0.023, 0.022),
    "Meta-Curvature": (0.062, 0.038, 0.029, 0.020, 0.018, 0.017),
    "Supervised+SGD": (0.213, 0.173, 0.100, 0.033, 0.023, 0.019),
    "Supervised+SubGD": (0.114, 0.043, 0.025, 0.016, 0.015, 0.014),
    "foMAML": (0.074, 0.045, 0.029, 0.020, 0.020, 0.019),
    "foMAML+SubGD": (0.067, 0.042, 0.025, 0.018, 0.015, 0.014),
    "Reptile": (0.058, 0.061, 0.053, 0.037, 0.029, 0.026),
    "Reptile+SubGD": (0.054, 0.033, 0.022, 0.017, 0.015, 0.015),
}


def run(study: Study) -> Report:
    size = QUICK if study.quick else FULL
    report = Report("Non-linear RLC circuits (table 2, figures 7 and 9)", "MSE")
    _check_simulator(study, report)
    study.depends_on(size.training_tasks, size.tuning_tasks, size.test_tasks, size.length)
    training = _record(study, "training", size.training_tasks, 3, size.length)
    # Tuning queries are as long as the test's: short ones would hide a model's slow drift.
    tuning = _record(study, "tuning", size.tuning_tasks, 4, size.length)
    test = _record(study, "test", size.test_tasks, 2, size.length)
    nominal = _record(study, "nominal", 1, 3, size.length)[0]
    study.depends_on(size, FINETUNING_LR, [options for _, options in LEARNERS.values()])
    report.departures += [
        f"Meta-learning is first-order and runs {size.iterations:,} iterations from the supervised "
        "start, with clipping and Reptile's outer rate at 0.3. The paper runs 50,000.",
        f"Trajectories are {size.finetuning_steps} steps at {FINETUNING_LR:g}, not whole "
        "epochs at 5e-06 until they stop improving.",
        "SubGD keeps at most 64 directions.",
        f"Tuning uses {size.tuning_tasks} further circuits, five rates and ten step counts.",
    ]

    methods = _methods(study, size, nominal, training)
    untuned = Untuned(study, report, "median")
    for shots in size.shots:
        trial = Trial(shots, _episodes(tuning, shots), _episodes(test, shots), mse_loss, mse_loss)
        rows = [_regression(study, report, trial, methods["Supervised+SGD"].model)]
        for name, paper in PAPER_MEDIANS.items():
            if name != "JFR":
                options = _tuning(size, methods[name])
                rows.append(replace(trial, options=options).run(study, methods[name]))
            rows[-1].paper_median = paper[FULL.shots.index(shots)]
        report.rows += [*rows, untuned.alone(trial, methods[PRIOR])]
        for start in list(STARTS)[: 1 if study.quick else None]:
            method = methods[f"{start}+SubGD"]
            tuned = replace(trial, options=_tuning(size, method))
            report.rows.append(untuned.beside(report.row(method.name, shots), tuned, method))

    _check(report, size, study.quick)
    untuned.check("circuits", shared=True)
    groups = {start: [sgd, f"{start}+SubGD"] for start, sgd in STARTS.items()}
    groups["Others"] = ["JFR", "MetaSGD", "Meta-Curvature"]
    report.figures["figure-7"] = plots.over_shots(report, groups, "median")
    random = np.random.default_rng(study.seed_for("figure"))
    same_input = circuits.input_voltages((1, 1, size.length // 2), random).repeat(50, axis=0)
    responses = circuits.Circuits.draw(50, random).simulate(same_input)[:, 0]
    report.figures["figure-9"] = plots.traces(
        responses, xlabel="time, µs", ylabel="output voltage, V"
    )
    return report


def _tuning(size: Size, method: Method) -> dict[str, Any]:
    return {
        **method.fixed_grid(0.03 if method.space is None else 0.15, 5),
        **{"max_steps": size.max_steps, "score_every": size.max_steps // 10, "statistic": "median"},
    }


def _check_simulator(study: Study, report: Report) -> None:
    trace = study.find(TRACE)
    if study.data and trace is None:
        raise sg.InputError(
            f"There is no {TRACE} under --data. Name its folder, or leave --data out."
        )
    if trace:
        error = circuits.error_against_trace(trace)
        report.check(
            "The simulator is within 0.02 RMS of the published trace", error < 0.02, f"{error:.3f}"
        )
    else:
        report.departures.append(
            f"The simulator is not compared with {TRACE}, which --data would give."
        )
    error = circuits.error_against_rk45(np.random.default_rng(study.seed_for("RK45")))
    report.check("The simulator is within 0.001 of SciPy's RK45", error < 1e-3, f"{error:.1e}")


def _record(study: Study, purpose: str, count: int, sequences: int, length: int) -> Tensor:
    """[circuits, sequences, steps, 2]: the scaled input, and the scaled, noisy output after it."""

    def simulate() -> dict[str, Tensor]:
        random = np.random.default_rng(study.seed_for(purpose))
        drawn = circuits.NOMINAL if purpose == "nominal" else circuits.Circuits.draw(count, random)
        v_in = circuits.input_voltages((count, sequences, length), random)
        v = drawn.simulate(v_in) / circuits.OUTPUT_VOLTS + random.normal(0, NOISE, v_in.shape)
        return {"record": torch.from_numpy(np.stack([v_in / circuits.INPUT_VOLTS, v], -1)).float()}

    return study.stage(f"Simulating the {purpose} circuits", simulate)["record"]


def _windows(record: Tensor, length: int, stride: int) -> Task:
    """Cuts a record into windows. Each starts from the voltage measured before it, and from zero
    current."""
    u, v = record.unbind(-1)
    steps = torch.stack([u, pad(v[:, :-1], (1, 0)), torch.zeros_like(v), v], dim=-1)
    windows = steps.unfold(1, length, stride).mT.flatten(0, 1)
    return windows[..., :3], windows[..., 3:]


def _episodes(records: Tensor, shots: int) -> list[Episode]:
    """Makes an episode for each circuit: the start of its first sequence is the support, and its
    other sequences are the query. All start from rest."""
    return [
        (
            (pad(r[:1, :shots, :1], (0, 2)), r[:1, :shots, 1:]),
            (pad(r[1:, :, :1], (0, 2)), r[1:, :, 1:]),
        )
        for r in records
    ]


def _methods(study: Study, size: Size, nominal: Tensor, training: Tensor) -> dict[str, Method]:
    with study.seeded("network"):
        network = sg.EulerStateSpace(1, 2, 50, outputs=1, initial_state=True)
        for name, param in network.named_parameters():
            if name.endswith("weight"):
                nn.init.normal_(param, std=1e-4)
            else:
                nn.init.zeros_(param)

    def pretrain() -> nn.Module:
        task = _windows(nominal, WINDOW, 1)
        return sg.finetune(network, [task], mse_loss, 10_000, 1e-4, 16, seed=study.seed).model(0)

    supervised = study.trained("Supervised: pre-training", network, pretrain)
    methods = {"Supervised+SGD": Method("Supervised+SGD", supervised)}
    pool = [_windows(record, META_WINDOW, META_WINDOW) for record in training]
    for name, (learn, options) in LEARNERS.items():
        learning = partial(
            learn,
            supervised,
            pool,
            mse_loss,
            shots=1,
            iterations=size.iterations,
            seed=study.seed,
            **options,
        )
        methods[name] = Method(name, *study.meta_learned(f"{name}: meta-learning", learning))

    def windows() -> list[Task]:
        return [_windows(record, WINDOW, 16) for record in training]

    def trajectories(model: nn.Module) -> sg.TaskModels:
        return sg.finetune(
            model, windows(), mse_loss, size.finetuning_steps, FINETUNING_LR, 16, seed=study.seed
        )

    for start, sgd in STARTS.items():
        model = methods[sgd].model
        deltas = study.differences(f"{start}: fine-tuning", partial(trajectories, model))
        space = learned_subspace(deltas, model, min(64, len(deltas)), scaling="sqrt_n")
        methods[f"{start}+SubGD"] = Method(f"{start}+SubGD", model, space)

    options = {**QUICK_PRIOR, "lr": 1e-4} if study.quick else {}
    methods[PRIOR] = learned_prior(study, "circuits", supervised, windows, shots=1, **options)
    return methods


def _regression(study: Study, report: Report, trial: Trial, model: nn.Module) -> Row:
    def scores(episodes: Any, ridge: float) -> Tensor:
        fitted = sg.jacobian_regression(model, [support for support, _ in episodes], ridge)
        return trial.scores_of(fitted, episodes)

    def compute() -> dict[str, Tensor]:
        ridges = torch.logspace(0.5, 3, 3 if study.quick else 6).tolist()
        ridge = min(ridges, key=lambda ridge: float(scores(trial.tuning, ridge).quantile(0.5)))
        return {"scores": scores(trial.test, ridge), "ridge": torch.tensor(ridge)}

    result = study.stage(f"Jacobian regression from {trial.shots} samples", compute)
    chosen = report.measurements.setdefault("JFR", {"shots": [], "ridge": []})
    chosen["shots"].append(trial.shots)
    chosen["ridge"].append(float(result["ridge"]))
    return Row("JFR", trial.shots, result["scores"])


def _check(report: Report, size: Size, quick: bool) -> None:
    # Twenty iterations make no meta-learned start, so the quick form has no claim about those.
    for start, sgd in list(STARTS.items())[: 1 if quick else None]:
        report.check_ahead(f"{start}+SubGD", sgd, size.shots, "median")
    if quick:
        rows = [report.row(name, size.shots[0]) for name in ("Supervised+SubGD", "Supervised+SGD")]
        report.check_beats("From the supervised start, significantly so", rows[0], rows[1:])
        return
    ours, best = report.row(PRIOR, 10).median, min(row[0] for row in PAPER_MEDIANS.values())
    claim = f"At 10 shots, a learned prior's median is below the paper's best, {best}"
    report.check(claim, ours < best, f"{ours:.4f}")
    for name in PAPER_MEDIANS:
        ratios = [
            r.median / r.paper_median for r in report.rows if r.method == name and r.paper_median
        ]
        report.check(
            f"{name}'s medians are at most 15% above the paper's",
            max(ratios) <= 1.15,
            "ours over the paper's: " + ", ".join(f"{ratio:.2f}" for ratio in ratios),
        )
