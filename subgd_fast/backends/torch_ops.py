"""The kernels as operators of torch, which torch.compile keeps whole in its graphs.

An operator takes only tensors and numbers, so it finds its plan by a handle. The eager step does
not come this way: dispatching takes as long as a small model's whole step.
"""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..errors import BackendError
from .interface import Plan, Tensors
from .split_step import SplitStep

# A CUDA graph of Inductor's would keep the addresses that it saw first. Torch 2.6 has no such tag.
_OUTSIDE_GRAPHS: dict[str, Any] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)
_handles = count()
_plans: "WeakValueDictionary[int, TracedPlan]" = WeakValueDictionary()


class TracedPlan(SplitStep):
    """Does what `plan` does, through the operators."""

    def __init__(self, plan: Plan, weights: Tensor, slot_count: int) -> None:
        self.plan, self.weights, self.slot_count = plan, weights, slot_count
        self.handle = next(_handles)
        _plans[self.handle] = self

    def project(self, tensors: Tensors) -> Tensor:
        return torch.ops.subgd_fast.project(self.handle, self.weights, *_present(tensors))

    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        torch.ops.subgd_fast.back_project(
            self.handle, steps, *_present(params), *_present(residuals)
        )


def plan_of(handle: int) -> TracedPlan:
    if (found := _plans.get(handle)) is None:
        raise BackendError(
            "This graph was compiled for an optimizer or a precondition_fn that no longer exists. "
            "Keep that object for as long as the graph runs."
        )
    return found


def _present(tensors: Tensors) -> tuple[list[Tensor], list[int]]:
    slots = [slot for slot, tensor in enumerate(tensors) if tensor is not None]
    return [tensor for tensor in tensors if tensor is not None], slots


def _in_slots(traced: TracedPlan, tensors: list[Tensor], slots: list[int]) -> Tensors:
    placed = dict(zip(slots, tensors, strict=True))
    return [placed.get(slot) for slot in range(traced.slot_count)]


# The schemas are written out, because torch 2.6 cannot infer them from list[...].
@torch.library.custom_op(
    "subgd_fast::project",
    mutates_args=(),
    schema="(SymInt handle, Tensor weights, Tensor[] tensors, SymInt[] slots) -> Tensor",
    **_OUTSIDE_GRAPHS,
)
def project(handle: int, weights: Tensor, tensors: list[Tensor], slots: list[int]) -> Tensor:
    """Returns Vᵀg. `weights` is passed only to give the result's shape and device."""
    traced = plan_of(handle)
    return traced.plan.project(_in_slots(traced, tensors, slots)).clone()


@project.register_fake
def _(handle: int, weights: Tensor, tensors: list[Tensor], slots: list[int]) -> Tensor:
    return torch.empty_like(weights)


@torch.library.custom_op(
    "subgd_fast::back_project",
    mutates_args=("params", "residuals"),
    schema="(SymInt handle, Tensor steps, Tensor(a!)[] params, SymInt[] slots, "
    "Tensor(b!)[] residuals, SymInt[] residual_slots) -> ()",
    **_OUTSIDE_GRAPHS,
)
def back_project(
    handle: int,
    steps: Tensor,
    params: list[Tensor],
    slots: list[int],
    residuals: list[Tensor],
    residual_slots: list[int],
) -> None:
    traced = plan_of(handle)
    targets = _in_slots(traced, params, slots), _in_slots(traced, residuals, residual_slots)
    traced.plan.back_project(steps.contiguous(), *targets)


@torch.library.custom_op("subgd_fast::precondition", mutates_args=(), **_OUTSIDE_GRAPHS)
def precondition(handle: int, grads: Tensor) -> Tensor:
    """V diag(w) Vᵀ g along the last axis: a fleet's step from zero, at the rate −1."""
    traced, rows = plan_of(handle), grads.reshape(-1, grads.shape[-1]).contiguous()
    result = torch.zeros_like(rows)
    if len(rows):
        coefficients = rows.new_zeros((len(rows), len(traced.weights)))
        traced.plan.fleet_subgd_step(rows.new_full((len(rows),), -1), rows, result, coefficients)
    return result.view(grads.shape)


@precondition.register_fake
def _(handle: int, grads: Tensor) -> Tensor:
    return grads.new_empty(grads.shape)
