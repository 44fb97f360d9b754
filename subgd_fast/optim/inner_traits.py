"""What `Preconditioned` must know of an optimizer that is not one of torch's."""

import inspect

from torch import Tensor
from torch.optim import Optimizer

_NEAR = 0.1  # as a share of a weight's norm


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.")


def own_methods(optimizer: Optimizer) -> list[str]:
    """Such as a schedule-free optimizer's `eval`, or SAM's `first_step`. Any may move weights."""
    if is_torchs(optimizer):
        return []
    names = (name for name in dir(type(optimizer)) if not name.startswith("_"))
    return [
        name
        for name in names
        if not hasattr(Optimizer, name)
        and inspect.isfunction(inspect.getattr_static(optimizer, name))
    ]


def remembers_weights(optimizer: Optimizer, weights: dict[Tensor, Tensor]) -> bool:
    """Whether its state holds a point near the `weights` of its parameters, to return to later."""
    return any(
        isinstance(value, Tensor)
        and value.shape == own.shape
        and bool((value - own).norm() < _NEAR * own.norm())
        for param, own in weights.items()
        if own.numel() > 1
        for value in optimizer.state.get(param, {}).values()
    )
