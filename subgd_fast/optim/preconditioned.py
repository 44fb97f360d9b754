"""Any torch optimizer, confined to a subspace."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..backends.checks import check_dense
from ..backends.interface import HALF_TYPES, Tensors, operands
from ..errors import InputError, check_choice
from ..subspace.sharding import local
from .base import Closure, SubspaceOptimizer, evaluate, warn_skipped
from .inner_traits import is_torchs, own_methods, remembers_weights
from .plans import AnySubspace
from .saved_state import StateDict, indices_in
from .stand_ins import standing_in

_OFFSET = "subgd_offset"  # in a saved state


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
    The inner optimizer's own methods work on either object, and their moves are preconditioned too.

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
        kept = "optimizer", "_precondition", "_kind", "_binding", "_offsets"
        return {name: self.__dict__[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An optimizer that remembers weights gets a path φ of its own, with θ − θ₀ = P (φ − θ₀).
        # These are φ − θ, for each parameter of the binding. They are empty for any other.
        self._offsets: list[Tensor] = []
        super().__setstate__(state)
        self._is_inside, self._has_probed = False, is_torchs(self.optimizer)
        for name in own_methods(self.optimizer):
            method = getattr(type(self.optimizer), name).__get__(self.optimizer)
            setattr(self.optimizer, name, partial(self._call_inner, method))
        self._copies: dict[Tensor, Tensor] = {}
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self._reevaluates = closure is not None and closure.default is closure.empty  # L-BFGS
        for hooks in ("state_dict_pre", "state_dict_post"):  # the inner optimizer runs these
            for name in (f"_optimizer_{hooks}_hooks", f"_optimizer_load_{hooks}_hooks"):
                setattr(self, name, getattr(self.optimizer, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def _call_inner(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        move = partial(method, *args, **kwargs)
        if self._is_inside:
            return move()
        with torch.no_grad():
            self._follow_model()
            grads, params = operands(self._binding.params)
            if self._precondition == "step":
                return self._precondition_step(params, move, is_step=False)
            return self._precondition_gradient(grads, params, move)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    @torch.no_grad()
    def _step(self, closure: Closure | None = None) -> Any:
        self._follow_model()
        if self._reevaluates or (closure and hasattr(self.optimizer, "first_step")):  # SAM
            return self._step_with_reevaluation(closure)
        loss = None if closure is None else evaluate(closure)
        grads, params = operands(self._binding.params)
        if self._has_nothing_to_do() and self._precondition == "gradient":
            return loss  # the inner optimizer would be shown gradients of zero
        if not self._gradients_are_finite(grads):
            warn_skipped()
        elif self._precondition == "step":
            self._precondition_step(params, self.optimizer.step)
        else:
            self._precondition_gradient(grads, params, self.optimizer.step)
        return loss

    def _step_with_reevaluation(self, closure: Closure | None) -> Any:
        _, params = operands(self._binding.params)
        halves = any(param is not None and param.dtype in HALF_TYPES for param in params)
        if closure is None or halves or self._precondition != "step":
            raise InputError(
                f"{type(self.optimizer).__name__} evaluates the model itself. It needs "
                "step(closure), float32 or float64 parameters, and precondition='step'."
            )
        if self._reevaluates:
            self.state.clear()  # it describes moves that were taken back, and would lead astray
        else:
            closure = partial(self._evaluate_in_subspace, params, closure)
        return self._precondition_step(params, partial(self.optimizer.step, closure))

    @torch.no_grad()
    def _evaluate_in_subspace(self, params: Tensors, closure: Closure) -> Any:
        """Calls the closure in mid-step, at the θ to which the inner optimizer's move leads."""
        held = {param: param.clone() for param in params if param is not None}
        offsets = self._offsets_by_param()
        proposal = {
            p: phi - p.copy_(self._copies[p]) - offsets.get(p, 0) for p, phi in held.items()
        }
        step = self._weighted_projection([proposal.get(p) for p in self._binding.params])
        self._back_project(step, params, self._binding.residuals)
        loss = evaluate(closure)
        for param, phi in held.items():
            param.copy_(phi)
        return loss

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

    def _precondition_step(self, params: Tensors, move: Closure, is_step: bool = True) -> Any:
        binding = self._binding
        copies = {param: self._copy_of(param).copy_(param) for param in params if param is not None}
        # A small step would vanish in a 16-bit parameter, so its float32 copy takes it instead.
        # Other parameters take the step themselves, and are put back from their copies.
        stand_ins = {param: copy for param, copy in copies.items() if param.dtype in HALF_TYPES}
        offsets = {p: o.to(copies[p]) for p, o in self._offsets_by_param().items() if p in copies}
        try:
            for param, offset in offsets.items():
                stand_ins.get(param, param).add_(offset)
            with standing_in(self.optimizer, stand_ins), self._using_gradients({}):
                result = move()
            proposal = {
                param: copy.sub_(param) if param in stand_ins else param.sub_(copy)
                for param, copy in copies.items()
            }
            for param, offset in offsets.items():
                proposal[param] -= offset
            step = self._weighted_projection([proposal.get(p) for p in binding.params])
            if offsets or not (is_step and self._has_probed):  # `finally` overwrites the proposal
                proposal = {param: delta.clone() for param, delta in proposal.items()}
        finally:
            for param, copy in copies.items():
                if param not in stand_ins:
                    param.copy_(copy)
        if step.is_cpu and not step.isfinite().all():
            warn_skipped()
        else:
            self._back_project(step, params, binding.residuals)
            if self._offsets or self._needs_offsets(step, is_step):
                self._add_to_offsets(proposal, step)
        return result

    def _offsets_by_param(self) -> dict[Tensor, Tensor]:
        return dict(zip(self._binding.params, self._offsets, strict=True)) if self._offsets else {}

    def _needs_offsets(self, step: Tensor, is_step: bool) -> bool:
        """Until an optimizer has something to return to, its own path may be taken as θ."""
        if not is_step:
            return bool(step.any())
        if self._has_probed or not self.state:
            return False
        self._has_probed = True
        weights = {param: param for param in self._binding.params}
        return hasattr(self.optimizer, "eval") or remembers_weights(self.optimizer, weights)

    def _add_to_offsets(self, proposal: dict[Tensor, Tensor], step: Tensor) -> None:
        """φ has moved by the whole proposal, and θ by V · step."""
        params = self._binding.params
        earlier = self._offsets or [torch.zeros_like(self._copy_of(p)) for p in params]
        self._offsets = [o.to(self._copy_of(p)) for o, p in zip(earlier, params, strict=True)]
        moved = [
            offset.add_(proposal[param]) if param in proposal else None
            for param, offset in zip(params, self._offsets, strict=True)
        ]
        self._back_project(-step, moved, [None] * len(moved))

    def _precondition_gradient(self, grads: Tensors, params: Tensors, move: Closure) -> Any:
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
            standing_in(self.optimizer, stand_ins),
            self._using_gradients({stand_ins.get(p, p): g for p, g in shown.items()}),
        ):
            result = move()
        for param, stand_in in stand_ins.items():
            torch.sub(stand_in, param.copy_(stand_in), out=residuals[param])
        return result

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
            self._is_inside = True
            yield
        finally:
            self._is_inside = False
            for param, grad in originals.items():
                was_cleared = param in grads and param.grad is None
                param.grad = None if was_cleared else grad

    def _append_group(self, group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(group)

    def _plain_state_dict(self) -> StateDict:
        plain = self.optimizer.state_dict()
        state = dict(plain["state"])
        indices = indices_in(plain, self._binding, self.param_groups) if self._offsets else []
        for index, offset in zip(indices, self._offsets, strict=True):
            state[index] = {**state.get(index, {}), _OFFSET: offset}
        return {**plain, "state": state}

    def _load_plain_state_dict(self, plain: StateDict) -> None:
        entries = [
            plain["state"].get(i, {}) for i in indices_in(plain, self._binding, self.param_groups)
        ]
        self._offsets = [entry.pop(_OFFSET).clone() for entry in entries if _OFFSET in entry]
        # torch casts state to the dtype of the parameter that it finds.
        halves = [p for p in self._binding.params if p.dtype in HALF_TYPES]
        stand_ins = {p: self._copy_of(p) for p in halves}
        with standing_in(self.optimizer, stand_ins):
            self.optimizer.load_state_dict(plain)
