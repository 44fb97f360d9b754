"""The linear tasks that three parts of the suite share."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import subgd_fast as sg

from ..study import Study
from . import common
from .families import Tasks, orthonormal


class Size(NamedTuple):
    d: int
    k: int
    targets: int
    repeats: int  # draws of the source data for each point of the source rate
    source_sizes: tuple[int, ...]  # values of T at the first n_S, and of n_S at the first T
    many_shots: int  # so that the source term dominates


FULL = Size(50, 5, 200, 8, (100, 200, 400, 800, 1600), 20_000)
QUICK = Size(24, 3, 60, 3, (50, 100, 200, 400), 4000)
NOISE = 1.0


class Setting:
    def __init__(self, study: Study) -> None:
        self.study, self.size = study, QUICK if study.quick else FULL
        self.d, self.k = self.size.d, self.size.k
        self.B = orthonormal(self.d, self.k, study.generator("linear body"))
        self.targets = self.tasks("targets", self.size.targets)
        self.plenty = self.size.source_sizes[-2]  # as T or n_S
        self.few_shots = 8 * self.k

    def tasks(self, purpose: str, count: int) -> Tasks:
        return Tasks.draw(self.B, count, NOISE, self.study.generator(f"linear {purpose}"))

    def body(self) -> nn.Module:
        with self.study.seeded("untrained body"):
            return nn.Linear(self.d, self.k, bias=False)

    def learn(self, name: str, sources: Tasks, samples: int) -> sg.Representation:
        data = partial(sources.sample, samples, self.study.generator(name))
        return common.learned(self.study, f"linear, {name}", self.body(), data, bias=False)

    def heads(self, learned: sg.Representation | None, targets: Tasks, shots: int) -> sg.HeadModels:
        """Fits a head for each target task. With `learned=None`, it is fitted on the raw inputs."""
        supports = targets.sample(shots, self.study.generator(f"linear supports {shots}"))
        return sg.fit_heads(learned or nn.Identity(), supports, bias=False)

    def risks(self, learned: sg.Representation | None, targets: Tasks, shots: int) -> Tensor:
        return targets.excess_risks(self.weights(self.heads(learned, targets, shots)))

    def weights(self, fleet: sg.TaskModels) -> Tensor:
        """[T, d]: each linear model's outputs on the unit vectors."""
        return torch.stack(fleet.predict([torch.eye(self.d)] * len(fleet)))[..., 0]
