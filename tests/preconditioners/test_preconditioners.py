"""Each preconditioner against its dense matrix, in `adapt` and in an ordinary loop."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..fleet.test_fleet import looped
from ..helpers import assert_near, flat, flat_grad, mlp, random_space, regression_tasks

MODEL = mlp(4)
DELTAS = torch.randn(9, len(flat(MODEL)), generator=torch.Generator().manual_seed(0))
C = DELTAS.double().T @ DELTAS.double() / len(DELTAS)


def cut(matrix, rank):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors[:, -rank:] * values[-rank:] @ vectors[:, -rank:].T


def diagonal():
    kept = C.diag() >= C.diag().topk(10).values[-1]
    return sg.Diagonal.from_deltas(DELTAS, MODEL, 10), (C.diag() * kept).diag() / C.trace()


def per_tensor():
    parts = DELTAS.double().split([p.numel() for p in MODEL.parameters()], dim=1)
    blocks = (cut(D.T @ D / len(D), 5) for D in parts)
    return sg.PerTensorSubspace.from_deltas(DELTAS, MODEL, 5), torch.block_diag(*blocks) / C.trace()


def blend():
    space = sg.Subspace.from_deltas(DELTAS, MODEL, 3)
    return sg.Blend(space, MODEL, 0.1), 0.1 * torch.eye(len(C)) + 0.9 * cut(C, 3) / C.trace()


@pytest.mark.parametrize("make", [diagonal, per_tensor, blend])
@pytest.mark.parametrize("engine", ["native", "loop"])
def test_it_is_its_matrix(make, engine):
    (preconditioner, P), tasks = make(), regression_tasks([4, 7, 4])
    assert_near(preconditioner(torch.eye(len(P))), P)
    assert 0.7 < preconditioner.gain() / torch.linalg.matrix_norm(P, 2) < 1.001

    def by_hand(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        optimizer.register_step_pre_hook(lambda *_: preconditioner.apply_to(model))
        return optimizer

    fleet = sg.adapt(MODEL, preconditioner, tasks, mse_loss, 0.5, 4, engine=engine)
    assert_near(fleet.deltas, looped(MODEL, tasks, mse_loss, 4, by_hand), 1e-4)
    model = copy.deepcopy(MODEL)
    mse_loss(model(tasks[0][0]), tasks[0][1]).backward()
    expected = P @ flat_grad(model)
    preconditioner.apply_to(model)
    assert_near(flat_grad(model), expected)


@pytest.mark.parametrize("masked", [False, True])
def test_a_subclass_that_holds_no_floats(masked):
    class Doubling(sg.Preconditioner):
        def forward(self, g):
            return 2 * g * getattr(self, "mask", 1)

    model, doubling = copy.deepcopy(MODEL), Doubling(MODEL)
    if masked:
        doubling.register_buffer("mask", torch.arange(len(C)) < 9)
    model(torch.ones(3)).backward()
    expected = doubling(flat_grad(model))
    doubling.apply_to(model)
    assert_near(flat_grad(model), expected)
    assert doubling.gain() == pytest.approx(2)


def test_a_tensor_that_never_moved_gets_no_direction():
    deltas = DELTAS.clone()
    deltas[:, :12] = 0
    ranks = sg.PerTensorSubspace.from_deltas(deltas, MODEL).ranks
    assert (ranks["0.weight"], ranks["0.bias"], ranks["2.weight"]) == (0, 4, 9)


@pytest.mark.parametrize("rank", [3, len(C)])
def test_a_random_subspace(rank):
    space = sg.Subspace.random(MODEL, rank, seed=1)
    assert_near(space.basis().T @ space.basis(), torch.eye(rank))
    assert_near(space.weights, torch.full((rank,), 1 / rank))
    assert torch.equal(space.basis(), sg.Subspace.random(MODEL, rank, seed=1).basis())
    assert not torch.equal(space.basis(), sg.Subspace.random(MODEL, rank).basis())


@pytest.mark.parametrize("engine", ["native", "loop"])
@pytest.mark.parametrize("how", [{"space": None, "optimizer": "adam"}, {"space": diagonal()[0]}])
def test_tune_scores_what_adapt_does(how, engine):
    support, query = regression_tasks([5, 9])
    options = {"model": MODEL, "loss_fn": mse_loss, "engine": engine, **how}
    best = sg.tune(
        episodes=[(support, query)],
        rates=[0.01],
        max_steps=7,
        score_every=3,
        widen=False,
        **options,
    )
    fleets = (sg.adapt(supports=[support], lr=0.01, steps=k, **options) for k in (0, 3, 6, 7))
    scores = torch.stack([mse_loss(fleet.predict([query[0]])[0], query[1]) for fleet in fleets])
    assert_near(best.scores[0], scores)
    assert best.steps == (0, 3, 6, 7)[scores.argmin()]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("disagree about '0.bias'", lambda: diagonal()[0].apply_to(mlp(5))),
        (
            "disagree",
            lambda: sg.adapt(nn.Linear(3, 1), diagonal()[0], regression_tasks([2]), mse_loss, 1, 1),
        ),
        ("plain is a share", lambda: sg.Blend(random_space(MODEL), MODEL, 1.5)),
        ("not finite", lambda: sg.Diagonal.from_deltas(DELTAS * torch.nan, MODEL)),
        ("not finite", lambda: sg.PerTensorSubspace.from_deltas(DELTAS * torch.nan, MODEL)),
        ("are zero", lambda: sg.PerTensorSubspace.from_deltas(DELTAS * 0, MODEL)),
        (
            "needs space=None",
            lambda: sg.adapt(MODEL, random_space(MODEL), [], mse_loss, 1, 1, optimizer="adam"),
        ),
    ],
)
def test_bad_input(message, call):
    with pytest.raises(sg.InputError, match=message):
        call()
