"""Warnings for checkpoints that can be decomposed, but perhaps not as the user intends."""

from ..backends.interface import HALF_TYPES
from ..errors import warn
from .entries import Checkpoint, Entry
from .names import is_embedding
from .selection import OR_EXCLUDE


def warn_if_rounding_shows(
    base_entries: list[Entry], tasks: list[list[Entry | None]], labels: list[str]
) -> None:
    """Warns if checkpoints have fewer bits than the base, and rounding shows in the differences."""
    for label, entries in zip(labels, tasks, strict=True):
        pairs = zip(entries, base_entries, strict=True)
        narrower = [(e, b) for e, b in pairs if e and e.dtype in HALF_TYPES and e.dtype != b.dtype]
        if not narrower:
            continue
        rounding = difference = 0.0
        for entry, base in narrower:
            sample = base.read(0, 4096)
            rounding += float((sample.to(entry.dtype) - sample).square().sum())
            difference += float((entry.read(0, 4096) - sample).square().sum())
        if rounding > 0.05 * difference:
            warn(
                f"{label} is stored as {narrower[0][0].dtype} and the base is not, and the "
                "rounding is a good part of their difference. If it was tuned in that type, save "
                "the base in it too, or the rounding error becomes a direction."
            )
        return  # one checkpoint speaks for all


def warn_if_untied(checkpoint: Checkpoint, base: Checkpoint, groups: list[list[str]]) -> None:
    """Warns if an adapter changes one side of a tied weight, since a subspace moves both."""
    touched = checkpoint.entries.keys()
    split = [g[0] for g in groups if not touched.isdisjoint(g) and not touched >= set(g)]
    if base.ties_embeddings:
        split += [g[0] for g in groups if len(g) == 1 and g[0] in touched and is_embedding(g[0])]
    if split:
        warn(
            f"{checkpoint.label} changes one side of the tied weight {split[0]!r}, and the "
            "subspace will move both. Train with ensure_weight_tying=True and do not merge the "
            f"adapter, which PEFT would then add twice, {OR_EXCLUDE}."
        )
