"""Recurrent networks, batched over tasks by hand.

torch.compile unrolls a loop over time and does not enter nn.LSTM, so one time step is compiled.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from .fleets import Gradients, Params

compile_fully = torch.compile(fullgraph=True, dynamic=False)


def euler_gradients(method: str = "euler") -> Gradients:
    @compile_fully
    def step(x: Tensor, u: Tensor, W1: Tensor, b1: Tensor, W2: Tensor, b2: Tensor) -> Tensor:
        def f(at: Tensor) -> Tensor:
            return _affine(_affine(torch.cat([at, u], dim=2), W1, b1).tanh(), W2, b2)

        if method == "euler":
            return x + f(x)
        k4 = f(x + (k3 := f(x + (k2 := f(x + (k1 := f(x)) / 2)) / 2)))
        return x + (k1 + 2 * k2 + 2 * k3 + k4) / 6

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


def gru_gradients() -> Gradients:
    @compile_fully
    def step(x: Tensor, h: Tensor, W: Tensor, U: Tensor, b_W: Tensor, b_U: Tensor) -> Tensor:
        x_r, x_z, x_n = _affine(x, W, b_W).chunk(3, dim=2)
        h_r, h_z, h_n = _affine(h, U, b_U).chunk(3, dim=2)
        return torch.lerp((x_n + (x_r + h_r).sigmoid() * h_n).tanh(), h, (x_z + h_z).sigmoid())

    def forward(params: Params, inputs: Tensor) -> Tensor:
        W, U, b_W, b_U, *head = params.values()
        h = inputs.new_zeros((*inputs.shape[:2], U.shape[2])).requires_grad_()
        for x in inputs.permute(2, 0, 1, 3).contiguous():
            h = step(x, h, W, U, b_W, b_U)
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
