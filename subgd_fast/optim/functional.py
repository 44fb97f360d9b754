"""The preconditioner as a function that autograd, torch.func and torch.compile see through."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.interface import Slot
from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..backends.torch_ops import TracedPlan, plan_of
from ..errors import InputError, some_of
from ..subspace.layout import Layout, common_device, movable
from ..subspace.subspace import Subspace, check_subspace


class _Precondition(torch.autograd.Function):
    """g ↦ V diag(w) Vᵀ g. The map is linear and symmetric, so its derivatives are the same map."""

    @staticmethod
    def forward(handle: int, grads: Tensor) -> Tensor:
        return torch.ops.subgd_fast.precondition(handle, grads)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[int, Tensor], output: Tensor) -> None:
        ctx.plan = plan_of(inputs[0])  # which lives for as long as the graph does

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, _Precondition.apply(ctx.plan.handle, *grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _Precondition.apply(ctx.plan.handle, tangents[1])

    @staticmethod
    def vmap(info: Any, axes: Any, *inputs: Any) -> tuple[Tensor, int]:
        return _Precondition.apply(inputs[0], inputs[1].movedim(axes[1], 0)), 0


def _precondition(handle: int, grads: Tensor) -> Tensor:
    return _Precondition.apply(int(handle), grads)  # which Dynamo may have made symbolic


def precondition_fn(
    space: Subspace, model: nn.Module, *, backend: str = "auto"
) -> Callable[[Any], Any]:
    """Returns the function g ↦ V diag(w) Vᵀ g, on the kernels and differentiable to any order.

    It takes and returns a dict with the names of the trainable `model.named_parameters()`, as
    `torch.func.grad` gives it, or a tensor [..., n] that is laid out as `deltas` are. V and w are
    constants.
    """
    check_subspace(space)
    ordered, params = space.for_model(model), movable(model).values()
    layout, device = ordered.contents.layout, common_device(params)
    wide = any(param.dtype == torch.float64 for param in params)
    dtype = torch.float64 if wide else torch.float32
    chosen = select(backend, device, dtype, FleetSteps(ordered.dtype))
    plan = ordered.operator.to(device).plan(
        chosen, ordered.weights, [Slot("theta", (layout.size,))]
    )
    traced = TracedPlan(plan, ordered.weights, 1)
    # Dynamo would break its graph at a function with a jvp. As a decorator, this would make the
    # import wait seconds for Dynamo.
    torch.compiler.allow_in_graph(_precondition)

    def precondition(grads: Any) -> Any:
        if isinstance(grads, Mapping):
            pieces = layout.unflatten(precondition(_joined(grads, layout)))
            return {name: pieces[name].to(grad.dtype) for name, grad in grads.items()}
        fits = isinstance(grads, Tensor) and grads.shape[-1:] == (layout.size,)
        if not fits or not grads.is_floating_point() or grads.device != device:
            raise InputError(
                f"Expected floating-point gradients on {device}: a tensor [..., {layout.size}], or "
                "a dict with the names of the model's trainable parameters."
            )
        if grads.dtype == torch.float64 and not wide:
            raise InputError(
                "The gradients are float64, and the model was not. Make the function from "
                "model.double()."
            )
        return _precondition(traced.handle, grads.to(dtype)).to(grads.dtype)

    return precondition


def _joined(grads: Mapping[str, Tensor], layout: Layout) -> Tensor:
    shapes = dict(zip(layout.names, layout.shapes, strict=True))
    odd = [name for name in shapes if name not in grads]
    odd += [n for n, g in grads.items() if not isinstance(g, Tensor) or g.shape != shapes.get(n)]
    if odd:
        raise InputError(
            f"The gradients and the model disagree about {some_of(odd)}. Give one for each "
            "trainable parameter, in its shape; for several tasks, use vmap."
        )
    return torch.cat([grads[name].flatten() for name in layout.names])
