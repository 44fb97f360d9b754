"""What users would fit to a grouped table otherwise. All take standardized inputs and targets."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

_GPBOOST_TREES = (0.01, 8), (0.1, 8), (0.03, 31)  # rates and leaves
_GPBOOST_ROUNDS = 25, 100, 400


class Part(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    groups: np.ndarray  # numbers


Predictor = Callable[[Part, Part], np.ndarray]  # of queries, given supports


def mixed_model(known: Part) -> Predictor:
    """Random intercepts and slopes with a full covariance L Lᵀ, by maximum likelihood."""
    q = known.x.shape[1] + 1
    grams, count = _grams(known, np.unique(known.groups)), len(known.y)
    xx, yy = grams[:, :q, :q], grams[:, q, q]
    eye = torch.eye(q, dtype=torch.float64)
    L = (0.3 * eye).requires_grad_()  # in units of the noise

    def profiled() -> tuple[torch.Tensor, torch.Tensor]:
        """−2 log p(y) / N at the best β and noise, up to a constant; and that β."""
        M = eye + L.T @ xx @ L
        reduced = (grams - grams[:, :, :q] @ L @ torch.linalg.solve(M, L.T @ grams[:, :q])).sum(0)
        beta = torch.linalg.solve(reduced[:q, :q] + 1e-6 * eye, reduced[:q, q])
        squares = reduced[q, q] - beta @ reduced[:q, q]
        return (squares + 1e-12 * yy.sum()).log() + M.logdet().sum() / count, beta

    optimizer = torch.optim.LBFGS([L], max_iter=1000, line_search_fn="strong_wolfe")

    def cost() -> torch.Tensor:
        optimizer.zero_grad()
        (value := count * profiled()[0]).backward()
        return value.detach()

    optimizer.step(cost)
    root, beta = L.detach(), profiled()[1].detach()

    def predict(supports: Part, queries: Part) -> np.ndarray:
        groups, owners = np.unique(queries.groups, return_inverse=True)
        own = _grams(supports, groups)
        pull = root.T @ (own[:, :q, q:] - own[:, :q, :q] @ beta[:, None])
        b = root @ torch.linalg.solve(eye + root.T @ own[:, :q, :q] @ root, pull)
        return (_with_ones(queries.x) * (beta + b[..., 0]).numpy()[owners]).sum(axis=1)

    return predict


def _with_ones(x: np.ndarray) -> np.ndarray:
    return np.c_[np.ones(len(x)), x]


def _grams(part: Part, groups: np.ndarray) -> torch.Tensor:
    A = np.c_[_with_ones(part.x), part.y]
    return torch.from_numpy(np.stack([(a := A[part.groups == group]).T @ a for group in groups]))


def gpboost_predictions(known: Part, supports: Part, queries: Part) -> Iterator[np.ndarray]:
    """With a random intercept, fitted anew with the supports. One for each setting."""
    import gpboost

    x, y, groups = map(np.concatenate, zip(known, supports, strict=True))
    for rate, leaves in _GPBOOST_TREES:
        with contextlib.redirect_stdout(io.StringIO()):  # it greets on standard output
            booster = gpboost.train(
                {"learning_rate": rate, "num_leaves": leaves, "verbose": -1},
                gpboost.Dataset(x, y),
                gp_model=gpboost.GPModel(group_data=groups),
                num_boost_round=max(_GPBOOST_ROUNDS),
            )
            found = [
                booster.predict(queries.x, group_data_pred=queries.groups, num_iteration=rounds)
                for rounds in _GPBOOST_ROUNDS
            ]
        yield from (each["response_mean"] for each in found)


def pooled_with_offset(known: Part, seed: int) -> Predictor:
    """One network for all known rows, shifted by each group's mean residual."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        first, second = nn.Linear(known.x.shape[1], 32), nn.Linear(32, 32)
        model: nn.Module = nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), nn.Linear(32, 1))
    for steps, lr in ((2000, 3e-3), (500, 5e-4)):
        task = known.x, known.y[:, None]
        model = sg.finetune(model, [task], mse_loss, steps, lr, 256, seed=seed).model(0)

    def pooled(part: Part) -> np.ndarray:
        return model(torch.from_numpy(part.x).float()).detach()[:, 0].numpy()

    def predict(supports: Part, queries: Part) -> np.ndarray:
        sums = np.bincount(supports.groups, supports.y - pooled(supports))
        return pooled(queries) + (sums / np.bincount(supports.groups).clip(1))[queries.groups]

    return predict
