"""From files, folders and wildcards to one file per checkpoint."""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import InputError, some_of, warn
from ..files import PathLike
from .names import natural_order
from .opening import MODEL_FILES

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_TRAINER_FILES = ("optimizer", "scheduler", "scaler", "training_args", "rng_state")


def find_base(path: PathLike) -> Path:
    found = _expand(path)
    if len(found) > 1:
        raise InputError(
            f"The base {path} is several checkpoints: {some_of(list(map(str, found)))}. Name one."
        )
    return found[0]


def find_checkpoints(paths: PathLike | Iterable[PathLike], skipped: Iterable[Path]) -> list[Path]:
    """`skipped`, the base and the output, are passed over where a folder or wildcard finds them."""
    unwanted = {path.resolve() for path in skipped}
    found = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        files = _expand(path)
        found += files if len(files) == 1 else [f for f in files if f.resolve() not in unwanted]
    if not found:
        raise InputError("There are no checkpoints beside the base. Name the fine-tuned ones.")
    if len({path.resolve() for path in found}) < len(found):
        warn("Some checkpoints are named more than once, and count as often.")
    return found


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
    if indexes := [child for child in children if child.name.endswith(".index.json")]:
        return indexes[:1]
    if shards := [c for c in children if c.match("*-[0-9][0-9][0-9][0-9][0-9]-of-*")]:
        raise InputError(f"{shards[0]} is a shard, but its folder has no index. Copy that too.")
    return _among(children, lambda child: child.suffix in _SUFFIXES)


def _among(paths: Iterable[Path], is_weights: Callable[[Path], bool]) -> list[Path]:
    found = []
    for path in paths:
        if path.is_dir():
            found += _within(path)
        elif is_weights(path) and path.stem.rstrip("_0123456789") not in _TRAINER_FILES:
            found.append(path)
    return found
