"""A run's folder that holds both a whole model and an adapter."""

from ..errors import InputError
from .entries import Checkpoint, Entry
from .lora import in_base
from .ties import same_values

_SAMPLE = 1 << 16


def the_tuned_one(weights: Checkpoint, adapter: Checkpoint, base: Checkpoint) -> Checkpoint:
    """The adapter if the weights are the base's, and the weights if it is merged into them."""
    pairs = ((entry, in_base(name, base.entries)) for name, entry in weights.entries.items())
    if all(known is None or same_values(entry, known) for entry, known in pairs):
        return adapter
    changes = {name: entry for name, entry in adapter.entries.items() if entry.is_difference}
    if all(_is_merged(name, change, weights, base) for name, change in changes.items()):
        return weights
    raise InputError(
        f"{weights.label} differs from the base, and has an adapter beside it that is not merged "
        "into it. Merge the two and save that, or move the one that is not meant out of the folder."
    )


def _is_merged(name: str, change: Entry, weights: Checkpoint, base: Checkpoint) -> bool:
    own, known = in_base(name, weights.entries), in_base(name, base.entries)
    if own is None or known is None or not own.shape == known.shape == change.shape:
        return False
    added, moved = change.read(0, _SAMPLE), own.read(0, _SAMPLE) - known.read(0, _SAMPLE)
    return bool((moved - added).norm() <= moved.norm())
