"""The subspace step for a batch of tasks, against two matrix products."""

import pytest
import torch

from subgd_fast.backends.basis import Basis
from subgd_fast.backends.cpu import CpuBackend
from subgd_fast.backends.interface import Slot

from .timing import matmul_flops, median_ratio, race


@pytest.mark.parametrize(
    ("tasks", "size", "rank"), [(1024, 1761, 16), (256, 1761, 64), (32, 100_000, 32)]
)
def test_fleet_subgd_step(benchmark, report, tasks, size, rank):
    torch.manual_seed(0)
    V, w, rates = torch.randn(size, rank) / size**0.5, torch.rand(rank), torch.rand(tasks)
    plan = CpuBackend().plan(Basis.from_dense(V), w, [Slot("theta", (size,))])
    grads, (theta, expected) = torch.randn(tasks, size), torch.zeros(2, tasks, size)
    coefficients, scale = torch.zeros(tasks, rank), -rates[:, None] * w

    def fused():
        plan.fleet_subgd_step(rates, grads, theta, coefficients)

    def eager():
        expected.addmm_((grads @ V).mul_(scale), V.T)

    fused(), eager()
    torch.testing.assert_close(theta, expected)
    ours, theirs = race(benchmark, fused, {"eager": eager}, calls=10, rounds=9)
    share = 4 * tasks * size * rank / min(ours) / matmul_flops(torch.float32)
    detail = f"T = {tasks}, n = {size}, r = {rank}; {share:.0%} of the sgemm rate"
    report("fleet_subgd_step: speed-up", None, median_ratio(theirs["eager"], ours), detail)
