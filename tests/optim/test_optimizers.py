"""The optimizers' mathematics, against torch's own optimizers and plain matrix products."""

import copy

import pytest
import torch
from torch import nn

import subgd_fast as sg

from ..helpers import (
    OPTIMIZERS,
    assert_near,
    backward,
    every_optimizer,
    flat,
    flat_grad,
    mlp,
    not_the_base,
    precondition,
    random_space,
    train,
)


def test_subgd_takes_the_papers_step(backend):
    model = mlp()
    space, start = random_space(model), flat(model)
    backward(model)
    grad = flat_grad(model)
    sg.SubGD(model.named_parameters(), space, lr=30.0, backend=backend).step()
    assert_near(flat(model) - start, -30 * precondition(space, grad))
    assert torch.equal(flat_grad(model), grad)


def train_coefficients(model, space, make_optimizer, scales):
    """Trains z in θ = θ₀ + V (scales · z) with a torch optimizer. Returns θ − θ₀."""
    model, V, start = copy.deepcopy(model), space.basis().double() * scales, flat(model)
    z = torch.zeros(space.rank, dtype=torch.float64, requires_grad=True)
    optimizer = make_optimizer([z])
    for seed in range(8):
        nn.utils.vector_to_parameters((start + V @ z).float(), model.parameters())
        backward(model, seed)
        z.grad = V.T @ flat_grad(model)
        optimizer.step()
    return V @ z.detach()


@pytest.mark.parametrize(
    ("weighting", "settings"),
    [
        ("eigenvalue", {"momentum": 0.9}),
        ("eigenvalue", {"momentum": 0.5, "nesterov": True}),
        ("uniform", {"momentum": 0.5, "weight_decay": 0.3}),
    ],
)
def test_subgd_is_sgd_on_the_coefficients(backend, weighting, settings):
    model = mlp()
    space, start = random_space(model, weighting=weighting, scaling="max"), flat(model)
    make = lambda z: torch.optim.SGD(z, 1.0, **settings)  # noqa: E731
    expected = train_coefficients(model, space, make, space.weights.sqrt())
    optimizer = sg.SubGD(model.parameters(), space, 1.0, **settings, backend=backend)
    assert_near(train(model, optimizer, range(8)) - start, expected)


def test_subadam_is_adamw_on_the_coefficients(backend):
    model = mlp()
    space, start = random_space(model), flat(model)
    settings = {"lr": 0.1, "betas": (0.8, 0.99), "eps": 1e-4, "weight_decay": 0.5}
    expected = train_coefficients(model, space, lambda z: torch.optim.AdamW(z, **settings), 1)
    optimizer = sg.SubAdam(model.parameters(), space, **settings, backend=backend)
    assert_near(train(model, optimizer, range(8)) - start, expected)


def test_weighted_subadam_paces_each_direction():
    model = mlp()
    space, start = random_space(model), flat(model)
    moved = train(model, sg.SubAdam(model.parameters(), space, 1.0, weighted=True), [0]) - start
    assert_near((space.basis().double().T @ moved).abs(), space.weights, 1e-4)


def test_weight_decay_leads_back_to_the_base(backend):
    model = mlp()
    space, start = random_space(model, weighting="uniform", scaling="none"), flat(model)
    optimizer = sg.SubGD(model.parameters(), space, 0.5, weight_decay=1.0, backend=backend)
    assert (train(model, optimizer, range(3)) - start).norm() > 0.01
    optimizer.zero_grad(set_to_none=False)
    for _ in range(30):
        optimizer.step()
    assert_near(flat(model), start, 1e-6)


@pytest.mark.parametrize("inner", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad])
def test_preconditioned_projects_the_proposed_step(backend, inner):
    model = mlp()
    space, twin = random_space(model), copy.deepcopy(model)
    optimizer = sg.Preconditioned(inner(model.parameters(), lr=0.1), space, backend=backend)
    plain = inner(twin.parameters(), lr=0.1)
    for seed in range(4):
        before = flat(model)
        twin.load_state_dict(model.state_dict())
        proposed = train(twin, plain, [seed]) - before
        assert_near(train(model, optimizer, [seed]), before + precondition(space, proposed), 1e-6)


