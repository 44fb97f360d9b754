"""The GPU kernels against plain torch on the same GPU. Prints one JSON row a line.

    python -m benchmarks.gpu

It needs nothing beyond torch, so that kernels/check_on_gpu.py can run it offline.
"""

import copy
import json
import statistics
from functools import partial

import torch
from torch import nn

import subgd_fast as sg
from subgd_fast.backends.basis import STORAGE_TYPES
from subgd_fast.backends.selection import availability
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
                "speed-up": min(median_ratio(times[name], times["ours"]) for name in layouts),
                "share of copy bandwidth": (2 * stored.nbytes + 12 * size) / seconds / bandwidth,
            }


def adapt_row(device, tasks=10_000, steps=200):
    model = network(0).to(device)
    space = sg.Subspace.from_deltas(torch.randn(32, 1761, device=device), model, 16)
    x = 10 * torch.rand(tasks, 5, 1, device=device) - 5
    amplitude, phase = torch.rand(2, tasks, 1, 1, device=device)
    y = (0.1 + 4.9 * amplitude) * torch.sin(x - torch.pi * phase)
    work = baselines.Work(model, x, y, steps, 1.0, None, space)
    vmapped = partial(baselines.together, work, baselines.vmapped_gradients(model))
    expected = vmapped()
    error = float(
        ((work.run(backend="cuda") - expected).norm(dim=1) / expected.norm(dim=1)).median()
    )
    assert error < 1e-3, error
    times = race({"ours": partial(work.run, backend="cuda"), "vmap": vmapped}, 1, 3, device)
    return {
        **{"work": "adapt", "tasks": tasks, "steps": steps, "backend": "cuda", "error": error},
        "seconds": statistics.median(times["ours"]),
        "speed-up": median_ratio(times["vmap"], times["ours"]),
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
    if "cuda" in backends:
        yield with_goals(adapt_row(device))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU. `make bench` measures the CPU.")
    torch.manual_seed(0)
    for row in rows(torch.device("cuda")):
        print(json.dumps(row), flush=True)
