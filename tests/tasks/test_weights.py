"""Weights against repeated samples and written-out losses, and NaN where it does no harm."""

import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import subgd_fast as sg

from ..fleet.test_fleet import assert_matches_sgd, every_engine
from ..helpers import assert_near, mlp, random_space, regression_tasks
from .test_forms import Rows, Scoring


def repeated(tasks, counts):
    return [tuple(p.repeat_interleave(n, 0) for p in t) for t, n in zip(tasks, counts, strict=True)]


def with_junk(tasks, weights, junk=torch.nan):
    return [
        tuple(p.masked_fill((w == 0).view(-1, *[1] * (p.ndim - 1)), junk) for p in task)
        for task, w in zip(tasks, weights, strict=True)
    ]


def sgd(model, tasks, loss_fn, **options):
    return sg.finetune(model, tasks, loss_fn, 4, 0.1, optimizer="sgd", **options)


COUNTS = [torch.tensor(n) for n in ([2, 0, 1, 3, 1], [1, 1, 0, 1, 1, 1], [0, 4, 1, 2, 2, 1, 1])]


@every_engine
def test_whole_weights_repeat_samples_and_zero_ones_may_hold_anything(engine):
    model, tasks = mlp(), regression_tasks([5, 6, 7])
    space, spoiled = random_space(model), with_junk(tasks, COUNTS, torch.inf)
    ours = sg.adapt(model, space, spoiled, mse_loss, 1, 4, weights=COUNTS, engine=engine)
    assert_near(ours.deltas, sg.adapt(model, space, repeated(tasks, COUNTS), mse_loss, 1, 4).deltas)


@every_engine
def test_labels_with_some_ignored(engine):
    model = nn.Linear(3, 4)
    tasks = [(torch.randn(len(n), 3), torch.randint(4, n.shape)) for n in COUNTS]
    tasks[0][1][0] = -100
    ours = sgd(model, with_junk(tasks, COUNTS, 99), cross_entropy, weights=COUNTS, engine=engine)
    assert_near(ours.deltas, sgd(model, repeated(tasks, COUNTS), cross_entropy).deltas)


def test_the_models_own_loss():
    tasks = regression_tasks([5, 6, 7])
    batches = [{"x": x, "labels": y} for x, y in with_junk(tasks, COUNTS)]
    ours = sgd(Scoring(), batches, None, weights=COUNTS)
    assert_near(ours.deltas, sgd(mlp(4), repeated(tasks, COUNTS), mse_loss).deltas)


def test_a_mask_leaves_the_whole_loop_native_and_the_minibatches_as_they_were():
    tasks, masks = regression_tasks([5, 6, 7]), [n.clamp_max(1) for n in COUNTS]
    ours = sgd(mlp(), with_junk(tasks, masks), mse_loss, weights=masks, batch_size=2)
    assert "one call" in ours.engine_reason
    assert torch.equal(
        ours.deltas, sgd(mlp(), repeated(tasks, masks), mse_loss, batch_size=2).deltas
    )


def test_an_epoch_of_minibatches_has_the_weighted_gradient():
    model, w = nn.Linear(6, 1, bias=False), torch.rand(6)
    task, mean = (torch.eye(6), torch.zeros(6, 1)), lambda out, _: out.mean()
    tuned = sg.finetune(model, [task], mean, 3, 1.0, 2, optimizer="sgd", weights=[w])
    assert_near(tuned.deltas[0], -3 * w / w.sum())


@every_engine
def test_weights_of_single_entries(engine):
    model, x, y = nn.Linear(3, 2), torch.rand(5, 4, 3), torch.rand(5, 4, 2) + 1
    w = torch.rand(5, 4, 2) * (torch.rand(5, 4, 2) < 0.6)
    relative = lambda out, t: (out / t - 1).square()  # noqa: E731 (NaN for a target of 0)
    tasks = [(x, y.where(w > 0, torch.nan))] * 2
    ours = sgd(model, tasks, lambda *p: relative(*p).mean(), weights=[w, w], engine=engine)
    expected = sgd(model, [(x, y)] * 2, lambda *p: (relative(*p) * w).sum() / w.sum())
    assert_near(ours.deltas, expected.deltas)


@pytest.mark.parametrize(
    "loss_fn", [lambda out, y: mse_loss(out, y).sqrt(), nn.MSELoss(reduction="sum")]
)
def test_a_loss_that_is_no_mean_takes_no_weights(loss_fn):
    with pytest.raises(sg.InputError, match="a mean over its samples"):
        sgd(mlp(), regression_tasks([5, 6, 7]), loss_fn, weights=COUNTS)


def test_tune_scores_weighted_queries():
    tasks, options = regression_tasks([5, 6, 7]), {"rates": [0.1], "max_steps": 2, "widen": False}
    spoiled, plain = with_junk(tasks, COUNTS), repeated(tasks, COUNTS)
    ours = sg.tune(
        mlp(),
        None,
        [(t, t) for t in spoiled],
        mse_loss,
        weights=[(n, n) for n in COUNTS],
        **options,
    )
    assert_near(
        ours.scores, sg.tune(mlp(), None, [(t, t) for t in plain], mse_loss, **options).scores
    )


@pytest.mark.parametrize("bias", [False, True])
def test_heads_against_scikit_learn(bias):
    x, y, w = torch.randn(9, 3), torch.randn(9, 2), torch.rand(9, 2) * (torch.rand(9, 2) < 0.8)
    tasks = [(x, y.where(w > 0, torch.nan)), with_junk([(x, y)], [w[:, 0]])[0], (x, y)]
    heads = sg.fit_heads(nn.Identity(), tasks, 0.3, weights=[w, w[:, 0], None], bias=bias)
    for task, output, own in ((0, 0, w[:, 0]), (0, 1, w[:, 1]), (1, 1, w[:, 0]), (2, 0, None)):
        ridge = Ridge(0.3, fit_intercept=bias).fit(x.double(), y[:, output].double(), own)
        assert_near(
            heads.predict({task: x})[task][:, output], torch.tensor(ridge.predict(x.double()))
        )


