"""The whole SubGD.step() against the best eager float32 torch, and against memory bandwidth."""

import statistics

import pytest
import torch
from torch import nn

import subgd_fast as sg
from subgd_fast.backends.basis import allocate
from subgd_fast.validation import sinusoids

from .timing import fastest, median_ratio, race

LR = 1e-3
TENSORS = 64
# Storage type: the goal for the speed-up, and how far its step may be from the float32 one.
STORAGE = {"float32": (2, 1e-4), "bfloat16": (4, 1e-2), "float16": (4, 1e-3), "int8": (8, 3e-2)}


class Problem:
    def __init__(self, model, rank):
        self.params = list(model.parameters())
        self.named = list(model.named_parameters())
        self.size = sum(param.numel() for param in self.params)
        for param in self.params:
            param.detach().zero_()  # so that a step can be read off exactly
            param.grad = torch.randn_like(param)
        self.space = sg.Subspace.from_deltas(torch.randn(rank, self.size), model)
        self.calls = max(2, min(200, 10**8 // (self.size * rank)))

        # The baseline gets the same huge pages as our basis.
        V = self.space.basis()
        layouts = {
            "[n, r]": allocate(V.shape, V.dtype).copy_(V),
            "[r, n]": allocate(V.T.shape, V.dtype).copy_(V.T).T,
        }
        steps = {name: self._eager_step(layout) for name, layout in layouts.items()}
        self.layout = fastest(steps, self.calls)
        self.baseline = steps[self.layout]

    def _eager_step(self, V):
        """With its buffers made beforehand, and none of torch.optim's overhead."""
        params, Vt, w = self.params, V.T, self.space.weights
        detached = [param.detach() for param in params]
        g, d = torch.empty(self.size), torch.empty(self.size)
        pieces = d.split([param.numel() for param in params])
        updates = [piece.view_as(param) for piece, param in zip(pieces, params, strict=True)]

        def step():
            torch.cat([param.grad.view(-1) for param in params], out=g)
            torch.mv(V, torch.mv(Vt, g).mul_(w), out=d)
            torch._foreach_add_(detached, updates, alpha=-LR)

        return step

    def change_by(self, step):
        """From the base weights, to which it then returns."""
        self.reset()
        step()
        change = torch.cat([param.detach().flatten() for param in self.params])
        self.reset()
        return change

    def reset(self):
        for param in self.params:
            param.detach().zero_()

    def checked_optimizer(self, storage):
        expected = self.change_by(self.baseline)
        optimizer = sg.SubGD(self.named, self.space.to(storage), lr=LR, backend="cpu")
        error = float((self.change_by(optimizer.step) - expected).norm() / expected.norm())
        assert error < STORAGE[storage][1]
        return optimizer, error


@pytest.fixture(scope="module", params=[(1, 16), (1, 64), (11, 32)], ids="{0[0]}M-r{0[1]}".format)
def problem(request):
    millions, rank = request.param
    torch.manual_seed(0)
    tensors = (torch.empty(millions * 10**6 // TENSORS) for _ in range(TENSORS))
    return Problem(nn.ParameterList(tensors), rank)


def speed_up(benchmark, problem, storage, rounds):
    optimizer, error = problem.checked_optimizer(storage)
    ours, rivals = race(
        benchmark, optimizer.step, {"eager": problem.baseline}, problem.calls, rounds
    )
    return median_ratio(rivals["eager"], ours), (
        f"n={problem.size:,} r={problem.space.rank}: "
        f"{statistics.median(ours) * 1e6:,.1f} µs against "
        f"{statistics.median(rivals['eager']) * 1e6:,.1f} µs in {problem.layout}, error {error:.0e}"
    )


@pytest.mark.parametrize("storage", STORAGE)
def test_subgd_step(benchmark, report, problem, storage):
    rounds = 11 if problem.size > 10**7 else 21
    measured = speed_up(benchmark, problem, storage, rounds)
    report(f"speed-up, {storage} basis", STORAGE[storage][0], *measured)


def test_subgd_step_small(benchmark, report):
    torch.manual_seed(0)
    problem = Problem(sinusoids.network(seed=0), rank=16)
    report("speed-up, small model", 3, *speed_up(benchmark, problem, "float32", rounds=201))


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("problem", [(11, 32)], ids=["11M-r32"], indirect=True)
def test_subgd_step_bandwidth(benchmark, report, problem, storage):
    optimizer, _ = problem.checked_optimizer(storage)
    # The basis twice, the gradient once, and the parameters in and out.
    moved = 2 * optimizer.subspace.nbytes + 3 * 4 * problem.size
    memory = allocate((2**28,), torch.float32).fill_(1)
    halves = memory.chunk(2)
    readers = {"sum": memory.sum, "amax": memory.amax, "dot": lambda: torch.dot(*halves)}
    ours, rivals = race(benchmark, optimizer.step, readers, calls=2, rounds=11)
    name = min(rivals, key=lambda name: statistics.median(rivals[name]))
    rates, limits = [moved / t for t in ours], [memory.nbytes / t for t in rivals[name]]
    detail = (
        f"{statistics.median(rates) / 1e9:.1f} GB/s against {statistics.median(limits) / 1e9:.1f} "
        f"GB/s by torch.{name}"
    )
    report(f"share of read bandwidth, {storage} basis", 0.85, median_ratio(rates, limits), detail)
