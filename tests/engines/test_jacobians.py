"""Every way to a Jacobian in the subspace, against float64 autograd."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

import subgd_fast as sg
from subgd_fast.backends.selection import select
from subgd_fast.engines.budget import Budget
from subgd_fast.engines.choice import evaluation_engine
from subgd_fast.engines.flat_model import FlatModel
from subgd_fast.posterior.subspace_model import SubspaceModel
from subgd_fast.tasks.reading import read_inputs

from ..families import MODULES, Runoff, stack
from ..helpers import assert_near, mlp


class Cube(torch.autograd.Function):
    """Its backward pass cannot be differentiated, and does not say so."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad.detach()


class Residual(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(3, 3), nn.Linear(3, 2), function

    def forward(self, x):
        return self.last(x + self.function(self.first(x)))


class Gru(nn.Module):
    def __init__(self, kind=nn.GRU):
        super().__init__()
        self.gru = kind(3, 2, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


def frozen_and_tied():
    model = mlp()
    model[4].weight = model[2].weight
    model[0].requires_grad_(False)
    return model


def frozen_lstm():
    model = Runoff(every_step=True, outputs=2, bias=False)
    model.lstm.weight_hh_l0.requires_grad_(False)
    return nn.Sequential(nn.Linear(3, 3), nn.ReLU(), model)


def euler_within():
    euler = sg.EulerStateSpace(2, 2, (6, 5), dt=0.3, initial_state=True)
    euler.dynamics[-1].weight.data.mul_(50)
    return nn.Sequential(nn.Linear(3, 4), euler, nn.Linear(2, 3))


CASES = {
    **{name: (make, "native") for name, make in MODULES.items()},
    "wide outputs": (lambda: stack(7), "native"),
    "frozen and tied": (frozen_and_tied, "native"),
    "frozen lstm": (frozen_lstm, "native"),
    "euler within": (euler_within, "native"),
    "residual": (lambda: Residual(torch.sin), "vmap"),
    "native residual": (lambda: Residual(torch.tanh), "native"),
    "gru": (Gru, "native"),
    "rnn": (lambda: Gru(nn.RNN), "loop"),
    "no forward mode": (lambda: Residual(Cube.apply), "loop"),
}


@pytest.mark.parametrize("name", CASES)
def test_against_autograd(name):
    make, engine = CASES[name]
    module, inputs, z = make().eval(), torch.randn(3, 9, 4, 3), 0.3 * torch.randn(3, 8)
    flat, space = FlatModel(module), sg.Subspace.random(module, 8)
    tasks = read_inputs(list(inputs), range(3), torch.float32)
    chosen = evaluation_engine("auto", module, flat, select("cpu", flat.device), tasks, 3)
    assert chosen.name == engine
    model = SubspaceModel(Budget(chosen, "100KB"), space.basis() * torch.linspace(1, 0.1, 8))
    batch = tasks.batch(range(3), flat.device)[0]
    wide = copy.deepcopy(module).double()

    def outputs(z, x):
        theta = flat.base.double() + model.directions.double() @ z
        return functional_call(wide, flat.layout.unflatten(theta), (x.double(),)).flatten()

    jacobian = torch.autograd.functional.jacobian
    true = torch.stack(
        [
            jacobian(lambda z, x=x: outputs(z, x), row.double())
            for row, x in zip(z, inputs, strict=True)
        ]
    )
    count = true.shape[1]
    for rows in (2, count):  # backward, then forward
        picks = torch.rand(3, count).argsort(dim=1)[:, :rows]
        expected = true[torch.arange(3)[:, None], picks]
        assert_near(model.jacobians(z, batch, picks, count), expected, 2e-5)
