"""Whole calls of finetune and adapt on the native engine, against plain torch."""

import statistics
from functools import partial

import pytest
import torch
from torch import nn

import subgd_fast as sg
from subgd_fast.validation.sinusoids import network

from . import fleet_baselines as baselines
from .timing import matmul_flops, median_ratio, race


class Runoff(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 20, batch_first=True), nn.Linear(20, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def drawn(model, shape, *settings):
    inputs = torch.randn(shape)
    targets = torch.randn(len(inputs), *model(inputs[0]).shape) + 1
    return baselines.Work(model, inputs, targets, *settings)


# Each gives the work, and the multiply-adds in the matrix products of one task's step.


def mlp_adapt():
    space = sg.Subspace.from_deltas(torch.randn(32, 1761), network(0), 16)
    return drawn(network(0), (1024, 5, 1), 200, 1.0, None, space), 5000 * 5 + 2 * 1761 * 16


def mlp_finetune():
    return drawn(network(0), (256, 512, 1), 300, 1e-4, 64), 5000 * 64


def euler():
    model = sg.EulerStateSpace(1, 2, 50, outputs=1)
    return drawn(model, (128, 64, 256, 1), 20, 1e-5, 16), 700 * 16 * 256


def lstm():
    return drawn(Runoff(), (32, 128, 365, 4), 6, 1e-3, 64), 5440 * 64 * 365


# The goal; how many tasks the loop runs, where it is far behind; the batched forward pass.
CASES = {
    mlp_adapt: (4, 8, None),
    mlp_finetune: (4, 4, None),
    euler: (25, 1, baselines.euler_forward),
    lstm: (10, 32, baselines.lstm_forward),
}


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_fleet_descent(benchmark, report, make):
    torch.manual_seed(0)
    (work, products), (goal, looped, forward) = make(), CASES[make]
    gradients = baselines.vmapped_gradients(work.model)
    compile_fully = partial(torch.compile, fullgraph=True, dynamic=False)
    compiled = (
        baselines.gradients_through(forward(compile_fully)) if forward else compile_fully(gradients)
    )
    baselines.together(work, compiled, steps=1)
    contenders = {
        "loop": partial(baselines.loop, work, looped),
        "vmap(grad)": partial(baselines.together, work, gradients),
        "torch.compile": partial(baselines.together, work, compiled),
    }

    deltas = work.run(engine="native")

    def checked(name):
        expected = contenders[name]()
        errors = (deltas[: len(expected)] - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < 1e-3, name  # a ReLU that tips the other way sends a few apart

    rivals = {name: partial(checked, name) for name in contenders}
    ours, theirs = race(benchmark, work.run, rivals, calls=1, rounds=3, warm=False)
    theirs["loop"] = [seconds * len(deltas) / looped for seconds in theirs["loop"]]

    ratios = {name: median_ratio(times, ours) for name, times in theirs.items()}
    each = statistics.median(ours) / (len(deltas) * work.steps)
    detail = ", ".join(f"{name} {ratio:.1f}×" for name, ratio in ratios.items())
    speed_up = min(ratios["loop"], ratios["vmap(grad)"])
    report(
        f"{make.__name__}: speed-up", goal, speed_up, f"{1e6 * each:.1f} µs a task-step; {detail}"
    )
    limit = matmul_flops(torch.float32)
    share = 2 * products / each / limit
    report("share of the sgemm rate", None, share, f"{make.__name__}, of {limit / 1e9:.0f} GFLOP/s")
