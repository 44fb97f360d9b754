"""Lining checkpoints up with their base, tensor by tensor, before any long work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..backends.interface import HALF_TYPES
from ..errors import InputError, some_of, warn
from .entries import FLOAT_TYPES, Checkpoint, Entry
from .names import added_prefix, is_buffer, is_embedding, matches
from .ties import same_values, tie_groups

_EXCLUDE = "or leave the tensor out with --exclude (exclude= in Python)"


@dataclass(frozen=True)
class Selection:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    buffers: bool = False
    frozen: frozenset[str] = frozenset()  # names that are known to be no trainable parameters
    kept: frozenset[str] = frozenset()  # names to cover even if no adapter changes them

    def wants(self, name: str, entry: Entry) -> bool:
        integer = entry.dtype is not None and not (
            entry.dtype.is_floating_point or entry.dtype.is_complex
        )
        # A quantized weight is no buffer: it is wanted, so that it can be refused aloud.
        if not entry.size or (integer and not name.endswith("weight")) or name in self.frozen:
            return False
        if (is_buffer(name, entry.shape) and not (self.buffers or name in self.include)) or matches(
            name, self.exclude
        ):
            return False
        return not self.include or matches(name, self.include)


@dataclass(frozen=True)
class Alignment:
    """Row t of `tasks` holds checkpoint t's tensors in the order of `names`. None is unchanged."""

    names: list[str]
    aliases: dict[str, list[str]]  # the other names of tied weights
    base: list[Entry]
    tasks: list[list[Entry | None]]
    base_label: str
    labels: list[str]


def align(base: Checkpoint, checkpoints: Sequence[Checkpoint], selection: Selection) -> Alignment:
    if base.is_adapter:
        raise InputError(f"The base {base.label} is an adapter. Name the model that it adapts.")
    checkpoints = [_with_base_prefix(checkpoint, base) for checkpoint in checkpoints]
    _check_patterns(selection, base, checkpoints)
    wanted = {name: entry for name, entry in base.entries.items() if selection.wants(name, entry)}
    for name, entry in wanted.items():
        _check_dtype(base.label, name, entry)
    for checkpoint in checkpoints:
        _check_headers(checkpoint, wanted)

    groups = tie_groups(wanted, checkpoints)
    tasks = [[_entry_for(group, checkpoint) for group in groups] for checkpoint in checkpoints]
    for checkpoint, entries in zip(checkpoints, tasks, strict=True):
        for name, entry in checkpoint.entries.items():
            if name not in base.entries and selection.wants(name, entry):
                _add_alias(name, checkpoint, groups, entries, base)
    for adapter in [checkpoint for checkpoint in checkpoints if checkpoint.is_adapter][:1]:
        _warn_if_untied(adapter, base, groups)

    # Adapters leave most of the base alone, and rows of zeros would only take room.
    used = [
        i
        for i in range(len(groups))
        if any(entries[i] is not None for entries in tasks)
        or not selection.kept.isdisjoint(groups[i])
    ]
    if not used:
        raise InputError("No tensor is left to decompose. Widen --include, or narrow --exclude.")
    named = [
        sorted(groups[i], key=lambda name: _rarity(name, base, checkpoints))
        if len(groups[i]) > 1
        else groups[i]
        for i in used
    ]
    alignment = Alignment(
        names=[names[0] for names in named],
        aliases={first: others for first, *others in named if others},
        base=[wanted[groups[i][0]] for i in used],
        tasks=[[entries[i] for i in used] for entries in tasks],
        base_label=base.label,
        labels=[checkpoint.label for checkpoint in checkpoints],
    )
    _warn_if_rounding_shows(alignment)
    return alignment


def _rarity(name: str, base: Checkpoint, checkpoints: Sequence[Checkpoint]) -> tuple[int, bool]:
    """A tied weight goes by the name that most files use, and rather not by the head's."""
    return sum(name not in c.entries for c in (base, *checkpoints)), "head" in name


def _with_base_prefix(checkpoint: Checkpoint, base: Checkpoint) -> Checkpoint:
    """A Lightning module, say, keeps the model under an attribute; either may be one."""
    entries = checkpoint.entries
    if entries.keys().isdisjoint(base.entries):
        if prefix := added_prefix(entries, base.entries):
            entries = {name.removeprefix(prefix): entry for name, entry in entries.items()}
        elif prefix := added_prefix(base.entries, entries):
            entries = {prefix + name: entry for name, entry in entries.items()}
    return replace(checkpoint, entries=entries)


