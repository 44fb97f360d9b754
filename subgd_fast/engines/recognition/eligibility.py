"""Whether a model may run natively, by what tracing cannot see: hooks and overridden methods."""

from typing import Any

import torch
from torch import nn

from ...backends.networks import Unsupported
from ...models import EulerStateSpace

_KNOWN = {
    *(nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict),
    *(nn.Linear, nn.LSTM, EulerStateSpace, nn.Dropout, nn.Identity, nn.Flatten, nn.Unflatten),
    *(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Softplus),
    *(nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d, nn.Embedding, nn.Conv1d, nn.GRU),
    *(nn.ConstantPad1d, nn.ZeroPad1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d),
}
_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_MACHINERY = "__call__", "_call_impl", "_wrapped_call_impl", "train", "eval"


def check_eligible(model: nn.Module) -> None:
    if any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS):
        raise Unsupported("a hook is registered for all modules")
    for name, part in model.named_modules():
        label = f"{type(part).__name__} {name!r}" if name else type(part).__name__
        stock: Any = next(kind for kind in type(part).__mro__ if _is_stock(kind))
        if stock not in _KNOWN:
            raise Unsupported(f"{label} is not a native layer")
        if has_hooks(part):
            raise Unsupported(f"{label} has a hook")
        # A container has no forward pass to override.
        methods = [*_MACHINERY, *(["forward"] * (stock.forward is not nn.Module.forward))]
        if stock is EulerStateSpace:
            methods.append("check_inputs")
        for method in methods:
            if getattr(type(part), method) is not getattr(stock, method):
                raise Unsupported(f"{label} is a subclass with its own {method}()")
        if not {"forward", *methods}.isdisjoint(vars(part)) or part._compiled_call_impl:
            raise Unsupported(f"{label} has a method replaced or compiled")
    for name, param in model.named_parameters():
        if param._backward_hooks or param._post_accumulate_grad_hooks:
            raise Unsupported(f"parameter {name!r} has a hook")
        if type(param) is not nn.Parameter or param.layout != torch.strided:
            raise Unsupported(f"parameter {name!r} is not a plain tensor")
        if param.dtype != torch.float32:
            raise Unsupported(f"parameter {name!r} is {param.dtype}, not float32")


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, f"_{kind}") for kind in _HOOKS)


def _is_stock(kind: type) -> bool:
    return kind is EulerStateSpace or kind.__module__.startswith("torch.")
