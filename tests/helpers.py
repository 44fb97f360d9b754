"""Small models, subspaces and comparisons that many tests use."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.backends import cpu
from subgd_fast.backends.selection import checked_device, select, why_unavailable

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"

not_the_base = pytest.mark.filterwarnings("ignore:The model's weights are not those")

INSTRUCTION_SETS = [isa for isa, runs in cpu.instruction_sets().items() if runs]
# Without a GPU, Triton runs in its interpreter, and the CUDA module only if built for the host.
GPU = checked_device("cuda" if torch.cuda.is_available() else "cpu")
GPU_BACKENDS = [n for n in ("triton", "cuda") if not why_unavailable(n, GPU, torch.float32)]
EMULATED = GPU_BACKENDS if GPU.type == "cpu" else []
VARIANTS = ["reference", *INSTRUCTION_SETS, *GPU_BACKENDS]


def device_for(variant):
    return GPU if variant in GPU_BACKENDS else torch.device("cpu")


def backend_for(variant):
    with mock.patch.dict(os.environ, SUBGD_ISA=variant):
        return select("cpu" if variant in INSTRUCTION_SETS else variant, device_for(variant))


def mlp(width=8, inputs=3, seed=0):
    """Its two middle layers have equal shapes."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        middle = [nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
        return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), *middle, nn.Linear(width, 1))


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def flat(model):
    return torch.cat([param.detach().double().reshape(-1) for param in trainable(model)])


def flat_grad(model):
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in trainable(model))
    return torch.cat([grad.double().reshape(-1) for grad in grads])


def random_space(model, rank=4, tasks=7, **options):
    deltas = torch.randn(tasks, len(flat(model))) * 0.7 ** torch.arange(tasks)[:, None]
    return sg.Subspace.from_deltas(deltas, model, rank, **options)


def base_of(size):
    return nn.ParameterList([torch.zeros(size)])


def with_singular_values(sigma, size):
    U, V = (
        torch.linalg.qr(torch.randn(rows, len(sigma)).double()).Q for rows in (len(sigma), size)
    )
    return (U * sigma) @ V.T


def precondition(space, vector):
    V = space.basis().double()
    return V @ (space.weights.double() * (V.T @ vector))


def regression_tasks(lengths, inputs=3):
    xs = [torch.randn(length, inputs) for length in lengths]
    return [(x, (x @ torch.randn(inputs, 1)).sin()) for x in xs]


def backward(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    dtype = next(model.parameters()).dtype
    x, y = (torch.randn(6, width, generator=generator).to(dtype) for width in (3, 1))
    model.zero_grad()
    loss = mse_loss(model(x), y)
    loss.backward()
    return loss


def train(model, optimizer, seeds):
    for seed in seeds:
        backward(model, seed)
        optimizer.step()
    return flat(model)


def assert_near(actual, expected, share=1e-5):
    """Within `share` of the largest expected entry."""
    expected = expected.double()
    tolerance = share * float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def _preconditioned_adamw(params, space, **options):
    return sg.Preconditioned(torch.optim.AdamW(params, lr=0.05), space, **options)


OPTIMIZERS = {
    "SubGD": lambda params, space, **options: sg.SubGD(params, space, 0.3, 0.9, 0.1, **options),
    "SubAdam": lambda params, space, **options: sg.SubAdam(params, space, 0.05, **options),
    "Preconditioned": _preconditioned_adamw,
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def least_memory(call):
    """The budget that call(memory) names when it refuses a tiny one."""
    with pytest.raises(sg.InputError, match="too small") as caught:
        call("100B")
    return re.search(r"at least ([\d.]+\w+)", str(caught.value))[1]
