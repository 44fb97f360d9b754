"""The linear mixed model y = x β + z b + ε, in which each group has its own b ~ N(0, Σ)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .rows import Rows

_MOST_SLOPES = 24
_GRAM_ENTRIES, _GROUPS_AT_LEAST = 1 << 16, 256  # bound the groups that it learns from
_ITERATIONS, _TOLERANCE = 100, 5e-4
_RIDGE, _LEAST_VARIANCE = 1.0, 1e-8  # for standardized inputs and targets
_NOISE_ROWS = 6  # the usual noise counts as so many of a group's own rows


class Prediction(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray


@dataclass(frozen=True)
class MixedModel:
    """It puts a 1 before the inputs. z is the columns `varying` of that, and starts with the 1."""

    beta: np.ndarray
    varying: np.ndarray
    covariance: np.ndarray  # Σ
    noise: np.ndarray  # the usual variance of ε

    @classmethod
    def learn(cls, rows: Rows, slopes: bool = True) -> "MixedModel":
        """By expectation maximization. Of very many groups it takes the first."""
        q = 1 + min(rows.x.shape[1], _MOST_SLOPES) * (slopes and (rows.counts > 1).sum() > 3)
        rows = rows.of_groups(np.arange(len(rows))[: max(_GRAM_ENTRIES // q**2, _GROUPS_AT_LEAST)])
        X, y = _with_ones(rows.x) * np.sqrt(rows.w)[:, None], rows.y * np.sqrt(rows.w)
        xx, xy, ridge = X.T @ X, X.T @ y, _RIDGE * np.eye(X.shape[1])
        beta = np.linalg.solve(xx + ridge, xy)
        effects = np.abs(beta[1:]) * rows.x.std(axis=0)
        varying = np.r_[0, 1 + np.argsort(-effects, kind="stable")[: q - 1]]
        noise = np.mean((y - X @ beta) ** 2) / 2 + _LEAST_VARIANCE
        covariance = noise * np.diag([1] + [0.2 / q] * (q - 1))
        if (rows.counts == 1).all():  # nothing tells b from ε
            return cls(beta, varying, covariance, np.asarray(noise))

        zx, zy = np.split(_products(X[:, varying], np.c_[X, y], rows), [-1], axis=2)
        zz, zy, ones = zx[:, :, varying], zy[..., 0], np.ones(len(rows))
        for _ in range(_ITERATIONS):
            C = _posterior_covariances(covariance, zz, noise * ones)
            # Generalized least squares, by Woodbury's identity.
            pulled = (C @ zx).reshape(-1, len(beta)).T / noise
            beta = np.linalg.solve(
                xx - pulled @ zx.reshape(-1, len(beta)) + noise * ridge, xy - pulled @ zy.ravel()
            )
            b, explained = _posterior(C, zz, zy - zx @ beta, noise * ones)
            squares = y @ y - beta @ (2 * xy - xx @ beta) - explained.sum()
            last, noise = covariance, max(squares, 0) / len(y) + _LEAST_VARIANCE
            covariance = b.T @ b / len(b) + C.mean(axis=0) + _LEAST_VARIANCE * np.eye(q)
            if np.abs(covariance - last).max() < _TOLERANCE * noise:
                break
        return cls(beta, varying, covariance, np.asarray(noise))

    def population(self, x: np.ndarray) -> np.ndarray:
        return self.beta[0] + x @ self.beta[1:]

    def predict(self, supports: Rows, queries: Rows) -> Prediction:
        """Of each query row, from the support rows of its group. A group has its own noise."""
        A = np.c_[self._z(supports.x), supports.y - self.population(supports.x)]
        gram = _products(A * supports.w[:, None], A, supports)
        zz, zr, rr = gram[:, :-1, :-1], gram[:, :-1, -1], gram[:, -1, -1]
        noises = np.full(len(supports), self.noise)
        for _ in range(3):
            C = _posterior_covariances(self.covariance, zz, noises)
            b, explained = _posterior(C, zz, zr, noises)
            squares = (rr - explained).clip(0)
            noises = (_NOISE_ROWS * self.noise + squares) / (_NOISE_ROWS + supports.counts)
        Z, variance = self._z(queries.x), noises[queries.owners]
        for some, covariance in zip(queries.slices(), C, strict=True):
            variance[some] += (Z[some] @ covariance * Z[some]).sum(axis=1)
        return Prediction(
            self.population(queries.x) + (Z * b[queries.owners]).sum(axis=1), variance
        )

    def _z(self, x: np.ndarray) -> np.ndarray:
        return _with_ones(x[:, self.varying[1:] - 1])


def _posterior_covariances(prior: np.ndarray, zz: np.ndarray, noises: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.linalg.inv(prior) + zz / noises[:, None, None])


def _posterior(
    C: np.ndarray, zz: np.ndarray, zr: np.ndarray, noises: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's mean of b, and the expectation of ‖r‖² − ‖r − Z b‖², where r = y − X β."""
    b = (C @ zr[..., None])[..., 0] / noises[:, None]
    second_moments = C + b[:, :, None] * b[:, None]
    return b, 2 * (b * zr).sum(axis=1) - (zz * second_moments).sum(axis=(1, 2))


def _with_ones(x: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((len(x), 1)), x], axis=1)


def _products(A: np.ndarray, B: np.ndarray, rows: Rows) -> np.ndarray:
    """AᵀB over each group's rows."""
    return np.stack([A[some].T @ B[some] for some in rows.slices()])
