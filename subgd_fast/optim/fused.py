"""Optimizers whose state is r numbers per group, and whose step is one call to a back end."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .base import Closure, SubspaceOptimizer, evaluate, warn_skipped
from .saved_state import StateDict


class FusedOptimizer(SubspaceOptimizer):
    """The base of SubGD and SubAdam. A group's state is float32, under its first parameter."""

    def _check_group(self, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _signed(self, group: dict[str, Any]) -> tuple[Any, float]:
        """lr and weight_decay, negated under `maximize`. That gives the step on −g, and leaves
        the momentum with the opposite sign."""
        if group.get("maximize"):
            return -group["lr"], -group["weight_decay"]
        return group["lr"], group["weight_decay"]

    def _state_shapes(self) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def _update(self) -> bool:
        """Takes the step; returns False if it was skipped."""
        raise NotImplementedError

    def _step(self, closure: Closure | None = None) -> Any:
        loss = None if closure is None else evaluate(closure)
        if self._has_nothing_to_do():
            return loss
        try:
            taken = self._update()
        except InputError:
            # The back end checks every tensor anyway, so a moved model costs nothing to notice.
            if not self._follow_model():
                raise
            taken = self._update()
        if not taken:
            warn_skipped()
        return loss

    @torch.inference_mode(False)
    def _start_state(self, group: dict[str, Any]) -> dict[str, Tensor]:
        state = self.state[group["params"][0]]
        for key, shape in self._state_shapes().items():
            state[key] = torch.zeros(shape, dtype=torch.float32, device=self._binding.device)
        return state

    def _follow_model(self) -> bool:
        moved = super()._follow_model()
        if moved:
            for state in self.state.values():
                state.update({key: value.to(self._binding.device) for key, value in state.items()})
        return moved

    def _hand_over_state(self, successors: dict[Tensor, Tensor]) -> None:
        for old in successors.keys() & self.state.keys():
            self.state[successors[old]] = self.state.pop(old)

    def _append_group(self, group: dict[str, Any]) -> None:
        self._check_group({**self.defaults, **group})
        super()._append_group(group)

    def _load_plain_state_dict(self, plain: StateDict) -> None:
        exact = {}
        for group, saved in zip(self.param_groups, plain["param_groups"], strict=True):
            if group["params"] and (state := plain["state"].get(saved["params"][0])):
                exact[group["params"][0]] = self._copy_state(state)
        super()._load_plain_state_dict(plain)
        self.state.update(exact)  # torch has cast its copy to the parameters' dtype

    def _copy_state(self, state: dict[str, Any]) -> dict[str, Tensor]:
        copy = {}
        for key, shape in self._state_shapes().items():
            value = state.get(key)
            if not isinstance(value, Tensor) or value.shape != shape:
                raise InputError(f"The saved state's {key!r} is damaged. Use another checkpoint.")
            copy[key] = value.to(self._binding.device, torch.float32, copy=True)
        return copy
