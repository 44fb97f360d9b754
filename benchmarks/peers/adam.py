"""Adam on a linear body with a head for each task."""

from typing import NamedTuple

import torch
from torch import Tensor

FEATURES, SAMPLES = 10, 100


class Settings(NamedTuple):
    lr: float  # in units of a weight's typical size
    batch_size: int = SAMPLES  # samples of each task
    betas: tuple[float, float] = (0.9, 0.999)
    head_rate: float = 1.0  # relative to lr
    start: float = 0.5  # the size of the first weights
    anneal: bool = False


def predictions(X: Tensor, weights: Tensor) -> Tensor:
    """Forming B wₜ first takes a tenth of the arithmetic of X B."""
    return (weights[:, None] @ X.mT)[:, 0]


def adam(X: Tensor, Y: Tensor, s: Settings, epochs: int, enough: float = 0.0) -> tuple[Tensor, int]:
    """Each task's weights, and the epochs taken. On full batches it stops at a loss of `enough`."""
    generator, (tasks, _, d) = torch.Generator().manual_seed(0), X.shape
    B = s.start / d**0.5 * torch.randn(FEATURES, d, generator=generator)
    W = s.start / FEATURES**0.5 * torch.randn(tasks, FEATURES, generator=generator)
    rates = s.lr / d**0.5, s.lr * s.head_rate / FEATURES**0.5
    groups = [{"params": [part.requires_grad_()]} for part in (B, W)]
    optimizer = torch.optim.Adam(groups, betas=s.betas, fused=True)
    steps = epochs * SAMPLES // s.batch_size
    for step in range(steps):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (1 - s.anneal * step / steps)
        first = step * s.batch_size % SAMPLES
        some = slice(first, first + s.batch_size)
        loss = (predictions(X[:, some], W @ B) - Y[:, some]).square().mean()
        if s.batch_size == SAMPLES and loss <= enough:
            return W @ B, step
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return W @ B, epochs
