"""The base class of the three optimizers: hooks, saved state, copying and late parameter groups."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import _profiler_enabled
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from ..errors import InputError, warn
from ..ranks import Distributed
from ..subspace.matching import check_uncovered, warn_if_not_base
from . import saved_state
from .binding import Binding
from .plans import AnySubspace
from .saved_state import StateDict

Closure = Callable[[], Any]


def evaluate(closure: Closure) -> Any:
    with torch.enable_grad():
        return closure()


def warn_skipped() -> None:
    warn(
        "The gradient is not finite (NaN or infinity), so this step was skipped and no weight "
        "changed. Check the data, or lower the learning rate."
    )


class SubspaceOptimizer(Optimizer):
    _binding: Binding
    _kind: str  # names the optimizer in its saved state

    def _bind(
        self,
        space: AnySubspace,
        backend: str,
        weights: Tensor | None = None,
        distributed: Distributed = False,
    ) -> None:
        self._binding = Binding(self.param_groups, space, backend, weights, distributed)
        warn_if_not_base(space.contents.base_digests, self._binding.params)

    @property
    def subspace(self) -> Any:
        return self._binding.space

    @property
    def backend(self) -> str:
        """The name of the back end that takes the steps."""
        return self._binding.backend

    @property
    def basis_bytes(self) -> int:
        """The size of the rows of the basis that this process steps with."""
        return self._binding.plans().basis_bytes

    def step(self, closure: Closure | None = None) -> Any:
        """Takes one step. A closure is called first, and what it returns is returned."""
        binding, compiling = self._binding, is_dynamo_compiling()
        if not compiling and binding.is_replaced(self.param_groups):
            self._follow_model()
        if binding.uncovered:  # frozen when the optimizer was made, but perhaps no longer
            check_uncovered(binding.uncovered)
        # torch's wrapper for hooks and the profiler takes longer than a small model's whole
        # step, so it runs only when somebody is listening.
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or (not compiling and _profiler_enabled())
        ):
            observed = Optimizer.profile_hook_step(type(self)._step)
            return observed(self) if closure is None else observed(self, closure=closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # tells torch not to add that wrapper

    def _step(self, closure: Closure | None = None) -> Any:
        raise NotImplementedError

    def _has_nothing_to_do(self) -> bool:
        """As in torch.optim, momentum and decay wait for a gradient. Replicas must step together,
        since another may have one."""
        binding = self._binding
        for param in binding.params:
            if param.grad is not None and param.requires_grad:
                return False
        if not is_dynamo_compiling() and not any(param.requires_grad for param in binding.params):
            warn(
                "Every parameter that the subspace covers is frozen, so the step moves nothing. "
                "Set requires_grad on them; a wrapper may have changed their names."
            )
        return not binding.has_replicas

    def _follow_model(self) -> bool:
        """Catches up with a model that was moved, cast or sharded. Returns whether it had been."""
        binding, successors = self._binding, {}
        if not is_dynamo_compiling() and binding.is_replaced(self.param_groups):
            successors = binding.follow(self.param_groups)
            self._hand_over_state(successors)
        stale = binding.is_stale()
        if stale:
            binding.prepare()
        return stale or bool(successors)

    def _hand_over_state(self, successors: dict[Tensor, Tensor]) -> None:
        """Moves state to the tensors that replaced parameters. A wrapper has none of its own."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._append_group(param_group)
        if hasattr(self, "_binding"):
            try:
                self._binding.match(self.param_groups)
            except InputError:
                self.param_groups.pop()
                raise

    def _append_group(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)

    def state_dict(self) -> StateDict:
        self._follow_model()
        plain = self._plain_state_dict()
        return saved_state.stamp(plain, self._kind, self._binding, self.param_groups)

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._follow_model()
        binding = self._binding
        plain, residuals = saved_state.unstamp(state_dict, self._kind, binding, self.param_groups)
        self._load_plain_state_dict(plain)
        binding.residuals = residuals

    def _plain_state_dict(self) -> StateDict:
        return super().state_dict()

    def _load_plain_state_dict(self, plain: StateDict) -> None:
        super().load_state_dict(plain)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_binding": self._binding, "_kind": self._kind}
