"""PEFT LoRA adapters. An adapted weight differs from the base's by scale · B A."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .entries import FLOAT_TYPES, Checkpoint, Entry, copy_from_rows, rows_holding
from .names import CONV1D_NAMES, unwrapped_name
from .ties import same_values

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])(\.weight)?")

# Under these, the difference is not scale · B A.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "lora_bias", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "arrow_config", "use_bdlora"),
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True, slots=True)
class LowRankDifference(Entry):
    a: Entry
    b: Entry
    scale: float
    transposed: bool

    @property
    def is_difference(self) -> bool:
        return True

    @property
    def scratch_bytes(self) -> int:
        return 12 * (self.a.size + self.b.size)

    def read_into(self, start: int, out: Tensor) -> None:
        lora_rank = self.a.shape[0]
        A, B = self.a.read().view(lora_rank, -1), self.b.read().view(-1, lora_rank)
        left, right = (A.T, B.T) if self.transposed else (B, A)
        first, stop, skipped = rows_holding(self.shape, start, len(out))
        copy_from_rows(self.scale * left[first:stop] @ right, skipped, out)


class LiveLayer(NamedTuple):
    """How a LoRA layer acts. A live layer tells this; for a saved one it is worked out."""

    parameter: str
    scale: float
    transposed: bool


def adapter_checkpoint(
    label: str,
    config: dict[str, Any],
    entries: Mapping[str, Entry],
    base: Checkpoint,
    live_layers: Mapping[str, LiveLayer] | None = None,
) -> Checkpoint:
    """Reads an adapter as differences from the base, under the base's names.

    Tensors that were saved whole (modules_to_save, biases) stay as they are.
    """
    check_config(label, config)
    whole: dict[str, Entry] = {}
    factors: dict[tuple[str, bool], dict[str, Entry]] = defaultdict(dict)
    for key, entry in entries.items():
        name = unwrapped_name(key)
        if match := _FACTOR.fullmatch(name):
            factors[match["module"], bool(match["embedding"])][match["factor"]] = entry
        elif "lora_" in name:
            raise _refusal(label, f"holds {key!r}, which is not a plain LoRA factor")
        elif ".modules_to_save." not in key and ".original_module." not in key:  # mere copies
            whole[name] = entry

    for (module, is_embedding), pair in factors.items():
        a, b = pair.get("A"), pair.get("B")
        if a is None or b is None or not _fit(a, b):
            raise InputError(f"{label} lacks a fitting A and B for {module!r}. Save it again.")
        lora_rank, shape = a.shape[0], (b.shape[0], *a.shape[1:])
        if live_layers is not None:
            parameter, scale, transposed = live_layers[module]
        else:
            divisor = math.sqrt(lora_rank) if config.get("use_rslora") else lora_rank
            scale = _alpha(label, config, module) / divisor
            if _is_applied_twice(module, entries, config):
                scale *= 2
            is_attention = in_base(f"{module}.in_proj_weight", base.entries)
            parameter = "in_proj_weight" if is_attention else "weight"
            transposed = is_embedding or _is_transposed(
                module, shape, in_base(f"{module}.{parameter}", base.entries), base, config
            )
        target = f"{module}.{parameter}"
        difference = LowRankDifference(
            shape[::-1] if transposed else shape, torch.float32, a, b, scale, transposed
        )
        # PEFT saves an adapted embedding's own weight too, when the vocabulary may have changed.
        own, known = whole.get(target), in_base(target, base.entries)
        if own is not None and known is not None and own.dtype in FLOAT_TYPES:
            own = None if known.dtype in FLOAT_TYPES and same_values(own, known) else own
        whole[target] = difference if own is None else _merged(label, module, own, difference)
    return Checkpoint(label, whole, is_adapter=True)


def _is_applied_twice(module: str, entries: Mapping[str, Entry], config: dict[str, Any]) -> bool:
    """Before 0.22, PEFT added nn.MultiheadAttention's out_proj twice, and still loads it so."""
    attention, _, last = module.rpartition(".")
    if last != "out_proj" or f"base_model.model.{attention}.lora_A.weight" not in entries:
        return False
    version = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?", str(config.get("peft_version")))
    if version is None:
        return True
    return tuple(map(int, version.groups()[:3])) < ((0, 21, 1) if version[4] else (0, 22, 0))


def in_base(name: str, base: Mapping[str, Entry]) -> Entry | None:
    """Finds a tensor in the base, which may have been saved without the outer modules' names."""
    while name and name not in base:
        name = name.partition(".")[2]
    return base.get(name)


def _is_transposed(
    module: str,
    shape: tuple[int, ...],
    stored: Entry | None,
    base: Checkpoint,
    config: dict[str, Any],
) -> bool:
    """Whether the base stores this weight as [inputs, outputs].

    The config is asked last: PEFT decides fan_in_fan_out for each layer, but saves only one value.
    """
    if len(shape) != 2:
        return False
    if stored is not None and shape[0] != shape[1]:
        return stored.shape == shape[::-1]
    return module.endswith(CONV1D_NAMES) if base.has_conv1d else bool(config.get("fan_in_fan_out"))


@dataclass(frozen=True, slots=True)
class _Merged(Entry):
    weight: Entry
    difference: Entry

    @property
    def scratch_bytes(self) -> int:
        return self.weight.scratch_bytes + self.difference.scratch_bytes

    def read_into(self, start: int, out: Tensor) -> None:
        out.copy_(self.weight.read(start, len(out)).add_(self.difference.read(start, len(out))))


def _merged(label: str, module: str, weight: Entry, difference: Entry) -> Entry:
    if weight.shape != difference.shape or weight.dtype not in FLOAT_TYPES:
        raise _refusal(label, f"holds a weight for {module!r} that does not fit its factors")
    return _Merged(weight.shape, torch.float32, weight, difference)


def _fit(a: Entry, b: Entry) -> bool:
    usable = all(len(e.shape) >= 2 and e.size and e.dtype in FLOAT_TYPES for e in (a, b))
    return usable and b.shape[1] == a.shape[0] and b.size == b.shape[0] * b.shape[1]


def _refusal(label: str, problem: str) -> InputError:
    return InputError(f"{label} {problem}. Merge it with PEFT's merge_and_unload(), and save that.")


def check_config(label: str, config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise _refusal(label, f"has peft_type={kind!r} in its config, and only 'LORA' can be read")
    for flag in ("use_rslora", "fan_in_fan_out"):  # the text "false" would count as true
        if (value := config.get(flag)) not in (True, False, None):
            raise InputError(f"{label} has {flag}={value!r} in its config. Write true or false.")
    for option in _UNSUPPORTED:
        if config.get(option):
            raise _refusal(label, f"sets {option}, so its difference is not scale · B A")
    start = config.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _STARTS_THAT_KEEP_THE_BASE:
        raise _refusal(label, f"began from init_lora_weights={start!r}, which changes the base")


def _alpha(label: str, config: dict[str, Any], module: str) -> float:
    """A module's lora_alpha, from alpha_pattern if that names it."""
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        special = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return float(next(special, config["lora_alpha"]))
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise InputError(
            f"{label} has no usable lora_alpha or alpha_pattern in its config. Save it again."
        ) from error
