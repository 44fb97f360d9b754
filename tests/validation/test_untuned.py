"""The claims about `solve` that the suites check can fail, and hold where they should."""

import pytest
import torch

from subgd_fast.validation.comparison import Method, Trial
from subgd_fast.validation.report import Report
from subgd_fast.validation.study import Study
from subgd_fast.validation.untuned import Untuned

from ..posterior.test_solve import Linear


def weighted_error(outputs, targets):
    return (targets[:, 1:] * (outputs - targets[:, :1]) ** 2).mean()


def half_measured(task):
    x, y = task
    measured = torch.arange(len(y))[:, None] % 2
    return x, torch.cat([y + 100 * (1 - measured), measured], dim=1)


@pytest.mark.parametrize("sound", [True, False])
def test_claims(sound, tmp_path):
    linear = Linear(rank=3)
    tuning, test = (
        [tuple(map(half_measured, episode)) for episode in linear.episodes(40, 20, noise)]
        for noise in (0.1, 0.1 if sound else 0.5)
    )
    if not sound:  # the queries are noisier than anything that was seen
        test = [
            (support, (x, y + torch.randn(len(y), 1) * torch.tensor([2, 0])))
            for support, (x, y) in test
        ]
    trial = Trial(10, tuning, test, weighted_error, weighted_error, {"max_steps": 20})
    study, report = Study(tmp_path, 0, False, [], lambda _: None), Report("", "MSE")
    method = Method("SubGD", linear.model, linear.space)
    rival = trial.run(study, method)
    rival.scores = rival.scores * (1 if sound else 0.5)
    untuned = Untuned(study, report, weighted=True)
    assert untuned.beside(rival, trial, method).method == "solve"
    untuned.check("lines")
    assert [check["passed"] for check in report.checks] == [sound] * 2
    (measured,) = report.measurements.values()
    assert measured["ratio"][0] > 0
