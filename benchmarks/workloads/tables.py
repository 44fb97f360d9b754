"""`FewShotRegressor` on a generated table, against GPBoost with a random intercept.

The error is the mean squared error in new groups, from five rows each. To pass, it is below that of
those rows' mean.
"""

from functools import partial
from typing import Any

import gpboost
import numpy as np
import pandas as pd

import subgd_fast as sg
from subgd_fast.validation.sensors import sensors

from ..harness.race import OURS, Contender, Race, Setting

_NEW, _SHOTS, _QUERIES, _ROUNDS = 40, 5, 20, 200


def fit(setting: Setting, T: int, rows: int) -> Race:
    known, supports, queries = _tables(T, rows)
    both = pd.concat([known, supports])
    ours = partial(_fitted, both), lambda estimator: estimator.predict(queries)
    return _race(supports, queries, ours, (partial(_boosted, both), partial(_by_gpboost, queries)))


def update_and_predict(setting: Setting, T: int, rows: int) -> Race:
    """For one new group among T. GPBoost has no update, and is fitted again."""
    known, supports, queries = _tables(T, rows)
    estimator, names = _fitted(known), (f"served {n}" for n in range(10**9))
    shown, asked = supports[:_SHOTS], queries[:_QUERIES]

    def serve() -> Any:
        name = next(names)
        estimator.update(shown, shown["y"], groups=[name] * _SHOTS)
        return estimator.predict(asked, groups=[name] * _QUERIES, return_std=True)

    ours = serve, lambda _: estimator.update(supports, supports["y"]).predict(queries)
    again = partial(_boosted, pd.concat([known, supports]))
    return _race(supports, queries, ours, (again, partial(_by_gpboost, queries)))


def _tables(count: int, rows: int) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    new = sensors(_NEW, _SHOTS + _QUERIES, 1).assign(sensor=lambda table: "new " + table["sensor"])
    is_shown = new.pop("time") < _SHOTS
    return sensors(count, rows, 0).drop(columns="time"), new[is_shown], new[~is_shown]


def _race(supports: pd.DataFrame, queries: pd.DataFrame, ours: Any, peer: Any) -> Race:
    def error(found: np.ndarray, true: np.ndarray) -> float:
        return float(np.mean((found - true) ** 2))

    true = queries["y"].to_numpy()
    bar = error(queries["sensor"].map(supports.groupby("sensor")["y"].mean()).to_numpy(), true)
    contenders = {OURS: ours, "GPBoost": peer}
    return Race(
        {n: Contender(run, bar, ask) for n, (run, ask) in contenders.items()}, true, error, {}
    )


def _fitted(table: pd.DataFrame) -> sg.FewShotRegressor:
    return sg.FewShotRegressor(0).fit(table.drop(columns="y"), table["y"], groups="sensor")


def _inputs(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return table.drop(columns=["sensor", "y"]).to_numpy(), table["sensor"].to_numpy(str)


def _boosted(table: pd.DataFrame) -> Any:
    x, groups = _inputs(table)
    settings = {"learning_rate": 0.03, "num_leaves": 31, "verbose": -1}
    data, effects = gpboost.Dataset(x, table["y"].to_numpy()), gpboost.GPModel(group_data=groups)
    return gpboost.train(settings, data, gp_model=effects, num_boost_round=_ROUNDS)


def _by_gpboost(queries: pd.DataFrame, booster: Any) -> np.ndarray:
    x, groups = _inputs(queries)
    return booster.predict(x, group_data_pred=groups)["response_mean"]
