"""Subspace gradient descent."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..backends.interface import SubGDGroup
from ..errors import InputError, check_number
from ..ranks import Distributed
from .fused import FusedOptimizer
from .plans import AnySubspace


class SubGD(FusedOptimizer):
    """θ ← θ − lr · V diag(w) Vᵀ g: torch.optim.SGD, preconditioned by a subspace.

    With the coefficients c of the steps so far (θ = θ₀ + V c), one step is

        d = Vᵀ g + weight_decay · c
        b ← momentum · b + d
        θ ← θ − lr · V diag(w) b        (d + momentum · b in place of b under `nesterov`)

    so weight decay pulls toward θ₀, the weights from which the optimizer started, not toward
    zero. A parameter group's settings apply to its own rows of V; all groups share Vᵀ g.

    Args:
        params: `model.named_parameters()`, `model.parameters()`, or groups of either.
        space: gives V and w.
        maximize: ascends instead, as in torch.optim.
        backend: "auto", or a back end that must then run.
        distributed: True or a process group, over whose replicas of the model Vᵀg is averaged.
            That stands in for DDP's all-reduce of the whole gradient. FSDP2 needs no argument.
    """

    _kind = "SubGD"

    def __init__(
        self,
        params: ParamsT,
        space: AnySubspace,
        lr: float | Tensor = 0.1,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        backend: str = "auto",
        distributed: Distributed = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "nesterov": nesterov, "maximize": maximize})
        self._bind(space, backend, None, distributed)

    def _check_group(self, group: dict[str, Any]) -> None:
        for key in ("lr", "momentum", "weight_decay"):
            check_number(key, group[key])
        if group["nesterov"] and not group["momentum"]:
            raise InputError("nesterov=True needs momentum. Set momentum above 0.")

    def _state_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("coefficients", "momentum_buffer"), (self.subspace.rank,))

    def _update(self) -> bool:
        groups: list[SubGDGroup] = []
        for group in self.param_groups:
            if group["params"]:
                state = self.state.get(group["params"][0]) or self._start_state(group)
                lr, decay = self._signed(group)
                settings = lr, group["momentum"], decay, group["nesterov"]
                groups.append((*settings, state["coefficients"], state["momentum_buffer"]))
        binding = self._binding
        return binding.plan.subgd_step(binding.params, binding.residuals, groups)
