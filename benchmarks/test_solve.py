"""`solve` against `tune` followed by `adapt`, at the sizes of the sinusoid suite."""

import math
import statistics

import pytest
import torch
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.validation.sinusoids import Sinusoid, network

from .timing import matmul_flops, median_ratio, race

RANK, TUNING_TASKS, TEST_TASKS = 64, 100, 200


@pytest.fixture(scope="module")
def learned():
    generator = torch.Generator().manual_seed(0)
    typical = Sinusoid(2.5, math.pi / 2).sample(4096, generator)
    base = sg.finetune(network(0), [typical], mse_loss, 5000, 1e-3, 64).model(0)
    tasks = [Sinusoid.draw(generator).sample(1024, generator) for _ in range(256)]
    deltas = sg.finetune(base, tasks, mse_loss, 1200, 1e-3, 64).deltas
    return base, sg.Subspace.from_deltas(deltas, base, RANK)


@pytest.mark.parametrize("shots", [5, 10, 20])
def test_solve(shots, learned, benchmark, report):
    generator = torch.Generator().manual_seed(shots)
    waves = [Sinusoid.draw(generator) for _ in range(TUNING_TASKS + TEST_TASKS)]
    episodes = [(wave.sample(shots, generator), wave.sample(100, generator)) for wave in waves]
    supports, queries = zip(*episodes[TUNING_TASKS:], strict=True)
    inputs, targets = (torch.stack(part) for part in zip(*queries, strict=True))

    def solved():
        return sg.solve(*learned, supports)

    def tuned():
        best = sg.tune(*learned, episodes[:TUNING_TASKS], mse_loss)
        return sg.adapt(*learned, supports, mse_loss, best.lr, best.steps)

    fleets = solved(), tuned()
    ours, theirs = (float(mse_loss(torch.stack(f.predict(inputs)), targets)) for f in fleets)
    assert ours <= 1.05 * theirs

    seconds, rivals = race(benchmark, solved, {"tuned": tuned}, calls=1, rounds=5, warm=False)
    # What no implementation avoids: each step's Jacobian in the weights, times the basis.
    least = 2 * int(fleets[0].steps.sum()) * shots * learned[1].size * RANK
    typical = statistics.median(seconds)
    report(
        "tune + adapt over solve",
        10,
        median_ratio(rivals["tuned"], seconds),
        f"{shots} shots: {typical:.2f} s, of which the Jacobians' product needs "
        f"{least / matmul_flops(torch.float32) / typical:.0%} at the peak rate; "
        f"error {ours:.4f} against {theirs:.4f}",
    )
