"""Training many tasks in plain torch, written to be fast. Each returns the differences [T, n].

The minibatches are drawn beforehand, and compiling is not timed.
"""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector

import subgd_fast as sg
from subgd_fast.fleet.randomness import Shuffler


@dataclass
class Work:
    model: nn.Module
    inputs: torch.Tensor  # [tasks, samples, ...]
    targets: torch.Tensor
    steps: int
    lr: float
    batch_size: int | None
    space: sg.Subspace | None = None

    @cached_property
    def tasks(self):
        return list(zip(self.inputs, self.targets, strict=True))

    @cached_property
    def picks(self):
        """[steps, tasks, batch size]: the library's own minibatches, so that results compare."""
        if self.batch_size is None:
            return None
        count, length = self.inputs.shape[:2]
        each = [Shuffler(0, t, length, self.batch_size).take(self.steps) for t in range(count)]
        return torch.from_numpy(np.stack(each, axis=1)).to(self.inputs.device)

    def make_optimizer(self, model):
        if self.space is None:
            return torch.optim.Adam(model.parameters(), self.lr, fused=True)
        return sg.SubGD(model.named_parameters(), self.space, self.lr)

    def run(self, **options):
        if self.space is None:
            settings = self.steps, self.lr, self.batch_size
            return sg.finetune(self.model, self.tasks, mse_loss, *settings, **options).deltas
        return sg.adapt(
            self.model, self.space, self.tasks, mse_loss, self.lr, self.steps, **options
        ).deltas


def _batch(work, step):
    if work.picks is None:
        return work.inputs, work.targets
    rows = torch.arange(len(work.inputs), device=work.inputs.device)[:, None]
    return work.inputs[rows, work.picks[step]], work.targets[rows, work.picks[step]]


def loop(work, tasks):
    """On the first `tasks` tasks."""
    base, deltas = parameters_to_vector(work.model.parameters()).detach(), []
    for task in range(tasks):
        model = copy.deepcopy(work.model)
        optimizer = work.make_optimizer(model)
        for step in range(work.steps):
            picks = slice(None) if work.picks is None else work.picks[step, task]
            optimizer.zero_grad()
            mse_loss(model(work.inputs[task, picks]), work.targets[task, picks]).backward()
            optimizer.step()
        deltas.append(parameters_to_vector(model.parameters()).detach() - base)
    return torch.stack(deltas)


def vmapped_gradients(model):
    return vmap(grad(lambda params, x, y: mse_loss(functional_call(model, params, (x,)), y)))


def gradients_through(forward):
    """For a `forward(params, inputs)` that is batched over the tasks."""

    def gradients(params, x, y):
        params = {name: param.detach().requires_grad_() for name, param in params.items()}
        loss = len(x) * mse_loss(forward(params, x), y)
        return dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))

    return gradients


def together(work, gradients, steps=None):
    named, count = dict(work.model.named_parameters()), len(work.inputs)
    base = parameters_to_vector(named.values()).detach()
    params = {name: p.detach().expand(count, *p.shape).clone() for name, p in named.items()}
    if work.space is None:
        adam = torch.optim.Adam(params.values(), work.lr, fused=True)
    else:
        blocks = work.space.basis().split([p.numel() for p in named.values()])
        scale = -work.lr * work.space.weights.to(base)

    for step in range(steps or work.steps):
        grads = gradients(params, *_batch(work, step))
        if work.space is None:
            for name, param in params.items():
                param.grad = grads[name].contiguous()
            adam.step()
        else:
            change = scale * sum(
                g.flatten(1) @ V for g, V in zip(grads.values(), blocks, strict=True)
            )
            for param, V in zip(params.values(), blocks, strict=True):
                param.view(count, -1).addmm_(change, V.T)
    return torch.cat([param.flatten(1) for param in params.values()], dim=1) - base


# torch.compile unrolls a loop over time, and does not enter nn.LSTM. So one step is compiled.


def _affine(x, weight, bias):
    return torch.baddbmm(bias[:, None], x, weight.mT)


def euler_forward(compile_step):
    @compile_step
    def step(x, u, W1, b1, W2, b2):
        return x + _affine(_affine(torch.cat([x, u], dim=2), W1, b1).tanh(), W2, b2)

    def forward(params, inputs):
        x, xs = inputs.new_zeros((*inputs.shape[:2], 2)).requires_grad_(), []
        for u in inputs.permute(2, 0, 1, 3).contiguous():
            xs.append(x := step(x, u, *params.values()))
        return torch.stack(xs, dim=2)[..., :1]

    return forward


def lstm_forward(compile_step):
    @compile_step
    def step(x, h, c, W, bias):
        i, f, g, o = _affine(torch.cat([x, h], dim=2), W, bias).chunk(4, dim=2)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def forward(params, inputs):
        W, U, b_W, b_U, *head = params.values()
        joined = torch.cat([W, U], dim=2), b_W + b_U
        h, c = (inputs.new_zeros((*inputs.shape[:2], U.shape[2])).requires_grad_() for _ in "hc")
        for x in inputs.permute(2, 0, 1, 3).contiguous():
            h, c = step(x, h, c, *joined)
        return _affine(h, *head)

    return forward
