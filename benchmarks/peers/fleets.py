"""Training many tasks: one after another, or all at once. Each gives the differences [T, n].

The minibatches are drawn beforehand, and compiling is not timed.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector

from subgd_fast.tasks.sampling import Shuffler

from .steps import eager_step

Params = dict[str, Tensor]  # each with a row for each task
Gradients = Callable[[Params, Tensor, Tensor], Params]
Losses = Callable[[Params, Tensor, Tensor], Tensor]


@dataclass
class Training:
    """A training job for many tasks. It uses Adam, or SubGD if there is a basis."""

    model: nn.Module
    inputs: Tensor  # [tasks, samples, ...]
    targets: Tensor
    steps: int
    lr: float | Tensor  # in a subspace, `together` also takes a rate for each task
    batch_size: int | None = None
    basis: tuple[Tensor, Tensor] | None = None  # V and w

    @cached_property
    def minibatches(self) -> Tensor | None:
        """The sample indices [steps, tasks, batch size] that the library itself would draw, so that
        results compare."""
        if self.batch_size is None:
            return None
        count, length = self.inputs.shape[:2]
        each = [Shuffler(0, t, length, self.batch_size).take(self.steps) for t in range(count)]
        return torch.from_numpy(np.stack(each, axis=1)).to(self.inputs.device)


def loop(
    work: Training, tasks: int, watch: Callable[[int, nn.Module], bool] | None = None
) -> Tensor:
    """Trains the first `tasks` tasks, one after another. `watch` is called after each step, and
    says whether to go on."""
    base, deltas = parameters_to_vector(work.model.parameters()).detach(), []
    for task in range(tasks):
        model = copy.deepcopy(work.model)
        params, x, y = list(model.parameters()), work.inputs[task], work.targets[task]
        if work.basis is None:
            adam = torch.optim.Adam(params, work.lr, fused=True)
        else:
            subgd = eager_step(params, *work.basis, float(work.lr))
        for step in range(work.steps):
            rows = None if work.minibatches is None else work.minibatches[step, task]
            loss = mse_loss(model(x), y) if rows is None else mse_loss(model(x[rows]), y[rows])
            if work.basis is None:
                adam.zero_grad()
                loss.backward()
                adam.step()
            else:
                subgd(torch.autograd.grad(loss, params))
            if watch and not watch(task, model):
                break
        deltas.append(parameters_to_vector(params).detach() - base)
    return torch.stack(deltas)


def loss_of(model: nn.Module) -> Losses:
    return lambda params, x, y: mse_loss(functional_call(model, params, (x,)), y)


def vmapped_gradients(model: nn.Module) -> Gradients:
    return vmap(grad(loss_of(model)))


def together(
    work: Training, gradients: Gradients, watch: Callable[[Params], object] | None = None
) -> Tensor:
    """Trains all tasks as one batch. `watch` is called after each step."""
    named, count = dict(work.model.named_parameters()), len(work.inputs)
    base = parameters_to_vector(named.values()).detach()
    params = {name: p.detach().expand(count, *p.shape).clone() for name, p in named.items()}
    if work.basis is None:
        adam = torch.optim.Adam(params.values(), work.lr, fused=True)
    else:
        blocks = work.basis[0].split([p.numel() for p in named.values()])
        scale = -torch.as_tensor(work.lr).to(base)[..., None] * work.basis[1]

    for step in range(work.steps):
        grads = gradients(params, *_batch(work, step))
        if work.basis is None:
            for name, param in params.items():
                param.grad = grads[name].contiguous()
            adam.step()
        else:
            pairs = zip(grads.values(), blocks, strict=True)
            change = scale * sum(g.flatten(1) @ V for g, V in pairs)
            for param, V in zip(params.values(), blocks, strict=True):
                param.view(count, -1).addmm_(change, V.T)
        if watch:
            watch(params)
    return torch.cat([param.flatten(1) for param in params.values()], dim=1) - base


def _batch(work: Training, step: int) -> tuple[Tensor, Tensor]:
    if work.minibatches is None:
        return work.inputs, work.targets
    rows = torch.arange(len(work.inputs), device=work.inputs.device)[:, None]
    return work.inputs[rows, work.minibatches[step]], work.targets[rows, work.minibatches[step]]
