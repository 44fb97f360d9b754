"""The GPU back ends behind the public interface: on a GPU if there is one, else under emulation."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.backends import self_checks, tables, triton
from subgd_fast.backends.basis import Tiles
from subgd_fast.backends.interface import Slot
from subgd_fast.backends.selection import first_sound
from subgd_fast.subspace.sources import MatrixSource
from subgd_fast.subspace.transfer import DeviceSource

from ..helpers import (
    GPU,
    GPU_BACKENDS,
    assert_near,
    backend_for,
    every_optimizer,
    flat,
    mlp,
    not_the_base,
    random_space,
    regression_tasks,
)

every_backend = pytest.mark.parametrize("name", GPU_BACKENDS)
with_triton = pytest.mark.skipif("triton" not in GPU_BACKENDS, reason="needs Triton")


def give_gradients(model, seed):
    """At new addresses each time, and none for one tensor in turn."""
    generator = torch.Generator().manual_seed(seed)
    for index, param in enumerate(model.parameters()):
        grad = torch.randn(param.shape, generator=generator).to(param)
        param.grad = None if index == seed else grad


def stepped(model, optimizer, seeds):
    for seed in seeds:
        give_gradients(model, seed)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    return flat(model).cpu()


@every_backend
@every_optimizer
def test_optimizers_match_the_cpu_and_resume_exactly(name, make):
    space, host, model = random_space(mlp()), mlp(), mlp().to(GPU)
    expected = stepped(host, make(host.named_parameters(), space), range(3))
    optimizer = make(model.named_parameters(), space, backend=name)
    stepped(model, optimizer, [0])
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    assert optimizer.backend == twins_optimizer.backend == name
    assert_near(stepped(model, optimizer, [1, 2]) - flat(mlp()), expected - flat(mlp()), 1e-4)
    assert torch.equal(stepped(twin, twins_optimizer, [1, 2]), flat(model).cpu())


@every_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:The gradient is not finite")
def test_a_gradient_that_is_not_finite_changes_nothing(name):
    model = mlp().to(GPU)
    optimizer = sg.SubAdam(model.named_parameters(), random_space(mlp()), backend=name)
    before, state = stepped(model, optimizer, [0]), copy.deepcopy(optimizer.state[model[0].weight])
    model[2].bias.grad[3] = torch.inf
    optimizer.step()
    assert torch.equal(flat(model).cpu(), before)
    torch.testing.assert_close(optimizer.state[model[0].weight], state, rtol=0, atol=0)


@every_backend
@not_the_base
def test_a_step_follows_a_cast_and_refuses_what_it_cannot_write(name):
    model = mlp().to(GPU)
    optimizer = sg.SubGD(model.named_parameters(), random_space(mlp()), backend=name)
    before = stepped(model, optimizer, [0])
    loss = model(torch.ones(1, 3, device=GPU)).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert not torch.equal(stepped(model.half(), optimizer, [1]), before)

    bias = model[0].bias
    bias.grad = bias.grad.clone() if bias.grad is not None else torch.ones_like(bias)
    bias.grad.untyped_storage().resize_(0)
    with pytest.raises(sg.InputError, match="memory freed"):
        optimizer.step()
    bias.grad, bias.data = None, bias.data[:1].expand(8)
    with pytest.raises(sg.InputError, match="share memory"):
        optimizer.step()


@every_backend
@pytest.mark.parametrize(("skipped", "rank"), [(2**26, 33), (2**31 + 64, 1)], ids=["basis", "rows"])
def test_offsets_above_two_to_the_31(name, skipped, rank):
    """Only the ends of these tensors are touched, so on the host they take no memory."""
    basis = Tiles.empty(skipped + 128, rank, torch.int8, GPU)
    basis.values[-2:], basis.scales[-2:] = torch.randint(-127, 128, (2, rank, 64)), 0.01
    V = basis.rows(skipped, skipped + 128)
    plan = backend_for(name).plan(
        basis, torch.ones(rank), [Slot("far", (skipped,)), Slot("near", (2, 64))]
    )
    spread = torch.empty((2, 2**31 + 64), dtype=torch.float16, device=GPU)[:, -64:]
    expected = spread.copy_(torch.randn(2, 64)).flatten().float() @ V
    assert_near(plan.project([None, spread]), expected)
    residual, step = torch.zeros(128, device=GPU), torch.randn(1, rank, device=GPU)
    plan.back_project(step, [None, spread.zero_()], [None, residual])
    assert_near(spread.flatten() + residual, V @ step[0])


@every_backend
def test_a_step_uploads_nothing_while_its_tensors_stay_in_place(name, monkeypatch):
    model = mlp().to(GPU)
    optimizer = sg.SubGD(
        model.named_parameters(), random_space(mlp()), torch.tensor(0.1, device=GPU), backend=name
    )
    stepped(model, optimizer, [0])
    monkeypatch.setattr(tables, "upload", None)
    optimizer.param_groups[0]["lr"].zero_()
    before = flat(model)
    optimizer.step()
    assert torch.equal(flat(model), before)


@every_backend
@pytest.mark.parametrize("groups", [1, 8, 9])
def test_repeated_steps_notice_every_change(name, groups):
    """The CUDA module skips Python while the tensors lie as before, for up to eight groups."""

    def run(device, **options):
        torch.manual_seed(1)
        model = torch.nn.ParameterList(torch.randn(3, 3) for _ in range(9))
        space, grads = random_space(model), torch.randn(9, 3, 3).to(device)
        params, before = list(model.to(device).named_parameters()), flat(model)
        dealt = [{"params": params[i::groups], "lr": 0.1 + i} for i in range(groups)]
        optimizer = sg.SubGD(dealt, space, momentum=0.5, **options)
        for param, grad in zip(model, grads, strict=True):
            param.grad = grad
        last = optimizer.param_groups[-1]
        for change in (
            lambda: None,
            lambda: last.update(lr=2, momentum=0.8, weight_decay=0.3, nesterov=True),
            lambda: last.update(lr=torch.tensor(0.7, device=device)),
            lambda: last.update(lr=torch.tensor(0.3, dtype=torch.float64, device=device)),
            lambda: last.update(lr=0.4),
            lambda: setattr(model[1], "grad", grads[1].T),  # the same address
            lambda: setattr(model[2], "data", model[2].data.clone()),
            lambda: model[3].requires_grad_(False),
            lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        ):
            change()
            optimizer.step()
        return (flat(model.requires_grad_()) - before).cpu()

    assert_near(run(GPU, backend=name), run("cpu"), 1e-5)


@with_triton
def test_a_triton_step_is_two_launches(monkeypatch):
    from subgd_fast.triton import step

    model, launches, kind = mlp().to(GPU), [], type(step.project_kernel)
    optimizer = sg.SubAdam(model.named_parameters(), random_space(mlp()), backend="triton")
    run = kind.run
    monkeypatch.setattr(kind, "run", lambda *a, **k: launches.append(a[0]) or run(*a, **k))
    stepped(model, optimizer, [0])
    assert launches == [step.project_kernel, step.back_project_kernel]


@with_triton
@pytest.mark.parametrize("method", ["exact", "randomized", "sketch"])
def test_decompositions_on_triton(method):
    model = mlp()
    deltas = torch.randn(40, len(flat(model))) * 0.7 ** torch.arange(40)[:, None]
    expected = sg.Subspace.from_deltas(deltas, model, 3, method=method)
    space = sg.Subspace.from_deltas(deltas, model, 3, method=method, backend="triton", device=GPU)
    assert space.device == GPU
    assert_near(space.eigenvalues, expected.eigenvalues)
    assert_near(space.basis().cpu(), expected.basis(), 1e-4)


@with_triton
def test_fleets_on_triton():
    model, tasks = mlp(), regression_tasks([4, 5, 4])
    space, options = random_space(model), {"backend": "triton", "device": GPU}
    for run in (
        lambda **more: sg.finetune(model, tasks, mse_loss, 3, 1e-2, **more),
        lambda **more: sg.adapt(model, space, tasks, mse_loss, 0.5, 3, **more),
    ):
        assert_near(run(**options).deltas.cpu(), run().deltas, 1e-4)


@every_backend
@pytest.mark.parametrize(
    "check",
    [
        self_checks.OptimizerSteps(torch.int8),
        self_checks.FleetSteps(torch.float16),
        self_checks.products,
    ],
    ids=["optimizer", "fleet", "products"],
)
def test_sound_kernels_pass_their_check(name, check):
    generator = torch.get_rng_state()
    assert first_sound.__wrapped__((name,), GPU, check).name == name
    assert torch.equal(torch.get_rng_state(), generator)


@with_triton
@pytest.mark.parametrize("fault", ["off by", "no driver"])
def test_a_kernel_that_fails_its_check_is_replaced_once_with_a_warning(fault, monkeypatch):
    def launch(self, *_):
        if fault == "no driver":
            raise RuntimeError(fault)

    monkeypatch.setattr(triton.TritonPlan, "launch", launch)
    first_sound.cache_clear()
    arguments = ("triton",), GPU, self_checks.OptimizerSteps(torch.float32)
    with pytest.warns(sg.SubGDWarning, match=f"reference back end.*triton failed.*{fault}"):
        assert first_sound(*arguments).name == "reference"
    assert first_sound(*arguments).name == "reference"
    first_sound.cache_clear()


class LateStream:
    """Stands in for CUDA's streams and events. Work runs as late as it is allowed to."""

    def __init__(self, *_):
        self.work, self.done = [], 0

    def run(self, until):
        while self.done < until:
            self.done += 1
            self.work[self.done - 1]()