@pytest.mark.parametrize(("order", "leaves"), [("step", False), ("gradient", True)])
def test_only_the_gradient_order_leaves_the_subspace(backend, order, leaves):
    model = mlp()
    space, start = random_space(model), flat(model)
    adam = torch.optim.Adam(model.parameters(), lr=0.1)
    optimizer = sg.Preconditioned(adam, space, precondition=order, backend=backend)
    moved, V = train(model, optimizer, range(5)) - start, space.basis().double()
    outside = (moved - V @ (V.T @ moved)).norm() / moved.norm()
    assert outside > 0.1 if leaves else outside < 1e-4


@pytest.mark.parametrize("order", ["step", "gradient"])
def test_preconditioned_sgd_is_subgd(order):
    model, twin = mlp(), mlp()
    space = random_space(model)
    sgd = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    expected = train(twin, sg.SubGD(twin.parameters(), space, 0.5, momentum=0.9), range(5))
    assert_near(train(model, sg.Preconditioned(sgd, space, precondition=order), range(5)), expected)
    assert_near(flat_grad(model), flat_grad(twin))


def test_preconditioned_lbfgs():
    model = mlp()
    space, start = random_space(model), flat(model)
    twin = copy.deepcopy(model)
    torch.optim.LBFGS(twin.parameters(), max_iter=3).step(lambda: backward(twin))
    optimizer = sg.Preconditioned(torch.optim.LBFGS(model.parameters(), max_iter=3), space)
    optimizer.step(lambda: backward(model))
    assert_near(flat(model), start + precondition(space, flat(twin) - start), 1e-6)
    losses = [optimizer.step(lambda: backward(model)).item() for _ in range(30)]
    assert max(losses[1:]) < losses[0]


def test_a_groups_rate_applies_to_its_own_rows(backend):
    model = mlp()
    space, start = random_space(model), flat(model)
    named = list(model.named_parameters())
    groups = [{"params": []}, {"params": named[2:], "lr": 30.0}, {"params": named[:2]}]
    groups[0]["param_names"] = []
    backward(model)
    sg.SubGD(groups, space, lr=10.0, backend=backend).step()
    rates = torch.where(torch.arange(len(start)) < 32, 10, 30)
    assert_near(flat(model) - start, -rates * precondition(space, flat_grad(model)))


@every_optimizer
def test_strided_parameters_are_updated_where_they_lie(make, backend):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 2, 2))
    space, x = random_space(model), torch.randn(2, 3, 6, 6)
    strided = copy.deepcopy(model).to(memory_format=torch.channels_last)
    address, strides = strided[0].weight.data_ptr(), strided[0].weight.stride()
    for each in (model, strided):
        each(x).square().mean().backward()
        make(each.named_parameters(), space, backend=backend).step()
    assert_near(flat(strided), flat(model))
    assert (strided[0].weight.data_ptr(), strided[0].weight.stride()) == (address, strides)


@every_optimizer
def test_missing_gradients_are_zero_and_frozen_tensors_stay(make, backend):
    model, twin = mlp(), mlp()
    space, start = random_space(model), copy.deepcopy(model)
    for each in (model, twin):
        optimizer = make(each.named_parameters(), space, backend=backend)
        backward(each)
        each[0].weight.requires_grad_(False)
        each[2].bias.grad = None
        if each is twin:
            each[0].weight.grad = None
            each[2].bias.grad = None if isinstance(optimizer, sg.Preconditioned) else torch.zeros(8)
        optimizer.step()
    assert torch.equal(model[0].weight, start[0].weight)
    assert not torch.equal(model[2].bias, start[2].bias)
    assert torch.equal(flat(model), flat(twin))


def test_tied_and_empty_tensors(backend):
    model = mlp()
    model[4].weight = model[2].weight
    model.nothing = nn.Parameter(torch.empty(0, 3))
    space, start = random_space(model), flat(model)
    backward(model)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = sg.SubGD(
            model.named_parameters(remove_duplicate=False), space, 30, backend=backend
        )
    optimizer.step()
    assert_near(flat(model) - start, -30 * precondition(space, flat_grad(model)))


def gradient_order(params, space, **options):
    return sg.Preconditioned(
        torch.optim.SGD(params, momentum=0.9), space, precondition="gradient", **options
    )


@not_the_base
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [*OPTIMIZERS.values(), gradient_order])
def test_small_steps_add_up_in_16_bits(make, dtype, backend):
    model = mlp(30).to(dtype)
    wide, space, start = copy.deepcopy(model).float(), random_space(model), flat(model)
    backward(model)
    for param, twin in zip(model.parameters(), wide.parameters(), strict=True):
        twin.grad = param.grad.float()
    for each in (model, wide):
        optimizer = make(each.named_parameters(), space, backend=backend)
        optimizer.param_groups[0]["lr"] = 1e-3
        for _ in range(200):
            optimizer.step()
    rounded_once = flat(wide).to(dtype).double()
    assert (rounded_once != start).float().mean() > 0.2
    assert (rounded_once == flat(model)).float().mean() > 0.97


