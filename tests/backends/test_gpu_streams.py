"""What only a real GPU can show: graphs, streams, and that nothing waits for the device."""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.backends.basis import Tiles
from subgd_fast.backends.interface import Differences, Slot
from subgd_fast.backends.networks import Job, LoopSettings
from subgd_fast.reference import networks as nets
from subgd_fast.reference.losses import Loss

from ..helpers import (
    GPU,
    GPU_BACKENDS,
    assert_near,
    backend_for,
    flat,
    mlp,
    random_space,
    regression_tasks,
)

pytestmark = pytest.mark.skipif(GPU.type != "cuda", reason="needs a GPU")


def optimizer_step(name, x):
    model = mlp(64).to(GPU)
    rate = torch.tensor(0.01, device=GPU)
    optimizer = sg.SubAdam(model.named_parameters(), random_space(mlp(64)), rate, backend=name)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        rate.mul_(0.9)
        return flat(model)

    return step


def fleet_ops(name, x):
    backend, size = backend_for(name), x.numel() // 4
    basis = Tiles.from_dense(torch.randn(size, 5, device=GPU) / 10)
    plan = backend.plan(basis, torch.ones(5), [Slot("theta", (size,))])
    rates, coefficients = torch.rand(4, device=GPU), torch.zeros(4, 5, device=GPU)
    theta, mean, square = torch.zeros(3, 4, size, device=GPU)
    sums = torch.zeros(4, 4, dtype=torch.float64, device=GPU)

    def step():
        grads = x.view(4, -1)
        plan.fleet_subgd_step(rates, grads, theta, coefficients)
        backend.fleet_adam_step(rates, grads, theta, mean, square, 1, 0.9, 0.99, 1e-3)
        backend.gram(Differences(theta), sums)
        parts = (
            *backend.combine(Differences(theta), sums),
            *backend.sketch(Differences(theta), sums),
        )
        return torch.cat([part.flatten() for part in parts])

    return step


def whole_loop(name, x):
    if name != "cuda":
        pytest.skip("only the CUDA module has it")
    plan = backend_for(name).network(nets.Network((nets.Linear(3, 3, 0, 9),), 12, x.new_empty(0)))
    data, rates = [x.view(4, -1, 1, 3)], torch.rand(4, device=GPU)
    settings = LoopSettings(5, 0, 0, 0, 0, 1e6, 0.9, 0.99, 1e-3)
    job = Job(
        Loss("squared"),
        x.new_zeros(12),
        "adam",
        settings,
        data,
        data,
        [],
        [],
        rates,
        rates.long(),
        None,
    )
    return lambda: plan.fleet_descent(job, None, lambda _: None).theta


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("how", ["graph", "side stream"])
@pytest.mark.parametrize("make", [optimizer_step, fleet_ops, whole_loop])
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_the_same_bits_as_on_the_default_stream(name, make, how):
    batches, x = torch.randn(4, 256, 3, device=GPU), torch.empty(256, 3, device=GPU)
    torch.manual_seed(1)
    plain = make(name, x)
    expected = [x.copy_(batch) is not None and plain() for batch in batches][-1]

    torch.manual_seed(1)
    step, side = make(name, x), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), never_waiting():
        for batch in batches[:1] if how == "graph" else batches:
            torch.cuda._sleep(20_000_000)  # a launch on another stream would now run too early
            x.copy_(batch)
            result = step()
    torch.cuda.current_stream().wait_stream(side)
    if how == "graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()
        for batch in batches[1:]:
            x.copy_(batch)
            graph.replay()
    assert torch.equal(result, expected)


def test_a_step_compiled_to_reduce_overhead():
    space, results = random_space(mlp()), []
    for compiled in (True, False):
        model = mlp().to(GPU)
        step = sg.SubGD(model.named_parameters(), space).step
        step = torch.compile(step, mode="reduce-overhead") if compiled else step
        for number in range(5):
            model.zero_grad()
            model(torch.full((2, 3), float(number), device=GPU)).sum().backward()
            step()
        results.append(flat(model))
    assert_near(*results)


def test_auto_takes_kernels_without_a_warning():
    model, tasks = mlp(), regression_tasks([8] * 6)
    space = sg.learn_subspace(model, tasks, mse_loss, 5, rank=3, device="cuda")
    assert_near(
        space.eigenvalues, sg.learn_subspace(model, tasks, mse_loss, 5, rank=3).eigenvalues, 1e-3
    )
    assert space.device == GPU
    assert sg.SubGD(model.to(GPU).named_parameters(), space).backend == GPU_BACKENDS[-1]


def test_checkpoints_stream_through_the_gpu(tmp_path):
    base = torch.randn(700, 1000)
    for index in range(7):
        save_file(
            {"w": (base + index * torch.randn_like(base)).bfloat16()},
            tmp_path / f"{index}.safetensors",
        )
    files = sorted(tmp_path.iterdir())
    host, gpu = (
        sg.Subspace.from_checkpoints(files[0], files[1:], 3, memory="20MB", device=d)
        for d in ("cpu", GPU)
    )
    assert_near(gpu.basis().cpu(), host.basis())
