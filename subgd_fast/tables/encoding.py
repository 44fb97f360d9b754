"""From a table's columns to standardized numbers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

import numpy as np
import pandas as pd

from ..errors import InputError, some_of, warn
from . import cells

MOST_INPUTS = 1000
_CLIP = 5.0  # deviations
_TAILS = 0.005  # of a column at each end, which may lie anywhere without changing its scale
_MOST_LEVELS = 128
_PERIODS = 1.0, 7.0, 365.2425  # in days


@dataclass(frozen=True)
class Scale:
    center: float = 0.0
    unit: float = 1.0

    @classmethod
    def of(cls, values: np.ndarray) -> "Scale":
        if not len(values) or values.min() == values.max():
            return cls(float(values[0]) if len(values) else 0.0)
        inner = values.clip(*np.quantile(values, [_TAILS, 1 - _TAILS], method="nearest"))
        inner = inner if inner.min() < inner.max() else values
        size = np.abs(inner).max()  # so that no square overflows
        return cls(float(size * (inner / size).mean()), float(size * (inner / size).std()))

    def standardized(self, values: np.ndarray) -> np.ndarray:
        return (values - self.center) / self.unit


@dataclass(frozen=True)
class Column:
    """A number gives one input, and one more if it is ever missing. A date also gives its place in
    the day, the week and the year. A category gives one input for each of its usual names."""

    name: str
    kind: str
    scale: Scale = Scale()
    bounds: tuple[float, float] = (-_CLIP, _CLIP)
    has_gaps: bool = False
    periods: list[float] = field(default_factory=list)
    levels: list[str] = field(default_factory=list)

    @classmethod
    def learn(cls, column: pd.Series, groups: np.ndarray) -> "Column":
        name, kind = str(column.name), cells.kind_of(column)
        if kind == cells.CATEGORY:
            return cls(name, kind, levels=_shared_levels(column, groups))
        values = cells.days(column) if kind == cells.DATE else cells.numbers(column)
        present = values[~np.isnan(values)]
        scale, has_gaps = Scale.of(present), 0 < len(present) < len(values)
        if not len(present) or present.min() == present.max():  # nothing can be learned of it
            return cls(name, kind, scale, (0, 0), has_gaps)
        if kind == cells.NUMBER:
            return cls(name, kind, scale, has_gaps=has_gaps)
        # Nothing vouches for a trend beyond the dates that were seen.
        low, high = scale.standardized(np.array([present.min(), present.max()])).clip(-_CLIP, _CLIP)
        periods = [p for p in _PERIODS if np.ptp(present) > p and np.ptp(present % p) > 1e-3]
        return cls(name, kind, scale, (float(low), float(high)), has_gaps, periods)

    @property
    def width(self) -> int:
        if self.kind == cells.CATEGORY:
            return len(self.levels)
        return 1 + self.has_gaps + 2 * len(self.periods)

    def write(self, column: pd.Series, out: np.ndarray) -> np.ndarray:
        """Into zeros [N, width]. Returns which rows have a value that the inputs cannot express."""
        if self.kind == cells.CATEGORY:
            codes, found = cells.names(column)
            places = {level: place for place, level in enumerate(self.levels)}
            chosen = np.array([*(places.get(name, -1) for name in found), -1])[codes]
            out[chosen >= 0, chosen[chosen >= 0]] = 2  # about the range of a standardized 0 or 1
            return chosen < 0
        values = cells.days(column) if self.kind == cells.DATE else cells.numbers(column)
        missing = np.isnan(values)
        out[:, 0] = self.scale.standardized(values).clip(*self.bounds)
        for place, period in enumerate(self.periods):
            angles = 2 * np.pi * values / period
            out[:, 1 + 2 * place], out[:, 2 + 2 * place] = np.sin(angles), np.cos(angles)
        out[missing] = 0
        if self.has_gaps:
            out[:, -1] = 2 * missing
        return missing & (not self.has_gaps)

    def variance_of_effect(self, slopes: np.ndarray) -> float:
        """What a linear model with these slopes [width] loses by not knowing the value."""
        if self.kind == cells.CATEGORY:
            return float(np.var(2 * slopes)) if self.levels else 0.0
        return float(slopes[0] ** 2 + (slopes[1:] ** 2).sum() / 2)


def _shared_levels(column: pd.Series, groups: np.ndarray) -> list[str]:
    """The most frequent names. One that a single group has says nothing about another."""
    codes, found = cells.names(column)
    given = codes >= 0
    rows = np.bincount(codes[given], minlength=len(found))
    pairs = np.unique(codes[given] * len(groups) + groups[given])
    shared = np.flatnonzero(np.bincount(pairs // len(groups), minlength=len(found)) > 1)
    kept = sorted(shared, key=lambda level: (-rows[level], found[level]))[:_MOST_LEVELS]
    if len(found) > groups.max() + 1 and 2 * rows[kept].sum() < rows.sum():
        warn(
            f"Column {column.name!r} has {len(found):,} different names, such as {found[0]!r}. "
            f"Only {len(kept)} are used, which cover under half of its rows. If it holds "
            "measurements, make them plain numbers; if it identifies rows, leave it out."
        )
    return [found[level] for level in kept]


def learn_columns(table: pd.DataFrame, groups: np.ndarray) -> list[Column]:
    _check_width(table.shape[1])
    columns = [Column.learn(table[name], groups) for name in table]
    _check_width(sum(column.width for column in columns))
    return columns


def _check_width(count: int) -> None:
    if count > MOST_INPUTS:
        raise InputError(
            f"The table gives {count:,} inputs, counting each name of a category, and the limit is "
            f"{MOST_INPUTS:,}. Leave columns out, or reduce them first."
        )


def width_of(columns: list[Column]) -> int:
    return max(1, sum(column.width for column in columns))


def encode(columns: list[Column], table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The inputs [N, d] in float32, and [N, columns]: whether each value is unknown to them."""
    x = np.zeros((len(table), width_of(columns)), np.float32)
    unknown = np.empty((len(table), len(columns)), bool)
    for place, (column, own) in enumerate(zip(columns, parts_of(columns, x), strict=True)):
        unknown[:, place] = column.write(column_of(table, column.name), own)
    return x, unknown


def parts_of(columns: list[Column], values: np.ndarray) -> list[np.ndarray]:
    """Views of each column's share of the last axis."""
    return np.split(values, np.cumsum([column.width for column in columns], dtype=int), -1)[:-1]


def column_of(table: pd.DataFrame, name: str) -> pd.Series:
    if name not in table.columns:
        raise no_such_column(name, table.columns)
    return table[name]


def no_such_column(name: str, present: Iterable[str]) -> InputError:
    by_key = {each.casefold(): each for each in present}
    close = get_close_matches(name.casefold(), by_key, 1)
    hint = f"Did you mean {by_key[close[0]]!r}? " if close else ""
    return InputError(
        f"There is no column {name!r}. {hint}The table has {some_of(list(by_key.values()), 20)}."
    )
