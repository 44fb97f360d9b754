"""What a suite found, and the statistics behind it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor

ALPHA = 0.01  # the paper's level of significance


@dataclass
class Row:
    """One method's scores on the test tasks."""

    method: str
    shots: int
    scores: Tensor = field(repr=False)
    lr: float | None = None
    steps: int | None = None
    diverged: int = 0
    paper_mean: float | None = None
    paper_median: float | None = None
    table: str = "main"
    tuning_loss: float = math.inf

    @property
    def mean(self) -> float:
        return float(self.scores.double().mean())

    @property
    def median(self) -> float:
        return float(self.scores.double().quantile(0.5))

    @property
    def mean_interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean, by Student's t."""
        half = stats.t.ppf(0.975, len(self.scores) - 1) * stats.sem(self.scores.double().numpy())
        return self.mean - float(half), self.mean + float(half)

    @property
    def median_interval(self) -> tuple[float, float]:
        """A confidence interval of the median, from order statistics. Its level is at least 95% if
        there are six tasks or more."""
        ordered = self.scores.sort().values
        outside = max(int(stats.binom.ppf(0.025, len(ordered), 0.5)) - 1, 0)
        return float(ordered[outside]), float(ordered[-1 - outside])


def wilcoxon(a: Row, b: Row) -> tuple[float, bool]:
    """The two-sided signed-rank test's p, and whether the ranks say that `a` is the lower."""
    differences = (a.scores.double() - b.scores.double()).numpy()
    differences = differences[differences != 0]
    if not len(differences):
        return 1.0, False
    signed_ranks = np.sign(differences) * stats.rankdata(np.abs(differences))
    return float(stats.wilcoxon(differences).pvalue), bool(signed_ranks.sum() < 0)


@dataclass
class Report:
    title: str
    score: str
    higher_is_better: bool = False
    rows: list[Row] = field(default_factory=list)
    checks: list[dict[str, Any]] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)  # how the setting differs from the paper's
    measurements: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)

    def row(self, method: str, shots: int, table: str = "main") -> Row:
        (found,) = (r for r in self.rows if (r.method, r.shots, r.table) == (method, shots, table))
        return found

    def check(self, claim: str, passed: object, evidence: str) -> None:
        self.checks.append({"claim": claim, "passed": bool(passed), "evidence": evidence})

    def beats(self, a: Row, b: Row) -> bool:
        """Whether `a` is significantly better than `b`, by Wilcoxon's test."""
        p, lower = wilcoxon(a, b)
        return p < ALPHA and lower != self.higher_is_better

    def check_ahead(self, method: str, rival: str, shots: tuple[int, ...], statistic: str) -> None:
        pairs = [(self.row(method, k), self.row(rival, k)) for k in shots]
        values = [(getattr(a, statistic), getattr(b, statistic)) for a, b in pairs]
        self.check(
            f"{method} is ahead of {rival} in the {statistic} at every support size",
            all(a > b if self.higher_is_better else a < b for a, b in values),
            "; ".join(
                f"{k} shots: {a:.4g} against {b:.4g}, p = {wilcoxon(*pair)[0]:.1g}"
                for k, (a, b), pair in zip(shots, values, pairs, strict=True)
            ),
        )

    def check_beats(self, claim: str, row: Row, rivals: list[Row]) -> None:
        evidence = "; ".join(
            f"{r.method} {r.mean:.3g}, p = {wilcoxon(row, r)[0]:.1g}" for r in rivals
        )
        passed = all(self.beats(row, rival) for rival in rivals)
        self.check(claim, passed, f"mean {row.mean:.3g}, against {evidence}")

    def described_rows(self) -> list[dict[str, Any]]:
        """`p` is against the best row of the same table and support size."""
        described = []
        for row in self.rows:
            peers = [r for r in self.rows if (r.table, r.shots) == (row.table, row.shots)]
            best = (max if self.higher_is_better else min)(peers, key=lambda r: r.median)
            summary = {
                n: getattr(row, n) for n in ("mean", "median", "mean_interval", "median_interval")
            }
            fields = {name: value for name, value in vars(row).items() if name != "scores"}
            p = None if row is best else wilcoxon(row, best)[0]
            described.append({**fields, **summary, "tasks": len(row.scores), "p": p})
        return described
