"""Letting any optimizer step 16-bit parameters in float32."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer

from ..backends.interface import HALF_TYPES


@contextmanager
def standing_in(optimizer: Optimizer, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    """Shows the optimizer a float32 tensor in place of each of these parameters."""
    for param, stand_in in stand_ins.items():
        stand_in.requires_grad_().grad = None if param.grad is None else param.grad.float()
        state = optimizer.state.get(param, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dtype in HALF_TYPES:
                state[key] = value.float()
    try:
        _replace_params(optimizer, stand_ins)
        yield
    finally:
        _replace_params(optimizer, {stand_in: param for param, stand_in in stand_ins.items()})
        for param, stand_in in stand_ins.items():
            if stand_in.grad is None:  # the optimizer may have cleared it
                param.grad = None
            stand_in.requires_grad_(False).grad = None


def _replace_params(optimizer: Optimizer, replacements: dict[Tensor, Tensor]) -> None:
    if not replacements:
        return
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(param, param) for param in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
