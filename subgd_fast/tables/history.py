"""The rows that each group has shown so far."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..forks import ForkableLock
from .learning import NEW
from .rows import Rows

MOST_USED = 512  # of a group's rows in a prediction, which bounds its time


class _Group(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    w: np.ndarray
    times: np.ndarray


class History:
    """Adding to a group takes a time that does not depend on the other groups."""

    def __init__(self, names: Sequence[str], folds: np.ndarray, rows: Rows, times: np.ndarray):
        parts = (_Group(rows.x[s], rows.y[s], rows.w[s], times[s]) for s in rows.slices())
        self._groups = dict(zip(names, parts, strict=True))
        self._folds = dict(zip(names, folds.tolist(), strict=True))
        self._nothing = _Group(rows.x[:0], rows.y[:0], rows.w[:0], times[:0])
        self._lock = ForkableLock()

    def counts(self) -> dict[str, int]:
        with self._lock:
            return {name: len(group.y) for name, group in self._groups.items()}

    def folds(self, names: Sequence[str]) -> np.ndarray:
        return np.array([self._folds.get(name, NEW) for name in names], dtype=int)

    def add(self, names: Sequence[str], rows: Rows, times: np.ndarray) -> None:
        """A row whose time is NaN comes after all that its group has."""
        with self._lock:
            longer = {}
            for name, some in zip(names, rows.slices(), strict=True):
                old = self._groups.get(name, self._nothing)
                when = np.nan_to_num(times[some], nan=old.times.max(initial=np.finfo(float).min))
                new = rows.x[some], rows.y[some], rows.w[some], when
                joined = [np.concatenate(pair) for pair in zip(old, new, strict=True)]
                order = joined[-1].argsort(kind="stable")
                longer[name] = _Group(*(part[order] for part in joined))
            self._groups.update(longer)

    def supports(self, names: Sequence[str], in_order: bool) -> Rows:
        """Of a long group, the latest rows if they are in order, and otherwise a fixed draw."""
        groups = [self._groups.get(name, self._nothing) for name in names]
        for place, group in enumerate(groups):
            if (count := len(group.y)) > MOST_USED:
                drawn = np.sort(np.random.default_rng(0).choice(count, MOST_USED, replace=False))
                kept = np.arange(count - MOST_USED, count) if in_order else drawn
                groups[place] = _Group(*(part[kept] for part in group))
        return self._joined(groups)[0]

    def contents(self) -> tuple[list[str], np.ndarray, Rows, np.ndarray]:
        """The arguments that make it again."""
        with self._lock:
            names, groups = list(self._groups), list(self._groups.values())
        return names, self.folds(names), *self._joined(groups)

    def _joined(self, groups: list[_Group]) -> tuple[Rows, np.ndarray]:
        x, y, w, times = map(np.concatenate, zip(self._nothing, *groups, strict=True))
        return Rows(x, y, w, np.array([len(group.y) for group in groups], dtype=int)), times

    def __reduce__(self) -> tuple[Any, ...]:
        return History, self.contents()
