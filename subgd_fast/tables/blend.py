"""How far to trust each candidate, and how wide an interval must be, for each number of rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

LEVELS = np.r_[0:90:5, 90:100] / 100

_FROM_NEIGHBOURS = 0.5  # so much of the next sizes' evidence steadies a size's weights
_LEAST_WEIGHT = 0.02


class Trial(NamedTuple):
    """What the candidates made of held-out groups that showed them `size` rows each."""

    size: int
    errors: np.ndarray  # [N, candidates]
    variances: np.ndarray  # [N]
    w: np.ndarray  # [N]


@dataclass(frozen=True)
class Blend:
    names: list[str]  # of the candidates
    sizes: np.ndarray  # [S], from 0
    weights: np.ndarray  # [S, candidates]
    widths: np.ndarray  # [S, LEVELS]: the quantiles of |error| over the raw deviation
    errors: np.ndarray  # [S, 1 + candidates]: mean squares, with the blend's first

    @classmethod
    def learn(cls, names: list[str], trials: list[Trial]) -> "Blend":
        grams = np.stack([t.errors.T * t.w @ t.errors / t.w.sum() for t in trials])
        alone = grams.diagonal(axis1=1, axis2=2)
        relative = grams / alone.min(axis=1).clip(1e-12)[:, None, None]
        steadied = relative.copy()  # with no rows to adapt on, the contest is another one
        steadied[1:-1] += _FROM_NEIGHBOURS * relative[2:]
        steadied[2:] += _FROM_NEIGHBOURS * relative[1:-1]
        weights, widths, together = np.stack([_best_shares(gram) for gram in steadied]), [], []
        for trial, shares in zip(trials, weights, strict=True):
            error, deviation = _mixture(trial.errors, trial.variances, shares)
            widths.append(np.quantile(np.abs(error) / deviation, LEVELS))
            together.append(np.average(error**2, weights=trial.w))
        sizes = np.array([trial.size for trial in trials])
        return cls(names, sizes, weights, np.stack(widths), np.c_[together, alone])

    def weights_at(self, counts: np.ndarray) -> np.ndarray:
        """[G, candidates], for groups of so many rows."""
        return np.stack([self._between_sizes(counts, each) for each in self.weights.T], axis=1)

    def combine(
        self,
        means: np.ndarray,
        variances: np.ndarray,
        shares: np.ndarray,
        counts: np.ndarray,
        level: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's prediction, and half the width of its interval."""
        mean, deviation = _mixture(means, variances, shares)
        by_size = np.array([np.interp(level, LEVELS, widths) for widths in self.widths])
        return mean, deviation * self._between_sizes(counts, by_size)

    def _between_sizes(self, counts: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.interp(np.log1p(counts), np.log1p(self.sizes), values)


def _mixture(
    means: np.ndarray, variances: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Its mean and deviation, which grows where the candidates disagree."""
    mean = (shares * means).sum(axis=1)
    return mean, np.sqrt(variances + (shares * (means - mean[:, None]) ** 2).sum(axis=1))


def _best_shares(gram: np.ndarray) -> np.ndarray:
    """The w ≥ 0 of sum 1 with the least wᵀ G w. It is a multiple of the v ≥ 0 with the least
    vᵀ G v + (1 − Σ v)²."""
    values, vectors = np.linalg.eigh(gram)
    root = (vectors * np.sqrt(values.clip(0) + 1e-6)).T
    v = nnls(np.r_[root, np.ones((1, len(gram)))], np.r_[np.zeros(len(gram)), 1])[0]
    v[v < _LEAST_WEIGHT * v.sum()] = 0  # not worth the time that it takes to serve
    return v / v.sum()
