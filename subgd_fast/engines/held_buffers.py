"""Telling the caller of layers whose state a plain loop would update, and the engines do not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ..errors import some_of, warn
from .flat_model import FlatModel


@contextmanager
def buffers_written(module: nn.Module) -> Iterator[list[str]]:
    """Gathers the names of the buffers that the block changes. A new cache does not count."""
    names: list[str] = []
    places = [(prefix, part) for prefix, part in module.named_modules() if part._buffers]
    before = [
        {key: (b, b._version, b.clone()) for key, b in part._buffers.items() if b is not None}
        for _, part in places
    ]
    yield names
    for (prefix, part), earlier in zip(places, before, strict=True):
        for key, now in part._buffers.items():
            if now is None or now.layout != torch.strided:
                continue
            if key in earlier and earlier[key][2].shape == now.shape:
                tensor, version, values = earlier[key]
                same = ((now == values) | (now != now)).all()
                replaced = now is not tensor and key not in part._non_persistent_buffers_set
                changed = replaced or tensor._version != version or not same
            else:
                changed = key not in part._non_persistent_buffers_set
            names += [f"{prefix}.{key}".lstrip(".")] * changed


def warn_of_held_buffers(model: FlatModel, written: Sequence[str]) -> None:
    """`written` are from a training pass, in which running statistics were already switched off."""
    statistics = [
        f"{prefix}.{key}".lstrip(".")
        for prefix, part in model.module.named_modules()
        if part.training and getattr(part, "track_running_stats", False)
        for key, _ in part.named_buffers(recurse=False)
    ]
    if names := list(dict.fromkeys([*statistics, *written])):
        effect = " Layers with running statistics normalize by those." * bool(statistics)
        warn(
            f"The model changes the buffers {some_of(names)} as it trains, but here they are held "
            f"at the base's values, so the result differs from a plain loop's.{effect} If that is "
            "meant, put those layers in eval() mode. Otherwise train each task in a loop of your "
            "own, and use Subspace.from_checkpoints."
        )
