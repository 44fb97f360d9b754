"""Any torch optimizer, confined to a subspace."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..backends.checks import check_dense
from ..backends.interface import HALF_TYPES, Tensors, operands
from ..errors import InputError, check_choice
from ..subspace.sharding import local
from .base import Closure, SubspaceOptimizer, evaluate, warn_skipped
from .plans import AnySubspace
from .saved_state import StateDict


def _inner_attribute(name: str) -> Any:
    """A property that forwards to the inner optimizer, whose load_state_dict replaces its own."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class Preconditioned(SubspaceOptimizer):
    """Turns the step Δ that `optimizer` proposes into θ ← θ + V diag(w) Vᵀ Δ.

    It shares the inner optimizer's groups and state, so a scheduler may hold either. It keeps one
    more copy of the parameters. Call `step` on this object only. L-BFGS starts afresh in each step.

    Args:
        optimizer: any torch optimizer, best built from `model.named_parameters()`.
        space: gives V and w.
        precondition: "step", or "gradient" to hand the optimizer V diag(w) Vᵀ g instead. An
            optimizer that scales each weight on its own, as Adam does, then leaves the subspace.
        backend: "auto", or a back end that must then run.
    """

    optimizer: Optimizer
    _precondition: str
    param_groups = _inner_attribute("param_groups")
    state = _inner_attribute("state")
    defaults = _inner_attribute("defaults")

    def __init__(
        self,
        optimizer: Optimizer,
        space: AnySubspace,
        *,
        precondition: str = "step",
        backend: str = "auto",
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                "Preconditioned wraps an optimizer that is already built, such as "
                "torch.optim.AdamW(model.named_parameters())."
            )
        check_choice("precondition", precondition, ("step", "gradient"))
        kind = f"Preconditioned({type(optimizer).__name__}, {precondition})"
        # Optimizer.__init__ would empty the inner optimizer's groups; this sets up only the hooks.
        self.__setstate__({"optimizer": optimizer, "_precondition": precondition, "_kind": kind})
        self._bind(space, backend)

    def __getstate__(self) -> dict[str, Any]:
        return {k: self.__dict__[k] for k in ("optimizer", "_precondition", "_kind", "_binding")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._copies: dict[Tensor, Tensor] = {}
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self._reevaluates = closure is not None and closure.default is closure.empty  # L-BFGS
        for hooks in ("state_dict_pre", "state_dict_post"):  # the inner optimizer runs these
            for name in (f"_optimizer_{hooks}_hooks", f"_optimizer_load_{hooks}_hooks"):
                setattr(self, name, getattr(self.optimizer, name))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    @torch.no_grad()
    def _step(self, closure: Closure | None = None) -> Any:
        self._follow_model()
        if self._reevaluates:
            return self._step_with_reevaluation(closure)
        loss = None if closure is None else evaluate(closure)
        grads, params = operands(self._binding.params)
        if self._has_nothing_to_do() and self._precondition == "gradient":
            return loss  # the inner optimizer would be shown gradients of zero
        if not self._gradients_are_finite(grads):
            warn_skipped()
        elif self._precondition == "step":
            self._precondition_step(params)
        else:
            self._precondition_gradient(grads, params)
        return loss

    def _step_with_reevaluation(self, closure: Closure | None) -> Any:
        _, params = operands(self._binding.params)
        halves = any(param is not None and param.dtype in HALF_TYPES for param in params)
        if closure is None or halves or self._precondition != "step":
            raise InputError(
                f"{type(self.optimizer).__name__} evaluates the model itself. It needs "
                "step(closure), float32 or float64 parameters, and precondition='step'."
            )
        self.state.clear()  # it describes moves that were taken back, and would lead astray
        return self._precondition_step(params, closure)

    def _gradients_are_finite(self, grads: Tensors) -> bool:
        """Checked before the inner step, so that NaN never gets into that optimizer's state."""
        sums = []
        for name, grad in zip(self.subspace.names, grads, strict=True):
            if grad is not None:
                check_dense(grad, f"The gradient of {name!r}")
                sums.append(local(grad).sum(dtype=torch.float32))
        if not sums or not sums[0].is_cpu:  # on another device, looking would wait for it
            return True
        return not self._binding.sharding.processes.total((~torch.stack(sums).isfinite()).sum())

    def _precondition_step(self, params: Tensors, *closure: Closure) -> Any:
        binding = self._binding
        copies = {param: self._copy_of(param).copy_(param) for param in params if param is not None}
        # A small step would vanish in a 16-bit parameter, so its float32 copy takes it instead.
        # Other parameters take the step themselves, and are put back from their copies.
        stand_ins = {param: copy for param, copy in copies.items() if param.dtype in HALF_TYPES}
        try:
            with self._standing_in(stand_ins), self._using_gradients({}):
                result = self.optimizer.step(*closure)
            proposal = {
                param: copy.sub_(param) if param in stand_ins else param.sub_(copy)
                for param, copy in copies.items()
            }
            step = self._weighted_projection([proposal.get(p) for p in binding.params])
        finally:
            for param, copy in copies.items():
                if param not in stand_ins:
                    param.copy_(copy)
        if step.is_cpu and not step.isfinite().all():
            warn_skipped()
        else:
            self._back_project(step, params, binding.residuals)
        return result

    def _precondition_gradient(self, grads: Tensors, params: Tensors) -> None:
        binding = self._binding
        step = self._weighted_projection(grads)
        wide = [None if p is None else torch.zeros_like(self._copy_of(p)) for p in params]
        self._back_project(step, wide, [None] * len(wide))
        shown = {p: g for p, g in zip(params, wide, strict=True) if p is not None and g is not None}
        residuals = {
            param: residual
            for param, residual in zip(params, binding.shaped_residuals(), strict=True)
            if param is not None and residual is not None
        }
        stand_ins = {
            p: self._copy_of(p).copy_(p).add_(residual) for p, residual in residuals.items()
        }
        with (
            self._standing_in(stand_ins),
            self._using_gradients({stand_ins.get(p, p): g for p, g in shown.items()}),
        ):
            self.optimizer.step()
        for param, stand_in in stand_ins.items():
            torch.sub(stand_in, param.copy_(stand_in), out=residuals[param])

    # torch.compile cannot trace the callers of the next two methods and compiles each on its own,
    # so each must both fetch the step plan and call it.

    def _weighted_projection(self, tensors: Tensors) -> Tensor:
        return self._binding.weights * self._binding.plan.project(tensors)

    def _back_project(self, step: Tensor, params: Tensors, residuals: Tensors) -> None:
        steps = step.repeat(self._binding.group_count, 1)
        self._binding.plan.back_project(steps, params, residuals)

    def _copy_of(self, param: Tensor) -> Tensor:
        """A buffer that lasts from step to step, in float32 or wider."""
        dtype = torch.promote_types(param.dtype, torch.float32)
        copy = self._copies.get(param)
        if copy is None or copy.dtype != dtype or copy.device != param.device:
            with torch.inference_mode(False):
                copy = self._copies[param] = torch.empty_like(param, dtype=dtype)
        return copy

    @contextmanager
    def _using_gradients(self, grads: dict[Tensor, Tensor]) -> Iterator[None]:
        """Shows the inner optimizer these gradients, and none for frozen parameters."""
        params = (param for group in self.param_groups for param in group["params"])
        shown = {**{param: None for param in params if not param.requires_grad}, **grads}
        originals = {param: param.grad for param in shown}
        try:
            for param, grad in shown.items():
                param.grad = grad
            yield
        finally:
            for param, grad in originals.items():
                param.grad = grad

    @contextmanager
    def _standing_in(self, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
        """Shows the inner optimizer a float32 tensor in place of each of these parameters."""
        for param, stand_in in stand_ins.items():
            stand_in.requires_grad_().grad = None if param.grad is None else param.grad.float()
            state = self.state.get(param, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.dtype in HALF_TYPES:
                    state[key] = value.float()
        try:
            self._replace_params(stand_ins)
            yield
        finally:
            self._replace_params({stand_in: param for param, stand_in in stand_ins.items()})
            for stand_in in stand_ins.values():
                stand_in.requires_grad_(False).grad = None

    def _replace_params(self, replacements: dict[Tensor, Tensor]) -> None:
        if not replacements:
            return
        for group in self.param_groups:
            group["params"][:] = [replacements.get(param, param) for param in group["params"]]
        for old, new in replacements.items():
            if old in self.state:
                self.state[new] = self.state.pop(old)

    def _append_group(self, group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(group)

    def _plain_state_dict(self) -> StateDict:
        return self.optimizer.state_dict()

    def _load_plain_state_dict(self, plain: StateDict) -> None:
        # torch casts state to the dtype of the parameter that it finds.
        halves = [p for p in self._binding.params if p.dtype in HALF_TYPES]
        stand_ins = {p: self._copy_of(p) for p in halves}
        with self._standing_in(stand_ins):
            self.optimizer.load_state_dict(plain)
