"""10,000 ridge heads at once, against a loop of scikit-learn's Ridge."""

import statistics

import numpy as np
import pytest
import sklearn
import torch
from sklearn.linear_model import Ridge
from torch import nn

import subgd_fast as sg

from .timing import median_ratio, race

TASKS, RIDGE = 10_000, 0.5


@pytest.mark.parametrize(
    ("features", "fewest", "most"), [(10, 20, 20), (64, 10, 10), (32, 5, 50)], ids=str
)
def test_fit_heads(benchmark, report, features, fewest, most):
    torch.manual_seed(0)
    lengths = torch.randint(fewest, most + 1, (TASKS,)).tolist()
    tasks = [(torch.randn(n, features), torch.randn(n)) for n in lengths]
    arrays = [(x.numpy(), y.numpy()) for x, y in tasks]

    def ours():
        return sg.fit_heads(nn.Identity(), tasks, RIDGE)

    def loop():
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            return [Ridge(RIDGE, solver="cholesky").fit(x, y) for x, y in arrays]

    fleet, ridges = ours(), loop()
    found = torch.cat([fleet.heads[:, 0], fleet.biases], dim=1).numpy()
    error = np.abs(found - np.stack([[*r.coef_, r.intercept_] for r in ridges])).max()
    assert error < 1e-4

    times, rivals = race(benchmark, ours, {"loop": loop}, calls=1, rounds=2, warm=False)
    detail = (
        f"{features} features, {fewest} to {most} samples: {statistics.median(times) * 1e3:.0f} ms "
        f"against {statistics.median(rivals['loop']):.1f} s; weights differ by {error:.0e}"
    )
    report("speed-up over a loop of Ridge", 20, median_ratio(rivals["loop"], times), detail)
