"""The exact decomposition in memory (the ops gram and combine) against randomized peers."""

import statistics

import torch
from sklearn.utils.extmath import randomized_svd
from torch import nn

import subgd_fast as sg

from .timing import matmul_flops, median_ratio, race

TASKS, SIZE, RANK = 256, 1_000_000, 32


def test_gram(benchmark, report):
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(TASKS, TASKS)).Q
    D = rotation / torch.arange(1, TASKS + 1) @ torch.randn(TASKS, SIZE)
    model = nn.ParameterList([torch.zeros(SIZE)])
    # Each peer with its default iterations, and with scikit-learn's default oversampling.
    methods = {
        "ours": lambda: sg.Subspace.from_deltas(D, model, RANK),
        "torch.svd_lowrank": lambda: torch.svd_lowrank(D, q=RANK + 10)[1][:RANK],
        "randomized_svd": lambda: torch.from_numpy(
            randomized_svd(D.numpy(), RANK, random_state=0)[1]
        ),
    }
    wide = D.double()
    true = torch.linalg.eigvalsh(wide @ wide.T).flip(0)[:RANK].sqrt()
    del wide
    values = {name: method() for name, method in methods.items()}
    values["ours"] = (values["ours"].spectrum[:RANK] * TASKS).sqrt()
    errors = {name: float((sigma / true - 1).abs().max()) for name, sigma in values.items()}
    assert errors["ours"] < 1e-10

    ours, rivals = race(benchmark, methods.pop("ours"), methods, calls=1, rounds=3, warm=False)
    seconds = statistics.median(ours)
    for name, times in rivals.items():
        detail = (
            f"{seconds:.2f} s against {statistics.median(times):.2f} s; singular values off by "
            f"{errors['ours']:.0e} against {errors[name]:.0e}"
        )
        report(f"speed-up over {name}", 4, median_ratio(times, ours), detail)
    rate, limit = SIZE * TASKS * (TASKS + 2 * RANK) / seconds, matmul_flops(torch.float64)
    report(
        "share of the dgemm rate",
        None,
        rate / limit,
        f"{rate / 1e9:.0f} of {limit / 1e9:.0f} GFLOP/s",
    )
