"""Boosted trees for what all groups share. They catch sharp effects that a small network misses."""

from dataclasses import dataclass, replace

import lightgbm
import numpy as np
import torch

from .mixed import MixedModel
from .rows import Rows

_ROUNDS, _PATIENCE, _LEAF_ROWS = 400, 15, 20
_SETTINGS = {
    "learning_rate": 0.1,
    "num_leaves": 31,
    "min_data_in_leaf": _LEAF_ROWS,
    "lambda_l2": 10,
    "feature_pre_filter": False,
    "metric": "None",
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
_ROWS_FOR_THREADS = 1000


@dataclass(frozen=True)
class Trees:
    """A linear model with an offset for each group, and trees for the rest if it has the rows."""

    linear: MixedModel
    booster: lightgbm.Booster | None

    @classmethod
    def learn(cls, known: Rows, held_out: Rows, seed: int) -> "Trees":
        """The held-out groups say when to stop."""
        linear = MixedModel.learn(known, slopes=False)
        fitted, judged = _Residuals(linear, known), _Residuals(linear, held_out)
        if len(known.y) < 2 * _LEAF_ROWS or not np.ptp(known.x, axis=0).any():
            return cls(linear, None)
        settings = {**_SETTINGS, "seed": seed, "num_threads": torch.get_num_threads()}
        data = lightgbm.Dataset(known.x, params=settings)
        booster = lightgbm.train(
            {**settings, "objective": lambda f, _: (-known.w * fitted.after(f), known.w)},
            data,
            _ROUNDS,
            valid_sets=[data.create_valid(held_out.x)],
            feval=lambda f, _: ("cost", judged.cost(f), False),
            callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)],
        )
        return cls(linear, booster)

    def centered_on(self, x: np.ndarray) -> "Trees":
        """With a mean prediction of 0 for these rows."""
        beta = self.linear.beta.copy()
        beta[0] -= self.predict(x).mean()
        return replace(self, linear=replace(self.linear, beta=beta))

    def predict(self, x: np.ndarray) -> np.ndarray:
        shared = self.linear.population(x)
        if self.booster is None:
            return shared
        threads = torch.get_num_threads() if len(x) > _ROWS_FOR_THREADS else 1
        return shared + self.booster.predict(x, num_threads=threads)


class _Residuals:
    """The offsets are estimated anew in every round, so that the trees need not learn them."""

    def __init__(self, linear: MixedModel, rows: Rows) -> None:
        self._rows, self._r = rows, rows.y - linear.population(rows.x)
        self._precisions = rows.sums(rows.w) + linear.noise / linear.covariance[0, 0]

    def after(self, f: np.ndarray) -> np.ndarray:
        rows, r = self._rows, self._r - f
        return r - np.repeat(rows.sums(rows.w * r) / self._precisions, rows.counts)

    def cost(self, f: np.ndarray) -> float:
        return float((self._rows.w * (self._r - f) * self.after(f)).sum())
