"""A live model that PEFT has wrapped or injected adapters into. PEFT itself is never imported."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError, some_of
from .entries import Checkpoint, HeldTensor
from .lora import LiveLayer, adapter_checkpoint, check_config
from .names import joined, plain_path, saved_copy_of, unwrapped_name


class ActiveLora(NamedTuple):
    """A model's active adapter, under the model's own names."""

    config: dict[str, Any]
    layers: dict[str, LiveLayer]
    factors: dict[str, tuple[Tensor, Tensor]]  # A and B of each layer
    whole: dict[str, Tensor]  # the biases that it trains, and the state of its saved modules


def has_adapters(model: nn.Module) -> bool:
    return any(map(_is_tuner_layer, model.modules()))


def base_weights(model: nn.Module) -> set[str]:
    """The names of the parameters that would be the plain model's. Empty without adapters.

    That leaves out the adapters' own, and each copy of a saved module but the one that runs.
    """
    if not has_adapters(model):
        return set()
    in_use = {param for _, param in weights_in_use(model)}
    return {name for name, param in model.named_parameters() if param in in_use}


def weights_in_use(model: nn.Module) -> list[tuple[str, Tensor]]:
    """The parameters of `base_weights`, tied ones under all their names."""
    return [
        (joined(path, name), param)
        for path, module in plain_modules(model, running=True)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def effective_state(
    model: nn.Module, changed: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What decides a model's outputs, by plain names: its weights, and its adapters' own state.

    A LoRA layer whose B is zero adds nothing, and is left out unless it is about to be `changed`.
    """
    weights = {unwrapped_name(name): param for name, param in weights_in_use(model)}
    adapters: dict[str, Tensor] = {}
    for path, layer in model.named_modules():
        scalings: dict[str, float] = getattr(layer, "scaling", {}) if _is_tuner_layer(layer) else {}
        for adapter in (a for a in scalings if a in getattr(layer, "active_adapters", ())):
            factors = {
                name: param
                for name, param in layer.named_parameters(path)
                if name.startswith(f"{path}.lora_") and adapter in name.split(".")[-2:]
            }
            if not all(map(Tensor.any, factors.values())) and set(factors).isdisjoint(changed):
                continue
            adapters |= {unwrapped_name(name): param for name, param in factors.items()}
            adapters[f"{plain_path(path)}.{adapter}"] = torch.tensor(
                scalings[adapter], device="cpu"
            )
    return weights, adapters


def plain_modules(
    module: nn.Module, *, running: bool, path: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Like named_modules(), without PEFT's layers. The paths keep PEFT's segments.

    A saved module is the copy that is `running`, or else the original.
    """
    if _is_tuner_layer(module):
        module.named_modules()  # makes PEFT's attention register the weights that a call removes
        children = {"base_layer": module.get_submodule("base_layer")}
    elif is_saved_module(module):
        inner = running_copy(module) if running else "original_module"
        children = {inner: module.get_submodule(inner)}
    else:
        yield path, module
        children = {name: child for name, child in module._modules.items() if child is not None}
    for name, child in children.items():
        yield from plain_modules(child, running=running, path=joined(path, name))


def is_saved_module(module: nn.Module) -> bool:
    """Whether this is the wrapper that PEFT puts around each of modules_to_save."""
    return {"original_module", "modules_to_save"} <= module._modules.keys()


def running_copy(wrapper: Any) -> str:
    """The path within a saved module's wrapper of the copy that a call runs."""
    active = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    if wrapper.disable_adapters or not active:
        return "original_module"
    return f"modules_to_save.{active[0]}"


def base_state(model: nn.Module) -> dict[str, Any]:
    """The part of the state dict that the model had before PEFT wrapped it."""
    _check_not_merged(model, "The base model")
    paths = {path for path, _ in plain_modules(model, running=False)}
    return {n: t for n, t in model.state_dict().items() if n.rpartition(".")[0] in paths}


def live_adapter(model: nn.Module, values: Mapping[str, Tensor], label: str) -> Checkpoint:
    """The model's active LoRA adapter, as if it had been saved and opened. Nothing is copied.

    `values` stand in for the parameters that have their names in model.named_parameters().
    """
    adapter = active_lora(model, label)
    tensors = dict(adapter.whole)
    for path, (a, b) in adapter.factors.items():
        tensors |= {f"{path}.lora_A": a, f"{path}.lora_B": b}
    stand_ins = _stand_ins(model, values, label)
    tensors |= {n: p for n, p in weights_in_use(model) if p.requires_grad or p in stand_ins}
    used = set(tensors.values())
    if idle := [n for n, p in model.named_parameters() if p in stand_ins and p not in used]:
        raise InputError(
            f"{label} has values for {some_of(idle)}, which the active adapter does "
            "not use. Leave them out, or call set_adapter() first."
        )
    entries = {
        # A saved adapter has this prefix, whether or not the model has.
        f"base_model.model.{unwrapped_name(name)}": HeldTensor.of(stand_ins.get(t, t), False)
        for name, t in tensors.items()
    }
    known = {plain_path(path): layer for path, layer in adapter.layers.items()}
    return adapter_checkpoint(label, adapter.config, entries, Checkpoint(label, {}), known)


def _whole_tensors(
    model: nn.Module, config: dict[str, Any], layers: Mapping[str, Any]
) -> dict[str, Tensor]:
    """What an adapter holds beside its factors. In inference mode none of it is trainable."""
    biases = {f"{path}.base_layer.bias" for path in layers if config.get("bias") == "lora_only"}
    tensors = {
        name: param
        for name, param in weights_in_use(model)
        if saved_copy_of(name) is not None
        or name in biases
        or (config.get("bias") == "all" and name.rpartition(".")[2] == "bias")
    }
    for path, module in plain_modules(model, running=True):
        if saved_copy_of(f"{path}.") is not None:
            tensors |= {f"{path}.{name}": t for name, t in persistent_buffers(module).items()}
    return tensors


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {name: t for name, t in buffers if name not in module._non_persistent_buffers_set}


def _stand_ins(model: nn.Module, values: Mapping[str, Tensor], label: str) -> dict[Tensor, Tensor]:
    params: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for name, value in values.items():
        if name not in params or value.shape != params[name].shape:
            raise InputError(
                f"{label} has {name!r} in shape {list(value.shape)}, and the model has no such "
                "parameter. Use the names and shapes of model.named_parameters()."
            )
    return {params[name]: value for name, value in values.items()}


def _factors(layer: Any, adapter: str) -> tuple[Tensor, Tensor]:
    if adapter in layer.lora_A:
        return layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    return layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]


