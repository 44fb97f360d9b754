"""Everything that a training loop does to an optimizer beside calling step."""

import copy
import io
import pickle

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.optimizer import register_optimizer_step_post_hook

import subgd_fast as sg

from .helpers import (
    OPTIMIZERS,
    assert_near,
    backward,
    every_optimizer,
    flat,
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
        return model, optimizer, OneCycleLR(optimizer, max_lr=0.3, total_steps=9)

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
