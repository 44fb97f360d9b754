"""Two families of dynamical systems, in the settings of CoDA (Kirchmeyer et al. 2022)."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch import Tensor

# SciPy's default would leave errors above those of the learned models.
_TOLERANCE = 1e-10


class Systems(NamedTuple):
    name: str
    slope: Callable[[np.ndarray, float, float], list[np.ndarray]]  # of a state, by two parameters
    known: list[tuple[float, float]]
    new: list[tuple[float, float]]
    starts: list[tuple[float, float]]  # the range of each entry of the state
    known_trajectories: int
    dt: float
    states: int = 20  # of a trajectory

    def trajectories(
        self, parameters: tuple[float, float], count: int, random: np.random.Generator
    ) -> Tensor:
        """[count, states, size], from random starts."""
        low, high = np.array(self.starts).T
        starts, times = (
            random.uniform(low, high, (count, len(low))),
            self.dt * np.arange(self.states),
        )
        solution = solve_ivp(
            lambda _, flat: np.concatenate(self.slope(flat.reshape(-1, count), *parameters)),
            (0, times[-1]),
            starts.T.ravel(),
            "DOP853",
            times,
            rtol=_TOLERANCE,
            atol=_TOLERANCE,
        )
        return torch.from_numpy(solution.y.reshape(len(low), count, -1)).permute(1, 2, 0).float()


def _predation(state: np.ndarray, beta: float, delta: float) -> list[np.ndarray]:
    x, y = state
    return [0.5 * x - beta * x * y, delta * x * y - 0.5 * y]


def _glycolysis(state: np.ndarray, k1: float, K1: float) -> list[np.ndarray]:
    """Daniels and Nemenman (2015)."""
    S1, S2, S3, S4, S5, S6, S7 = state
    v1, v2, v3 = k1 * S1 * S6 / (1 + (S6 / K1) ** 4), 6 * S2 * (1 - S5), 16 * S3 * (4 - S6)
    v4, v6, outflow = 100 * S4 * S5, 12 * S2 * S5, 13 * (S4 - S7)
    return [
        2.5 - v1,
        2 * v1 - v2 - v6,
        v2 - v3,
        v3 - v4 - outflow,
        v2 - v4 - v6,
        2 * v3 - 2 * v1 - 1.28 * S6,
        0.1 * outflow - 1.8 * S7,
    ]


LOTKA_VOLTERRA = Systems(
    "Lotka-Volterra",
    _predation,
    known=list(product((0.5, 0.75, 1.0), (0.5, 0.75, 1.0))),
    new=list(product((0.625, 1.125), (0.625, 1.125))),
    starts=[(1, 2), (1, 2)],
    known_trajectories=4,
    dt=0.5,
)
GLYCOLYSIS = Systems(
    "the glycolytic oscillator",
    _glycolysis,
    known=list(product((100.0, 90.0, 80.0), (1.0, 0.75, 0.5))),
    new=list(product((85.0, 95.0), (0.625, 0.875))),
    starts=[
        (0.15, 1.6),
        (0.19, 2.16),
        (0.04, 0.2),
        (0.1, 0.35),
        (0.08, 0.3),
        (0.14, 2.67),
        (0.05, 0.1),
    ],
    known_trajectories=32,
    dt=0.05,
)