def _described(layer: Any, adapter: str) -> LiveLayer:
    inner = layer.get_base_layer()
    return LiveLayer(
        "in_proj_weight" if isinstance(inner, nn.MultiheadAttention) else "weight",
        float(layer.scaling[adapter]),
        transposed=stores_transposed(inner),
    )


def stores_transposed(layer: nn.Module) -> bool:
    """Whether the weight is [inputs, outputs]."""
    return isinstance(layer, nn.Embedding) or is_conv1d(layer)


def is_conv1d(layer: nn.Module) -> bool:
    """Whether this is Hugging Face's Conv1D, which is a linear layer."""
    kinds = type(layer).__mro__
    return any(k.__name__ == "Conv1D" and k.__module__.startswith("transformers.") for k in kinds)


def active_lora(model: nn.Module, label: str) -> ActiveLora:
    """Refuses all but one active adapter whose differences are scale · B A."""
    _check_not_merged(model, label)
    layers: dict[str, Any] = {p: m for p, m in model.named_modules() if _is_tuner_layer(m)}
    if any(layer.disable_adapters for layer in layers.values()):
        raise InputError(
            f"{label} has its adapters disabled. Leave disable_adapter(), or call "
            "enable_adapter_layers()."
        )
    active = sorted({name for layer in layers.values() for name in layer.active_adapters})
    if not active:
        raise InputError(f"{label} has no active LoRA adapter. Add one with get_peft_model().")
    if len(active) > 1:
        raise InputError(
            f"{label} has several active adapters, {some_of(active)}. Choose one with "
            "set_adapter(), or join them with add_weighted_adapter()."
        )
    adapter = active[0]
    configs = (vars(module).get("peft_config") or {} for module in model.modules())
    if (config := next((vars(c[adapter]) for c in configs if adapter in c), None)) is None:
        raise InputError(f"{label} lacks the config of {adapter!r}. Pass the whole PeftModel.")
    if (kind := getattr(config["peft_type"], "value", config["peft_type"])) != "LORA":
        raise _not_plain_lora(label, f"an adapter of type {kind}")
    layers = {p: layer for p, layer in layers.items() if adapter in getattr(layer, "scaling", ())}
    for path, layer in layers.items():
        variant = getattr(layer, "lora_variant", {}).get(adapter)
        if variant and not type(variant).__name__.startswith("MiCA"):  # which only freezes B
            raise _not_plain_lora(label, f"a {type(variant).__name__} at {path!r}")
        if getattr(layer.get_base_layer(), "groups", 1) != 1:
            raise _not_plain_lora(label, f"an adapter on the grouped convolution {path!r}")
    check_config(label, config)
    return ActiveLora(
        config,
        {path: _described(layer, adapter) for path, layer in layers.items()},
        {path: _factors(layer, adapter) for path, layer in layers.items()},
        _whole_tensors(model, config, layers),
    )


def _not_plain_lora(label: str, what: str) -> InputError:
    return InputError(
        f"{label} has {what}, whose difference is not scale · B A. Use plain LoRA, or merge it "
        "with merge_and_unload() and use the model that this returns."
    )


def _check_not_merged(model: nn.Module, label: str) -> None:
    if any(_is_tuner_layer(module) and module.merged for module in model.modules()):
        raise InputError(
            f"{label} has an adapter merged into its weights, so they are not the base's. Call "
            "unmerge_adapter() first."
        )


def _is_tuner_layer(module: nn.Module) -> bool:
    return "base_layer" in module._modules and hasattr(type(module), "adapter_layer_names")
