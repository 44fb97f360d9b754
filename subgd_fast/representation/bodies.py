"""Copying a body, and putting a head on it."""

from collections import OrderedDict
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..backends.selection import checked_device
from ..engines.calling import call_model, prediction_of
from ..engines.flat_model import copy_module
from ..engines.randomness import TrialGenerator
from ..errors import InputError

Module = TypeVar("Module", bound=nn.Module)


class BodyAndHead(nn.Sequential):
    """For a body that takes several inputs or returns a mapping, in which `key` is the features."""

    key: str | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        body, *layers = self
        if args and kwargs:
            values = body(*args, **kwargs)
        else:
            values = call_model(body, kwargs or (args[0] if len(args) == 1 else args))
        values = features_in(values, self.key)
        for layer in layers:
            values = layer(values)
        return values


def features_in(outputs: Any, key: str | None) -> Tensor:
    return prediction_of(outputs, key, remedy="Name the features with features=")


def copy_of(body: Module, device: torch.device | str | None = None) -> Module:
    if not isinstance(body, nn.Module):
        raise InputError(f"The body must be a torch.nn.Module, not a {type(body).__name__}.")
    if any(isinstance(param, nn.UninitializedParameter) for param in body.parameters()):
        raise InputError("The body has lazy parameters. Run it once to give them a shape.")
    copied = cast(Module, copy_module(body))
    return copied if device is None else copied.to(checked_device(device))


def device_of(body: nn.Module, otherwise: torch.device) -> torch.device:
    device = next((t.device for t in chain(body.parameters(), body.buffers())), otherwise)
    if device.type == "meta":
        raise InputError("The body is on the meta device, which holds no values. Use a real one.")
    return device


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Heads are kept in float32 or wider."""
    return torch.promote_types(dtype, torch.float32)


def head_dtype(features: Tensor) -> torch.dtype:
    """The dtype of a layer that takes these features, also once autocast is over."""
    autocast = torch.is_autocast_enabled(features.device.type)
    return wide(features.dtype) if autocast else features.dtype


def with_head(
    body: nn.Module,
    weight: Tensor,
    bias: Tensor | None,
    scalar: bool,
    dtype: torch.dtype,
    calling: dict[str, Any] | None,
) -> nn.Sequential:
    """The body itself and then a new linear layer, in eval mode. See `calling_of`."""
    with TrialGenerator(torch.device("cpu")):  # its first weights must not use up the caller's
        head = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="cpu")
    head.weight = nn.Parameter(weight.to(dtype, copy=True))
    if bias is not None:
        head.bias = nn.Parameter(bias.to(dtype, copy=True))
    layers: OrderedDict[str, nn.Module] = OrderedDict(body=body, head=head)
    if scalar:
        layers["squeeze"] = nn.Flatten(-2)
    if calling is None:
        return nn.Sequential(layers).eval()
    network = BodyAndHead(layers).eval()
    network.key = calling.get("key")
    return network


def calling_of(network: nn.Sequential) -> dict[str, Any] | None:
    """None for a body from one tensor to another. Otherwise what a `BodyAndHead` needs."""
    return {"key": network.key} if isinstance(network, BodyAndHead) else None


def split(network: nn.Sequential) -> tuple[nn.Module, nn.Linear, bool]:
    """The body, the head, and whether the axis of outputs is dropped."""
    scalar = isinstance(network[-1], nn.Flatten)
    *layers, head = list(network)[: len(network) - scalar]
    assert isinstance(head, nn.Linear)
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers).eval(), head, scalar
