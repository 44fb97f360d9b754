"""What every back end offers. reference/ops.py gives the equations under the same names."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..reference.networks import Network
from ..reference.ops import Rate
from ..reference.spectra import Spectra
from .basis import Tiles
from .networks import NetworkPlan

# One entry per slot. None is read as zeros, and is not written.
Tensors = list[Tensor | None]

# One parameter group's settings and state, in the order of the reference's arguments. They are
# plain tuples because building a named one costs a twentieth of a small model's step.
# lr, momentum, weight_decay, nesterov, coefficients, velocity
SubGDGroup = tuple[Rate, float, float, bool, Tensor, Tensor]
# lr, beta1, beta2, eps, weight_decay, coefficients, mean, square, count
SubAdamGroup = tuple[Rate, float, float, float, float, Tensor, Tensor, Tensor, Tensor]

# Parameters of these types come with a flat float32 residual: the part of θ₀ + Vc that rounding
# has held back. It joins the next step, so that small steps add up instead of vanishing.
HALF_TYPES = (torch.bfloat16, torch.float16)


def operands(params: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
    """Returns the gradients and the parameters of a step, with None for frozen parameters."""
    targets = [param if param.requires_grad else None for param in params]
    return [None if param is None else param.grad for param in targets], targets


class Slot(NamedTuple):
    """A parameter tensor. The slots of a model take consecutive rows of the basis, in order."""

    name: str
    shape: tuple[int, ...]
    group: int = 0


class Differences(NamedTuple):
    """A block D [T, m] = values − base, so that a kernel can subtract as it reads."""

    values: Tensor
    base: Tensor | None = None  # float32 [m]

    def columns(self, start: int, stop: int) -> "Differences":
        base = None if self.base is None else self.base[start:stop]
        return Differences(self.values[:, start:stop], base)

    def dense(self) -> Tensor:
        """Returns D as one tensor, in float32 or wider."""
        values = self.values.to(torch.promote_types(self.values.dtype, torch.float32))
        return values if self.base is None else values - self.base


class StepPlan(Protocol):
    """The ops on one model. Each raises InputError, if at all, before it changes anything."""

    def project(self, tensors: Tensors) -> Tensor: ...

    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        """Adds V · steps[group] to each parameter."""

    def subgd_step(
        self, params: list[Tensor], residuals: Tensors, groups: list[SubGDGroup]
    ) -> bool:
        """Works on `operands(params)`.

        Changes nothing if Vᵀg is not finite, and on the CPU then returns False.
        """

    def subadam_step(
        self, params: list[Tensor], residuals: Tensors, groups: list[SubAdamGroup]
    ) -> bool: ...


class Plan(StepPlan, Protocol):
    def fleet_subgd_step(
        self, rates: Tensor, grads: Tensor, theta: Tensor, coefficients: Tensor
    ) -> None:
        """Leaves a task with rate 0 alone, whatever its gradient."""


@runtime_checkable
class LeastSquaresOps(Protocol):
    """Optional ops on small least-squares systems; `least_squares_ops` supplies a fallback.

    All results are float64, and so are all operands but J, X and B.
    """

    def fleet_spectra(self, J: Tensor) -> Spectra: ...

    def fleet_ridge(
        self, spectra: Spectra, y: Tensor, center: Tensor, ridges: Tensor
    ) -> tuple[Tensor, Tensor]: ...

    def fleet_evidence(
        self, spectra: Spectra, y: Tensor, center: Tensor, variances: Tensor
    ) -> Tensor: ...

    def thin_product(self, X: Tensor, B: Tensor) -> Tensor:
        """Returns X B, summed in the precision of X and B."""


class Backend(Protocol):
    name: str

    def plan(self, basis: Tiles, weights: Tensor, slots: Sequence[Slot]) -> Plan: ...

    def network(self, network: Network) -> NetworkPlan:
        """Raises Unsupported if this back end has no kernels for it."""

    def fleet_adam_step(
        self,
        rates: Tensor,
        grads: Tensor,
        theta: Tensor,
        mean: Tensor,
        square: Tensor,
        count: int | Tensor,
        beta1: float,
        beta2: float,
        eps: float,
    ) -> None:
        """Leaves a task with rate 0 alone, whatever its gradient."""

    def fleet_svd(self, A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The SVD of finite float64 matrices, with σ descending. Where a σ is mere rounding error,
        its vector on the longer side (in U, if A is square) may be any of at most unit length."""

    def factored_project(self, left: Tensor, right: Tensor, G: Tensor) -> Tensor:
        """Returns left[i] · G · right[i] for each of R terms, in float32.

        `left` [R, m] and `right` [R, k] are contiguous and of one storage type; their values count
        as they are, without scales. G [m, k] has any floating-point type and any strides.
        """

    def factored_back_project(
        self, left: Tensor, right: Tensor, amounts: Tensor, W: Tensor, residual: Tensor | None
    ) -> None:
        """Adds leftᵀ · diag(amounts) · right to W [m, k]. `amounts` is float32 [R]. A W of
        HALF_TYPES comes with its flat residual."""

    def gram(self, block: Differences, sums: Tensor) -> None:
        """Adds D Dᵀ to float64 `sums`."""

    def combine(self, block: Differences, mixing: Tensor) -> tuple[Tensor, Tensor]:
        """Returns Dᵀ · `mixing` and the mean of D's rows. The sums are at least as precise as
        `mixing`, which is float64 or float32. The results are float32."""

    def sketch(self, block: Differences, Q: Tensor) -> tuple[Tensor, Tensor]:
        """Returns D Dᵀ Q and each row's squared length, in the precision of `block.dense()`."""

    def fold(self, rows: Tensor, rotation: Tensor, block: Differences, total: Tensor) -> Tensor:
        """Writes S = [rotationᵀ · rows; D] over the first of the float32 `rows`, and adds D's rows
        to float64 `total`. Returns S Dᵀ in float64, from sums in float32 or wider."""
