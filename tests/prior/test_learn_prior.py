"""`learn_prior`, on families whose true prior is known."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

import subgd_fast as sg
from subgd_fast.backends.selection import select
from subgd_fast.engines.choice import Work, choose_engine
from subgd_fast.engines.flat_model import FlatModel
from subgd_fast.prior import stages
from subgd_fast.prior.drawing import Drawing
from subgd_fast.prior.evidence import EvidenceAscent
from subgd_fast.tasks.reading import read_tasks

from ..helpers import assert_near

MEAN = torch.tensor([1.0, -1, 0.5, 0, 0])
DIRECTIONS = torch.tensor([[0.6, 0, 0, 0.3, 0], [0, 0.3, 0.3, 0, 0]])


def line(samples, noise=0.3):
    x, slopes = torch.randn(samples, 5), MEAN + torch.randn(2) @ DIRECTIONS
    return x, (x @ slopes + noise * torch.randn(samples))[:, None]


def lines(count=12, samples=30):
    return [line(samples) for _ in range(count)]


def quickly(model, tasks, loss_fn=None, **options):
    return sg.learn_prior(model, tasks, loss_fn, **{"steps": 12, "lr": 0.01, "shots": 3, **options})


def covariance_of(space):
    return space.basis() * space.eigenvalues.float() @ space.basis().T


@pytest.mark.parametrize("at_a_time", [512, 100])
def test_it_finds_the_mean_the_covariance_and_the_rank(at_a_time, monkeypatch):
    monkeypatch.setattr(stages, "_TASKS_AT_A_TIME", at_a_time)
    monkeypatch.setattr(stages, "_FINETUNED_TASKS", 4)  # so that the SVD route cannot win
    model = nn.Linear(5, 1, bias=False)
    before, prior = model.weight.clone(), sg.learn_prior(model, lines(300, 40), steps=900, lr=0.02)
    assert torch.equal(model.weight, before)
    assert (prior.method, prior.engine, prior.space.rank) == ("evidence bound", "native", 2)
    assert (prior.model.weight[0] - MEAN).abs().max() < 0.15
    assert_near(covariance_of(prior.space), DIRECTIONS.T @ DIRECTIONS, 0.3)
    assert prior.space.mean_delta.abs().max() < 1e-6
    assert list(prior.errors) == [
        "learned prior",
        "fine-tune and SVD",
        "head alone",
        "pooled with offsets",
    ]
    assert 0.3**2 < prior.errors["learned prior"] < 0.15 < 0.5 < prior.errors["pooled with offsets"]


def test_the_first_step_follows_autograd(monkeypatch):
    """One sample to a task, so that the minibatch is known."""
    model, tasks = nn.Linear(5, 1, bias=False), read_tasks(lines(6, 1), torch.float32)
    flat, backend, seen = FlatModel(model), select("cpu", torch.device("cpu")), []
    engine = choose_engine("native", model, flat, backend, Work(F.mse_loss, tasks, 6))
    ascent = EvidenceAscent(engine, backend, 2, 3, 0.0, 1, torch.Generator())
    ascent.take_on(tasks, None)
    ascent.state.W[0, 1:], noise = torch.randn(3, 5), torch.randn(6, 3)
    ascent.state.losses = torch.full((6,), 100.0)
    monkeypatch.setattr(ascent, "_normal", lambda *_: noise)
    monkeypatch.setattr(type(backend), "fleet_adam_step", lambda _, __, g, *___: seen.append(g))
    ascent.run(1, int)

    W, q = (part[0].clone().requires_grad_() for part in (ascent.state.W, ascent.state.q))
    (mean, logs), (x, y) = q.chunk(2, dim=1), (part[:, 0] for part in tasks.stacked)
    squares = ((W[0] + (mean + logs.exp() * noise) @ W[1:]) * x).sum(dim=1, keepdim=True) - y
    divergence = (mean**2 + (2 * logs).exp()) / 2 - logs
    (squares.square().sum() / 200 + divergence.sum()).backward()
    assert_near(seen[0] / 200, W.grad)
    assert_near(seen[1], q.grad)


def test_noiseless_targets_get_the_second_order_finish():
    def wave(samples):
        x, (a, b) = 4 * torch.rand(samples, 1) - 2, torch.randn(2)
        return x, a * x.sin() + b * x.cos()

    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    prior = sg.learn_prior(model, [wave(20) for _ in range(12)], shots=5, steps=900, lr=0.02)
    assert (prior.method, prior.space.rank) == ("second order", 2)
    supports, queries = zip(*sg.make_episodes([wave(50) for _ in range(20)], 5), strict=True)
    outputs = sg.solve(prior.model, prior.space, supports).predict([x for x, _ in queries])
    errors = torch.stack([F.mse_loss(f, y) for f, (_, y) in zip(outputs, queries, strict=True)])
    assert errors.median() < prior.errors["fine-tune and SVD"] / 1000


def test_the_rivals_and_the_finish_can_be_spared(monkeypatch):
    monkeypatch.setattr(stages.Stages, "is_noiseless", lambda *_: True)
    monkeypatch.setattr(stages.Stages, "finish", lambda *_: pytest.fail("the finish ran"))
    prior = quickly(nn.Linear(5, 1), lines(), compare=False, second_order=False)
    assert (prior.method, list(prior.errors)) == ("evidence bound", ["learned prior"])
    with pytest.raises(sg.InputError, match="Pass lr"):
        sg.learn_prior(nn.Linear(5, 1), lines(), compare=False)


def test_it_returns_the_svd_route_where_that_is_better(monkeypatch):
    monkeypatch.setattr(EvidenceAscent, "run", lambda *_: None)
    prior = quickly(nn.Linear(5, 1), lines(20), steps=600, lr=0.03, shots=10)
    assert prior.method == "fine-tune and SVD"
    supports, queries = zip(*sg.make_episodes(lines(20), 10), strict=True)
    outputs = sg.solve(prior.model, prior.space, supports).predict([x for x, _ in queries])
    assert F.mse_loss(torch.stack(outputs), torch.stack([y for _, y in queries])) < 0.2


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


class Named(nn.Linear):
    def forward(self, x, gain):
        return {"mean": super().forward(x) * gain}


def test_every_form_and_engine_gives_the_same_prior():
    model, tasks = nn.Linear(5, 1), [line(samples) for samples in (1, 40, 3, 9, 9, 50, 12, 7)]
    named = Named(5, 1)
    named.load_state_dict(model.state_dict())
    first, *others = (
        quickly(model, tasks, rank=2),
        quickly(model, tasks, F.mse_loss, rank=2, engine="loop", backend="reference"),
        quickly(model, {f"{i}": Rows(*task) for i, task in enumerate(tasks)}, rank=2),
        quickly(named, [({"x": x, "gain": 1 + 0 * y}, {"mean": y}) for x, y in tasks], rank=2),
    )
    assert [prior.engine for prior in (first, *others)] == ["native", "loop", "native", "vmap"]
    for prior in others:
        assert prior.errors == pytest.approx(first.errors, rel=1e-3)
        assert_near(prior.model.weight.detach(), first.model.weight.detach(), 1e-3)
        assert_near(covariance_of(prior.space), covariance_of(first.space), 1e-3)
    assert torch.equal(quickly(model, tasks, rank=2).space.basis(), first.space.basis())


def test_targets_of_weight_0_change_nothing():
    model, tasks = nn.Linear(5, 2), [(x, y.repeat(1, 2)) for x, y in lines()]
    weights = [None, torch.rand(30), *(torch.rand(10, 30, 2) > 0.3)]
    spoiled = copy.deepcopy(tasks)
    for (_, y), w in zip(spoiled[2:], weights[2:], strict=True):
        y[~w] = torch.nan
    clean, other = (quickly(model, each, weights=weights) for each in (tasks, spoiled))
    assert torch.equal(clean.model.weight, other.model.weight)


@pytest.mark.parametrize(
    ("model", "targets", "loss_fn", "most"),
    [
        (lambda: nn.Linear(5, 3), lambda y: (y[:, 0] > 0.5).long() + (y[:, 0] > -0.5), None, 0.8),
        (lambda: nn.Linear(5, 1), lambda y: (y > 0).float(), "binary_cross_entropy", 0.4),
        (
            lambda: nn.Sequential(nn.Linear(5, 1), nn.Sigmoid()),
            lambda y: (y > 0).float(),
            nn.BCELoss(),
            0.4,
        ),
        (lambda: nn.Linear(5, 1), lambda y: y + 20 * (torch.rand_like(y) < 0.01), "student", 0.7),
    ],
)
def test_other_likelihoods(model, targets, loss_fn, most):
    tasks = [(x, targets(y)) for x, y in lines(30, 60)]
    errors = quickly(model(), tasks, loss_fn, steps=240, lr=0.04, shots=20, rank=2).errors
    assert errors["learned prior"] < min(most, errors["pooled with offsets"])


def test_in_time_order_the_support_comes_first():
    tasks = read_tasks([(torch.arange(30.0)[:, None],) * 2] * 3, torch.float32)
    supports, queries = Drawing(tasks, torch.Generator()).episodes([0, 2], 5, 10, in_order=True)
    assert [x[:, 0].tolist() for x, _ in supports.tasks] == [[0, 1, 2, 3, 4]] * 2
    assert all(x.min() >= 5 and len(x.unique()) == 10 for x, _ in queries.tasks)
    drifting = [(x, y + torch.randn(()) * torch.linspace(-3, 3, 30)[:, None]) for x, y in lines()]
    model = nn.Linear(5, 1)
    at_random, in_time = (quickly(model, drifting, order=o).errors for o in ("random", "time"))
    assert in_time["pooled with offsets"] > at_random["pooled with offsets"]


def test_frozen_weights_and_modes_stay_and_the_file_holds_the_prior(tmp_path):
    model = nn.Sequential(nn.Linear(5, 4).requires_grad_(False), nn.Dropout(0.1), nn.Linear(4, 1))
    with torch.no_grad():
        prior = quickly(model, tasks := lines())
    assert model.training
    assert torch.equal(prior.model[0].weight, model[0].weight)
    prior.space.save(tmp_path / "space")
    loaded = sg.Subspace.load(tmp_path / "space")
    assert loaded.names == ["2.weight", "2.bias"]
    assert sg.adapt(prior.model, loaded, tasks, F.mse_loss, 0.1, 2).deltas.any()


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("at least 4 tasks", {"tasks": lambda: lines(3)}),
        ("more than one sample", {"tasks": lambda: lines(5, 1)}),
        (
            "another shape",
            {"tasks": lambda: [*lines(), (torch.ones(3, 2, 5), torch.ones(3, 2, 1))]},
        ),
        (
            "task 12 are not finite",
            {"tasks": lambda: [*lines(), (torch.ones(3, 5), torch.ones(3, 1) * torch.nan)]},
        ),
        ("as a likelihood", {"loss_fn": lambda: F.huber_loss}),
        ("rank", {"rank": lambda: 0}),
        ("shots", {"shots": tuple}),
        ("order", {"order": lambda: "sorted"}),
        ("too large", {"rank": lambda: 10**8}),
    ],
)
def test_bad_input(message, change):
    given = {"tasks": lines(), **{name: make() for name, make in change.items()}}
    with pytest.raises(sg.InputError, match=message):
        quickly(nn.Linear(5, 1), **given)
