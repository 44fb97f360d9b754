"""The meta-learning methods against their definitions, written out for one task at a time."""

from itertools import islice

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.engines.process_state import differentiable_twice
from subgd_fast.meta.meta_curvature import Curvature
from subgd_fast.meta.mt_net import MaskedTransforms
from subgd_fast.meta.training import MetaTraining, Settings
from subgd_fast.reference import ops
from subgd_fast.subspace.layout import Layout
from subgd_fast.tasks import sampling
from subgd_fast.tasks.batch import Batch
from subgd_fast.tasks.form import PAIR
from subgd_fast.tasks.reading import read_tasks

from ..families import MODULES, stack
from ..helpers import assert_near, flat, mlp, regression_tasks

CPU = torch.device("cpu")
SETTINGS = {"tasks_per_batch": 3, "shots": 4, "queries": 2, "inner_steps": 2, "inner_lr": 0.1}


def pool_for(name):
    model = MODULES[name]().eval()
    inputs = torch.randn((5, 9, 3) if name == "stack" else (5, 9, 6, 3))
    return model, [(x, torch.randn_like(model(x))) for x in inputs]


def call(model, theta, x):
    return functional_call(model, Layout.of(dict(model.named_parameters())).unflatten(theta), (x,))


def adapted(model, theta, batch, task, rates, create_graph):
    for _ in range(2):
        loss = mse_loss(call(model, theta, batch.inputs[task]), batch.targets[task])
        theta = (
            theta
            - rates
            * torch.autograd.grad(loss, theta, create_graph=create_graph, retain_graph=True)[0]
        )
    return theta


def first_episode(tasks):
    return next(iter(sampling.Episodes(read_tasks(tasks, torch.float32), 3, 4, 2, 0, CPU)))


@pytest.mark.parametrize(
    ("name", "engine", "loss_fn"),
    [
        *(
            (name, engine, mse_loss)
            for name in ("stack", "euler", "lstm")
            for engine in ("native", "loop")
        ),
        ("stack", "vmap", mse_loss),
        ("stack", "native", lambda y, t: (y - t).square().sum() / y.numel()),
    ],
)
@pytest.mark.parametrize("first_order", [False, True])
def test_the_outer_gradient_of_meta_sgd(name, engine, loss_fn, first_order, monkeypatch):
    (model, tasks), seen = pool_for(name), []
    monkeypatch.setattr(MetaTraining, "clipped", lambda _, grads: seen.extend(grads) or grads)
    result = sg.meta_sgd(
        model, tasks, loss_fn, iterations=1, first_order=first_order, engine=engine, **SETTINGS
    )

    (support, query), theta = first_episode(tasks), flat(model).float().requires_grad_()
    rates = torch.full_like(theta, 0.1).requires_grad_()
    with differentiable_twice():
        weights = [adapted(model, theta, support, t, rates, not first_order) for t in range(3)]
        loss = mse_loss(
            torch.stack([call(model, *task) for task in zip(weights, query.inputs, strict=True)]),
            query.targets,
        )
        expected = torch.autograd.grad(loss, [theta, rates])
    assert_near(result.losses[0], loss.detach())
    for gradient, true in zip(seen, expected, strict=True):
        assert_near(gradient, true)


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3, bias=False), nn.ReLU())
    model[2].weight = model[0].weight
    return model


def linear(inputs, outputs, frozen=False):
    return nn.Linear(inputs, outputs).requires_grad_(not frozen)


@pytest.mark.parametrize(
    ("layers", "loss_fn", "written_out"),
    [
        (lambda: [linear(3, 7), nn.ReLU(), linear(7, 5), nn.Tanh(), linear(5, 3)], mse_loss, True),
        (tied, lambda y, t: 3 * mse_loss(y, t), True),
        (tied, nn.functional.huber_loss, False),
        (lambda: [linear(3, 7, frozen=True), nn.Tanh(), linear(7, 3)], mse_loss, True),
        (lambda: [linear(3, 7), nn.SiLU(), linear(7, 3)], mse_loss, False),
    ],
)
def test_fleet_hessian_products(layers, loss_fn, written_out):
    tasks, settings = [tuple(pair) for pair in torch.randn(5, 2, 9, 2, 3)], Settings(**SETTINGS)
    engine = MetaTraining(nn.Sequential(*layers()), tasks, loss_fn, settings).engine
    theta, vectors = torch.randn(2, 3, len(engine.origin))
    data = torch.randn(2, 3, 4, 2, 3)
    ours = engine.plan.fleet_hessian_products(engine.loss, theta, *data, vectors)
    assert (ours is not None) == written_out
    wide = theta.double(), *data.double(), vectors.double()
    expected = ops.fleet_hessian_products(engine.network, engine.loss, *wide)
    batch = Batch(PAIR, tuple(data))
    assert_near(engine.hessian_products(theta, batch, 0, vectors), expected)


