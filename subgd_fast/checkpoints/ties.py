"""Finding the names that stand for one tied weight."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from .entries import Checkpoint, Entry

_SAMPLE = 256
_BLOCK = 1 << 18


def same_values(a: Entry, b: Entry) -> bool:
    if a == b or a.shape != b.shape:
        return a == b
    ranges = [(0, _SAMPLE), *((start, _BLOCK) for start in range(0, a.size, _BLOCK))]
    return all(torch.equal(a.read(*part), b.read(*part)) for part in ranges)


def same_bytes(a: Entry, b: Entry) -> bool:
    """Like `same_values`, but for integers, which float32 would round."""

    def block(entry: Entry, start: int) -> torch.Tensor:
        out = torch.empty(min(_BLOCK, entry.size - start), dtype=entry.dtype, device="cpu")
        entry.read_into(start, out)
        return out.view(torch.uint8)

    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and all(torch.equal(block(a, i), block(b, i)) for i in range(0, a.size, _BLOCK))


def tie_groups(base: dict[str, Entry], checkpoints: Sequence[Checkpoint]) -> list[list[str]]:
    """Each of the base's weights with all its names, in the base's order."""
    full = [checkpoint.entries for checkpoint in checkpoints if not checkpoint.is_adapter]
    if not full:  # then nothing can show that two copies are one weight, so no value is read
        by_place = defaultdict(list)
        for name, entry in base.items():
            by_place[entry].append(name)
        return list(by_place.values())
    by_shape = defaultdict(list)
    for name, entry in base.items():
        by_shape[entry.shape].append(name)
    groups: list[list[str]] = []
    alike: dict[Hashable, list[list[str]]] = defaultdict(list)
    for name, entry in base.items():
        sample = entry.read(0, _SAMPLE if len(by_shape[entry.shape]) > 1 else 0)
        candidates = alike[entry.shape, sample.numpy().tobytes()]
        # Layers that start as constants are alike without being tied.
        varied = len(sample.unique()) > 1 or entry.size > 100 * _SAMPLE
        for group in candidates:
            if base[group[0]] == entry or (varied and _copies(group[0], name, base, full)):
                group.append(name)
                break
        else:
            groups.append([name])
            candidates.append(groups[-1])
    return groups


def _copies(
    first: str, second: str, base: dict[str, Entry], full: Sequence[dict[str, Entry]]
) -> bool:
    """Whether two separately stored tensors are one weight.

    They must be equal everywhere. Since frozen copies of a layer are too, some checkpoint must
    also store just one of them, or have changed them.
    """
    both = [entries for entries in full if first in entries and second in entries]
    if not all(same_values(entries[first], entries[second]) for entries in [*both, base]):
        return False
    if any((first in entries) != (second in entries) for entries in full):
        return True
    return any(not same_values(entries[first], base[first]) for entries in both)
