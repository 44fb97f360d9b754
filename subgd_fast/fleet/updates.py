"""What a fleet does with its gradients. A task with rate 0 is left alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends.interface import Backend, Plan
from ..subspace.bases import Coordinates
from ..subspace.blocks import BlockPlan
from .options import ADAM_SETTINGS

Step = Callable[[Tensor, Tensor], None]  # from the rates [B] and the gradients [B, n]


@dataclass(frozen=True, eq=False)
class Update:
    backend: Backend
    rule: str  # "sgd", "adam" or "subgd", as a native loop names it
    plan: Plan | None = None  # of the subspace
    rank: int = 0
    preconditioner: Callable[[Tensor], Tensor] | None = None
    only: Coordinates | None = None  # the weights that move, if not all

    @property
    def is_native(self) -> bool:
        """Whether a native loop can take these steps."""
        return self.preconditioner is None and not isinstance(self.plan, BlockPlan)

    def start(self, theta: Tensor) -> tuple[Step, Tensor]:
        """The step that changes θ [B, n] in place, and the coefficients [B, r] that it keeps."""
        coefficients = theta.new_zeros((len(theta), self.rank))
        count = theta.new_zeros((), dtype=torch.float64)  # a tensor, which a CUDA graph can advance
        moments = [torch.zeros_like(theta) for _ in range(2 * (self.rule == "adam"))]

        @torch.no_grad()
        def step(rates: Tensor, grads: Tensor) -> None:
            if self.plan is not None:
                return self.plan.fleet_subgd_step(rates, grads, theta, coefficients)
            if self.only is not None:
                grads = self.only.expand(self.only.project(grads))
            if moments:
                mean, square = moments
                settings = count.add_(1), *ADAM_SETTINGS
                return self.backend.fleet_adam_step(rates, grads, theta, mean, square, *settings)
            if self.preconditioner is not None:
                with torch.autocast(theta.device.type, enabled=False):
                    grads = self.preconditioner(grads)
            grads.masked_fill_(rates[:, None] == 0, 0)  # 0 · NaN is NaN
            theta.addcmul_(grads, rates[:, None], value=-1)

        return step, coefficients
