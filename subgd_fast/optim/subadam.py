"""Adam on a subspace's coefficients."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..backends.interface import SubAdamGroup
from ..errors import InputError, check_number
from ..ranks import Distributed
from .binding import check_any_subspace
from .fused import FusedOptimizer
from .plans import AnySubspace


class SubAdam(FusedOptimizer):
    """torch.optim.AdamW on the r coefficients c of θ = θ₀ + V c, whose gradient is Vᵀ g.

        c ← c − lr · (m̂ / (√v̂ + eps) + weight_decay · c)

    Weight decay pulls toward θ₀, the weights from which the optimizer started.

    Args:
        params: `model.named_parameters()`, `model.parameters()`, or groups of either.
        space: gives V.
        weighted: Adam moves every direction at the same pace. If true, its step along each is
            multiplied by the subspace's weight w.
        maximize: ascends instead, as in torch.optim.
        backend: "auto", or a back end that must then run.
        distributed: True or a process group, over whose replicas of the model Vᵀg is averaged.
            That stands in for DDP's all-reduce of the whole gradient. FSDP2 needs no argument.
    """

    def __init__(
        self,
        params: ParamsT,
        space: AnySubspace,
        lr: float | Tensor = 1e-2,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        weighted: bool = False,
        maximize: bool = False,
        backend: str = "auto",
        distributed: Distributed = False,
    ) -> None:
        check_any_subspace(space)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "maximize": maximize})
        self._kind = "SubAdam(weighted)" if weighted else "SubAdam"
        self._bind(
            space, backend, None if weighted else torch.ones(space.rank, device="cpu"), distributed
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        for key in ("lr", "eps", "weight_decay"):
            check_number(key, group[key])
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise InputError(f"betas must be two numbers, not {group['betas']!r}.")
        for beta in group["betas"]:
            check_number("Each of betas", beta, below=1)
        if group["eps"] == 0:
            raise InputError("eps must be above 0, or a zero gradient would divide 0 by 0.")

    def _state_shapes(self) -> dict[str, tuple[int, ...]]:
        vectors = dict.fromkeys(("coefficients", "exp_avg", "exp_avg_sq"), (self.subspace.rank,))
        return {**vectors, "step": ()}

    def _update(self) -> bool:
        groups: list[SubAdamGroup] = []
        for group in self.param_groups:
            if group["params"]:
                state = self.state.get(group["params"][0]) or self._start_state(group)
                (beta1, beta2), (lr, decay) = group["betas"], self._signed(group)
                settings = lr, beta1, beta2, group["eps"], decay
                moments = state["exp_avg"], state["exp_avg_sq"], state["step"]
                groups.append((*settings, state["coefficients"], *moments))
        binding = self._binding
        return binding.plan.subadam_step(binding.params, binding.residuals, groups)
