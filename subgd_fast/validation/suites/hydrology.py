"""Table 3 and figures 8 and 10: adapting a rainfall-runoff LSTM to other climates.

A sample is two years of weather. The LSTM warms up on the first, and is scored on days of the
second, which a weight beside each target picks out.
"""

import copy
import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

import subgd_fast as sg

from .. import basins, plots
from ..comparison import PRIOR, Method, Trial, learned_prior, learned_subspace
from ..csv_files import finite, read_table
from ..report import Report
from ..study import Study
from ..tasks import Episode, Task, pooled
from ..untuned import Untuned


class Size(NamedTuple):
    generated_basins: int
    least_tuning_basins: int  # training basins make up the number, as in the paper
    pretraining_steps: int
    pooled_steps: int
    iterations: int
    finetuning_steps: int
    max_steps: int
    shots: tuple[int, ...]
    longest_subgd_step: float  # as a multiple of the gradient


FULL = Size(160, 28, 2000, 6000, 300, 200, 40, (14, 30, 60, 180, 365), 3)
# So few tuning basins can favour a long step that is unstable on others. Rounding then decides.
QUICK = Size(96, 6, 400, 60, 2, 50, 32, (30,), 0.3)
YEAR, NOISE, BATCH, META_SHOTS = 365, 0.2, 8, 60
# Each start's row with plain SGD, and the rate of its trajectories.
STARTS = {
    "Supervised": ("Supervised+SGD", 1e-3),
    "foMAML": ("foMAML", 1e-4),
    "Reptile": ("Reptile", 1e-4),
}

_FIRST_ORDER = {"first_order": True, "max_grad_norm": 1.0, "queries": 1, "lr": 2e-4}
LEARNERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "foMAML": (sg.maml, {"inner_steps": 5, "inner_lr": 1e-3, **_FIRST_ORDER}),
    "Reptile": (sg.reptile, {"inner_steps": 10, "inner_lr": 0.01, "lr": 0.3, "max_grad_norm": 0.1}),
    "MetaSGD": (sg.meta_sgd, {"inner_lr": 7.5e-5, **_FIRST_ORDER}),
    "Meta-Curvature": (sg.meta_curvature, {"inner_lr": 1e-5, **_FIRST_ORDER}),
}

# The name in the authors' results, and table 3's means and medians at each support size.
PAPER = {
    "MetaSGD": ("normal metasgd", ".946 .971 .946 .971 .948 .971 .951 .972 .952 .972"),
    "Meta-Curvature": ("normal metacurvature", ".933 .962 .933 .962 .931 .960 .935 .962 .936 .962"),
    "Supervised+SGD": ("normal supervised", ".815 .875 .830 .889 .841 .896 .849 .905 .846 .900"),
    "Supervised+SubGD": ("pca supervised", ".869 .935 .876 .934 .881 .939 .885 .941 .890 .938"),
    "foMAML": ("normal maml", ".949 .969 .950 .971 .950 .971 .951 .972 .952 .972"),
    "foMAML+SubGD": ("pca maml", ".953 .972 .952 .972 .954 .972 .955 .973 .955 .972"),
    "Reptile": ("normal reptile", ".948 .971 .950 .972 .952 .973 .954 .975 .954 .975"),
    "Reptile+SubGD": ("pca reptile", ".953 .973 .955 .973 .957 .976 .955 .977 .958 .977"),
}


class RunoffLstm(nn.Module):
    def __init__(self, hidden: int = 20) -> None:
        super().__init__()
        self.lstm = nn.LSTM(4, hidden, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(hidden, 1))
        nn.init.constant_(self.lstm.get_parameter("bias_hh_l0")[hidden : 2 * hidden], 3)  # forget

    def forward(self, weather: Tensor) -> Tensor:
        return self.head(self.lstm(weather)[0])


def weighted_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (targets[..., 1] * (outputs[..., 0] - targets[..., 0]) ** 2).sum(dim=1).mean()


def efficiency(outputs: Tensor, targets: Tensor) -> Tensor:
    """Returns the Nash-Sutcliffe efficiency. A query's weights already divide by its variance."""
    return 1 - weighted_error(outputs, targets)


