"""The quantities of the paper's bounds 7 and 15, measured on runs of SubGD."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector

import subgd_fast as sg

from .comparison import Episode
from .study import Tensors

_DELTA = 0.05


def measure(
    model: nn.Module, space: sg.Subspace, episodes: Sequence[Episode], lr: float, steps: int
) -> Tensors:
    """For each run that stays finite: ‖θ − θ₀‖₁, bound 15 on it, the gap and bound 7's root.

    The squared loss is Lipschitz only on a bounded set, so l is the largest slope that the run
    meets: in θ for bound 15, and in the outputs for bound 7.
    """
    start, runs = parameters_to_vector(model.parameters()).detach(), []
    for (x, y), query in episodes:
        own = copy.deepcopy(model)
        optimizer = sg.SubGD(own.named_parameters(), space, lr)
        steepest, widest = 0.0, 1.0
        for _ in range(steps):
            optimizer.zero_grad()
            residuals = own(x) - y
            residuals.square().mean().backward()
            slope = float(
                parameters_to_vector(p.grad for p in own.parameters() if p.grad is not None).norm()
            )
            if not slope < 1e9:
                break
            steepest, widest = (
                max(steepest, slope),
                max(widest, 2 * float(residuals.detach().abs().max())),
            )
            optimizer.step()
        else:
            with torch.no_grad():
                distance = float((parameters_to_vector(own.parameters()) - start).abs().sum())
                gap = float(mse_loss(own(query[0]), query[1]) - mse_loss(own(x), y))
            bound = math.sqrt(space.size) * steps * lr * steepest * float(space.weights.sum())
            capacity = space.rank * (distance + math.log(widest)) + math.log(1 / _DELTA)
            runs.append((distance, bound, gap, math.sqrt(capacity / len(x))))
    columns = torch.tensor(runs).view(-1, 4).T
    return dict(zip(("distance", "bound", "gap", "complexity"), columns, strict=True))
