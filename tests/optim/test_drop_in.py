"""Everything that a training loop does to an optimizer beside calling step."""

import copy
import io
import pickle

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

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
    random_space,
    train,
)

pytestmark = not_the_base


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), file.tell()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@every_optimizer
def test_resuming_is_bit_exact(make, backend, dtype):
    space = random_space(mlp())

    def start():
        model = mlp().to(dtype)
        optimizer = make(model.named_parameters(), space, backend=backend)
        return model, optimizer, lr_scheduler.OneCycleLR(optimizer, max_lr=0.3, total_steps=9)

    def run(model, optimizer, scheduler, seeds):
        for seed in seeds:
            train(model, optimizer, [seed])
            scheduler.step()
        return flat(model)

    first, resumed = start(), start()
    run(*first, range(4))
    for part, state in zip(
        resumed, through_a_file([p.state_dict() for p in first])[0], strict=True
    ):
        part.load_state_dict(state)
    assert torch.equal(run(*resumed, range(4, 8)), run(*first, range(4, 8)))


SCHEDULERS = {
    "StepLR": (2,),
    "MultiStepLR": ([1, 3],),
    "ConstantLR": (),
    "LinearLR": (),
    "ExponentialLR": (0.7,),
    "PolynomialLR": (),
    "CosineAnnealingLR": (4,),
    "CosineAnnealingWarmRestarts": (2,),
    "CyclicLR": (0.01, 0.1, 2),
    "OneCycleLR": (0.1, 9),
    "LambdaLR": (lambda step: 1 / (1 + step),),
    "MultiplicativeLR": (lambda step: 0.8,),
    "ReduceLROnPlateau": ("min", 0.5, 0),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    ("ours", "torchs", "settings"),
    [(sg.SubGD, torch.optim.SGD, {"momentum": 0.5}), (sg.SubAdam, torch.optim.Adam, {})],
)
def test_a_scheduler_acts_as_on_torchs_own_optimizer_of_the_coefficients(
    ours, torchs, settings, name
):
    model, c = mlp(), torch.zeros(4, requires_grad=True)
    space, start = random_space(model, weighting="uniform", scaling="none"), flat(model)
    V = space.basis()
    optimizers = (
        ours(model.named_parameters(), space, 0.1, **settings),
        torchs([c], 0.1, **settings),
    )
    schedulers = [getattr(lr_scheduler, name)(each, *SCHEDULERS[name]) for each in optimizers]
    for seed in range(5):
        backward(model, seed)
        c.grad = flat_grad(model).float() @ V
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    assert_near(flat(model) - start, V @ c.detach(), 1e-4)


@every_optimizer
def test_accumulating_under_float16_autocast_with_a_scaler(make):
    space, (x, y), moves = random_space(mlp()), torch.randn(8, 4).split([3, 1], dim=1), []
    for mixed in (False, True):
        model = mlp()
        scaler = torch.amp.GradScaler(
            "cpu", init_scale=2.0**40, backoff_factor=2.0**-30, enabled=mixed
        )
        optimizer = make(model.named_parameters(), space)
        for _ in range(1 + mixed):  # the first step overflows
            assert torch.equal(flat(model), flat(mlp()))
            optimizer.zero_grad()
            for rows in torch.arange(8).chunk(1 + mixed):
                with torch.autocast("cpu", torch.float16, enabled=mixed):
                    loss = torch.nn.functional.mse_loss(model(x[rows]), y[rows]) / (1 + mixed)
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        moves.append(flat(model) - flat(mlp()))
    assert_near(*moves, 1e-2)


@every_optimizer
def test_the_basis_is_not_in_the_checkpoint(make):
    model = mlp(60)
    space = sg.Subspace.from_deltas(torch.randn(40, len(flat(model))), model)
    optimizer = make(model.named_parameters(), space)
    train(model, optimizer, [0])
    assert through_a_file(optimizer.state_dict())[1] < space.nbytes / 10


@every_optimizer
def test_state_from_elsewhere_is_refused(make):
    model = mlp()
    space, named = random_space(model), list(model.named_parameters())
    optimizer = make(named, space)
    newer = optimizer.state_dict()
    newer["param_groups"][0]["subgd_fast"]["version"] = 2
    for message, state in [
        ("different subspace", make(named, random_space(model)).state_dict()),
        ("different subspace", make(named, space.truncate(3)).state_dict()),
        ("different subspace", make(named, space.reweight("uniform")).state_dict()),
        ("another order", make(named[::-1], space).state_dict()),
        ("saved by another optimizer", torch.optim.SGD(named).state_dict()),
        ("saved by SubAdam", sg.SubAdam(named, space, weighted=True).state_dict()),
        ("newer than this release", newer),
    ]:
        with pytest.raises(sg.InputError, match=message):
            optimizer.load_state_dict(state)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@every_optimizer
def test_a_copy_goes_on_alone(make, dtype, clone):
    model = mlp().to(dtype)
    optimizer = make(model.named_parameters(), random_space(model))
    before = train(model, optimizer, range(2))
    copied = train(*clone((model, optimizer)), range(3))
    assert torch.equal(flat(model), before)
    assert torch.equal(train(model, optimizer, range(3)), copied)