@pytest.mark.parametrize("eager_copies", [False, True])
def test_double_buffering_under_the_worst_timings(eager_copies, monkeypatch):
    compute, active = LateStream(), []

    class Event:
        stream, place = compute, 0

        def record(self, stream):
            self.stream, self.place = stream, len(stream.work)

        def wait(self, stream):
            stream.work.append(lambda other=self.stream, place=self.place: other.run(place))

        def synchronize(self):
            self.stream.run(self.place)

    @contextmanager
    def using(stream):
        active.append(stream)
        yield
        active.pop()
        stream.run(len(stream.work) * eager_copies)

    def copy_(to, source, non_blocking=False):
        move = lambda: to.numpy().__setitem__(..., source.numpy())  # noqa: E731
        active[-1].work.append(move) if non_blocking else move()
        return to

    runtime = SimpleNamespace(
        Stream=LateStream, Event=Event, stream=using, current_stream=lambda _: compute
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: runtime)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_)
    D, seen = torch.randn(3, 6 * 64 + 5), []
    for block in DeviceSource(MatrixSource(D), torch.device("cpu")).blocks(range(3), 64):
        compute.work.append(lambda block=block: seen.append(block.values.clone()))
    compute.run(len(compute.work))
    assert torch.equal(torch.cat(seen, dim=1), D)


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(sg.InputError, match="device='cuda:99' cannot be used"):
        sg.finetune(mlp(), regression_tasks([4]), mse_loss, device="cuda:99")
    with pytest.raises(sg.InputError, match="cannot be streamed to meta"):
        random_space(mlp(), device="meta")
