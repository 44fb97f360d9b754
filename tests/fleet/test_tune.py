import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..helpers import mlp, random_space, regression_tasks


def episodes_of(tasks, shots):
    return [((x[:shots], y[:shots]), (x[shots:], y[shots:])) for x, y in tasks]


@pytest.mark.parametrize("statistic", ["mean", "median"])
@pytest.mark.parametrize("subspace", [False, True])
@pytest.mark.parametrize("memory", [None, "40KB"])
def test_every_score_is_what_adapt_achieves(statistic, subspace, memory):
    model, episodes = mlp(), episodes_of(regression_tasks([12, 15, 20, 11]), 6)
    space, rates = random_space(model) if subspace else None, [0.3, 0.01, 0.1]
    options = {"max_steps": 4, "statistic": statistic, "widen": False, "memory": memory}
    best = sg.tune(model, space, episodes, mse_loss, rates=rates, **options)
    supports, queries = zip(*episodes, strict=True)

    def achieved(lr, steps):
        outputs = sg.adapt(model, space, supports, mse_loss, lr, steps).predict(
            x for x, _ in queries
        )
        losses = torch.stack([mse_loss(o, y) for o, (_, y) in zip(outputs, queries, strict=True)])
        return float(losses.mean() if statistic == "mean" else losses.quantile(0.5))

    expected = torch.tensor([[achieved(lr, steps) for steps in range(5)] for lr in sorted(rates)])
    torch.testing.assert_close(best.scores.float(), expected)
    assert best.loss == pytest.approx(float(expected.min()), rel=1e-5)
    assert achieved(best.lr, best.steps) == pytest.approx(best.loss, rel=1e-5)


def parabola(curvature, query_target=1.0):
    """One weight, from 0. The best rate for one step is 1 / (2 · curvature)."""
    model, one = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    nn.init.zeros_(model.weight)
    episodes = [((one, one), (one, query_target * one))]
    return model, None, episodes, lambda out, y: curvature * mse_loss(out, y)


@pytest.mark.parametrize("curvature", [1e-7, 1e-2, 10, 1e4, 1e7])
def test_the_grid_widens_until_the_best_rate_is_inside(curvature):
    best = sg.tune(*parabola(curvature), max_steps=1)
    assert best.rates[0] < best.lr < best.rates[-1]
    assert best.lr == pytest.approx(1 / (2 * curvature), rel=0.4)
    assert best.scores.shape == (len(best.rates), 2)


def test_one_rate_is_widened_on_either_side():
    for rate in (0.01, 0.9):
        assert 0.3 < sg.tune(*parabola(1), rates=[rate], max_steps=1).lr < 0.7


def test_widening_gives_up_aloud():
    with pytest.warns(sg.SubGDWarning, match="still at the edge"):
        sg.tune(*parabola(1e-12), rates=[1e-3, 1], max_steps=1)


def test_zero_steps_when_adapting_only_harms():
    best = sg.tune(*parabola(1, query_target=-1.0), max_steps=5)
    assert (best.steps, best.loss) == (0, 1)


def test_a_diverging_rate_scores_infinity_from_then_on():
    best = sg.tune(*parabola(1), rates=[0.1, 0.4, 50], max_steps=30, widen=False)
    assert best.lr == 0.4
    assert best.scores[2, :2].isfinite().all()
    assert best.scores[2, 2:].isinf().all()


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("above 0", {"rates": []}),
        ("Each of rates", {"rates": [-1]}),
        ("margin must be at least 1", {"margin": 0.5}),
        ("statistic", {"statistic": "mode"}),
        ("support of episode 0 is not a pair", {"episodes": regression_tasks([5])}),
    ],
)
def test_bad_input(message, options):
    arguments = {"episodes": episodes_of(regression_tasks([9]), 5), "loss_fn": mse_loss, **options}
    with pytest.raises(sg.InputError, match=message):
        sg.tune(mlp(), None, **arguments)


def test_outputs_that_the_loss_cannot_take_are_blamed():
    returns_its_state = torch.nn.GRU(3, 1)
    with pytest.raises(
        sg.InputError, match=r"failed on the data of support of episode 0: 'tuple' object"
    ):
        sg.tune(returns_its_state, None, [regression_tasks([4, 4])], mse_loss)


def test_the_rate_has_a_margin():
    """Descent is stable below a rate of 1. A steep support and a flat one call for nearly that."""
    model, _, (steep,), loss_fn = parabola(1)
    flat = tuple((0.1 * x, y) for x, y in steep)
    given, options = (model, None, [steep, flat], loss_fn), {"max_steps": 20}
    rates = [0.2, 0.45, 0.6, 0.9]
    assert sg.tune(*given, rates=rates, widen=False, margin=1, **options).lr == 0.9
    best = sg.tune(*given, rates=rates, widen=False, **options)
    assert (best.lr, best.loss) == (0.45, best.scores[1].min())
    assert 0.25 < sg.tune(*given, rates=[0.6, 0.9, 1.5], **options).lr < 0.5
    with pytest.warns(sg.SubGDWarning, match="No rate has a margin"):
        assert sg.tune(*given, rates=[0.8, 0.9], widen=False, **options).lr == 0.8
