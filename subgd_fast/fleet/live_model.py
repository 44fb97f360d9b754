"""Putting one task after another into a model that is in use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.basis import Basis
from ..backends.checks import check_targets
from ..backends.interface import HALF_TYPES, Slot, Tensors
from ..backends.selection import select
from ..backends.self_checks import OptimizerSteps
from ..checkpoints.names import plain_name
from ..errors import InputError, warn
from ..subspace.layout import common_device
from ..subspace.matching import match_named
from .flat_model import FlatModel


class LiveModel:
    """The caller's own module, with one task of a fleet in it or none. See `TaskModels.attach`.

    Subtracting a task again would leave rounding errors behind, so the weights that the module had
    when it was attached are kept, and copied back.

    Attributes:
        task: the index of the task that is in the module, or None.
    """

    def __init__(
        self,
        module: nn.Module,
        model: FlatModel,
        basis: Basis | None,
        row_of: Callable[[int], Tensor],
        backend: str,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not a {type(module).__name__}.")
        self.module, self._layout, self._row_of = module, model.layout, row_of
        self.task: int | None = None
        self._params = match_named(model.layout, module.named_parameters(remove_duplicate=False))
        self._device = common_device(self._params)
        base = list(model.layout.unflatten(model.base).values())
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
        if basis is not None:
            chosen = select(backend, self._device, check=OptimizerSteps(basis.values.dtype))
            self._plan = chosen.plan(basis.to(self._device), torch.ones(basis.rank), self._slots)

    @torch.no_grad()
    def put(self, index: int) -> nn.Module:
        """Gives the module the weights of task `index`, in place of any other task's."""
        row = self._row_of(index).to(self._device)
        if not set(self.module.parameters()).issuperset(self._params):
            raise InputError("The module's parameters have been replaced. Attach it again.")
        check_targets(self._slots, list(self._params), self._residuals, self._device)
        self.remove()
        if self._plan is None:
            torch._foreach_add_(self._params, list(self._layout.unflatten(row).values()))
        else:
            self._plan.back_project(row[None].float(), list(self._params), self._residuals)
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
