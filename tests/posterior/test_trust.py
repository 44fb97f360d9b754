"""What the outputs mean, and error bars under repeats, outliers and growing tasks."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import subgd_fast as sg

from ..helpers import assert_near, random_space
from .test_solve import Linear


def labelled(model, count=3):
    xs = torch.randn(count, 12, 4)
    return [(x, (model(x) + torch.randn(12, 3)).detach()) for x in xs], list(xs[:, :5] + 0.5)


class ByHand(nn.Module):
    def forward(self, x):
        return x.exp() / x.exp().sum(dim=-1, keepdim=True)


@pytest.mark.parametrize(
    ("last", "loss_fn"),
    [
        (nn.Softmax(-1), None),
        (ByHand(), functional.cross_entropy),
        (nn.LogSoftmax(-1), functional.nll_loss),
        (nn.Sigmoid(), "binary_cross_entropy"),
        (nn.Sigmoid(), nn.BCELoss()),
    ],
)
def test_probabilities_give_what_logits_do(last, loss_fn, tmp_path):
    model, binary = nn.Sequential(nn.Linear(4, 3)), isinstance(last, nn.Sigmoid)
    (tasks, inputs), space = labelled(model), random_space(model)
    tasks = [(x, (y > 0).float() if binary else y.argmax(dim=1)) for x, y in tasks]
    true = sg.solve(model, space, tasks, "binary_cross_entropy" if binary else None)
    sg.solve(model.append(last), space, tasks, loss_fn).save(tmp_path / "f", error_bars=True)
    ours = sg.SolvedModels.load(tmp_path / "f", model, space)
    assert_near(ours.coefficients, true.coefficients, 1e-2)
    assert_near(*(torch.stack(fleet.predict_proba(inputs)) for fleet in (ours, true)), 1e-2)


@pytest.mark.parametrize(
    ("last", "loss_fn", "message"),
    [
        (nn.Sigmoid(), "cross_entropy", "do not add up to 1"),
        (nn.Identity(), functional.binary_cross_entropy, "can leave the range"),
        (nn.Hardtanh(0.3, 0.6), "binary_cross_entropy", "probabilities or logits"),
    ],
)
def test_outputs_of_unclear_meaning_are_refused(last, loss_fn, message):
    model = nn.Sequential(nn.Linear(4, 3), last)
    tasks = [(x, y.softmax(dim=1)) for x, y in labelled(model)[0]]
    with pytest.raises(sg.InputError, match=message):
        sg.solve(model, random_space(model), tasks, loss_fn)


def test_yes_or_no_as_floats_is_pointed_out():
    model = nn.Linear(4, 3)
    tasks = [(x, (y > 0).float()) for x, y in labelled(model)[0]]
    with pytest.warns(sg.SubGDWarning, match="All targets are 0 or 1"):
        sg.solve(model, random_space(model), tasks)


def test_as_many_steps_as_classes():
    tasks = [(torch.randn(6, 3, 3), torch.randint(3, (6, 3)))]
    last, first = nn.Linear(3, 3), nn.Conv1d(3, 3, 1)
    space = random_space(last)
    assert torch.equal(*(sg.solve(last, space, tasks, f).deltas for f in (None, "cross_entropy")))
    with pytest.raises(sg.InputError, match="first axis or on the last"):
        sg.solve(first, random_space(first), tasks)


def test_an_output_that_the_subspace_neglects_is_pointed_out():
    model, scales = nn.Linear(3, 2, bias=False), torch.tensor([1e-2, 10])
    nn.init.zeros_(model.weight)
    weights, x = torch.randn(30, 2, 3) * scales[:, None], torch.randn(30, 12, 3)
    tasks = list(zip(x, x @ weights.mT + 0.02 * scales * torch.randn(30, 12, 2), strict=True))
    space = sg.Subspace.from_deltas(weights.flatten(1), model)
    sg.solve(model, space, tasks)
    with pytest.warns(sg.SubGDWarning, match="different scales, and output 0 is fitted poorly"):
        sg.solve(model, space.truncate(3), tasks)
    with pytest.warns(sg.SubGDWarning, match="different scales: output 0 varies by"):
        sg.finetune(model, tasks, functional.mse_loss, 1)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_repeated_row_counts_once(outputs):
    linear = Linear(outputs)
    tasks, inputs = [linear.task(4) for _ in range(12)], [torch.randn(3, 7)] * 12
    rows = [torch.tensor([0, 1, 2, 3, 0, 2, 0, 1][: 4 + task % 5]) for task in range(12)]
    once = linear.solve(tasks)
    twice = linear.solve([(x[r], y[r]) for (x, y), r in zip(tasks, rows, strict=True)])
    for fleet in (twice, linear.solve(tasks).update(tasks)):
        assert_near(fleet.noise, once.noise, 0.05)
        assert_near(*(torch.stack(own.predict_std(inputs)) for own in (fleet, once)), 0.05)


def test_replicates_count_even_where_two_agree():
    linear = Linear()
    x, y = linear.task(3)
    x, y = x.repeat(3, 1), torch.cat([y, y, y + 0.3])
    apart = y + 1e-4 * torch.arange(9)[:, None]
    assert_near(linear.solve([(x, y)]).deltas, linear.solve([(x, apart)]).deltas, 1e-2)


def misses(fleet, queries):
    """The mean squared error, and the share inside the 90% intervals."""
    inputs, y = [x for x, _ in queries], torch.stack([y for _, y in queries])
    errors = torch.stack(fleet.predict(inputs)) - y
    inside = errors.abs() < 1.645 * torch.stack(fleet.predict_std(inputs))
    return float(errors.square().mean()), float(inside.float().mean())


@pytest.mark.parametrize("noise", [None, 0.1])
def test_students_likelihood_withstands_outliers(noise, tmp_path):
    linear = Linear(outputs=2)
    supports, queries = zip(*linear.episodes(30, 30), strict=True)
    spoilt = [(x, y + 8 * (torch.arange(30) % 6 == 0)[:, None]) for x, y in supports]
    clean = misses(linear.solve(supports), queries)[0]
    linear.solve([(x[:20], y[:20]) for x, y in spoilt], "student", noise=noise).save(
        tmp_path / "fleet", samples=True
    )
    fleet = sg.SolvedModels.load(tmp_path / "fleet", linear.model, linear.space)
    error, covered = misses(fleet.update([(x[20:], y[20:]) for x, y in spoilt]), queries)
    assert error < 1.2 * clean < misses(linear.solve(spoilt), queries)[0] / 10
    assert 0.85 < covered < 0.95
    assert float(fleet.noise.median()) == pytest.approx(0.1, rel=0.2)


def test_calibration_follows_the_number_of_samples(tmp_path):
    """With a noise that is stated too high, one factor is right for one size only."""
    linear = Linear()
    tasks = [linear.task(85) for _ in range(80)]
    queries = [(x[45:], y[45:]) for x, y in tasks]
    fleet = linear.solve([(x[:3], y[:3]) for x, y in tasks], noise=0.4)
    fleet.calibrate(sg.make_episodes([linear.task(65) for _ in range(80)], 3))
    assert 0.85 < misses(fleet, queries)[1] < 0.95
    fleet.save(tmp_path / "fleet", samples=True)
    fleet = sg.SolvedModels.load(tmp_path / "fleet", linear.model, linear.space)
    assert 0.85 < misses(fleet.update([(x[3:45], y[3:45]) for x, y in tasks]), queries)[1] < 0.95
    with pytest.warns(sg.SubGDWarning, match="far more than the 49 observations"):
        fleet.update({0: linear.task(100)})


def test_a_huge_noise_leaves_the_prior_and_is_not_singular():
    linear = Linear()
    fleet = linear.solve([task := linear.task(5)], noise=1e50)
    assert not fleet.deltas.any()
    prior = linear.design(task[0]).norm(dim=2)
    assert_near(fleet.predict_std([task[0]], noise=False)[0], prior)
    assert math.isclose(float(fleet.noise), 1e50)


def test_the_noise_of_many_tasks_is_pooled_in_chunks(monkeypatch):
    linear = Linear()
    tasks = [linear.task(9, noise) for noise in torch.linspace(0.05, 0.3, 11)]
    whole = linear.solve(tasks).noise
    monkeypatch.setattr("subgd_fast.posterior.noise._CHUNK", 4)
    assert_near(linear.solve(tasks).noise, whole, 1e-4)