class Series:
    """The basins' days as samples, on the scale of the home basin's training years."""

    def __init__(self, study: Study, found: basins.Basins) -> None:
        days = torch.cat(
            [torch.from_numpy(found.weather[..., :4]), torch.from_numpy(found.runoff)[..., None]],
            -1,
        )
        deviation, mean = torch.std_mean(days[basins.TRAINING_FROM :, 0], dim=0)
        self._days, self._study = ((days - mean) / deviation).float().transpose(0, 1), study

    def windows(self, basin: int, stride: int, noise: float, validation: bool = False) -> Task:
        days = (
            self._days[basin, : basins.TRAINING_FROM]
            if validation
            else self._days[basin, basins.TRAINING_FROM :]
        )
        runoff = days[:, 4] + noise * torch.randn(
            len(days), generator=self._study.generator(f"noise {basin}")
        )
        x, y = days[:, :4].unfold(0, 2 * YEAR, stride).mT, runoff.unfold(0, 2 * YEAR, stride)
        return x, torch.stack([y, pad(torch.full((YEAR,), 1 / YEAR), (YEAR, 0)).expand_as(y)], -1)

    def few_days(self, task: Task, shots: int, purpose: str) -> Task:
        order = torch.rand(len(task[0]), YEAR, generator=self._study.generator(purpose)).argsort(1)
        return task[0], torch.stack([task[1][..., 0], pad((order < shots) / shots, (YEAR, 0))], -1)

    def episode(self, basin: int, shots: int) -> Episode:
        """Returns a support of `shots` days of the first year, and the next eight years as
        query."""
        x, y = self.windows(basin, YEAR, 0)
        y[1:, :, 1] /= y[1:, YEAR:, 0].var(correction=0)
        support = self.few_days((x[:1], y[:1]), shots, f"support {basin}")
        return support, (x[1:], y[1:])


def _side_by_side(sample: Task) -> Task:
    """One sample as eight shorter ones, each with a year's warm-up for an eighth of the days.

    The native engine runs eight sequences for the price of one, so this halves a step's cost.
    `solve` has the directions along the lanes, and takes the sample whole.
    """
    scored = math.ceil(YEAR / BATCH)
    x, y = (
        part[0].unfold(0, 2 * YEAR - (BATCH - 1) * scored, scored).mT.clone() for part in sample
    )
    y[:, :-scored, 1] = 0
    y[..., 1] *= BATCH  # the loss is a mean over samples
    return x, y


def run(study: Study) -> Report:
    size = QUICK if study.quick else FULL
    found = basins.load(study, size.generated_basins)
    theirs = _authors_scores(study, [found.gauges[i] for i in found.splits["test"]])
    study.depends_on(size, STARTS, [options for _, options in LEARNERS.values()])
    training, tuning_basins, test_basins = found.splits.values()
    tuning_basins = (tuning_basins + training[1:])[
        : max(size.least_tuning_basins, len(tuning_basins))
    ]
    weather = "CAMELS weather" if study.data else "GENERATED weather (no --data)"
    report = Report(f"Rainfall-runoff on {weather} (table 3, figures 8 and 10)", "NSE", True)
    report.check("HBV-EDU conserves water", found.water_lost < 1e-9, f"to {found.water_lost:.0e}")
    if found.fit is not None:
        report.measurements["HBV-EDU on the home basin's observed discharge"] = {"NSE": [found.fit]}
    report.departures += [
        f"{len(training)} training, {len(tuning_basins)} tuning and {len(test_basins)} test "
        "basins, not 400, 50 and 225.",
        "HBV-EDU's parameters were not published. Ours are "
        + ("fitted to the home basin." if study.data else "the middles of their usual ranges."),
        "The paper names one temperature, for HBV-EDU and the LSTM. Ours is the day's maximum.",
        f"Pre-training takes up to {size.pretraining_steps:,} steps of {BATCH} years.",
        "The LSTM predicts every day of a year after a year of warm-up, not one day from each 365.",
        f"Meta-learning is first-order and runs {size.iterations} iterations, with other "
        f"rates, after {size.pooled_steps:,} ordinary steps on all training basins. The paper "
        "runs up to 50,000.",
        f"Trajectories take up to {size.finetuning_steps} steps of {BATCH} years, and "
        f"adapting up to {size.max_steps} steps, not 200.",
        "The paper's figures are the authors' on these test basins."
        if theirs
        else "The paper's figures are table 3's, on other basins; paper_per_basin_nse.csv under "
        "--data would give those on the same.",
    ]

    series = Series(study, found)
    methods = _methods(study, size, series, training)
    untuned = Untuned(study, report, weighted=True, detailed=not study.quick)
    for shots in size.shots:
        tuning, test = (
            [series.episode(b, shots) for b in group] for group in (tuning_basins, test_basins)
        )
        for name, (label, figures) in PAPER.items():
            # A subspace holds less of the curvature, so it bears a longer step.
            top = size.longest_subgd_step if name.endswith("SubGD") else 0.15
            grid = methods[name].fixed_grid(top, 5)
            options = {"max_steps": size.max_steps, "score_every": 4, **grid}
            trial = Trial(
                shots,
                tuning,
                test,
                weighted_error,
                efficiency,
                options,
                higher_is_better=True,
                for_steps=_side_by_side,
            )
            report.rows.append(row := trial.run(study, methods[name]))
            row.paper_mean, row.paper_median = map(
                float, figures.split()[2 * FULL.shots.index(shots) :][:2]
            )
            if theirs:
                scores = theirs[label, shots]
                row.paper_mean, row.paper_median = float(scores.mean()), float(scores.quantile(0.5))
            if name == "Supervised+SubGD" or (name.endswith("SubGD") and not study.quick):
                report.rows.append(untuned.beside(row, trial, methods[name]))
        report.rows.append(untuned.alone(trial, methods[PRIOR]))
    untuned.check("basins")

    if study.quick:  # its few basins do not tune SubGD reliably, and solve needs no tuning
        rows = [report.row(name, size.shots[0]) for name in ("Supervised+solve", "Supervised+SGD")]
        claim = "From the supervised start, solve in the subspace significantly beats SGD"
        report.check_beats(claim, rows[0], rows[1:])
    else:
        for start, (sgd, _) in STARTS.items():
            report.check_ahead(f"{start}+SubGD", sgd, size.shots, "mean")
        fewest = [row for row in report.rows if row.shots == size.shots[0]]
        ours, best = report.row(PRIOR, size.shots[0]).mean, max(r.paper_mean or 0 for r in fewest)
        claim = f"At {size.shots[0]} shots, a learned prior's mean is above the paper's best"
        report.check(claim, ours > best, f"{ours:.3f} against {best:.3f}")
    groups = {start: [sgd, f"{start}+SubGD"] for start, (sgd, _) in STARTS.items()}
    groups["Others"] = ["MetaSGD", "Meta-Curvature"]
    report.figures["figure-8"] = plots.over_shots(report, groups, "mean", "linear")
    last_year = found.runoff[-YEAR:, :100].T
    report.figures["figure-10"] = plots.traces(
        last_year, xlabel="day from 1998-10-01", ylabel="runoff, mm/day"
    )
    return report


