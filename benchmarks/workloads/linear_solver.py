"""Alternating least squares against Adam, with ten features and 100 samples to a task."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import subgd_fast as sg

from ..harness.race import OURS, Contender, Race, Setting
from ..harness.timing import seconds_per_call
from ..peers.adam import FEATURES, SAMPLES, Settings, adam, predictions

_NOISE = 0.5
_GAP = 1e-3  # "the same loss" is at most this share above the minimum

# Adam's best settings for each correlation of neighbouring inputs. They come from searches over the
# rate, the batch size, the betas, the heads' rate and the start, at d = T = 250. Whichever is
# quickest here is the peer.
_FULLY_TUNED = {
    0.0: [
        Settings(0.4, 20, (0.7, 0.99), start=0.1, anneal=True),
        Settings(0.8, 50, (0.7, 0.99), anneal=True),
        Settings(0.8, 50, (0.5, 0.9), anneal=True),
    ],
    0.9: [Settings(0.4, 25, (0.9, 0.999), head_rate=2.0, start=0.1, anneal=True)],
}
_RATE_ALONE = {0.0: Settings(0.4), 0.9: Settings(0.2)}


def linear_solver(setting: Setting, T: int, correlation: float) -> Race:
    """T tasks of T inputs. Each side is told in hindsight when to stop. The error is the share by
    which the loss lies above the minimum."""
    X, Y = _problem(T, correlation)

    def loss_of(weights: Tensor) -> float:
        return float((predictions(X, weights.detach()) - Y).double().square().mean())

    def loss_after(settings: Settings, epochs: int) -> float:
        return loss_of(adam(X, Y, settings, epochs)[0])

    least = loss_of(_solver(X, Y))
    enough = (1 + _GAP) * least
    rounds = _fewest(lambda count: loss_of(_solver(X, Y, steps=count)), enough, 8)
    tuned = []
    for settings in _FULLY_TUNED[correlation]:
        epochs = _fewest(partial(loss_after, settings), enough, 96 if correlation else 24)
        tuned.append(
            (epochs * seconds_per_call(partial(adam, X, Y, settings, 2)), epochs, settings)
        )
    _, epochs, best = min(tuned)
    plain = _RATE_ALONE[correlation]
    plain_epochs = adam(X, Y, plain, 500, enough)[1]

    def peer(settings: Settings, count: int) -> Contender:
        return Contender(partial(adam, X, Y, settings, count), _GAP + 1e-6, lambda r: loss_of(r[0]))

    contenders = {
        OURS: Contender(partial(_solver, X, Y, steps=rounds), _GAP, loss_of),
        "Adam, fully tuned": peer(best, epochs),
        "Adam, rate tuned": peer(plain, plain_epochs),
    }
    figures = {"our rounds": lambda: rounds, "epochs of fully tuned Adam": lambda: epochs}
    return Race(contenders, least, lambda a, b: a / b - 1, {"bandwidth": X.nbytes}, figures)


def _problem(size: int, correlation: float) -> tuple[Tensor, Tensor]:
    X = torch.randn(size, SAMPLES, size)
    if correlation:
        distances = (torch.arange(size)[:, None] - torch.arange(size)).abs()
        root = torch.linalg.cholesky(correlation ** distances.double())
        X = X @ root.masked_fill(root.abs() < 1e-12, 0).float().T  # subnormal numbers are slow
    B = torch.linalg.qr(torch.randn(size, FEATURES)).Q
    weights = torch.randn(size, FEATURES) / FEATURES**0.5 @ B.T
    return X, predictions(X, weights) + _NOISE * torch.randn(size, SAMPLES)


def _solver(X: Tensor, Y: Tensor, **options: Any) -> Tensor:
    """Each task's weights B wₜ."""
    body = nn.Linear(X.shape[2], FEATURES, bias=False)
    with warnings.catch_warnings():
        if options:
            warnings.filterwarnings("ignore", "The loss was still falling")
        found = sg.learn_representation(body, zip(X, Y, strict=True), bias=False, **options)
    return found.heads[:, 0] @ found.body.get_parameter("weight")


def _fewest(loss_after: Callable[[int], float], enough: float, most: int) -> int:
    """The smallest count that reaches this loss, by bisection. `most` if none does."""
    low, high = 0, most
    while high - low > max(1, high // 8):
        middle = (low + high) // 2
        low, high = (low, middle) if loss_after(middle) <= enough else (middle, high)
    return high
