"""Reptile (Nichol, Achiam and Schulman, 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from ..engines.blanks import sound_gradients
from ..engines.losses import LossFn
from ..tasks.batch import Batch
from ..tasks.form import Tasks
from .training import MetaLearned, MetaTraining, Settings


@torch.inference_mode(False)
def reptile(
    model: nn.Module, tasks: Tasks, loss_fn: LossFn | None, *, anneal: bool = True, **options: Any
) -> MetaLearned:
    """Moves the start toward where gradient descent takes the tasks: θ ← θ + lr · mean(θₜ − θ).

    The options are those of `maml`, with lr=1 and inner_steps=10 by default, and no queries. With
    `anneal`, lr falls linearly to 0. The recorded loss is the support's, before the last step.
    """
    s = Settings.of({"lr": 1.0, "inner_steps": 10, "queries": 0, **options})
    training = MetaTraining(model, tasks, loss_fn, s)

    def iterate(index: int, support: Batch, _: Batch) -> Tensor:
        theta = training.theta.repeat(s.tasks_per_batch, 1)
        for inner in range(s.inner_steps):
            g, losses = sound_gradients(training.engine, theta, support, inner)
            theta.add_(g, alpha=-s.inner_lr)
        if (change := training.clipped([theta.mean(dim=0) - training.theta])) is None:
            return torch.tensor(torch.nan, device="cpu")
        training.theta.add_(change[0], alpha=s.lr * (1 - anneal * index / s.iterations))
        return losses.mean()

    return training.result(training.run("Reptile", iterate))
