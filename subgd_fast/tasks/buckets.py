"""Grouping tasks, and padding those of a group to one length."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

_Items = TypeVar("_Items", list[int], range)


def group_by(key: Callable[[int], Hashable], tasks: Iterable[int]) -> list[list[int]]:
    groups = defaultdict(list)
    for task in tasks:
        groups[key(task)].append(task)
    return list(groups.values())


def even_chunks(items: _Items, most: int) -> list[_Items]:
    count, chunks = len(items), -(-len(items) // max(most, 1))
    return [items[count * i // chunks : count * (i + 1) // chunks] for i in range(chunks)]


def length_band(length: int) -> int:
    """Lengths of one band lie within a factor of two, so padding at most doubles the work."""
    return (length - 1).bit_length()


def padded_rows(lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For each task its rows [B, longest], and which of them are real and not padding.

    Padding repeats the last sample, which is sure to be valid input.
    """
    counts = torch.tensor(lengths, device="cpu")[:, None]
    places = torch.arange(max(lengths), device="cpu")
    return places.minimum(counts - 1), places < counts


def padded_places(lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """As `padded_rows`, with the rows counted through all tasks, one task after another."""
    rows, real = padded_rows(lengths)
    counts = real.sum(dim=1, keepdim=True)
    return counts.cumsum(0) - counts + rows, real