def _warn_if_rounding_shows(alignment: Alignment) -> None:
    """Tuning a cast of the base leaves the cast's rounding error in every difference."""
    for label, entries in zip(alignment.labels, alignment.tasks, strict=True):
        pairs = zip(entries, alignment.base, strict=True)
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
                "rounding "
                "is a good part of their difference. If it was tuned in that type, save the base "
                "in it too, or the rounding error becomes a direction."
            )
        return


def _warn_if_untied(checkpoint: Checkpoint, base: Checkpoint, groups: list[list[str]]) -> None:
    """PEFT trains one side of a tied weight alone, but a subspace can move only both."""
    touched = checkpoint.entries.keys()
    split = [g[0] for g in groups if not touched.isdisjoint(g) and not touched >= set(g)]
    if base.ties_embeddings:
        split += [g[0] for g in groups if len(g) == 1 and g[0] in touched and is_embedding(g[0])]
    if split:
        warn(
            f"{checkpoint.label} changes one side of the tied weight {split[0]!r}, and the "
            "subspace "
            f"will move both. Train with ensure_weight_tying=True, {_EXCLUDE}."
        )


def _check_patterns(
    selection: Selection, base: Checkpoint, checkpoints: Sequence[Checkpoint]
) -> None:
    names = list(dict.fromkeys(name for c in (base, *checkpoints) for name in c.entries))
    for pattern in (*selection.include, *selection.exclude):
        if not any(matches(name, [pattern]) for name in names):
            message = (
                f"{pattern!r} matches no tensor. Use a wildcard for names like {some_of(names, 3)}."
            )
            if pattern in selection.include:
                raise InputError(message)
            warn(message)


def _check_dtype(label: str, name: str, entry: Entry) -> None:
    if entry.dtype not in FLOAT_TYPES:
        kind = (
            entry.dtype if isinstance(entry.dtype, torch.dtype) else "a quantized or unusual type"
        )
        raise InputError(
            f"{label} stores {name!r} as {kind}. Save it in 16 bits or more, {_EXCLUDE}."
        )


def _check_headers(checkpoint: Checkpoint, wanted: dict[str, Entry]) -> None:
    for name, entry in checkpoint.entries.items():
        if name not in wanted:
            continue
        _check_dtype(checkpoint.label, name, entry)
        if entry.shape != wanted[name].shape:
            raise InputError(
                f"{checkpoint.label} has {name!r} in shape {list(entry.shape)}, and the base in "
                f"{list(wanted[name].shape)}. Use the base that it was tuned from, {_EXCLUDE}."
            )


def _entry_for(names: list[str], checkpoint: Checkpoint) -> Entry | None:
    found = [checkpoint.entries[name] for name in names if name in checkpoint.entries]
    if not found and not checkpoint.is_adapter:
        raise InputError(
            f"{checkpoint.label} lacks {names[0]!r}; it has "
            f"{some_of(list(checkpoint.entries), 2)}. "
            f"Use the base that it was tuned from, {_EXCLUDE}."
        )
    if not all(same_values(found[0], other) for other in found[1:]):
        raise InputError(
            f"{some_of(names)} are tied in the base, but differ in {checkpoint.label}. Use a base "
            f"that stores them apart, {_EXCLUDE}."
        )
    return found[0] if found else None


def _add_alias(
    name: str,
    checkpoint: Checkpoint,
    groups: list[list[str]],
    entries: list[Entry | None],
    base: Checkpoint,
) -> None:
    """A tensor that the base lacks must be a tied copy of one that it has."""
    extra = checkpoint.entries[name]
    if extra.dtype in FLOAT_TYPES:
        for group, entry in zip(groups, entries, strict=True):
            if entry is not None and same_values(entry, extra):
                if name not in group:
                    group.append(name)
                return
    raise InputError(
        f"{checkpoint.label} holds {name!r}, which the base {base.label} lacks. Use the base that "
        f"it was tuned from (saved by torch.save, if this is a tied weight), {_EXCLUDE}."
    )
