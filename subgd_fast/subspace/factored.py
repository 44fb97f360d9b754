"""One tensor's rows of V = Dᵀ M, kept as the terms of D and the mixing matrix M."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..backends.interface import Backend, Slot, Tensors
from .terms import Change, Terms


@dataclass(frozen=True, eq=False)
class FactoredBasis:
    terms: Terms
    mixing: Tensor  # float64 [T, r]
    squared_lengths: Tensor  # float64 [r]: of this tensor's part of each direction

    @property
    def size(self) -> int:
        return self.terms.size

    @property
    def rank(self) -> int:
        return self.mixing.shape[1]

    @property
    def nbytes(self) -> int:
        """The size of the terms. `mixing` is not counted, since the tensors may share it."""
        return sum(part.nbytes for part in self.terms.tensors.values())

    def project(self, g: Tensor) -> Tensor:
        return (self.terms.products(g).double() @ self.mixing[self.terms.owners]).to(g.dtype)

    def change(self, c: Tensor) -> Change:
        """V c for each row, still in factors. Autograd can follow it."""
        return self.terms.change((c.double() @ self.mixing.T)[:, self.terms.owners].to(c.dtype))

    def expand(self, c: Tensor) -> Tensor:
        return self.change(c).dense()

    def write_dense(self, out: Tensor) -> None:
        """A direction at a time, in float64, since a weak one is a difference of strong terms."""
        for column, amounts in zip(out.T, self.mixing[self.terms.owners].T, strict=True):
            column.copy_(self.terms.change(amounts[None]).dense()[0])

    def of_mean(self) -> "FactoredBasis":
        """With the mean difference as its one direction. `squared_lengths` is then not known."""
        mixing = torch.full_like(self.mixing[:, :1], 1 / len(self.mixing))
        return FactoredBasis(self.terms, mixing, torch.full_like(mixing[0], torch.nan))

    def mean(self) -> Tensor:
        return self.of_mean().expand(self.terms.values.new_ones((1, 1)))[0].cpu()

    def mean_coefficients(self, eigenvalues: Tensor) -> Tensor:
        """Vᵀ times the mean difference is Mᵀ D Dᵀ 1 / T, and Mᵀ D Dᵀ = T diag(λ) Mᵀ."""
        return (eigenvalues.to(self.mixing) * self.mixing.sum(dim=0)).float()

    def contents(self) -> Iterator[Tensor]:
        return iter([*self.terms.tensors.values(), self.mixing])

    def truncate(self, rank: int) -> "FactoredBasis":
        return FactoredBasis(self.terms, self.mixing[:, :rank], self.squared_lengths[:rank])

    def cast(self, dtype: torch.dtype) -> "FactoredBasis":
        return replace(self, terms=self.terms.cast(dtype))

    def to(self, device: torch.device) -> "FactoredBasis":
        return replace(self, terms=self.terms.to(device), mixing=self.mixing.to(device))

    def part(self, entries: range) -> "FactoredBasis":
        return replace(self, terms=self.terms.part(entries))

    def plan(self, backend: Backend, weights: Tensor, slots: Sequence[Slot]) -> "FactoredPlan":
        (slot,) = slots
        return FactoredPlan(backend, self, slot)


class FactoredPlan:
    """The ops on one tensor. `BlockPlan` has checked the operands, and turned autocast off."""

    def __init__(self, backend: Backend, basis: FactoredBasis, slot: Slot) -> None:
        self._backend, self._basis, self._terms, self._slot = backend, basis, basis.terms, slot
        if self._terms.are_rank_one:  # one product then leads from the kernel's result to Vᵀg
            self._scaled = (basis.mixing[basis.terms.owners] * basis.terms.values[:, None]).float()

    def project(self, tensors: Tensors) -> Tensor:
        (G,), left, right = tensors, self._terms.left, self._terms.right
        assert G is not None
        if left is None or right is None or not self._terms.are_rank_one:
            return self._basis.project(G.reshape(1, -1).float())[0]
        return self._backend.factored_project(left, right, G.reshape(len(G), -1)) @ self._scaled

    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        (param,), (residual,), step = params, residuals, steps[self._slot.group]
        assert param is not None
        left, right = self._terms.left, self._terms.right
        if left is None or right is None:  # the difference is one term of the flat tensor
            right = self._basis.expand(step[None])
            left, amounts = right.new_ones((1, 1)), right.new_ones(1)
        elif self._terms.are_rank_one:
            amounts = self._scaled @ step
        else:
            left, right = self._basis.change(step[None]).factors(0)
            amounts = left.new_ones(len(left))
        W = param.detach().reshape(left.shape[1], right.shape[1])
        self._backend.factored_back_project(left, right, amounts, W, residual)
        if W.data_ptr() != param.data_ptr():  # as under channels_last, which no matrix can view
            param.copy_(W.view(param.shape))
        increment_version(param)
