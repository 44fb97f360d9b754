"""Putting one task after another into a model that is in use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.checks import check_targets
from ..backends.interface import HALF_TYPES, Slot, Tensors
from ..backends.selection import select
from ..backends.self_checks import OptimizerSteps
from ..checkpoints.names import plain_name
from ..engines.flat_model import FlatModel
from ..errors import InputError, warn
from ..subspace.bases import Basis, SubspaceBasis, kernel_check
from ..subspace.layout import common_device
from ..subspace.matching import match_named
from ..tasks.names import Name


class LiveModel:
    """The caller's own module, with one task of a fleet in it or none. See `TaskModels.attach`.

    Subtracting a task again would leave rounding errors behind, so the weights that the module had
    when it was attached are kept, and copied back.

    Attributes:
        task: the task that is in the module, as `put` was given it, or None.
    """

    def __init__(
        self,
        module: nn.Module,
        model: FlatModel,
        basis: Basis,
        row_of: Callable[[Name], Tensor],
        backend: str,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not a {type(module).__name__}.")
        self.module, self._layout, self._row_of = module, model.layout, row_of
        self._basis = basis
        self.task: Name | None = None
        named = module.named_parameters(remove_duplicate=False)
        self._params = match_named(model.layout, named, partial=True)
        self._device = common_device(self._params)
        base = model.weights.values()
        self._original = [b.to(p) for b, p in zip(base, self._params, strict=True)]
        own = {plain_name(n): t for n, t in (*module.named_parameters(), *module.named_buffers())}
        pairs = [(own.get(plain_name(name)), value) for name, value in model.constants.items()]
        same_constants = all(t is None or torch.equal(t, value.to(t)) for t, value in pairs)
        if not same_constants or not all(map(torch.equal, self._original, self._params)):
            warn(
                "The model's weights are not those that the fleet was adapted from, and tasks "
                "will be added to them as they are. Load the base weights, or take out any task."
            )
            self._original = [param.detach().clone() for param in self._params]

        self._slots = [
            Slot(*slot) for slot in zip(model.layout.names, model.layout.shapes, strict=True)
        ]
        self._residuals: Tensors = [
            p.new_zeros(p.numel(), dtype=torch.float32) if p.dtype in HALF_TYPES else None
            for p in self._params
        ]
        self._plan = None
        if isinstance(basis, SubspaceBasis):
            check = kernel_check(basis.form, basis.dtype, OptimizerSteps)
            chosen = select(backend, self._device, check=check)
            self._plan = basis.to(self._device).plan(
                chosen, torch.ones(basis.rank, device="cpu"), self._slots
            )

    @torch.no_grad()
    def put(self, index: Name) -> nn.Module:
        """Gives the module the weights of task `index`, in place of any other task's."""
        row = self._row_of(index)
        if not set(self.module.parameters()).issuperset(self._params):
            raise InputError("The module's parameters have been replaced. Attach it again.")
        check_targets(self._slots, list(self._params), self._residuals, self._device)
        self.remove()
        if self._plan is None:
            delta = self._basis.expand(row)[0].to(self._device)
            torch._foreach_add_(self._params, list(self._layout.unflatten(delta).values()))
        else:
            steps = row.to(self._device, torch.float32)
            self._plan.back_project(steps, list(self._params), self._residuals)
        self.task = index
        torch.clear_autocast_cache()  # which holds casts of the weights as they were
        return self.module

    @torch.no_grad()
    def remove(self) -> nn.Module:
        """Gives the module back the weights that it was attached with, bit for bit."""
        if self.task is not None:
            torch._foreach_copy_(self._params, self._original)
            if residuals := [residual for residual in self._residuals if residual is not None]:
                torch._foreach_zero_(residuals)
            self.task = None
            torch.clear_autocast_cache()
        return self.module

    def __enter__(self) -> "LiveModel":
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()
