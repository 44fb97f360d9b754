"""What the native extension promises beyond right numbers: guards, threads and memory."""

import sys
import threading
import time

import pytest
import torch
from torch import nn

import subgd_fast as sg
from subgd_fast import _cpu
from subgd_fast.backends import cpu
from subgd_fast.backends.basis import Tiles
from subgd_fast.backends.interface import Slot

from ..helpers import assert_near, backward, flat, mlp, random_space


@pytest.fixture(params=[True, False], ids=["exchange API", "capsules"])
def plan(request):
    _cpu.use_exchange_api(request.param)
    slots = [Slot("a", (4,)), Slot("b", (3, 50))]
    yield cpu.CpuBackend().plan(Tiles.from_dense(torch.ones(154, 2)), torch.ones(2), slots)
    _cpu.use_exchange_api(True)


def shrunk(nbytes, offset=0):
    tensor = torch.zeros(150 + offset)[offset:].view(3, 50)
    tensor.untyped_storage().resize_(nbytes)
    return tensor


class Dispatching(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


BAD_TENSORS = {
    "has shape": lambda: torch.zeros(50, 3),
    "is sparse": lambda: torch.zeros(3, 50).to_sparse(),
    "no memory on the CPU": lambda: torch.zeros(3, 50, device="meta"),
    "unsupported dtype": lambda: torch.zeros(3, 50, dtype=torch.complex64),
    "is int8": lambda: torch.zeros(3, 50, dtype=torch.int8),
    "is a ndarray": lambda: torch.zeros(3, 50).numpy(),
    "is a Dispatching": lambda: torch.Tensor._make_wrapper_subclass(Dispatching, (3, 50)),
    "memory": lambda: shrunk(0),
    "memory ": lambda: shrunk(0, offset=8),
    "memory freed": lambda: shrunk(599),
    "negated": lambda: torch.zeros(3, 50, dtype=torch.complex64).conj().imag,
    "not aligned": lambda: torch.frombuffer(bytearray(601), dtype=torch.float32, offset=1).view(
        3, 50
    ),
    "share memory": lambda: torch.zeros(50).expand(3, 50),
    "that share": lambda: torch.zeros(150).as_strided((3, 50), (25, 1)),
    "rounding residual": lambda: torch.zeros(3, 50, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_a_bad_tensor_is_refused_before_any_write(plan, message):
    good = torch.zeros(4)
    plan.back_project(torch.ones(1, 2), [good, torch.zeros(3, 50)], [None, None])
    with pytest.raises(sg.InputError, match=message.strip()) as caught:
        plan.back_project(torch.ones(1, 2), [good, BAD_TENSORS[message]()], [None, None])
    assert "'b'" in str(caught.value)
    assert good.tolist() == [2] * 4


def test_memory_freed_between_steps_is_noticed(plan):
    tensors = [torch.ones(4), torch.ones(3, 50)]
    assert plan.project(tensors).tolist() == [154, 154]
    tensors[1].untyped_storage().resize_(8)
    with pytest.raises(sg.InputError, match="memory freed"):
        plan.project(tensors)


def test_an_expanded_gradient_is_read(plan):
    assert plan.project([None, torch.arange(3.0)[:, None].expand(3, 50)]).tolist() == [150, 150]


def test_arguments_of_the_wrong_size_are_refused(plan):
    params = [torch.zeros(4, requires_grad=True), torch.zeros(3, 50, requires_grad=True)]
    group = (0.1, 0.9, 0.0, False, torch.zeros(2), torch.zeros(2))
    rates, theta = torch.ones(2), torch.zeros(2, 154)
    for call in (
        lambda: plan.project(params[:1]),
        lambda: plan.back_project(torch.ones(1, 3), params, [None, None]),
        lambda: plan.subgd_step(params, [None, None], []),
        lambda: plan.subgd_step(params, [None, None], [(*group[:5], torch.zeros(1))]),
        lambda: plan.subgd_step(params, [None, None], [(*group[:5], torch.zeros(2).double())]),
        lambda: plan.fleet_subgd_step(rates, theta[:1], theta, torch.zeros(2, 2)),
        lambda: plan.fleet_subgd_step(rates, theta, theta, torch.zeros(2, 4)[:, ::2]),
        lambda: cpu.CpuBackend().fleet_adam_step(rates, theta, theta, theta, theta[:1], 1, 0, 0, 1),
    ):
        with pytest.raises(sg.InputError):
            call()


def test_a_basis_of_another_size_is_refused():
    plan = cpu.CpuBackend().plan(
        Tiles.from_dense(torch.ones(64, 2)), torch.ones(2), [Slot("a", (65,))]
    )
    with pytest.raises(sg.InputError, match="The basis has shape"):
        plan.project([torch.ones(65)])


def large_optimizer(size=1_000_003, rank=8):
    model = nn.ParameterList([torch.zeros(size // 2), torch.zeros(size - size // 2)])
    for param in model:
        param.grad = torch.randn_like(param)
    return model, sg.SubGD(model.named_parameters(), random_space(model, rank, rank), backend="cpu")


def test_results_repeat_exactly_at_each_thread_count(set_threads):
    model, optimizer = large_optimizer()
    results = {}
    for threads in (1, 2, 5) * 3:
        set_threads(threads)
        for param in model:
            param.detach().zero_()
        optimizer.step()
        assert torch.equal(results.setdefault(threads, flat(model)), flat(model))
    assert_near(results[5], results[1])


def test_the_step_allocates_no_tensor():
    _, optimizer = large_optimizer()
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    events = profile.events()
    assert "Optimizer.step#SubGD.step" in [event.name for event in events]
    assert not any(event.self_cpu_memory_usage for event in events)


def test_other_threads_run_during_a_step():
    _, optimizer = large_optimizer()
    optimizer.step()
    ticks, done = [], threading.Event()

    def tick():
        while not done.is_set():
            ticks.append(None)
            time.sleep(1e-4)

    # With this interval Python never takes the GIL from us: only the extension can give it up.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        plan, tensors = optimizer._binding.plan._native, [None, torch.ones(500_002)]
        out, before = torch.empty(8), len(ticks)
        for _ in range(5000):
            plan.project(tensors, out, 1)
            if len(ticks) > before:
                break
        assert len(ticks) > before
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()


def test_a_graph_from_before_the_step_is_known_to_be_stale(backend):
    model = mlp()
    optimizer = sg.SubGD(model.parameters(), random_space(model), backend=backend)
    backward(model)
    loss = model(torch.ones(1, 3)).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_named_back_end_runs_or_raises(monkeypatch):
    model = mlp()
    space = random_space(model)
    assert sg.SubGD(model.parameters(), space).backend == "cpu"
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name in ("triton", "cuda"):
        with pytest.raises(sg.BackendError, match=r"NVIDIA GPU|with nvcc"):
            sg.SubGD(model.parameters(), space, backend=name)
    with pytest.raises(sg.InputError, match="unknown"):
        sg.SubGD(model.parameters(), space, backend="fast")
    monkeypatch.setenv("SUBGD_ISA", "sparc")
    with pytest.raises(sg.BackendError, match="SUBGD_ISA=sparc"):
        sg.SubGD(model.parameters(), space)

    monkeypatch.setattr(cpu, "UNAVAILABLE", "it is missing")
    with pytest.raises(sg.BackendError, match="it is missing"):
        sg.SubGD(model.parameters(), space, backend="cpu")
    with pytest.warns(sg.SubGDWarning, match="slower reference"):
        assert sg.SubGD(model.parameters(), space).backend == "reference"
