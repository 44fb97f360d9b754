"""The quantities of the paper's bounds 7 and 15, measured on runs of SubGD."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector

import subgd_fast as sg

from .study import Tensors
from .tasks import Episode

_DELTA = 0.05


def measure(
    model: nn.Module, space: sg.Subspace, episodes: Sequence[Episode], lr: float, steps: int
) -> Tensors:
    """For each run that moves and stays finite: how near it comes to bound 15 and to the tight
    step of its proof, its generalization gap, and the root in bound 7.

    The squared loss is Lipschitz only on a bounded set, so l is the largest slope that the run
    meets: in θ for bound 15, and in the outputs for bound 7.
    """
    start, runs = parameters_to_vector(model.parameters()).detach(), []
    for (x, y), query in episodes:
        own = copy.deepcopy(model)
        optimizer = sg.SubGD(own.named_parameters(), space, lr)
        slopes, widest = [], 1.0
        for _ in range(steps):
            optimizer.zero_grad()
            residuals = own(x) - y
            residuals.square().mean().backward()
            slope = float(
                parameters_to_vector(p.grad for p in own.parameters() if p.grad is not None).norm()
            )
            if not slope < 1e9:
                break
            slopes.append(slope)
            widest = max(widest, 2 * float(residuals.detach().abs().max()))
            optimizer.step()
        if len(slopes) < steps or not any(slopes):
            continue
        with torch.no_grad():
            moved = parameters_to_vector(own.parameters()) - start
            gap = float(mse_loss(own(query[0]), query[1]) - mse_loss(own(x), y))
        distance, w = float(moved.abs().sum()), space.weights
        bound = math.sqrt(space.size) * steps * lr * max(slopes) * float(w.sum())
        proof = lr * float(w.max()) * sum(slopes)
        capacity = space.rank * (distance + math.log(widest)) + math.log(1 / _DELTA)
        runs.append(
            (distance / bound, float(moved.norm()) / proof, gap, math.sqrt(capacity / len(x)))
        )
    names = "share of bound", "share of proof", "gap", "complexity"
    return dict(zip(names, torch.tensor(runs).view(-1, 4).T, strict=True))
