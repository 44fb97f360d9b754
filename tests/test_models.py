"""EulerStateSpace as an ordinary module."""

import pytest
import torch
from torch import nn

import subgd_fast as sg

from .helpers import assert_near


@pytest.mark.parametrize("given", [False, True])
def test_it_integrates_a_linear_system(given):
    model = sg.EulerStateSpace(1, 2, hidden=[], outputs=1, dt=0.1, initial_state=given)
    A, B = torch.tensor([[0.0, 1], [-2, -0.5]]), torch.tensor([[0.0], [1]])
    model.dynamics[0].weight.data, model.dynamics[0].bias.data = (
        torch.cat([A, B], 1),
        torch.zeros(2),
    )
    u, x0 = torch.randn(3, 20, 1), torch.randn(3, 2) * given
    step = torch.eye(2) + 0.1 * A
    powers = [torch.linalg.matrix_power(step, k) for k in range(21)]
    last = x0 @ powers[20].T + sum(0.1 * u[:, t] @ (powers[19 - t] @ B).T for t in range(20))
    outputs = model(model.pack(u, x0) if given else u).detach()
    assert outputs.shape == (3, 20, 1)
    assert_near(outputs[:, -1], last[:, :1])


def test_a_tensor_is_no_step_size():
    model = sg.EulerStateSpace(1, 2)
    model.dt = nn.Parameter(torch.tensor(0.1))
    with pytest.raises(sg.InputError, match="dt must be a number"):
        sg.finetune(model, [(torch.ones(1, 3, 1), torch.ones(1, 3, 2))], nn.MSELoss())


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("above states", lambda: sg.EulerStateSpace(1, 2, outputs=3)),
        ("hidden must be", lambda: sg.EulerStateSpace(1, 2, [4, 0])),
        ("not nn.ReLU", lambda: sg.EulerStateSpace(1, 2, activation=nn.ReLU())),
        ("One sequence is", lambda: sg.EulerStateSpace(1, 2)(torch.ones(9, 1))),
        ("pack", lambda: sg.EulerStateSpace(1, 2, initial_state=True)(torch.ones(1, 9, 1))),
        ("Cannot pack", lambda: sg.EulerStateSpace.pack(torch.ones(2, 9, 1), torch.ones(2))),
    ],
)
def test_bad_input(message, call):
    with pytest.raises(sg.InputError, match=message):
        call()
