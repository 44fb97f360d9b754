"""Targets [N] against outputs [N, 1], which torch broadcasts to [N, N]."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, l1_loss, mse_loss

import subgd_fast as sg

from ..helpers import mlp, regression_tasks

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
def test_wherever_such_targets_are(engine):
    def loss_fn(y, t):
        return (y - t).square().mean()

    (x, y), query = flat_targets()
    with pytest.warns(sg.SubGDWarning, match=r"targets\.unsqueeze"):
        sg.tune(mlp(), None, [((x[:1], y[:1]), query)], loss_fn, max_steps=1, engine=engine)
    with pytest.warns(sg.SubGDWarning, match=r"targets\.unsqueeze"):
        sg.finetune(mlp(), [(x, y[:, None])], loss_fn, 1, validation=[query], engine=engine)


@every_engine
def test_a_loss_may_refuse_the_made_up_targets(engine):
    def loss_fn(y, t):
        weights = torch.tensor([{0: 1.0, 1: 3.0}[label] for label in t.tolist()])
        return binary_cross_entropy_with_logits(y[:, 0], t, weights)

    tasks = [(x, (y > 0).float()) for x, y in flat_targets()]
    assert sg.finetune(mlp(), tasks, loss_fn, 1, engine=engine).deltas.any()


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
