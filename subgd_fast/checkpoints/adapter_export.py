"""Writes changes to a model as a folder that PEFT loads as a LoRA adapter."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, check_count
from ..files import PathLike, atomic_write
from ..storage.safetensors_file import Writer
from .adapter_plan import AdapterPlan
from .low_rank import (
    Factors,
    Matrix,
    checked_matrix,
    dense,
    factors_of,
    matrix_shape,
    squared_norm,
    summed,
    working_copy,
)
from .names import joined
from .peft_model import is_conv1d, persistent_buffers, stores_transposed
from .plain_view import PlainView, Site

Changes = Mapping[str, Tensor | tuple[Tensor, Tensor]]

_NO_TARGETS = "dummy-target-modules"  # PEFT's word for it; it refuses an empty list


def write_adapter(
    model: nn.Module, changes: Changes, folder: PathLike, rank: int | None = None
) -> float:
    """Writes `model` plus `changes` as an adapter of the plain model, a PeftModel's own included.

    A change has its parameter's shape, or is (left [R, m], right [R, k]) for leftᵀ right, with
    the parameter viewed as [shape[0], rest]. Each is fetched once. `rank` cuts every matrix that
    becomes LoRA; what PEFT can only hold whole stays exact. Returns the relative Frobenius error.
    """
    if rank is not None:
        check_count("rank", rank, 1)
    if Path(folder).exists() and not Path(folder).is_dir():
        raise InputError(f"Cannot write an adapter to {folder}: it is a file. Name a folder.")
    view = PlainView(model)
    names = _names_by_parameter(model, view, changes)
    if not names and not view.own_layers:
        raise InputError("No parameter is changed, so there is no adapter. Adapt the model first.")
    contents = _Contents(view, AdapterPlan(view, names), changes, names, rank)
    _write_files(Path(folder), contents.config(), contents.tensors)
    return math.sqrt(contents.lost / contents.total) if contents.lost and contents.total else 0.0


def _names_by_parameter(model: nn.Module, view: PlainView, changes: Changes) -> dict[Tensor, str]:
    params: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    factors = {factor for layer in view.own_layers.values() for factor in (layer.a, layer.b)}
    names: dict[Tensor, str] = {}
    for name in changes:
        if (param := params.get(name)) is None:
            raise InputError(
                f"The model has no parameter {name!r}. Use the names of model.named_parameters()."
            )
        if param not in view.sites and param not in factors:
            raise InputError(
                f"The active adapter does not use {name!r}. Leave it out, or call set_adapter()."
            )
        if (other := names.setdefault(param, name)) != name:
            raise InputError(f"{other!r} and {name!r} are one tied weight. Give its change once.")
    return names


class _Contents:
    """The adapter's tensors under PEFT's keys, with the squared norms that were there and lost."""

    def __init__(
        self,
        view: PlainView,
        plan: AdapterPlan,
        changes: Changes,
        names: dict[Tensor, str],
        rank: int | None,
    ) -> None:
        self._view, self._plan, self._changes, self._names = view, plan, changes, names
        self._ranks: dict[str, int] = {}
        self.tensors: dict[str, Tensor] = {}
        self.total = self.lost = 0.0
        for param in view.sites:
            self._add_whole(param)
        params = {site: param for param, sites in view.sites.items() for site in sites}
        for path, module in view.modules.items():
            if path in plan.targets:
                self._add_lora(path, {site: params[site] for site in plan.matrices_of(path)}, rank)
            elif plan.is_saved(path):  # PEFT wants all its state, such as BatchNorm's statistics
                buffers = persistent_buffers(module).items()
                self.tensors |= {self._key(Site(path, leaf)): buffer for leaf, buffer in buffers}

    def _add_whole(self, param: Tensor) -> None:
        plan, sites = self._plan, self._view.sites[param]
        if not (sites := [s for s in sites if param in plan.in_place or plan.is_saved(s.path)]):
            return
        changed = self._changed(param)
        for site in sites:
            value = changed
            if site in self._view.own_layers and plan.is_saved(site.path):
                value = value + dense(self._own_factors(site, param)).view(param.shape)
            self.tensors[self._key(site)] = value.to(param.dtype)
        self.total += squared_norm(value - working_copy(self._view.originals[site], param))

    def _add_lora(self, path: str, params: dict[Site, Tensor], rank: int | None) -> None:
        found: dict[Site, Factors] = {}
        for site, param in params.items():
            no_terms = (torch.zeros(0, n, device="cpu") for n in matrix_shape(param.shape))
            parts: list[Matrix] = [Factors(*(working_copy(part, param) for part in no_terms))]
            if site in self._view.own_layers:
                parts = [self._own_factors(site, param)]
            if param in self._names and len(self._view.sites[param]) == 1:  # a tied one is whole
                parts.append(self._fetch(param))
            matrix = summed(parts)
            found[site], lost = factors_of(matrix, rank)
            self.lost += lost
            self.total += 0.0 if rank is None else squared_norm(matrix)

        # PEFT gives an attention's two matrices one rank, and allows none to be zero.
        terms = self._ranks[path] = max(1, *(len(factors.left) for factors in found.values()))
        for site, factors in found.items():
            left, right = factors.padded_to(terms)
            layer, shape = self._view.modules[site.path], params[site].shape
            if stores_transposed(layer):
                A, B = left, right.T
            else:
                A = right.reshape(terms, *shape[1:])
                B = left.T.reshape(-1, terms, *[1] * len(shape[2:]))
            inner = path if site.path == path else f"{path}.base_layer.out_proj"
            leaf = "lora_embedding_{}" if isinstance(layer, nn.Embedding) else "lora_{}.weight"
            self.tensors |= {f"{inner}.{leaf.format(x)}": t for x, t in (("A", A), ("B", B))}

    def _fetch(self, param: Tensor) -> Matrix:
        name = self._names[param]
        return checked_matrix(name, self._changes[name], param)

    def _changed(self, param: Tensor) -> Tensor:
        value = working_copy(param, param)
        return (
            value + dense(self._fetch(param)).view(param.shape) if param in self._names else value
        )

    def _own_factors(self, site: Site, weight: Tensor) -> Factors:
        a, b, described = self._view.own_layers[site]
        A, B = (working_copy(self._changed(factor), weight).flatten(1) for factor in (a, b))
        scaled = described.scale * B.T
        return Factors(A, scaled) if described.transposed else Factors(scaled, A)

    def _key(self, site: Site) -> str:
        layer = self._plan.layer_of(site.path)
        if layer not in self._plan.targets:
            return site.name
        inner = "" if layer == site.path else "out_proj.base_layer"
        return f"{layer}.base_layer.{joined(inner, site.leaf)}"

    def config(self) -> dict[str, Any]:
        view, plan = self._view, self._plan
        usual = Counter(self._ranks.values()).most_common(1)[0][0] if self._ranks else 1
        # The keys are patterns, and unanchored they match the end of a longer path too.
        others = {f"^{re.escape(path)}": r for path, r in self._ranks.items() if r != usual}
        layers = [view.modules[path] for path in plan.targets]
        has_attention = any(isinstance(layer, nn.MultiheadAttention) for layer in layers)
        source = view.own_config.get("base_model_name_or_path")
        return {
            "peft_type": "LORA",
            # It adds heads to modules_to_save, which only a PeftModel has done already.
            "task_type": view.own_config["task_type"] if view.is_peft_model else None,
            "base_model_name_or_path": source or getattr(view.root, "name_or_path", None) or None,
            "inference_mode": True,
            "target_modules": self._target_modules(),
            **{"r": usual, "rank_pattern": others},
            **{"lora_alpha": usual, "alpha_pattern": others},  # so that every scale is 1
            "fan_in_fan_out": any(map(is_conv1d, layers)),
            "bias": self._bias_option(),
            "modules_to_save": sorted(plan.saved) or None,
            **({"ensure_weight_tying": True} if plan.ties_copies else {}),
            # Without a version, PEFT doubles out_proj's LoRA, as it did by mistake until this one.
            **({"peft_version": "0.22.0"} if has_attention else {}),
        }

    def _target_modules(self) -> list[str] | str:
        """A list matches the ends of paths. Where that takes in too much, a pattern is exact."""
        endings = tuple(f".{path}" for path in self._ranks)
        if any(p.endswith(endings) and p not in self._ranks for p in self._view.modules):
            return "|".join(map(re.escape, self._ranks))
        return list(self._ranks) or _NO_TARGETS

    def _bias_option(self) -> str:
        plan = self._plan
        sites = (site for param in plan.in_place for site in self._view.sites[param])
        paths = {s.path for s in sites if s.leaf == "bias" and not plan.is_saved(s.path)}
        return "none" if not paths else "lora_only" if paths <= plan.targets else "all"


def _write_files(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Neither file takes its place before both are written."""
    tensors = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    specs = {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with (
        atomic_write(folder / "adapter_config.json") as config_file,
        atomic_write(folder / "adapter_model.safetensors") as weights_file,
        weights_file.open("wb") as file,
    ):
        config_file.write_text(json.dumps(config, indent=2) + "\n")
        writer = Writer(file.fileno(), specs, {"format": "pt"})
        for key, tensor in tensors.items():
            writer.write(key, 0, tensor)
