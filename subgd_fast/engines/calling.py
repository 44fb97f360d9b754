"""Handing inputs to a model, and finding the prediction or the loss among its outputs."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import Parameter, Signature, signature
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MODEL_ERRORS, InputError, SubGDError, some_of

_USUAL_OUTPUTS = "logits", "last_hidden_state"  # as Transformers names them


def call_model(module: nn.Module, inputs: Any, run: Callable[..., Any] | None = None) -> Any:
    """A tuple or a dict is spread over the arguments of `forward` if they fit, and is otherwise
    its one argument. `run` takes those arguments in place of the module."""
    run = run or module
    if isinstance(inputs, Tensor):
        return run(inputs)
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    if (misfit := _misfit(*_arguments_of(module), len(args), tuple(kwargs))) is None:
        return run(*args, **kwargs)
    try:
        return run(inputs)
    except SubGDError:
        raise
    except (*MODEL_ERRORS, AttributeError) as error:
        raise TypeError(
            f"the inputs do not fit the arguments of forward ({misfit}), so it got them as one "
            f"{type(inputs).__name__}, and failed: {str(error).rstrip('.')}. Look at how the pairs "
            "are nested"
        ) from error


def _arguments_of(module: Any) -> tuple[Any, bool]:
    """The function whose arguments count, or their names; and whether the first is `self`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _arguments_of(module.module)
    if "_orig_mod" in module._modules:  # under torch.compile
        return _arguments_of(module._orig_mod)
    if hasattr(type(module), "get_base_model"):  # under PEFT
        return _arguments_of(module.get_base_model())
    if isinstance(forward := module.forward, torch.ScriptMethod):
        return tuple((a.name, a.has_default_value()) for a in forward.schema.arguments), True
    return getattr(forward, "__func__", forward), hasattr(forward, "__func__")


@lru_cache(maxsize=64)
def _misfit(forward: Any, has_self: bool, count: int, names: tuple[str, ...]) -> str | None:
    if isinstance(forward, tuple):
        kind, none = Parameter.POSITIONAL_OR_KEYWORD, Parameter.empty
        known = Signature([Parameter(n, kind, default=0 if d else none) for n, d in forward])
    else:
        known = signature(forward)
    try:
        known.bind(*range(count + has_self), **dict.fromkeys(names))
    except TypeError as error:
        return str(error)
    return None


def prediction_of(
    outputs: Any, key: str | None = None, remedy: str = "Name one, with targets as {name: y}"
) -> Tensor:
    """The outputs if they are a tensor. In a mapping: `key`, a usual name or the only candidate."""
    if isinstance(outputs, Mapping):
        keys = [k for k, part in outputs.items() if _is_real(part) and k != "loss"]
        chosen = [key] if key else [k for k in _USUAL_OUTPUTS if k in keys][:1] or keys
        if len(chosen) != 1 or chosen[0] not in keys:
            cause = f"{key!r} is not among them" if key else "it is not clear which to take"
            raise InputError(f"The model returns {some_of(keys)}, and {cause}. {remedy}.")
        return outputs[chosen[0]]
    if not _is_real(outputs):
        raise InputError(
            "This needs a model that returns one floating-point tensor, or a mapping that holds "
            f"one, not a {getattr(outputs, 'dtype', type(outputs).__name__)}. Wrap the model in a "
            "module that returns only its prediction."
        )
    return outputs


def own_loss_of(outputs: Any, tasks: int = 1) -> Tensor | None:
    """The loss among a model's outputs, with one number for each of `tasks`, or else None."""
    if isinstance(outputs, Mapping):
        loss = outputs.get("loss")
    else:  # a tuple starts with it, and a model may also return nothing else
        loss = getattr(outputs, "loss", outputs[0] if isinstance(outputs, tuple) else outputs)
    if not isinstance(loss, Tensor) or loss.numel() != tasks:
        return None
    return loss.reshape(()) if tasks == 1 else loss if loss.ndim == 1 else None


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