def test_the_outer_loop_is_adam(monkeypatch):
    (model, tasks), seen = pool_for("stack"), []
    monkeypatch.setattr(MetaTraining, "clipped", lambda _, grads: seen.extend(grads) or grads)
    result = sg.maml(model, tasks, mse_loss, iterations=4, lr=0.03, **SETTINGS)
    adam = torch.optim.Adam([theta := flat(model).float().detach()], 0.03)
    for theta.grad in seen:
        adam.step()
    assert_near(flat(result.model).float(), theta)


def test_dropout_has_the_same_masks_in_every_engines_hessian():
    model, tasks = stack().insert(2, nn.Dropout(0.3)), pool_for("stack")[1]
    losses = [
        sg.maml(model, tasks, mse_loss, iterations=4, lr=0.03, engine=e, **SETTINGS).losses
        for e in ("native", "vmap", "loop")
    ]
    assert_near(torch.stack(losses[:2]), losses[2].expand(2, -1), 1e-4)


def test_reptile_moves_toward_the_adapted_weights():
    model, tasks = pool_for("stack")
    result = sg.reptile(model, tasks, mse_loss, iterations=1, lr=0.5, **SETTINGS)
    theta, support = flat(model).float().requires_grad_(), first_episode(tasks)[0]
    mean = sum(adapted(model, theta, support, t, 0.1, False) for t in range(3)) / 3
    assert_near(flat(result.model) - flat(model), 0.5 * (mean - theta).detach(), 1e-4)


def randomized(step):
    for param in step.parameters():
        nn.init.normal_(param)
    return step.requires_grad_(False).eval()


def test_curvature_is_a_kronecker_product():
    step = randomized(Curvature(nn.Conv2d(2, 3, 2)))
    M_o, M_i, M_f, M_bias = step.matrices
    assert_near(step(torch.eye(27)).T, torch.block_diag(M_o.kron(M_i).kron(M_f), M_bias))


def test_mt_nets_step_is_that_of_its_factored_layer():
    step, x, theta = (
        randomized(MaskedTransforms(nn.Linear(2, 3))),
        torch.randn(4, 2),
        torch.randn(9),
    )
    (T,), mask = step.transforms, step.logits[0].sigmoid()

    def gradient(theta, transform):
        loss = lambda w: ((x @ w[:6].view(3, 2).T + w[6:]) @ transform.T).sin().sum()  # noqa: E731
        return torch.func.grad(loss)(theta)

    factored = theta - torch.cat([mask.repeat_interleave(2), mask]) * gradient(theta, T)
    product = step.start(theta[None])
    assert_near(
        product - step(gradient(product[0], torch.eye(3))[None]), step.start(factored[None])
    )


@pytest.mark.parametrize("learn", [sg.maml, sg.reptile, sg.meta_sgd, sg.meta_curvature, sg.mt_net])
def test_each_learns_to_adapt_and_leaves_the_caller_alone(learn):
    model, inputs = mlp(), torch.randn(40, 30, 3)
    tasks = [(x, 2 * x[:, :1] + torch.randn(())) for x in inputs]
    generator = torch.get_rng_state()
    with torch.no_grad():
        outer = {} if learn is sg.reptile else {"lr": 0.02}
        result = learn(
            model, tasks[:30], mse_loss, iterations=120, tasks_per_batch=8, inner_lr=0.03, **outer
        )
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(flat(model), flat(mlp()))
    held_out = [((x[:5], y[:5]), (x[5:], y[5:])) for x, y in tasks[30:]]
    before, after = (
        sg.tune(*start, held_out, mse_loss, max_steps=2).loss
        for start in [(model, None), (result.model, result.preconditioner)]
    )
    assert after < before / 4


