"""The weights θ₀ + A z of a family of tasks."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..engines.flat_model import FlatModel
from ..subspace.subspace import Subspace

_ROUNDING = 1e-10  # of the largest variance


class Family(NamedTuple):
    base: Tensor  # θ₀ [n]
    directions: Tensor  # Aᵀ [r, n]

    @classmethod
    def at(cls, base: Tensor) -> "Family":
        """In which every task is θ₀."""
        return cls(base, torch.zeros_like(base[None]))

    @classmethod
    def of_deltas(cls, base: Tensor, deltas: Tensor, rank: int) -> "Family":
        """The uncentered SVD of fine-tuned differences, as a prior."""
        return cls(base, deltas / len(deltas) ** 0.5).strongest(rank)

    @property
    def rank(self) -> int:
        return len(self.directions)

    def is_finite(self) -> bool:
        return bool((self.base.sum() + self.directions.sum()).isfinite())

    def subspace(self, model: nn.Module) -> Subspace:
        """For a model at θ₀. It comes of differences with the covariance A Aᵀ and a mean of 0."""
        return Subspace.from_deltas(
            self.rank**0.5 * torch.cat([self.directions, -self.directions]), model
        )

    def strongest(self, rank: int, gram: Tensor | None = None) -> "Family":
        """Rotated, which leaves the prior as it is, and cut. `gram` [r, r] says how far z moves
        the outputs; by default it is the weights that count."""
        wide = self.directions.double()
        gram = wide @ wide.T if gram is None else gram.double()
        values, vectors = torch.linalg.eigh(gram.nan_to_num(0, 0, 0))
        count = max(1, min(rank, int((values > _ROUNDING * values[-1]).sum())))
        return Family(self.base, (vectors.flip(1)[:, :count].T @ wide).to(self.base))

    def fitted_to(self, z: Tensor, variances: Tensor | None = None) -> "Family":
        """The same family, in which these tasks' z [T, r] have mean 0 and covariance I."""
        mean = z.mean(dim=0)
        centered = (z - mean).double()
        covariance = centered.T @ centered / max(len(z) - 1, 1)
        if variances is not None:
            covariance += variances.mean(dim=0).diag()
        values, vectors = torch.linalg.eigh(covariance.nan_to_num(0, 0, 0))
        root = (vectors * values.clamp_min(0).sqrt()).T.to(self.base)
        return Family(self.base + mean.to(self.base) @ self.directions, root @ self.directions)


def last_layer(model: FlatModel) -> Tensor:
    """[n]: whether each weight belongs to the last module that has any."""
    owners = [name.rpartition(".")[0] for name in model.layout.names]
    flags = torch.tensor([owner == owners[-1] for owner in owners], device="cpu")
    sizes = torch.tensor(model.layout.sizes, device="cpu")
    return flags.repeat_interleave(sizes).to(model.device)
