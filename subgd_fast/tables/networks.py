"""Small networks: for all rows pooled, and as learned priors under which `solve` fits a group."""

import threading
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, mse_loss, silu

import subgd_fast as sg

from .rows import Rows

_WIDTH, _BATCH = 32, 256
_PRIOR_STEPS, _PRIOR_RATE, _PRIOR_GROUPS = 1600, 6e-3, 3000
_POOLED_STAGES = (2000, 3e-3), (500, 5e-4)  # steps and rates
_ROWS_FOR_ALL_STEPS = 2000  # a smaller table gets fewer, down to an eighth
_TYPICAL_GROUPS, _TYPICAL_ROWS = 32, 32


def are_worth_learning(rows: Rows) -> bool:
    return bool((rows.counts > 1).sum() >= 4 and np.ptp(rows.y))


def weight_count(inputs: int) -> int:
    return sum((m + 1) * n for m, n in _layer_sizes(inputs))


def _layer_sizes(inputs: int) -> list[tuple[int, int]]:
    return list(pairwise((inputs, _WIDTH, _WIDTH, 1)))


class _Network(nn.Module):
    """It is made from flat weights, and so leaves torch's generator alone."""

    def __init__(self, weights: np.ndarray) -> None:
        super().__init__()
        layers = _layer_sizes((len(weights) - weight_count(0)) // _WIDTH)
        shapes = [shape for m, n in layers for shape in ((n, m), (n,))]
        parts = _tensor(weights).split([int(np.prod(shape)) for shape in shapes])
        self.parts = nn.ParameterList(p.view(s).clone() for p, s in zip(parts, shapes, strict=True))

    @classmethod
    def untrained(cls, inputs: int, seed: int) -> "_Network":
        bounds = np.concatenate([[m**-0.5] * (m + 1) * n for m, n in _layer_sizes(inputs)])
        return cls(np.random.default_rng(seed).uniform(-bounds, bounds))

    def forward(self, x: Tensor) -> Tensor:
        W1, b1, W2, b2, W3, b3 = self.parts
        return linear(silu(linear(silu(linear(x, W1, b1)), W2, b2)), W3, b3)


class _OneOf(nn.Module):
    """The last inputs of a row are one-hot, and choose its network."""

    def __init__(self, networks: list[_Network]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, x: Tensor) -> Tensor:
        count = len(self.networks)
        outputs = torch.cat([network(x[:, :-count]) for network in self.networks], dim=1)
        return (outputs * x[:, -count:]).sum(dim=1, keepdim=True)


def learn_pooled(rows: Rows, seed: int) -> np.ndarray:
    """The weights of one network for all groups."""
    model: nn.Module = _Network.untrained(rows.x.shape[1], seed)
    task, weights = (_tensor(rows.x), _tensor(rows.y[:, None])), [_tensor(rows.w)]
    options: dict[str, Any] = {"seed": seed, "progress": False}
    options["weights"] = None if (rows.w == 1).all() else weights
    for most, lr in _POOLED_STAGES:
        tuned = sg.finetune(model, [task], mse_loss, _steps_for(rows, most), lr, _BATCH, **options)
        model = tuned.model(0)
    return _flat(model)


@dataclass(frozen=True)
class Pooled:
    weights: list[np.ndarray]  # of each network

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The networks' mean."""
        with torch.no_grad():
            outputs = torch.cat([network(_tensor(x)) for network in self._networks], dim=1)
        return outputs.double().mean(dim=1).numpy()

    @cached_property
    def _networks(self) -> list[_Network]:
        return list(map(_Network, self.weights))


@dataclass(frozen=True)
class Prior:
    """The weights θ₀ + A z of a network that adds to its last input."""

    base: np.ndarray  # θ₀ [n]
    directions: np.ndarray  # Aᵀ [r, n]

    @classmethod
    def learn(cls, rows: Rows, in_order: bool, seed: int) -> "Prior":
        rows = rows.of_groups(np.flatnonzero(rows.counts > 1)[:_PRIOR_GROUPS])
        tasks, weights = _tasks(rows, _tensor(rows.x)[None])
        prior = sg.learn_prior(
            _Network.untrained(rows.x.shape[1], seed),
            tasks,
            "squared",
            weights=weights,
            order="time" if in_order else "random",
            steps=_steps_for(rows, _PRIOR_STEPS),
            lr=_PRIOR_RATE,
            compare=False,
            second_order=False,
            seed=seed,
            progress=False,
        )
        directions = (prior.space.basis() * prior.space.eigenvalues.sqrt()).T
        return cls(_flat(prior.model), directions.float().numpy())


@dataclass(frozen=True)
class Priors:
    """The mean of several priors' predictions. A group is one task for each of them.

    A small `update` is nearly all overhead, so they share one fleet. They can share the
    coordinates z too, since a task sees only its own network.
    """

    members: list[Prior]
    typical: Rows  # some groups, from which `solve` learns the usual noise

    @classmethod
    def for_groups_like(cls, rows: Rows, members: list[Prior]) -> "Priors":
        some, random = np.flatnonzero(rows.counts > 1)[:_TYPICAL_GROUPS], np.random.default_rng(0)
        places = [rows.starts[g] + random.permutation(rows.counts[g])[:_TYPICAL_ROWS] for g in some]
        return cls(members, rows.in_groups(places))

    def predict(self, supports: Rows, queries: Rows) -> np.ndarray:
        """Of each query row, from the support rows of its group."""
        mean, adapted = queries.x[:, -1].astype(float), supports.counts[queries.owners] > 0
        if not adapted.all():
            with torch.no_grad():
                outputs = self._model(self._for_each(queries.x[~adapted]).flatten(0, 1))
            mean[~adapted] += outputs.view(len(self.members), -1).mean(dim=0).numpy()
        if adapted.any():
            fleet, (tasks, weights) = self._fleet, _tasks(supports, self._for_each(supports.x))
            counts = queries.counts[supports.counts > 0].tolist() * len(self.members)
            inputs = self._for_each(queries.x[adapted]).flatten(0, 1).split(counts)
            # The fleet holds a group only for this call, so that no result depends on an earlier.
            fleet.update(tasks, weights=weights)
            try:
                by_task = fleet.predict(dict(zip(tasks, inputs, strict=True)))
            finally:
                fleet.remove(list(tasks))
            outputs = torch.cat(list(by_task.values()))
            mean[adapted] += outputs.view(len(self.members), -1).mean(dim=0).numpy()
        return mean

    def _for_each(self, x: np.ndarray) -> Tensor:
        """[members, N, inputs of `_OneOf`]."""
        count = len(self.members)
        choices = np.eye(count, dtype=np.float32)[:, None].repeat(len(x), axis=1)
        return _tensor(np.concatenate([x[None].repeat(count, axis=0), choices], axis=2))

    @cached_property
    def _model(self) -> nn.Module:
        return _OneOf([_Network(prior.base) for prior in self.members])

    @cached_property
    def _fleet(self) -> sg.SolvedModels:
        rank = max(len(prior.directions) for prior in self.members)
        padded = [
            np.pad(p.directions, ((0, rank - len(p.directions)), (0, 0))) for p in self.members
        ]
        space = sg.Subspace.from_deltas(_tensor(rank**0.5 * np.hstack(padded)), self._model)
        tasks, weights = _tasks(self.typical, self._for_each(self.typical.x))
        fleet = sg.solve(self._model, space, tasks, "squared", weights=weights, progress=False)
        fleet.remove(list(tasks))
        return fleet

    def __reduce__(self) -> tuple[Any, ...]:
        return Priors, (self.members, self.typical)


def _steps_for(rows: Rows, most: int) -> int:
    return min(most, max(most // 8, len(rows.y) * most // _ROWS_FOR_ALL_STEPS))


def _flat(model: nn.Module) -> np.ndarray:
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))


def _tasks(
    rows: Rows, inputs: Tensor
) -> tuple[dict[str, tuple[Tensor, Tensor]], dict[str, Tensor] | None]:
    """One for each version of the inputs [K, N, d] and each group that has rows, and their
    weights. No other thread uses their names."""
    counts = rows.counts[rows.counts > 0].tolist()
    names = [f"{n} of thread {threading.get_ident()}" for n in range(len(inputs) * len(counts))]
    xs = inputs.flatten(0, 1).split(counts * len(inputs))
    ys, ws = (
        _tensor(part).split(counts) * len(inputs)
        for part in (rows.y[:, None] - rows.x[:, -1:], rows.w)
    )
    tasks = dict(zip(names, zip(xs, ys, strict=True), strict=True))
    return tasks, None if (rows.w == 1).all() else dict(zip(names, ws, strict=True))
