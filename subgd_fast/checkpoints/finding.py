"""From files, folders and wildcards to one file per checkpoint."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..errors import InputError, some_of, warn
from ..files import PathLike
from .hub import could_be_hub_name, fetch_weights
from .names import natural_order
from .opening import MODEL_FILES

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.")
_INDEX = re.compile(r"\.index(\.\w+)?\.json$")  # with or without a variant
_TRAINER_FILES = ("optimizer", "scheduler", "scaler", "training_args", "rng_state")


def find_base(path: PathLike) -> Path:
    """The base's file. A string that is no local path may name a model on the Hugging Face Hub."""
    if isinstance(path, str) and could_be_hub_name(path):
        in_a_folder = os.path.isdir(os.path.dirname(path))
        return fetch_weights(path, looks_local=in_a_folder or path.endswith((*_SUFFIXES, ".json")))
    found = _expand(path)
    if len(found) > 1:
        raise InputError(
            f"The base {path} is several checkpoints: {some_of(list(map(str, found)))}. Name one."
        )
    return found[0]


def find_checkpoints(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable):
        return _expand(paths)
    return [file for path in paths for file in _expand(path)]


def check_one_per_task(found: Sequence[Path]) -> None:
    if not found:
        raise InputError("There are no checkpoints beside the base. Name the fine-tuned ones.")
    if len({path.resolve() for path in found}) < len(found):
        warn("Some checkpoints are named more than once, and count as often.")
    runs = Counter(_run_of(file) for file in found)
    if len(runs) > 1 and (repeated := [str(run) for run, count in runs.items() if count > 1]):
        warn(
            f"Each of several snapshots in {some_of(repeated, 2)} counts as a task. For one task "
            "per run, name only its last checkpoint."
        )


def _run_of(file: Path) -> Path:
    """The folder of the training run that left this snapshot, or else the file itself."""
    if re.fullmatch(r"checkpoint-\d+", file.parent.name):
        return file.parent.parent
    return file.parent if file.name == "last.ckpt" or file.name.startswith("epoch=") else file


def _expand(pattern: PathLike) -> list[Path]:
    if not isinstance(pattern, str | os.PathLike):
        raise InputError(f"A checkpoint is named by a path, not by a {type(pattern).__name__}.")
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _within(path)
    else:
        hits = sorted(glob.glob(str(path), recursive=True), key=natural_order)
        if not hits:
            raise InputError(f"There is no checkpoint {pattern}. Check the path.")
        found = _among(map(Path, hits), lambda hit: hit.suffix in (*_SUFFIXES, path.suffix or None))
    if not found:
        raise InputError(
            f"{pattern} holds no checkpoint: no file ends in one of {list(_SUFFIXES)}."
        )
    return list(dict.fromkeys(found))


def _within(folder: Path) -> list[Path]:
    for name in MODEL_FILES:
        if (folder / name).is_file():
            return [folder / name]
    children = sorted(folder.glob("[!.]*"), key=lambda child: natural_order(child.name))
    return _among(children, lambda child: child.suffix in _SUFFIXES)


def _index_of(shard: Path) -> Path:
    """A shard's index file: the one named after it, or else the only one in its folder."""
    whole = _SHARD.sub(".", shard.name)
    own = shard.with_name(f"{whole}.index.json")
    stem, _, variant = whole.removesuffix(shard.suffix).rpartition(".")  # as in model.fp16
    for index in (own, shard.with_name(f"{stem}{shard.suffix}.index.{variant}.json")):
        if index.is_file():
            return index
    for pattern in (f"[!.]*{shard.suffix}.index.json", "[!.]*.index.json"):
        if len(indexes := list(shard.parent.glob(pattern))) == 1:
            return indexes[0]
    raise InputError(f"{shard} is a shard, but its folder has no {own.name}. Copy that too.")


def _among(paths: Iterable[Path], is_weights: Callable[[Path], bool]) -> list[Path]:
    found = []
    for path in paths:
        if path.is_dir():
            found += _within(path)
        elif _SHARD.search(path.name):
            found.append(_index_of(path))
        elif _INDEX.search(path.name) or (
            is_weights(path) and path.stem.rstrip("_0123456789") not in _TRAINER_FILES
        ):
            found.append(path)
    return found
