"""A module as a function of one flat parameter vector."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..errors import InputError
from ..subspace.layout import Layout, common_device, trainable


def _copy_module(module: nn.Module) -> nn.Module:
    # deepcopy refuses computed tensors, such as the weight that the old weight_norm caches.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)


class FlatModel:
    """Works on a copy, so the caller's model is never changed, and may change later.

    Buffers are frozen: a task is its weight difference and nothing else. Layers with running
    statistics therefore normalize by the base's, in training too.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        params = trainable(model)
        self.layout = Layout.of(params)
        self.device = common_device(params.values())
        self._dtypes = {name: param.dtype for name, param in params.items()}
        # Weights are kept in float32 or wider, so that small steps add up.
        self.dtype = torch.float64 if torch.float64 in self._dtypes.values() else torch.float32
        self.base = torch.cat([p.detach().reshape(-1).to(self.dtype) for p in params.values()])

        self.module = _copy_module(model)
        self._training = [
            part
            for part in self.module.modules()
            if part.training and not getattr(part, "track_running_stats", False)
        ]
        self.module.eval()
        self._buffers = dict(self.module.named_buffers())

    def __call__(self, theta: Tensor, inputs: Tensor) -> Any:
        params = {
            name: p.to(self._dtypes[name]) for name, p in self.layout.unflatten(theta).items()
        }
        buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
        # The inputs are copied because a first layer may work in place.
        return functional_call(self.module, (params, buffers), (inputs.clone(),))

    @contextmanager
    def training(self) -> Iterator[None]:
        """Each layer in the mode that the caller's model had. Outside, all are in eval mode."""
        for part in self._training:
            part.training = True
        try:
            yield
        finally:
            for part in self._training:
                part.training = False

    def with_weights(self, theta: Tensor) -> nn.Module:
        module = _copy_module(self.module)
        with torch.no_grad():
            for name, value in self.layout.unflatten(theta).items():
                module.get_parameter(name).copy_(value)
        return module
