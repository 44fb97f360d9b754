"""From a path or a live model to a checkpoint, whatever its format."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import InputError
from . import safetensors_file, torch_file
from .entries import Checkpoint, Entry, HeldTensor, check_limits
from .lora import adapter_checkpoint
from .mixed_folders import the_tuned_one
from .names import natural_order, plain_name, renamed, unwrapped_name, with_plain_names
from .peft_model import base_state, has_adapters
from .selection import Selection

# The files by which a folder is one model, the preferred first.
MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)


def open_task(path: Path, base: Checkpoint, rename: Mapping[str, str]) -> Checkpoint:
    """As `open_checkpoint`, but an adapter beside a folder's model is not overlooked."""
    opened = open_checkpoint(path, base, rename)
    if path.name in MODEL_FILES and not opened.is_adapter:
        for beside in (path.with_name(name) for name in MODEL_FILES if name.startswith("adapter")):
            if beside.is_file():
                return the_tuned_one(opened, open_checkpoint(beside, base, rename), base)
    return opened


def open_checkpoint(
    path: Path, base: Checkpoint | None = None, rename: Mapping[str, str] | None = None
) -> Checkpoint:
    """`path` is a file of weights, or an index of shards. An adapter is read against `base`."""
    stored, metadata = (_read_shards(path), {}) if path.suffix == ".json" else _read_file(path)
    label = str(path)
    entries = with_plain_names(label, renamed(label, stored, rename or {}))
    if path.stem == "adapter_model":
        config = _read_json(path.with_name("adapter_config.json"))
        return adapter_checkpoint(label, config, entries, base or Checkpoint(label, {}))
    if (
        base
        and not base.wrapped
        and _has_lora_factors(entries)
        and not _has_lora_factors(base.entries)
    ):
        raise InputError(
            f"{path} holds LoRA factors without their config. Save the adapter with PEFT's "
            "save_pretrained(), and name that folder."
        )
    model_config = path.with_name("config.json")
    is_base_with_config = base is None and path.name in MODEL_FILES and model_config.is_file()
    ties = is_base_with_config and _read_json(model_config).get("tie_word_embeddings") is True
    return Checkpoint(label, entries, ties_embeddings=ties, format=metadata.get("format"))


def open_module(model: nn.Module, selection: Selection) -> tuple[Checkpoint, Selection]:
    """A live model as a base checkpoint, and the selection narrowed to what it trains.

    A PeftModel is opened as the plain model within it, none of whose parameters counts as frozen.
    """
    opened, frozen = _open_state(model, selection)
    if has_adapters(model):
        state = {unwrapped_name(name): value for name, value in base_state(model).items()}
        wanted = {unwrapped_name(n) for n, _ in model.named_parameters(remove_duplicate=False)}
        opened = Checkpoint("model", _held(state), wrapped=(opened, frozen))
        frozen = frozenset(() if selection.buffers else state.keys() - wanted)
    return opened, replace(selection, buffers=True, frozen=frozen)


def _open_state(model: nn.Module, selection: Selection) -> tuple[Checkpoint, frozenset[str]]:
    """A model's state dict, and the names in it that are not trained."""
    state = with_plain_names("The base model", model.state_dict())
    params = model.named_parameters(remove_duplicate=False)
    wanted = {plain_name(name) for name, param in params if param.requires_grad}
    if selection.buffers:
        wanted |= {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    return Checkpoint("model", _held(state)), frozenset(state.keys() - wanted)


def _held(state: Mapping[str, Any]) -> dict[str, Entry]:
    return {n: HeldTensor.of(t, counted=False) for n, t in state.items() if hasattr(t, "shape")}


def _has_lora_factors(entries: Mapping[str, Entry]) -> bool:
    return any(".lora_A" in name for name in entries)


def _read_file(path: Path) -> tuple[Mapping[str, Entry], dict[str, str]]:
    """Returns the tensors and the metadata of a safetensors or torch.save file."""
    with path.open("rb") as file:
        start = file.read(9)
    if path.suffix == ".safetensors" or (start[8:] == b"{" and not start.startswith(b"PK\3\4")):
        return safetensors_file.read_entries(path)
    return torch_file.read_entries(path), {}


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Copy the checkpoint's whole folder.")
    check_limits(path, header_bytes=path.stat().st_size)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut off or not JSON ({error}). Copy it again.") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no JSON object. Copy it again.")
    return document


def read_weight_map(index: Path) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    shard_of = _read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise InputError(
            f"{index} has no weight_map of file names. Name a checkpoint or its index."
        )
    check_limits(index, tensors=len(shard_of))
    return shard_of


def _read_shards(index: Path) -> dict[str, Entry]:
    shard_of = read_weight_map(index)
    names = dict.fromkeys(shard_of.values())
    shards = {name: _read_file(_shard_path(index, name))[0] for name in names}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise InputError(
                f"{index} puts {name!r} in {shard}, which does not hold it. Copy the folder again."
            )
    return {name: shards[shard_of[name]][name] for name in sorted(shard_of, key=natural_order)}


def _shard_path(index: Path, shard: str) -> Path:
    folder = index.parent.resolve()
    # Hugging Face's cache links a snapshot's files to the model's blobs, and may link those on to
    # blobs that all its models share.
    models = [p.parent for p in folder.parents if p.name == "snapshots"]
    caches = [model.parent for model in models if model.name.startswith("models--")]
    blobs = [place / "blobs" for place in (*models, *caches)]
    plain = shard.isprintable() and not Path(shard).is_absolute() and ".." not in Path(shard).parts
    if not plain or not any(map((folder / shard).resolve().is_relative_to, [folder, *blobs])):
        raise InputError(
            f"{index} points to {shard!r}, outside its folder. Move the shard into it."
        )
    if not (folder / shard).is_file():
        raise InputError(f"{index} names the shard {shard!r}, which is missing. Copy it there.")
    return index.parent / shard
