"""Adam on a linear body with a head per task, as fast as we can make it in torch."""

from typing import NamedTuple

import torch
from torch import nn

import subgd_fast as sg

FEATURES, SAMPLES, NOISE = 10, 100, 0.5
GAP = 1e-3  # "the same loss" is at most this share above the minimum


class Settings(NamedTuple):
    lr: float  # in units of a weight's typical size
    batch_size: int = SAMPLES  # samples of each task
    betas: tuple[float, float] = (0.9, 0.999)
    head_rate: float = 1.0  # relative to lr
    start: float = 0.5  # the size of the first weights
    anneal: bool = False


def problem(size, correlation, seed):
    """d = T = size. Neighbouring inputs have this correlation."""
    torch.manual_seed(seed)
    X = torch.randn(size, SAMPLES, size)
    if correlation:
        distances = (torch.arange(size)[:, None] - torch.arange(size)).abs()
        root = torch.linalg.cholesky(correlation ** distances.double())
        X = X @ root.masked_fill(root.abs() < 1e-12, 0).float().T  # subnormal numbers are slow
    B = torch.linalg.qr(torch.randn(size, FEATURES)).Q
    weights = torch.randn(size, FEATURES) / FEATURES**0.5 @ B.T
    return X, predictions(X, weights) + NOISE * torch.randn(size, SAMPLES)


def predictions(X, weights):
    """Forming B wₜ first takes a tenth of the arithmetic of X B."""
    return (weights[:, None] @ X.mT)[:, 0]


def loss_of(X, Y, weights):
    return float((predictions(X, weights.detach()) - Y).double().square().mean())


def solver(X, Y, **options):
    """Each task's weights B wₜ, from the library."""
    body = nn.Linear(X.shape[2] if torch.is_tensor(X) else X[0].shape[1], FEATURES, bias=False)
    found = sg.learn_representation(body, zip(X, Y, strict=True), bias=False, **options)
    return found.heads[:, 0] @ found.body.weight


def adam(X, Y, s, epochs, enough=0.0):
    """Each task's weights, and the epochs taken. On full batches it stops at a loss of `enough`."""
    generator, (tasks, _, d) = torch.Generator().manual_seed(0), X.shape
    B = s.start / d**0.5 * torch.randn(FEATURES, d, generator=generator)
    W = s.start / FEATURES**0.5 * torch.randn(tasks, FEATURES, generator=generator)
    rates = s.lr / d**0.5, s.lr * s.head_rate / FEATURES**0.5
    groups = [{"params": [part.requires_grad_()]} for part in (B, W)]
    optimizer, steps = (
        torch.optim.Adam(groups, betas=s.betas, fused=True),
        epochs * SAMPLES // s.batch_size,
    )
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
