"""Recurrent networks, batched over tasks by hand.

torch.compile unrolls a loop over time and does not enter nn.LSTM, so one time step is compiled.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from .fleets import Gradients, Params

compile_fully = torch.compile(fullgraph=True, dynamic=False)


def euler_gradients() -> Gradients:
    @compile_fully
    def step(x: Tensor, u: Tensor, W1: Tensor, b1: Tensor, W2: Tensor, b2: Tensor) -> Tensor:
        return x + _affine(_affine(torch.cat([x, u], dim=2), W1, b1).tanh(), W2, b2)

    def forward(params: Params, inputs: Tensor) -> Tensor:
        x, xs = inputs.new_zeros((*inputs.shape[:2], 2)).requires_grad_(), []
        for u in inputs.permute(2, 0, 1, 3).contiguous():
            xs.append(x := step(x, u, *params.values()))
        return torch.stack(xs, dim=2)[..., :1]

    return _gradients_through(forward)


def lstm_gradients() -> Gradients:
    @compile_fully
    def step(x: Tensor, h: Tensor, c: Tensor, W: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        i, f, g, o = _affine(torch.cat([x, h], dim=2), W, bias).chunk(4, dim=2)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def forward(params: Params, inputs: Tensor) -> Tensor:
        W, U, b_W, b_U, *head = params.values()
        joined = torch.cat([W, U], dim=2), b_W + b_U
        h, c = (inputs.new_zeros((*inputs.shape[:2], U.shape[2])).requires_grad_() for _ in "hc")
        for x in inputs.permute(2, 0, 1, 3).contiguous():
            h, c = step(x, h, c, *joined)
        return _affine(h, *head)

    return _gradients_through(forward)


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias[:, None], x, weight.mT)


def _gradients_through(forward: Callable[[Params, Tensor], Tensor]) -> Gradients:
    def gradients(params: Params, x: Tensor, y: Tensor) -> Params:
        params = {name: param.detach().requires_grad_() for name, param in params.items()}
        loss = len(x) * mse_loss(forward(params, x), y)
        return dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))

    return gradients
