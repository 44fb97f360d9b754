"""The scikit-learn estimator."""

import warnings
from numbers import Integral
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ..errors import InputError
from ..files import PathLike
from . import arguments, model_file, summary
from .blend import LEVELS
from .table_model import Groups, Layout, Samples, TableModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEVEL = 0.9  # at which a deviation is calibrated


class FewShotRegressor(RegressorMixin, BaseEstimator):
    """Regression for a table of many groups, such as devices or sites. It adapts to a group from
    a few of its rows, and has nothing to tune.

    `groups`, `order` and `sample_weight` each hold a value for every row, or name a column of X.

    Args:
        random_state: decides the folds and the networks' first weights.
        progress: whether `fit` shows a bar. None shows one on a terminal.

    Attributes:
        n_features_in_, feature_names_in_: as in scikit-learn.
    """

    # Under scikit-learn's metadata routing, these arrive without being asked for.
    __metadata_request__fit: ClassVar = {"groups": True, "order": True}
    __metadata_request__predict: ClassVar = {"groups": True}
    __metadata_request__score: ClassVar = {"groups": True}

    def __init__(self, random_state: Any = None, *, progress: bool | None = None) -> None:
        self.random_state, self.progress = random_state, progress

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, order: Any = None
    ) -> "FewShotRegressor":
        """Learns how the groups differ, and keeps their rows. Returns this estimator.

        Args:
            X: a DataFrame or an array of numbers, categories and dates. Any may be missing.
            sample_weight: only the ratios count. A row of weight 0 is left out.
            groups: each row's group. Without them, one model is fitted to all rows.
            order: each row's time, as a number or a date, or "time" if the rows are in that
                order. A group is then judged on its later rows, given its first ones.
        """
        table = arguments.as_table(X)
        samples = _samples(table, y, sample_weight, groups, order)
        if groups is None:
            warnings.warn(
                "fit got no groups, so it learns one model for all rows. Pass groups=; through "
                "cross_validate, that is params={'groups': ...}.",
                stacklevel=2,
            )
        layout = Layout(
            list(table.columns),
            named=table is X or (not isinstance(X, pd.DataFrame) and hasattr(X, "columns")),
            group=arguments.name_of(groups),
            target=arguments.name_of(y),
            order=None if np.isnan(samples.times).all() else arguments.name_of(order),
            weight=arguments.name_of(sample_weight),
            group_in_table=arguments.is_column_of(table, groups),
            in_order=order is not None,
        )
        seed = int(check_random_state(self.random_state).randint(2**30))
        return self._holding(TableModel.fit(layout, samples, seed, self.progress))

    def update(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, order: Any = None
    ) -> "FewShotRegressor":
        """Adds rows of new or known groups, and refits nothing. Returns this estimator.

        Other groups' predictions do not change. Without an order the rows count as the latest,
        and without weights as the usual ones of `fit`.
        """
        table, layout = self._table(X), self._fitted.layout
        if (groups := self._groups_or_column(groups)) is None:
            raise InputError("update needs the rows' groups. Pass groups=, with one for each row.")
        if order is None and layout.order in table.columns:
            order = layout.order
        if sample_weight is None:
            usual = np.full(len(table), self._fitted.usual_weight)
            sample_weight = layout.weight if layout.weight in table.columns else usual
        self._fitted.update(_samples(table, y, sample_weight, groups, order))
        return self

    def predict(self, X: Any, *, groups: Any = None, return_std: bool = False) -> Any:
        """A group that has shown no rows gets the population's prediction, as do rows without
        groups. With `return_std`, also a deviation, of which ±1.645 cover 90% of new targets."""
        mean, half = self._predicted(X, groups, _LEVEL)
        return (mean, half / NormalDist().inv_cdf((1 + _LEVEL) / 2)) if return_std else mean

    def predict_interval(
        self, X: Any, *, groups: Any = None, level: float = _LEVEL
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prediction, and the lower and upper bounds that cover this share of new targets."""
        if not isinstance(level, float | np.floating) or not 0 < level <= LEVELS[-1]:
            raise InputError(f"level must be above 0 and at most {LEVELS[-1]}, not {level!r}.")
        mean, half = self._predicted(X, groups, level)
        return mean, mean - half, mean + half

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> float:
        """R² of `predict`."""
        return float(r2_score(y, self.predict(X, groups=groups), sample_weight=sample_weight))

    @property
    def errors_(self) -> pd.DataFrame:
        """The root mean squared error on held-out groups, by their samples and by method."""
        return summary.errors_of(self._fitted)

    @property
    def groups_(self) -> dict[str, int]:
        """How many rows each group has shown."""
        return self._fitted.history.counts()

    def summary(self) -> str:
        """The error against the number of samples beside the baselines, and what follows."""
        return summary.in_words(self._fitted)

    def plot(self) -> "Figure":
        """The same as a matplotlib figure."""
        return summary.picture(self._fitted)

    def save(self, path: PathLike) -> None:
        """Writes one file, atomically and without pickle. It holds the groups' rows too."""
        seed = int(self.random_state) if isinstance(self.random_state, Integral) else None
        model_file.save(path, self._fitted, seed)

    @classmethod
    def load(cls, path: PathLike) -> "FewShotRegressor":
        """Opens a file of `save` or of `subgd fit`."""
        model, seed = model_file.load(path)
        return cls(seed)._holding(model)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _fitted(self) -> TableModel:
        check_is_fitted(self)
        return self._model

    def _holding(self, model: TableModel) -> "FewShotRegressor":
        self._model, self.n_features_in_ = model, len(model.layout.names)
        self.__dict__.pop("feature_names_in_", None)
        if model.layout.named:
            self.feature_names_in_ = np.array(model.layout.names, dtype=object)
        return self

    def _table(self, X: Any) -> pd.DataFrame:
        layout = self._fitted.layout
        if not layout.named and isinstance(X, pd.DataFrame):  # its names mean nothing here
            X = X.set_axis(range(X.shape[1]), axis="columns")
        return arguments.as_table(X, layout.names)

    def _groups_or_column(self, groups: Any) -> Any:
        layout = self._fitted.layout
        return layout.group if groups is None and layout.group_in_table else groups

    def _predicted(self, X: Any, groups: Any, level: float) -> tuple[np.ndarray, np.ndarray]:
        table = self._table(X)
        return self._model.predict(table, _groups(self._groups_or_column(groups), table), level)


def _groups(groups: Any, table: pd.DataFrame) -> Groups | None:
    return None if groups is None else arguments.groups_of(groups, table)


def _samples(table: pd.DataFrame, y: Any, sample_weight: Any, groups: Any, order: Any) -> Samples:
    y, w = arguments.targets(y, table), arguments.weights(sample_weight, table)
    return Samples(table, y, w, arguments.times(order, table), _groups(groups, table))
