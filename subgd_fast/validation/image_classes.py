"""Classes of images: read from a folder per class, or generated."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from ..errors import InputError

SPLITS = "train", "val", "test"
WAYS, SHOTS, QUERIES = 5, 5, 10
_MOST_PER_CLASS, _LARGEST_SIDE, _LEAST_SIDE = 100, 32, 16
_SUFFIXES = ".png", ".jpg", ".jpeg"

Classes = list[Tensor]  # each [images, channels, side, side]


def read(folder: Path) -> dict[str, Classes]:
    """miniImageNet's layout: SPLIT/CLASS/IMAGE. Large images are scaled down to 32 × 32."""
    files = {split: _list_classes(folder / split) for split in SPLITS}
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


def _list_classes(folder: Path) -> list[list[Path]]:
    classes = []
    for own in sorted(path for path in folder.glob("[!.]*") if path.is_dir()):
        files = sorted(f for f in own.glob("[!.]*") if f.suffix.lower() in _SUFFIXES)
        if len(files) < SHOTS + QUERIES:
            raise InputError(
                f"{own} has {len(files)} images, and an episode takes {SHOTS + QUERIES}. "
                "Move it away."
            )
        classes.append(files[:_MOST_PER_CLASS])
    if len(classes) < WAYS:
        raise InputError(
            f"{folder} has {len(classes)} folders of classes, and {WAYS} are needed. Name the "
            "folder that holds train, val and test."
        )
    return classes


def _open(file: Path) -> Image.Image:
    try:
        image = Image.open(file)
        image.load()
    except OSError as error:
        raise InputError(f"{file} cannot be read as an image ({error}). Move it away.") from error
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