@every_optimizer
def test_the_rate_is_read_anew_and_may_be_a_tensor(make, backend):
    space, results = random_space(mlp()), []
    for rate in (0.125, torch.tensor(0.125), 0.0):
        model = mlp()
        optimizer = make(model.named_parameters(), space, backend=backend)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.param_groups[0]["lr"] = rate
        results.append(train(model, optimizer, range(2)))
    assert_near(results[1], results[0])
    assert torch.equal(results[2], flat(mlp()))


@pytest.mark.parametrize("kind", [sg.SubGD, sg.SubAdam])
def test_off_the_cpu_a_step_never_reads_a_value(kind):
    """The meta device has no values, so anything that would wait for a GPU raises."""
    space, model = random_space(mlp()), mlp().to("meta")
    optimizer = kind(model.named_parameters(), space)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
    model(torch.ones(2, 3, device="meta")).sum().backward()
    optimizer.step()
    assert optimizer.backend == "reference"
    assert optimizer.state[model[0].weight]["coefficients"].is_meta


def fused_inner(params, space):
    return sg.Preconditioned(torch.optim.Adam(params, lr=0.05, fused=True), space)


@pytest.mark.parametrize("make", [*OPTIMIZERS.values(), fused_inner])
def test_gradient_scaling_and_clipping(make):
    space, results = random_space(mlp()), []
    for enabled in (False, True):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", enabled=enabled)
        optimizer = make(model.named_parameters(), space)
        for factor in (1, torch.inf, 1) if enabled else (1, 1):
            optimizer.zero_grad()
            scaler.scale(factor * model(torch.ones(2, 3)).sum()).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        results.append(flat(model))
    assert_near(*results)


@every_optimizer
def test_autocast_does_not_reach_the_step(make, backend):
    space, results = random_space(mlp()), []
    for enabled in (False, True):
        model = mlp()
        backward(model)
        with torch.autocast("cpu", enabled=enabled):
            make(model.named_parameters(), space, backend=backend).step()
        results.append(flat(model))
    assert torch.equal(*results)


@every_optimizer
def test_closures_and_hooks(make):
    model, twin, seen = mlp(), mlp(), []
    space = random_space(model)
    optimizer = make(model.named_parameters(), space)
    assert isinstance(optimizer, torch.optim.Optimizer)
    optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
    optimizer.register_state_dict_post_hook(lambda *_: seen.append("saved"))
    optimizer.register_load_state_dict_post_hook(lambda *_: seen.append("loaded"))
    with register_optimizer_step_post_hook(lambda o, *_: seen.extend(["after"] * (o is optimizer))):
        with torch.no_grad():
            loss = optimizer.step(lambda: backward(model))
        optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["before", "after", "saved", "loaded"]
    assert loss == backward(twin)
    assert torch.equal(flat(model), train(twin, make(twin.named_parameters(), space), [0]))


@every_optimizer
def test_a_late_group_outside_the_subspace_is_refused(make):
    model = mlp()
    optimizer = make(model.named_parameters(), random_space(model))
    with pytest.raises(sg.InputError, match="does not cover the trainable parameters 'head'"):
        optimizer.add_param_group({"params": [("head", torch.nn.Parameter(torch.ones(2)))]})
    assert len(optimizer.param_groups) == 1


@every_optimizer
def test_a_first_step_in_inference_mode(make, backend):
    model, twin = mlp(), mlp()
    space = random_space(model)
    optimizer = make(model.named_parameters(), space, backend=backend)
    if isinstance(optimizer, sg.Preconditioned):  # Adam's own state would not survive this
        make = lambda p, s, **o: sg.Preconditioned(torch.optim.SGD(p, 0.1), s, **o)  # noqa: E731
        optimizer = make(model.named_parameters(), space, backend=backend)
    backward(model)
    with torch.inference_mode():
        optimizer.step()
    expected = train(twin, make(twin.named_parameters(), space, backend=backend), [0, 1])
    assert torch.equal(train(model, optimizer, [1]), expected)


@every_optimizer
@pytest.mark.parametrize("storage", ["float32", "int8"])
def test_a_subspace_that_stays_in_its_file(storage, make, tmp_path):
    space, file = random_space(mlp()).to(storage), tmp_path / "space"
    space.save(file)
    model, twin, stored = mlp(), mlp(), sg.Subspace.open(file)
    optimizer, loaded = make(model.named_parameters(), stored), make(twin.named_parameters(), space)
    assert torch.equal(train(model, optimizer, range(2)), train(twin, loaded, range(2)))
    optimizer.load_state_dict(loaded.state_dict())
    file.unlink()
    copied = pickle.loads(pickle.dumps((model, optimizer)))
    assert torch.equal(train(*copied, [2]), train(twin, loaded, [2]))
    with pytest.raises(sg.InputError, match=r"Read this one with Subspace\.load"):
        sg.precondition_fn(stored, model)


@every_optimizer
def test_parameters_that_a_framework_replaces_are_followed_or_refused(make):
    space, model, twin = random_space(mlp()), mlp(), mlp()
    optimizer = make(mlp().named_parameters(), space)
    optimizer.param_groups[0]["params"] = list(model.parameters())
    expected = train(twin, make(twin.named_parameters(), space), range(2))
    assert torch.equal(train(model, optimizer, range(2)), expected)
    optimizer.param_groups[0]["params"][:] = [flat(model).float().requires_grad_()]
    with pytest.raises(sg.InputError, match="replaced by tensors of other shapes, as DeepSpeed"):
        optimizer.step()
