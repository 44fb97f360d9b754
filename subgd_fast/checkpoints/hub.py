"""A base model by its name on the Hugging Face Hub, through huggingface_hub and its cache."""

import os
import re
from pathlib import Path
from typing import Any

from ..errors import InputError
from .opening import MODEL_FILES, read_weight_map

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_WEIGHTS = [name for name in MODEL_FILES if not name.startswith("adapter_")]
_TIMEOUT_SECONDS = 10

# By the class of huggingface_hub's error, the most specific first.
_CAUSES = {
    "GatedRepoError": "it is gated. Ask for access on its page, and run `hf auth login`",
    "RepositoryNotFoundError": "it is unknown or private. Check the name, or run `hf auth login`",
    "OfflineModeIsEnabled": "it is not in the cache. Check the name, or unset HF_HUB_OFFLINE",
    "HFValidationError": "it is no valid name. Check the path",
}


def could_be_hub_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None and not os.path.lexists(name)


def fetch_weights(name: str, *, looks_local: bool) -> Path:
    """The model's file of weights, or index of shards, in the cache. Only what it lacks is fetched.

    A name that `looks_local` is sought in the cache alone, so that a typo needs no network.
    """
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise _neither(name, "it needs huggingface_hub: pip install 'subgd_fast[large]'") from error
    try:
        if cached := _in_cache(hub, name):
            return cached
        if looks_local:
            raise _neither(
                name, f"it is not in the cache. Check the path, or run `hf download {name}`"
            )
        return _download(hub, name)
    except InputError:
        raise
    except Exception as error:  # those of its HTTP client share no narrower class across versions
        raise _neither(name, _cause(error)) from error


def _in_cache(hub: Any, name: str) -> Path | None:
    for file in _WEIGHTS:
        if isinstance(found := hub.try_to_load_from_cache(name, file), str):
            path = Path(found)
            if all((path.parent / shard).is_file() for shard in _shards(path)):
                return path
    return None


def _download(hub: Any, name: str) -> Path:
    # Unlike a download, this does not try again for half a minute when there is no network.
    listed = {file.rfilename for file in hub.model_info(name, timeout=_TIMEOUT_SECONDS).siblings}
    if (weights := next((file for file in _WEIGHTS if file in listed), None)) is None:
        if "adapter_config.json" in listed:
            raise _neither(name, "it is an adapter. Name the model that it adapts")
        raise _neither(name, f"it has none of {_WEIGHTS}. Download its weights, and name the file")
    if "config.json" in listed:
        hub.hf_hub_download(name, "config.json")
    path = Path(hub.hf_hub_download(name, weights))
    for shard in _shards(path):
        hub.hf_hub_download(name, shard, revision=path.parent.name)  # the index's own commit
    return path


def _shards(path: Path) -> list[str]:
    return sorted(set(read_weight_map(path).values())) if path.suffix == ".json" else []


def _cause(error: Exception) -> str:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return next(
        (cause for kind, cause in _CAUSES.items() if kind in kinds),
        f"it could not be fetched ({type(error).__name__}: {first_line}). Check the name, the "
        "connection and the room in the cache",
    )


def _neither(name: str, cause: str) -> InputError:
    return InputError(
        f"There is no checkpoint at the path {name}. As a model on the Hugging Face Hub, {cause}."
    )
