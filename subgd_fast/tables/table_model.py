"""A fitted model of a table, apart from scikit-learn's conventions."""

from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError, warn
from .encoding import Column, Scale, encode, learn_columns, parts_of
from .history import History
from .learning import Learned, folds_of, learn
from .outliers import fence_around, strays
from .rows import Rows

_GROUPS_AT_A_TIME = 1024

Groups = tuple[np.ndarray, list[str]]  # each row's position among the names, and the names


class Samples(NamedTuple):
    table: pd.DataFrame
    y: np.ndarray
    w: np.ndarray
    times: np.ndarray
    groups: Groups | None

    def weighted(self) -> "Samples":
        """Without the rows of weight 0."""
        if (kept := self.w > 0).all():
            return self
        groups = None
        if self.groups:
            present, codes = np.unique(self.groups[0][kept], return_inverse=True)
            groups = codes, [self.groups[1][code] for code in present]
        return Samples(self.table[kept], self.y[kept], self.w[kept], self.times[kept], groups)

    def inside(self, fence: tuple[float, float]) -> "Samples":
        assert self.groups
        if (wild := strays(self.y, self.groups[0], fence)).any():
            warn(
                f"Rows whose target lies far from all others are left out: {wild.sum():,}, such as "
                f"{self.y[wild][0]:g} in row {self.table.index[wild][0]}. If they are right, "
                "predict the target's logarithm."
            )
        return self._replace(w=self.w * ~wild).weighted()

    def each_row_a_group(self) -> "Samples":
        """Equal rows become one, so that none is held out from its own copy."""
        keys = pd.util.hash_pandas_object(self.table.astype(str), index=False).to_numpy()
        pairs = np.c_[keys, self.y.view(np.uint64)]
        _, first, codes = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        w, groups = np.bincount(codes.ravel(), self.w), (np.arange(len(first)), [""] * len(first))
        return Samples(self.table.iloc[first], self.y[first], w, self.times[first], groups)


@dataclass(frozen=True)
class Layout:
    """How the table was given. A role's name is that of its column, if it had one."""

    names: list[str]  # of X's columns
    named: bool  # whether X itself had them
    group: str | None
    target: str | None
    order: str | None
    weight: str | None
    group_in_table: bool
    in_order: bool


@dataclass(frozen=True)
class TableModel:
    layout: Layout
    columns: list[Column]
    target: Scale
    usual_weight: float
    learned: Learned
    history: History
    fence: tuple[float, float]  # of the targets
    spelling: dict[str, str] = field(default_factory=dict)  # options that `subgd fit` was given

    @classmethod
    def fit(cls, layout: Layout, given: Samples, seed: int, progress: bool | None) -> "TableModel":
        samples = given.weighted() if given.groups else given.weighted().each_row_a_group()
        samples = samples.inside(fence := fence_around(samples.y))
        assert samples.groups
        codes, names = samples.groups
        if len(names) < 2:
            raise InputError(_too_few(layout, given, names))
        roles = [layout.weight, *[layout.group] * layout.group_in_table]
        columns = learn_columns(samples.table.drop(columns=roles, errors="ignore"), codes)
        target, usual_weight = Scale.of(samples.y), float(samples.w.mean())

        # At random, but with groups of one row last: what learns from some groups takes the first.
        counts, by_name = np.bincount(codes), np.argsort(np.array(names, object), kind="stable")
        shuffled = np.random.default_rng(seed).permutation(by_name)
        shuffled = shuffled[np.argsort(counts[shuffled] == 1, kind="stable")]
        times = np.nan_to_num(samples.times, nan=np.finfo(float).min)
        places = np.lexsort((times, np.argsort(shuffled)[codes]))
        y, w = target.standardized(samples.y), samples.w / usual_weight
        rows = Rows(
            encode(columns, samples.table)[0][places], y[places], w[places], counts[shuffled]
        )

        learned, rows = learn(rows, layout.in_order, seed, progress)
        kept = rows if given.groups else rows.of_groups(shuffled[:0])
        names = [names[group] for group in shuffled[: len(kept)]]
        history = History(names, folds_of(kept), kept, times[places])
        return cls(layout, columns, target, usual_weight, learned, history, fence)

    def update(self, given: Samples) -> None:
        table, y, w, times, groups = given.weighted().inside(self.fence)
        assert groups
        codes, names = groups
        x, places = self._inputs(table, groups)[0], codes.argsort(kind="stable")
        rows = Rows(x, self.target.standardized(y), w / self.usual_weight, np.bincount(codes))
        self.history.add(names, rows.at(places, rows.counts), times[places])

    def predict(
        self, table: pd.DataFrame, groups: Groups | None, level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's prediction, and half the width of its interval."""
        codes, names = groups = groups or (np.zeros(len(table), int), [""])  # no group's name
        places, blank = codes.argsort(kind="stable"), np.zeros(len(table))
        x, unknown = self._inputs(table, groups)
        queries = Rows(x[places], blank, blank, np.bincount(codes))
        mean, half = np.empty((2, len(table)))
        for start in range(0, len(queries), _GROUPS_AT_A_TIME):
            some = np.arange(start, min(start + _GROUPS_AT_A_TIME, len(queries)))
            supports = self.history.supports([names[g] for g in some], self.layout.in_order)
            rows = places[queries.places_of(some)]
            mean[rows], half[rows] = self.learned.predict(supports, queries.of_groups(some), level)
        if unknown.any():
            slopes = parts_of(self.columns, self.learned.candidates.linear.beta[1:])
            doubt = unknown @ list(map(Column.variance_of_effect, self.columns, slopes))
            half = np.hypot(half, NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(doubt))
        return self.target.center + self.target.unit * mean, self.target.unit * half

    def _inputs(self, table: pd.DataFrame, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
        x, unknown = encode(self.columns, table)
        return self.learned.with_trees(x, self.history.folds(groups[1])[groups[0]]), unknown


def _too_few(layout: Layout, given: Samples, names: list[str]) -> str:
    if not names:
        cause = "Every weight is zero" if len(given.y) else "The table has no rows"
        return f"{cause}, so there is nothing to learn from."
    if not given.groups:
        return "There is only 1 sample, or copies of it. Give more rows."
    return (
        f"Column {layout.group or 'groups'!r} has the single group {names[0]!r}, from row "
        f"{given.table.index[0]} on. How groups differ is learned from at least two, and better "
        "from dozens. Add groups, or name another column."
    )
