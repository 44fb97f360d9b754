"""Targets [N] against outputs [N, 1], which torch broadcasts to [N, N]."""

import warnings

import pytest
from torch import nn
from torch.nn.functional import l1_loss, mse_loss

import subgd_fast as sg

from .helpers import mlp, regression_tasks

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")
every_engine = pytest.mark.parametrize("engine", ["native", "loop"])


def flat_targets():
    return [(x, y[:, 0]) for x, y in regression_tasks([6, 6])]


@every_engine
@pytest.mark.parametrize("loss_fn", [l1_loss, lambda y, t: ((y - t) ** 2).mean()])
def test_a_loss_that_broadcasts_is_reported(engine, loss_fn):
    with pytest.warns(sg.SubGDWarning, match=r"targets\.unsqueeze"):
        sg.finetune(mlp(), flat_targets(), loss_fn, 1, engine=engine)
    with pytest.warns(sg.SubGDWarning, match=r"targets\.squeeze"):
        sg.finetune(nn.Sequential(mlp(), nn.Flatten(0)), regression_tasks([6]), loss_fn, 1)


@every_engine
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda y, t: mse_loss(y[:, 0], t) + 100,
        lambda y, _: y.square().mean(),
        lambda y, t: (-(y - y.T) * (t[:, None] - t).sign()).relu().mean(),
    ],
    ids=["reshaping", "without targets", "pairwise ranking"],
)
def test_other_losses_are_not(engine, loss_fn):
    with warnings.catch_warnings():
        warnings.simplefilter("error", sg.SubGDWarning)
        assert sg.finetune(mlp(), flat_targets(), loss_fn, 1, engine=engine).deltas.any()
