"""Sinusoid regression (Finn et al., 2017): a task is f(x) = a · sin(x − b)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

X_RANGE = (-5.0, 5.0)


def _uniform(low: float, high: float, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return low + (high - low) * torch.rand(shape, generator=generator)


@dataclass(frozen=True)
class Sinusoid:
    amplitude: float
    phase: float

    @classmethod
    def draw(cls, generator: torch.Generator) -> "Sinusoid":
        amplitude = _uniform(0.1, 5.0, (), generator)
        return cls(float(amplitude), float(_uniform(0.0, math.pi, (), generator)))

    def __call__(self, x: Tensor) -> Tensor:
        return self.amplitude * torch.sin(x - self.phase)

    def sample(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        x = _uniform(*X_RANGE, (count, 1), generator)
        return x, self(x)


def network(seed: int) -> nn.Sequential:
    """Builds the paper's network: two hidden layers of 40 ReLUs, 1,761 parameters."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return nn.Sequential(
            nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1)
        )