@pytest.mark.parametrize("joined_bytes", [0, 1 << 20])
def test_episodes_draw_distinct_samples_of_one_task_evenly(joined_bytes, monkeypatch):
    monkeypatch.setattr(sampling, "_JOINED_BYTES", joined_bytes)
    tasks = [(torch.arange(*span), torch.arange(*span)) for span in [(0, 6), (10, 20)]]
    drawn = list(islice(sampling.Episodes(read_tasks(tasks, torch.float32), 50, 4, 2, 0, CPU), 100))
    samples = torch.cat([torch.cat([s.inputs, q.targets], dim=1) for s, q in drawn])
    assert (samples.sort().values.diff() > 0).all()
    assert ((samples < 10).sum(1) % 6 == 0).all()
    counts = samples[:, 4:].flatten().bincount()
    assert counts[:6].tolist() == pytest.approx([5000 / 6] * 6, rel=0.15)
    assert counts[10:].tolist() == pytest.approx([500] * 10, rel=0.15)


@pytest.mark.parametrize("engine", ["native", "loop"])
@pytest.mark.parametrize("name", ["stack", "euler", "lstm"])
def test_jacobian_regression_solves_the_normal_equations(name, engine):
    model, ((x, y), (other, _), *_) = pool_for(name)
    fitted = sg.jacobian_regression(model.train(), [(x, y)], 0.3, engine=engine)
    theta = flat(model.eval()).float()
    J, K = (
        torch.autograd.functional.jacobian(
            lambda w, z=z: call(model, w, z).flatten(), theta
        ).double()
        for z in (x, other)
    )
    delta = torch.linalg.solve(
        J.T @ J + 0.3 * torch.eye(len(theta)), J.T @ (y - model(x)).detach().flatten().double()
    )
    assert_near(fitted.deltas[0], delta, 1e-4)
    assert_near(
        fitted.predict([other])[0].flatten(), model(other).detach().flatten() + K @ delta, 1e-4
    )


def test_batch_norm_without_statistics_is_pointed_out():
    model = mlp().insert(1, nn.BatchNorm1d(8)).eval()
    with pytest.warns(sg.SubGDWarning, match="BatchNorm layer has seen no data"):
        sg.maml(model, regression_tasks([20]), mse_loss, iterations=1)


def test_iterations_that_diverge_are_skipped_and_reported():
    with pytest.warns(sg.SubGDWarning, match="3 of 3 iterations"):
        result = sg.maml(
            mlp(), regression_tasks([20]), mse_loss, iterations=3, inner_lr=1e30, inner_steps=3
        )
    assert torch.equal(flat(result.model), flat(mlp()))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("task 1 has 14 samples", lambda: sg.maml(mlp(), regression_tasks([20, 14]), mse_loss)),
        (
            "another shape",
            lambda: sg.maml(mlp(), regression_tasks([20]) + regression_tasks([20], 2), mse_loss),
        ),
        (
            "first_order=True",
            lambda: sg.maml(mlp().append(nn.Hardsigmoid()), regression_tasks([20]), mse_loss),
        ),
        ("no option 'steps'", lambda: sg.reptile(mlp(), regression_tasks([20]), mse_loss, steps=2)),
        ("would allow no step", lambda: sg.maml(mlp(), [], mse_loss, max_grad_norm=0)),
        ("one-hot", lambda: sg.jacobian_regression(mlp(), [(torch.ones(4, 3), torch.arange(4))])),
        ("queries must be", lambda: sg.maml(mlp(), regression_tasks([20]), mse_loss, queries=0)),
        (
            "inner_lr must be",
            lambda: sg.meta_sgd(mlp(), regression_tasks([20]), mse_loss, inner_lr=0),
        ),
        ("ridge must be", lambda: sg.jacobian_regression(mlp(), regression_tasks([4]), 0)),
        ("the targets .4, 3.", lambda: sg.jacobian_regression(mlp(), [(torch.ones(4, 3),) * 2])),
    ],
)
def test_bad_input(message, call):
    with pytest.raises(sg.InputError, match=message):
        call()
