"""Classes of images: read from a folder per class, or generated."""

from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

import subgd_fast as sg

SPLITS = "train", "val", "test"
WAYS, SHOTS, QUERIES = 5, 5, 10
_MOST_PER_CLASS, _LARGEST_SIDE, _LEAST_SIDE = 100, 32, 16
_SUFFIXES = ".png", ".jpg", ".jpeg"

Classes = list[Tensor]  # each [images, channels, side, side]


def read(folder: Path) -> dict[str, Classes]:
    """SPLIT/CLASS/IMAGE, with miniImageNet's splits or Omniglot's. Large images become 32 × 32."""
    files = _list_splits(folder)
    with _open(files["train"][0][0]) as first:
        mode = "L" if first.mode in ("1", "L") else "RGB"
        side = max(min(*first.size, _LARGEST_SIDE), _LEAST_SIDE)

    def pixels(file: Path) -> np.ndarray:
        with _open(file) as image:
            return np.atleast_3d(np.asarray(image.convert(mode).resize((side, side))))

    return {
        split: [
            torch.from_numpy(np.stack([*map(pixels, own)])).permute(0, 3, 1, 2).contiguous() / 255
            for own in classes
        ]
        for split, classes in files.items()
    }


def _list_splits(folder: Path) -> dict[str, list[list[Path]]]:
    """Omniglot has no classes for tuning, so the last fifth of its background classes serve."""
    for prefix in ("", "images_"):
        background = folder / f"{prefix}background"
        if background.is_dir() and not (folder / "train").is_dir():
            classes = _list_classes(background, 2 * WAYS)
            cut = -max(len(classes) // 5, WAYS)
            test = _list_classes(folder / f"{prefix}evaluation")
            return {"train": classes[:cut], "val": classes[cut:], "test": test}
    return {split: _list_classes(folder / split) for split in SPLITS}


def _folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.glob("[!.]*") if path.is_dir())


def _pictures(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in _SUFFIXES)


def _list_classes(folder: Path, least: int = WAYS) -> list[list[Path]]:
    """A folder that holds only folders is a group of classes, as an alphabet is."""
    classes = []
    groups = ([top] if _pictures(top) else _folders(top) or [top] for top in _folders(folder))
    for own in chain.from_iterable(groups):
        files = _pictures(own)
        if len(files) < SHOTS + QUERIES:
            raise sg.InputError(
                f"{own} has {len(files)} images, and an episode takes {SHOTS + QUERIES}. "
                "Move it away."
            )
        classes.append(files[:_MOST_PER_CLASS])
    if len(classes) < least:
        raise sg.InputError(
            f"{folder} has {len(classes)} folders of classes, and {least} are needed. Name the "
            "folder that holds train, val and test, or background and evaluation."
        )
    return classes


def _open(file: Path) -> Image.Image:
    try:
        image = Image.open(file)
        image.load()
    except OSError as error:
        raise sg.InputError(
            f"{file} cannot be read as an image ({error}). Move it away."
        ) from error
    return image


def generate(generator: torch.Generator) -> dict[str, Classes]:
    """Each class is a smooth random pattern, seen through smooth random noise."""

    def smooth(count: int) -> Tensor:
        return interpolate(
            torch.randn(count, 1, 5, 5, generator=generator), size=16, mode="bilinear"
        )

    return {
        split: [smooth(1) + smooth(20) for _ in range(count)]
        for split, count in zip(SPLITS, (48, 12, 16), strict=True)
    }
