"""Tasks y = wᵀφ*(x) + noise that share a true body φ*, as Du et al. (2020) assume."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..tasks import Task


@dataclass(frozen=True)
class Tasks:
    """Task t's inputs are standard normal, times `mixing[t]` if there is one."""

    B: Tensor  # [d, k]
    heads: Tensor  # [T, k]
    noise: float
    relu: bool = False
    mixing: Tensor | None = None  # [T, d, d]

    @classmethod
    def draw(
        cls, B: Tensor, count: int, noise: float, generator: torch.Generator, relu: bool = False
    ) -> "Tasks":
        """The heads have a mean squared norm of 1."""
        k = B.shape[1]
        return cls(B, torch.randn(count, k, generator=generator) / k**0.5, noise, relu)

    def weakened(self, kept: int, factor: float) -> "Tasks":
        """All but the first `kept` directions of the heads shrink by `factor`."""
        scales = torch.where(torch.arange(self.heads.shape[1]) < kept, 1.0, factor)
        return replace(self, heads=self.heads * scales / scales.square().mean().sqrt())

    def shifted(self, condition: float, generator: torch.Generator) -> "Tasks":
        """Each task gets a covariance of its own, with this condition number and the same trace."""
        d = len(self.B)
        variances = condition ** torch.linspace(0, 1, d)
        rotations = torch.linalg.qr(torch.randn(len(self.heads), d, d, generator=generator)).Q
        return replace(self, mixing=(variances / variances.mean()).sqrt()[:, None] * rotations)

    def sample(self, count: int, generator: torch.Generator, noisy: bool = True) -> list[Task]:
        X = torch.randn(len(self.heads), count, len(self.B), generator=generator)
        X = X if self.mixing is None else X @ self.mixing
        features = (X @ self.B).relu() if self.relu else X @ self.B
        Y = features @ self.heads[..., None]
        if noisy:
            Y += self.noise * torch.randn(Y.shape, generator=generator)
        return list(zip(X, Y, strict=True))

    def excess_risks(self, weights: Tensor) -> Tensor:
        """Returns the exact excess risks of linear models [T, d], each under its task's inputs."""
        errors = (weights - self.heads @ self.B.T)[..., None]
        return (errors if self.mixing is None else self.mixing @ errors).square().sum(dim=(1, 2))


def orthonormal(d: int, k: int, generator: torch.Generator) -> Tensor:
    return torch.linalg.qr(torch.randn(d, k, generator=generator)).Q


def two_layer_body(d: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(d, width, bias=False), nn.ReLU())
