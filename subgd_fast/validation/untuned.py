"""`solve` beside tuned SubGD: its rows, its time, its error bars, and the subspace's diagnosis."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import torch
from torch import Tensor

import subgd_fast as sg

from .comparison import Method, Trial
from .report import Report, Row
from .study import Study, Tensors
from .tasks import Task

LEVEL, COVERAGE = 0.9, (0.85, 0.95)
MARGIN = 0.05


@dataclass
class Untuned:
    """`solve` runs at its defaults. Only its error bars see the tuning tasks.

    The first row that it is set beside names the start on which time, coverage and the diagnosis
    are measured too.
    """

    study: Study
    report: Report
    statistic: str = "mean"
    weighted: bool = False  # whether each target has a weight beside it, 0 where it is not measured
    detailed: bool = True  # whether to measure time and coverage at all
    _pairs: dict[str, list[tuple[Row, Row]]] = field(default_factory=dict)
    _details: dict[str, list[float]] = field(default_factory=dict)
    _space: sg.Subspace | None = None

    def alone(self, trial: Trial, method: Method) -> Row:
        """The row of `solve`, under the method's own name."""
        return self._row(method.name, method.name, trial, method, detailed=False)[0]

    def beside(self, rival: Row, trial: Trial, method: Method) -> Row:
        """The row of `solve`, with the model and the subspace of the SubGD row `rival`."""
        assert isinstance(method.space, sg.Subspace)
        pairs = self._pairs.setdefault(rival.method, [])
        if first := rival.method == next(iter(self._pairs)):
            self._space = method.space
        detailed = first and self.detailed
        name, version = (each.replace("SubGD", "solve") for each in (rival.method, method.name))
        row, found = self._row(name, version, trial, method, detailed)
        pairs.append((row, rival))
        if detailed:
            (ours, theirs), (raw, calibrated) = found["seconds"].tolist(), found["covered"].tolist()
            line = {"shots": trial.shots, "seconds": ours, "tune + adapt": theirs}
            line |= {"ratio": theirs / ours, "covered": raw, "calibrated": calibrated}
            for column, value in {**line, "unexplained": int(found["counts"][2])}.items():
                self._details.setdefault(column, []).append(value)
        return row

    def check(self, family: str, shared: bool = False) -> None:
        """If the tasks are known to have a `shared` subspace, the diagnosis must be yes."""
        # A quick form has too few tasks to tell a margin so small.
        for pairs in [] if self.study.quick else self._pairs.values():
            self._check_margin(family, pairs)
        first, _ = next(iter(self._pairs.values()))[0]
        title = f"{first.method} on the {family}: its time, and its {LEVEL:.0%} intervals"
        if self._details:
            self.report.measurements[title] = self._details
        if shared:
            assert self._space is not None
            found = sg.diagnose(self._space)
            evidence = " ".join(str(found).splitlines())
            self.report.check(
                f"diagnose says yes on the {family}", found.verdict == "yes", evidence
            )
        if self.study.quick or not self._details:  # too little training and tuning for these
            return
        covered, (low, high) = self._details["calibrated"], COVERAGE
        self.report.check(
            f"On the {family}, calibrated {LEVEL:.0%} intervals cover {low:.0%} to {high:.0%}",
            all(low <= share <= high for share in covered),
            ", ".join(f"{share:.1%}" for share in covered),
        )

    def _row(
        self, name: str, version: str, trial: Trial, method: Method, detailed: bool
    ) -> tuple[Row, Tensors]:
        def compute() -> Tensors:
            with warnings.catch_warnings():  # the scores show which tasks diverged
                warnings.filterwarnings("ignore", ".* diverge", sg.SubGDWarning)
                return self._compute(trial, method, detailed)

        found = self.study.stage(f"{trial.table}: {version} from {trial.shots} samples", compute)
        steps, diverged, _ = found["counts"].tolist()
        return Row(
            name, trial.shots, found["scores"], None, steps, diverged, table=trial.table
        ), found

    def _check_margin(self, family: str, pairs: list[tuple[Row, Row]]) -> None:
        scores = [[getattr(row, self.statistic) for row in pair] for pair in pairs]
        sign = -1 if self.report.higher_is_better else 1
        self.report.check(
            f"On the {family}, untuned {pairs[0][0].method} is within {MARGIN:.0%} of tuned "
            f"{pairs[0][1].method}, or better, at every support size",
            all(sign * (ours - theirs) <= MARGIN * abs(theirs) for ours, theirs in scores),
            "; ".join(
                f"{row.shots} shots: {ours:.4g} against {theirs:.4g}"
                for (row, _), (ours, theirs) in zip(pairs, scores, strict=True)
            ),
        )

    def _observed(self, tasks: Sequence[Task]) -> tuple[list[Task], list[Tensor]]:
        """Returns the tasks without their targets' weights, and masks of the measured targets."""
        if not self.weighted:
            return list(tasks), [torch.ones_like(y, dtype=torch.bool) for _, y in tasks]
        return [(x, y[..., :1]) for x, y in tasks], [y[..., 1:] > 0 for _, y in tasks]

    def _compute(self, trial: Trial, method: Method, detailed: bool) -> Tensors:
        assert isinstance(method.space, sg.Subspace)
        supports, measured = self._observed([support for support, _ in trial.test])
        weights = measured if self.weighted else None
        start = time.perf_counter()
        fleet = sg.solve(method.model, method.space, supports, weights=weights)
        seconds = time.perf_counter() - start
        counts = [int(fleet.steps.max()), len(fleet.diverged), len(fleet.unexplained)]
        found = {"scores": trial.scores_of(fleet, trial.test), "counts": torch.tensor(counts)}
        if detailed:
            found["seconds"] = torch.tensor([seconds, _seconds_of_subgd(trial, method)])
            found["covered"] = self._coverage(fleet, trial)
        return found

    def _coverage(self, fleet: sg.SolvedModels, trial: Trial) -> Tensor:
        """The share of the test queries inside the intervals, before and after calibration."""
        queries, measured = self._observed([query for _, query in trial.test])
        xs = [x for x, _ in queries]
        parts = zip(queries, fleet.predict(xs), fleet.predict_std(xs), measured, strict=True)
        distances = torch.cat([((y - f) / std)[kept] for (_, y), f, std, kept in parts]).abs()
        tasks, weights = zip(*map(self._observed, zip(*trial.tuning, strict=True)), strict=True)
        fleet.calibrate(zip(*tasks, strict=True), LEVEL, weights=zip(*weights, strict=True))
        widths = NormalDist().inv_cdf((1 + LEVEL) / 2) * torch.tensor([1, fleet.calibration])
        return (distances <= widths[:, None]).float().mean(dim=1)


def _seconds_of_subgd(trial: Trial, method: Method) -> float:
    """Times SubGD's tuning and adapting anew, since its row may come from an earlier run."""
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sg.SubGDWarning)  # its row already reported them
        trial.tune_and_adapt(method)
    return time.perf_counter() - start
