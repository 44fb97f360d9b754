"""What a fleet does with its gradients. A task with rate 0 is left alone."""

import copy
from typing import Protocol

import torch
from torch import Tensor, nn

from ..backends.interface import Backend, Plan, Slot
from ..preconditioners.base import Preconditioner
from ..subspace.subspace import Subspace, check_subspace
from .flat_model import FlatModel

ADAM_SETTINGS = (0.9, 0.999, 1e-8)  # β₁, β₂ and eps, as in torch.optim.Adam


class Update(Protocol):
    backend: Backend
    rule: str  # its name in a native loop; empty if there is none
    plan: Plan | None

    def start(self, theta: Tensor) -> Tensor:
        """Begins a new set of tasks. Returns their coefficients [T, r], which steps keep current;
        r is 0 without a subspace."""

    def __call__(self, rates: Tensor, grads: Tensor, theta: Tensor) -> None: ...


class SgdUpdate:
    rule = "sgd"
    plan: Plan | None = None

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def start(self, theta: Tensor) -> Tensor:
        return theta.new_zeros((len(theta), 0))

    def __call__(self, rates: Tensor, grads: Tensor, theta: Tensor) -> None:
        grads[rates == 0] = 0  # 0 · NaN is NaN
        theta.addcmul_(grads, rates[:, None], value=-1)


class AdamUpdate:
    rule = "adam"
    plan: Plan | None = None

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def start(self, theta: Tensor) -> Tensor:
        self._moments = torch.zeros_like(theta), torch.zeros_like(theta)
        self._count = 0
        return theta.new_zeros((len(theta), 0))

    def __call__(self, rates: Tensor, grads: Tensor, theta: Tensor) -> None:
        self._count += 1
        self.backend.fleet_adam_step(
            rates, grads, theta, *self._moments, self._count, *ADAM_SETTINGS
        )


class SubgdUpdate:
    rule = "subgd"

    def __init__(
        self, backend: Backend, space: Subspace, model: nn.Module, flat: FlatModel
    ) -> None:
        check_subspace(space)
        self.space, self.basis = space, space.for_model(model).storage.to(flat.device)
        self._plan = backend.plan(self.basis, space.weights, [Slot("theta", (flat.layout.size,))])
        self.backend = backend
        self.plan: Plan | None = self._plan

    def start(self, theta: Tensor) -> Tensor:
        self._coefficients = theta.new_zeros((len(theta), self.basis.rank))
        return self._coefficients

    def __call__(self, rates: Tensor, grads: Tensor, theta: Tensor) -> None:
        self._plan.fleet_subgd_step(rates, grads, theta, self._coefficients)


class PreconditionedUpdate(SgdUpdate):
    rule = ""

    def __init__(
        self, backend: Backend, preconditioner: Preconditioner, model: nn.Module, flat: FlatModel
    ) -> None:
        super().__init__(backend)
        preconditioner.check_fits(model)
        self.preconditioner = copy.deepcopy(preconditioner).to(flat.base).eval()

    @torch.no_grad()
    def __call__(self, rates: Tensor, grads: Tensor, theta: Tensor) -> None:
        with torch.autocast(theta.device.type, enabled=False):
            super().__call__(rates, self.preconditioner(grads), theta)