def _authors_scores(study: Study, gauges: list[str]) -> dict[tuple[str, int], Tensor]:
    """Reads the authors' scores for these basins. Returns none unless their file has them all."""
    if (file := study.find("paper_per_basin_nse.csv")) is None:
        return {}
    table = read_table(file, gauge_id=basins.gauge_id, support=int, method=str.lower, nse=finite)
    known = {(gauge, shots, method): nse for gauge, shots, method, nse in table}
    try:
        return {
            (label, shots): torch.tensor([known[gauge, shots, label] for gauge in gauges])
            for label, _ in PAPER.values()
            for shots in FULL.shots
        }
    except KeyError:
        study.announce(
            f"{file} lacks some test basins, so it is not used. Put paper_split.csv beside it."
        )
        return {}


def _methods(study: Study, size: Size, series: Series, training: list[int]) -> dict[str, Method]:
    with study.seeded("network"):
        network = RunoffLstm()

    def tuned(
        model: nn.Module, groups: list[list[int]], steps: int, lr: float, every: int
    ) -> sg.TaskModels:
        def joined(group: list[int], stride: int, validation: bool) -> Task:
            return pooled([series.windows(b, stride, NOISE, validation) for b in group])

        tasks = [joined(group, 73, False) for group in groups]
        held_out = [joined(group, YEAR, True) for group in groups]
        return sg.finetune(
            copy.deepcopy(model).train(),
            tasks,
            weighted_error,
            steps,
            lr,
            BATCH,
            validation=held_out,
            validate_every=every,
            seed=study.seed,
        )

    def supervised() -> nn.Module:
        steps = size.pretraining_steps
        return tuned(network, [[0]], steps, 5e-3, steps // 20).model(0)

    def on_all_basins() -> nn.Module:
        """Trains on all training basins together. That replaces most of the meta-learning, whose
        iterations cost far more."""
        model: nn.Module = network
        for steps, lr in ((size.pooled_steps * 3 // 4, 5e-3), (size.pooled_steps // 4, 1e-3)):
            model = tuned(model, [training], steps, lr, steps // 5).model(0)
        return model

    home = study.trained("Supervised: pre-training", network, supervised)
    methods = {"Supervised+SGD": Method("Supervised+SGD", home)}
    general = study.trained("Training on all training basins", network, on_all_basins)
    pool = [
        series.few_days(series.windows(b, 73, NOISE), META_SHOTS, f"meta {b}") for b in training
    ]
    for name, (learn, options) in LEARNERS.items():
        episodes = {
            "shots": 1,
            "tasks_per_batch": 6,
            "iterations": size.iterations,
            "seed": study.seed,
        }
        learning = partial(learn, general, pool, weighted_error, **episodes, **options)
        methods[name] = Method(name, *study.meta_learned(f"{name}: meta-learning", learning))

    for start, (sgd, lr) in STARTS.items():
        model = methods[sgd].model
        trajectories = partial(tuned, model, [[b] for b in training], size.finetuning_steps, lr, 10)
        deltas = study.differences(f"{start}: fine-tuning", trajectories)
        methods[f"{start}+SubGD"] = Method(f"{start}+SubGD", model, learned_subspace(deltas, model))

    windows = [series.windows(b, 73, NOISE) for b in training]
    tasks = [(x, y[..., :1]) for x, y in windows]
    options = {"weights": [y[..., 1] for _, y in windows], "shots": 1}
    options |= {"steps": 6, "lr": 1e-4, "rank": 4} if study.quick else {}
    methods[PRIOR] = learned_prior(study, "basins", general, lambda: tasks, **options)
    return methods
