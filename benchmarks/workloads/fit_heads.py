"""Ridge heads for a whole fleet at once, against a loop of scikit-learn's Ridge."""

import numpy as np
import sklearn
import torch
from sklearn.linear_model import Ridge
from torch import Tensor, nn

import subgd_fast as sg

from ..harness.race import OURS, Contender, Race, Setting

_RIDGE = 0.5


def fit_heads(setting: Setting, T: int, features: int, fewest: int, most: int) -> Race:
    """Tasks have `fewest` to `most` samples. The error is the largest difference in a weight."""
    lengths = torch.randint(fewest, most + 1, (T,)).tolist()
    tasks = [(torch.randn(count, features), torch.randn(count)) for count in lengths]
    arrays = [(x.numpy(), y.numpy()) for x, y in tasks]

    def loop() -> list[Ridge]:
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            return [Ridge(_RIDGE, solver="cholesky").fit(x, y) for x, y in arrays]

    def weights_of(ridges: list[Ridge]) -> Tensor:
        return torch.from_numpy(np.stack([[*each.coef_, each.intercept_] for each in ridges]))

    contenders = {
        OURS: Contender(
            lambda: sg.fit_heads(nn.Identity(), tasks, _RIDGE),
            1e-4,
            lambda fleet: torch.cat([fleet.heads[:, 0], fleet.biases], dim=1),
        ),
        "scikit-learn": Contender(loop, 0.0, weights_of),
    }
    needs = {"bandwidth": sum(x.nbytes + y.nbytes for x, y in tasks)}
    return Race(contenders, "scikit-learn", lambda a, b: float((a - b).abs().max()), needs)
