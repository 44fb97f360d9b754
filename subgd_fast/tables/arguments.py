"""X, y, groups, order and sample_weight, as scikit-learn's users pass them."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array, column_or_1d

from ..errors import InputError, some_of
from . import cells
from .encoding import column_of


def as_table(X: Any, names: list[str] | None = None) -> pd.DataFrame:
    """A DataFrame's columns go by their names. An array's are `names`, or else x0, x1 and so on."""
    if hasattr(X, "columns") and not isinstance(X, pd.DataFrame):  # of Polars or Arrow
        X = pd.DataFrame(
            {name: np.asarray(X[name]) for name in getattr(X, "column_names", X.columns)}
        )
    if has_names(X):
        if not X.columns.is_unique:
            twice = some_of(list(X.columns[X.columns.duplicated()]))
            raise InputError(f"The table has the column {twice} twice. Rename or drop one.")
        return X
    if not isinstance(X, pd.DataFrame):
        X = pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False, input_name="X"))
    if names is not None and len(names) != X.shape[1]:
        raise InputError(
            f"X has {X.shape[1]} features, but FewShotRegressor is expecting {len(names)} features "
            "as input. Pass the columns that it was fitted on."
        )
    return X.set_axis(names or [f"x{place}" for place in range(X.shape[1])], axis="columns")


def has_names(X: Any) -> bool:
    return isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns.tolist())


def name_of(given: Any) -> str | None:
    name = given if isinstance(given, str) else getattr(given, "name", None)
    return name if isinstance(name, str) else None


def is_column_of(table: pd.DataFrame, given: Any) -> bool:
    """By its name, or as a Series with the same name and values."""
    if isinstance(given, str) or (name := name_of(given)) not in table.columns:
        return isinstance(given, str)
    return bool(table[name].array.equals(pd.Series(given).array))


def _one_each(given: Any, table: pd.DataFrame, role: str) -> pd.Series:
    """By position, or the table's column of that name."""
    if isinstance(given, str):
        return column_of(table, given)
    if isinstance(given, pd.DataFrame) and given.shape[1] == 1:
        given = given.iloc[:, 0]
    if not isinstance(given, pd.Series):
        values = np.asarray(given, dtype=object if isinstance(given, list | tuple) else None)
        if values.ndim != 1:
            raise InputError(f"{role} has the shape {values.shape}. Give one value for each row.")
        given = pd.Series(values, name=role).infer_objects()
    if len(given) != len(table):
        raise InputError(
            f"X has {len(table):,} rows and {role} has {len(given):,}. Give one value for each row."
        )
    return given if given.name is not None else given.rename(role)


def _complete(column: pd.Series, values: np.ndarray, what: str) -> np.ndarray:
    if (missing := np.isnan(values)).any():
        cells.refuse(column, missing, f". Every row needs {what}, not NaN: fill it in, or drop it.")
    return values


def targets(y: Any, table: pd.DataFrame) -> np.ndarray:
    if y is None:
        raise InputError("FewShotRegressor requires y to be passed, but the target y is None.")
    if not isinstance(y, pd.Series | pd.DataFrame):
        y = column_or_1d(y, warn=True)
    column = _one_each(y, table, "y")
    return _complete(column, cells.numbers(column), "a target")


def weights(sample_weight: Any, table: pd.DataFrame) -> np.ndarray:
    if sample_weight is None:
        return np.ones(len(table))
    column = _one_each(sample_weight, table, "sample_weight")
    values = _complete(column, cells.numbers(column), "a weight")
    if (values < 0).any():
        cells.refuse(column, values < 0, ". A weight must be 0 or more.")
    return values


def groups_of(groups: Any, table: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the names, and the names."""
    column = _one_each(groups, table, "groups")
    codes, names = cells.names(column)
    if (codes < 0).any():
        cells.refuse(column, codes < 0, ". Every row needs a group: name it, or drop the row.")
    return codes, names


def times(order: Any, table: pd.DataFrame) -> np.ndarray:
    """NaN says that a row comes after those before it."""
    if order is None or (isinstance(order, str) and order == "time" and order not in table):
        return np.full(len(table), np.nan)
    column = _one_each(order, table, "order")
    column = column.astype(object) if column.dtype == "category" else column
    is_date = cells.kind_of(column) == cells.DATE
    return _complete(column, (cells.days if is_date else cells.numbers)(column), "a time")