@pytest.mark.parametrize("prior", ["mean", "sources"])
def test_heads_under_a_prior(prior):
    learned = sg.learn_representation(nn.Linear(3, 2), regression_tasks([20] * 5))
    tasks = regression_tasks([5, 6, 7])
    ours = sg.fit_heads(learned, tasks, 0.3, weights=COUNTS, prior=prior)
    assert_near(
        ours.deltas, sg.fit_heads(learned, repeated(tasks, COUNTS), 0.3, prior=prior).deltas, 1e-4
    )


@pytest.mark.parametrize("junk", [torch.nan, 1e38])
@pytest.mark.parametrize("engine", ["native", "loop"])
def test_solve_ignores_what_has_no_weight(junk, engine):
    model, tasks = mlp().append(nn.SiLU()), regression_tasks([5, 6, 7])
    space, options = random_space(model), {"noise": 0.3, "engine": engine}
    ours = sg.solve(model, space, with_junk(tasks, COUNTS, junk), weights=COUNTS, **options)
    assert torch.equal(ours.deltas, sg.solve(model, space, tasks, weights=COUNTS, **options).deltas)


class Running(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(0)


def test_solve_keeps_the_warm_up_of_a_model_that_runs_along_its_samples():
    model, ((x, y),), w = Running(3, 1), regression_tasks([8]), (torch.arange(8) > 2).float()
    space = random_space(model, 3)
    ours = sg.solve(model, space, [(x, y)], weights=[w], noise=0.3)
    nearly = sg.solve(model, space, [(x, y)], weights=[w.clamp_min(1e-12)], noise=0.3)
    assert_near(ours.deltas, nearly.deltas, 1e-4)


class Filling(nn.Linear):
    def forward(self, x):
        return super().forward(x.nan_to_num())


def masked_mse(outputs, y):
    return ((outputs - y.nan_to_num()) * ~y.isnan()).square().mean()


def test_a_model_or_a_loss_that_handles_nan_may_have_it():
    tasks, model = regression_tasks([9, 9]), Filling(3, 1)
    no_inputs = [(x.where(x > -0.5, torch.nan), y) for x, y in tasks]
    no_targets = [(x, y.where(y > -0.5, torch.nan)) for x, y in tasks]
    fleet = assert_matches_sgd(model, no_inputs, mse_loss)
    assert fleet.predict([x for x, _ in no_inputs])[0].isfinite().all()
    assert assert_matches_sgd(mlp(), no_targets, masked_mse).engine == "native"
    lazy = sgd(mlp(), [Rows(*task) for task in no_targets], masked_mse, batch_size=4)
    assert_near(lazy.deltas, sgd(mlp(), no_targets, masked_mse, batch_size=4).deltas)
    filled, space = [(x.nan_to_num(), y) for x, y in no_inputs], random_space(model, 3)
    for fit in (lambda t: sg.solve(model, space, t), lambda t: sg.fit_heads(model, t)):
        assert_near(fit(no_inputs).deltas, fit(filled).deltas)
        with pytest.raises(sg.InputError, match="targets of task 0 are not finite"):
            fit(no_targets)
    assert sg.learn_representation(mlp(), no_targets, masked_mse, 2).losses.isfinite().all()
    # Masking the loss is not enough, since the gradient is still NaN.
    with pytest.raises(sg.InputError, match="targets of task 0 are not finite"):
        sgd(mlp(), no_targets, lambda out, y: (out - y).square().nanmean())
    with pytest.raises(sg.InputError, match="inputs of task 0 are not finite"):
        sgd(nn.Sequential(nn.ReLU(), nn.Linear(3, 1)), tasks, mse_loss).predict(
            {0: no_inputs[0][0]}
        )


def test_every_call_keeps_the_warm_up_of_such_a_model():
    model, tasks, w = Running(3, 1), regression_tasks([8]), (torch.arange(8) % 3 > 0).float()
    for fit in (
        lambda w: sgd(model, tasks, mse_loss, weights=[w]),
        lambda w: sg.fit_heads(model, tasks, 0.1, weights=[w]),
    ):
        assert_near(fit(w).deltas, fit(w.clamp_min(1e-12)).deltas, 1e-4)


def test_a_layer_that_normalizes_over_the_batch_does_not_see_them():
    model = nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), nn.Linear(3, 1))
    tasks, masks = regression_tasks([5, 6, 7]), [n.clamp_max(1) for n in COUNTS]
    ours = sgd(model, with_junk(tasks, masks, 1e3), mse_loss, weights=masks)
    assert torch.equal(ours.deltas, sgd(model, repeated(tasks, masks), mse_loss).deltas)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_what_only_a_late_row_shows_is_refused_too(batch_size):
    x, w, late = torch.randn(60, 3), torch.rand(60), torch.arange(60) == 50
    by_class = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 10]))
    nan_aware = lambda out, y: (out - y.nan_to_num())[~y.isnan()].square().mean()  # noqa: E731
    y = torch.randn(60, 2)
    for loss_fn, first, second in (
        (by_class, 0 * late.long(), late.long()),
        (nan_aware, y, y.masked_fill(late[:, None], torch.nan)),
    ):
        with pytest.raises(sg.InputError, match="a mean over its samples"):
            sgd(
                nn.Linear(3, 2),
                [(x, first), (x, second)],
                loss_fn,
                weights=[w, w],
                batch_size=batch_size,
            )