@not_the_base
@every_optimizer
def test_a_model_may_be_cast_after_the_optimizer_is_made(make, backend):
    model, twin = mlp(), mlp().bfloat16()
    space = random_space(model)
    optimizer = make(model.named_parameters(), space, backend=backend)
    expected = train(twin, make(twin.named_parameters(), space, backend=backend), range(3))
    assert torch.equal(train(model.bfloat16(), optimizer, range(3)), expected)


@every_optimizer
def test_a_gradient_that_is_not_finite_changes_nothing(make, backend):
    model, twin = mlp(), mlp()
    space = random_space(model)
    optimizer = make(model.named_parameters(), space, backend=backend)
    train(model, optimizer, [0])
    model[2].bias.grad[1] = torch.inf
    with pytest.warns(sg.SubGDWarning, match="skipped"):
        optimizer.step()
    expected = train(twin, make(twin.named_parameters(), space, backend=backend), [0, 1])
    assert torch.equal(train(model, optimizer, [1]), expected)


@every_optimizer
def test_a_sparse_gradient_changes_nothing(make, backend):
    model = nn.ModuleDict({"dense": nn.Linear(3, 3), "table": nn.Embedding(5, 3, sparse=True)})
    optimizer = make(model.named_parameters(), random_space(model), backend=backend)
    start = flat(model)
    model["dense"](model["table"](torch.tensor([1]))).sum().backward()
    with pytest.raises(sg.InputError, match=r"'table.weight' is sparse.*sparse=False"):
        optimizer.step()
    assert torch.equal(flat(model), start)


def test_a_parameter_whose_rows_overlap_is_refused(backend):
    model = nn.ParameterList([torch.zeros(5).unfold(0, 3, 1)])
    optimizer = sg.SubGD(model.named_parameters(), random_space(model), backend=backend)
    model[0].grad = torch.ones(3, 3)
    with pytest.raises(sg.InputError, match="entries that share memory"):
        optimizer.step()
    assert not model[0].any()


def test_weights_survive_an_inner_optimizer_that_fails_halfway():
    class Failing(torch.optim.SGD):
        def step(self, closure=None):
            super().step()
            raise KeyboardInterrupt

    model = mlp()
    start = flat(model)
    with pytest.raises(KeyboardInterrupt):
        train(model, sg.Preconditioned(Failing(model.parameters(), 1.0), random_space(model)), [0])
    assert torch.equal(flat(model), start)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (sg.SubGD, {"lr": -1}),
        (sg.SubGD, {"lr": float("nan")}),
        (sg.SubGD, {"lr": torch.ones(2)}),
        (sg.SubGD, {"momentum": -0.1}),
        (sg.SubGD, {"nesterov": True}),
        (sg.SubAdam, {"betas": (0.9, 1.0)}),
        (sg.SubAdam, {"eps": 0}),
    ],
)
def test_bad_settings(kind, settings):
    model = mlp()
    with pytest.raises(sg.InputError, match=next(iter(settings))):
        kind(model.parameters(), random_space(model), **settings)


@pytest.mark.parametrize("name", ["SubGD", "SubAdam"])
def test_maximize_is_descent_on_the_negated_loss(name, backend):
    space, results = random_space(mlp()), []
    for sign in (1, -1):
        model = mlp()
        group = {
            "params": list(model.named_parameters()),
            "maximize": sign < 0,
            "weight_decay": 0.3,
        }
        optimizer = OPTIMIZERS[name]([group], space, backend=backend)
        for seed in range(3):
            backward(model, seed)
            torch._foreach_mul_([param.grad for param in model.parameters()], sign)
            optimizer.step()
        results.append(flat(model) - flat(mlp()))
    assert_near(*results)


@every_optimizer
def test_no_gradients_no_move(make):
    model = mlp()
    optimizer = make(model.named_parameters(), random_space(model))
    before = train(model, optimizer, range(2))
    optimizer.zero_grad()
    optimizer.step()
    assert torch.equal(flat(model), before)
    model.requires_grad_(False)
    with pytest.warns(sg.SubGDWarning, match="is frozen, so the step moves nothing"):
        optimizer.step()
