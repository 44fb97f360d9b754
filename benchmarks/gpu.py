"""The GPU kernels against plain torch on the same GPU. Prints one JSON row a line.

    python -m benchmarks.gpu

It needs nothing beyond torch, so that kernels/check_on_gpu.py can run it offline.
"""

import copy
import itertools
import json
import statistics
from functools import partial

import torch
from torch import nn

import subgd_fast as sg
from subgd_fast.backends.basis import STORAGE_TYPES, Basis
from subgd_fast.backends.interface import Differences, Slot
from subgd_fast.backends.selection import availability, select
from subgd_fast.validation.sinusoids import network

from . import fleet_baselines as baselines
from .timing import median_ratio, seconds_per_call


def race(functions, calls, rounds, device):
    """Seconds per call of each in turn, by the host's clock, so that launching counts."""

    def burst(function):
        for _ in range(calls):
            function()
        torch.get_device_module(device).synchronize()

    times = [
        {k: seconds_per_call(partial(burst, f), 1) / calls for k, f in functions.items()}
        for _ in range(rounds)
    ]
    return {name: [each[name] for each in times] for name in functions}


def seconds_on_device(function, device, calls=10):
    """Replayed from a CUDA graph, which leaves the host's work out and adds the tables' uploads."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            function()
    return statistics.median(race({"graph": graph.replay}, 2, 5, device)["graph"]) / calls


def copy_bandwidth(device, size=1 << 28):
    """Bytes read and written per second."""
    source, target = torch.ones(2, size, device=device)
    return 8 * size / min(race({"copy": lambda: target.copy_(source)}, 10, 5, device)["copy"])


def step_rows(model, rank, backends, bandwidth, calls):
    params = list(model.parameters())
    device, size = params[0].device, sum(p.numel() for p in params)
    space = sg.Subspace.from_deltas(torch.randn(rank, size, device=device), model, rank)
    for param in params:
        param.grad = torch.randn_like(param)
    scale, layouts = -0.1 * space.weights.to(device), {"[n, r]": space.basis()}
    layouts["[r, n]"] = layouts["[n, r]"].T.contiguous().T
    g, change = torch.empty(2, size, device=device)
    grads, targets = (
        [p.grad.flatten() for p in params],
        [p.detach().clone().flatten() for p in params],
    )
    pieces = change.split([p.numel() for p in params])

    def eager(V):
        torch.mv(V, torch.mv(V.T, torch.cat(grads, out=g)).mul_(scale), out=change)
        torch._foreach_add_(targets, pieces)

    for storage in STORAGE_TYPES:
        stored = space.to(storage)
        for backend in backends:
            own = copy.deepcopy(model)
            for param, original in zip(own.parameters(), params, strict=True):
                param.grad = original.grad
            optimizer = sg.SubGD(own.named_parameters(), stored, 0.1, backend=backend)
            for param in own.parameters():
                param.detach().zero_()  # so that the weights are the step, unrounded
            optimizer.step()
            eager(stored.basis())
            moved = nn.utils.parameters_to_vector(own.parameters()).detach()
            error = float((moved - change).norm() / change.norm())
            assert error < 1e-4, (backend, storage, error)

            rivals = {name: partial(eager, V) for name, V in layouts.items()}
            times = race({"ours": optimizer.step, **rivals}, calls, 5, device)
            seconds = statistics.median(times["ours"])
            yield {
                **{"work": "step", "n": size, "rank": rank, "storage": storage, "backend": backend},
                **{"seconds": seconds, "error": error},
                "seconds in a graph": seconds_on_device(optimizer.step, device),
                "eager seconds": min(statistics.median(times[name]) for name in layouts),
                "speed-up": min(median_ratio(times[name], times["ours"]) for name in layouts),
                "share of copy bandwidth": (2 * stored.nbytes + 12 * size) / seconds / bandwidth,
            }


def op_row(work, ours, eager, least_bytes, bandwidth, device):
    """Both functions return their results the first time, and may then change their operands."""
    pairs = zip(ours(), eager(), strict=True)
    error = max(float((a - b).norm() / b.norm()) for a, b in pairs)
    assert error < 1e-4, (work, error)
    times = race({"ours": ours, "eager": eager}, 5, 3, device)
    seconds = statistics.median(times["ours"])
    return {
        **{"work": work, "backend": "triton", "seconds": seconds, "error": error},
        "speed-up": median_ratio(times["eager"], times["ours"]),
        "share of copy bandwidth": least_bytes / seconds / bandwidth,
    }


def fleet_rows(bandwidth, device, tasks, size, rank):
    backend, row = select("triton", device), partial(op_row, bandwidth=bandwidth, device=device)
    V, w = torch.randn(size, rank, device=device) / size**0.5, torch.rand(rank, device=device)
    plan = backend.plan(Basis.from_dense(V), w, [Slot("theta", (size,))])
    rates, g = torch.full((tasks,), 0.1, device=device), torch.randn(tasks, size, device=device)
    theta, mean, square, theirs = (torch.zeros_like(g) for _ in range(4))
    c, scale = g.new_zeros((tasks, rank)), -rates[:, None] * w
    yield row(
        f"fleet_subgd_step, {tasks} x {size}, rank {rank}",
        lambda: plan.fleet_subgd_step(rates, g, theta, c) or [theta],
        lambda: [theirs.addmm_((g @ V).mul_(scale), V.T)],
        3 * g.nbytes + 2 * V.nbytes,
    )
    theta.zero_()
    theirs.zero_().grad = g
    adam, counts = torch.optim.Adam([theirs], 0.1, fused=True), itertools.count(1)
    operands = rates, g, theta, mean, square
    yield row(
        f"fleet_adam_step, {tasks} x {size}",
        lambda: backend.fleet_adam_step(*operands, next(counts), 0.9, 0.999, 1e-8) or [theta],
        lambda: adam.step() or [theirs],
        7 * g.nbytes,
    )


def product_rows(bandwidth, device, tasks, columns, rank):
    values, base = torch.randn(tasks, columns, device=device), torch.randn(columns, device=device)
    block = Differences(values, base)
    mixing = torch.randn(tasks, rank, dtype=torch.float64, device=device)

    def gram(backend):
        backend.gram(block, sums := mixing.new_zeros((tasks, tasks)))
        return [sums]

    for name, op, written in (
        ("gram", gram, 0),
        ("combine", lambda backend: backend.combine(block, mixing), 4 * rank * columns),
        ("sketch", lambda backend: backend.sketch(block, mixing), 0),
    ):
        both = (partial(op, select(backend, device)) for backend in ("triton", "reference"))
        work = f"{name}, {tasks} x {columns}, rank {rank}"
        yield op_row(work, *both, values.nbytes + written, bandwidth, device)


def sinusoids(tasks, samples, device):
    x = 10 * torch.rand(tasks, samples, 1, device=device) - 5
    amplitude, phase = torch.rand(2, tasks, 1, 1, device=device)
    return x, (0.1 + 4.9 * amplitude) * torch.sin(x - torch.pi * phase)


def descent_row(name, work, device):
    """A whole call, with its checks, against vmap(grad) on data that is already stacked."""
    vmapped = partial(baselines.together, work, baselines.vmapped_gradients(work.model))
    ours, expected = partial(work.run, backend="cuda"), vmapped()
    error = float(((ours() - expected).norm(dim=1) / expected.norm(dim=1)).median())
    assert error < 1e-3, (name, error)
    times = race({"ours": ours, "vmap": vmapped}, 1, 3, device)
    return {
        **{"work": name, "tasks": len(expected), "steps": work.steps, "backend": "cuda"},
        **{"seconds": statistics.median(times["ours"]), "error": error},
        "speed-up": median_ratio(times["vmap"], times["ours"]),
    }


def descents(device):
    model, euler = network(0).to(device), sg.EulerStateSpace(1, 2, 50, outputs=1).to(device)
    space = sg.Subspace.from_deltas(torch.randn(32, 1761, device=device), model, 16)
    series = torch.randn(2, 512, 16, 256, 1, device=device)
    return {
        "adapt": baselines.Work(model, *sinusoids(10_000, 5, device), 200, 1.0, None, space),
        "finetune": baselines.Work(model, *sinusoids(2048, 512, device), 200, 1e-4, 64),
        "finetune, Euler": baselines.Work(euler, *series, 3, 1e-5, None),
    }


def with_goals(row):
    if row["work"] == "adapt":
        goals = {"speed-up": 10}
    elif row["n"] == 1761:
        goals = {"speed-up": 5}
    else:
        goals = {
            "share of copy bandwidth": 0.85,
            **({"speed-up": 4} if row["storage"] == "int8" else {}),
        }
    return {**row, "goals": goals, "met": all(row[key] >= goal for key, goal in goals.items())}


def rows(device):
    backends = [name for name in ("triton", "cuda") if availability()[name] is None]
    bandwidth = copy_bandwidth(device)
    yield {"work": "copy", "bytes per second": bandwidth}
    large = nn.Sequential(*(nn.Linear(512, 512) for _ in range(32))).to(device)
    yield from map(with_goals, step_rows(large, 32, backends, bandwidth, calls=20))
    yield from map(with_goals, step_rows(network(0).to(device), 16, backends, bandwidth, calls=200))
    if "triton" in backends:
        yield from fleet_rows(bandwidth, device, 10_000, 1761, 16)
        yield from fleet_rows(bandwidth, device, 256, 1 << 19, 32)
        yield from product_rows(bandwidth, device, 32, 1 << 23, 16)
        yield from product_rows(bandwidth, device, 256, 1 << 20, 32)
    if "cuda" in backends:
        for name, work in descents(device).items():
            row = descent_row(name, work, device)
            yield with_goals(row) if name == "adapt" else row


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU. `make bench` measures the CPU.")
    torch.manual_seed(0)
    for row in rows(torch.device("cuda")):
        print(json.dumps(row), flush=True)
