"""Lining checkpoints up with their base, tensor by tensor, before any long work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import InputError, some_of
from .coverage import check_integers, left_out
from .entries import FLOAT_TYPES, Checkpoint, Entry
from .names import IF_RENAMED, added_prefix, lora_factor_of, modern_name, unwrapped_name
from .selection import OR_EXCLUDE, Selection, check_patterns
from .ties import same_values, tie_groups
from .warning_signs import warn_if_rounding_shows, warn_if_untied


@dataclass(frozen=True)
class Alignment:
    """Row t of `tasks` holds checkpoint t's tensors in the order of `names`. None is unchanged."""

    names: list[str]
    aliases: dict[str, list[str]]  # the other names of tied weights
    base: list[Entry]
    tasks: list[list[Entry | None]]
    base_label: str
    labels: list[str]
    left_out: dict[str, list[str]]  # the base's other tensors, by the reason


def align(base: Checkpoint, checkpoints: Sequence[Checkpoint], selection: Selection) -> Alignment:
    if base.is_adapter:
        raise InputError(f"The base {base.label} is an adapter. Name the model that it adapts.")
    if base.wrapped and any(_is_wrapped_state(checkpoint, base) for checkpoint in checkpoints):
        base, frozen = base.wrapped
        selection = replace(selection, frozen=frozen)
    if any(modern_name(name) != name for c in (base, *checkpoints) for name in c.entries):
        base, *checkpoints = _with_one_name_for_norms([base, *checkpoints])
    checkpoints = [_with_base_prefix(checkpoint, base) for checkpoint in checkpoints]
    check_patterns(selection, base, checkpoints)
    wanted = {name: entry for name, entry in base.entries.items() if selection.wants(name, entry)}
    for name, entry in wanted.items():
        _check_dtype(base.label, name, entry)
    for checkpoint in checkpoints:
        _check_headers(checkpoint, wanted)
    check_integers(base, checkpoints, selection)

    groups = tie_groups(wanted, checkpoints)
    tasks = [[_entry_for(group, c, base) for group in groups] for c in checkpoints]
    for checkpoint, entries in zip(checkpoints, tasks, strict=True):
        for name, entry in checkpoint.entries.items():
            if name not in base.entries and selection.wants(name, entry):
                _add_alias(name, checkpoint, groups, entries, base)
    if adapter := next((c for c in checkpoints if c.is_adapter), None):
        warn_if_untied(adapter, base, groups)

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
        left_out=left_out(base, {name for names in named for name in names}, selection),
    )
    warn_if_rounding_shows(alignment.base, alignment.tasks, alignment.labels)
    return alignment


def _is_wrapped_state(checkpoint: Checkpoint, base: Checkpoint) -> bool:
    """Whether this is a PeftModel's state dict, whose factors count as weights like any other."""
    foreign = () if checkpoint.is_adapter else checkpoint.entries.keys() - base.entries.keys()
    return any(lora_factor_of(name) or unwrapped_name(name) != name for name in foreign)


def _rarity(name: str, base: Checkpoint, checkpoints: Sequence[Checkpoint]) -> tuple[int, bool]:
    """Sorts a tied weight's names: first the one that most files use, and a head's name last."""
    return sum(name not in c.entries for c in (base, *checkpoints)), "head" in name


def _with_one_name_for_norms(every: list[Checkpoint]) -> list[Checkpoint]:
    """Gamma and beta stay only if no file has the newer names, since the model may then too."""
    if not any(name.endswith("LayerNorm.weight") for c in every for name in c.entries):
        return every
    return [replace(c, entries={modern_name(n): e for n, e in c.entries.items()}) for c in every]


def _with_base_prefix(checkpoint: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Adds or removes a wrapper's prefix, such as Lightning's, to match the base's names."""
    entries = checkpoint.entries
    if entries.keys().isdisjoint(base.entries):
        if prefix := added_prefix(entries, base.entries):
            entries = {name.removeprefix(prefix): entry for name, entry in entries.items()}
        elif prefix := added_prefix(base.entries, entries):
            entries = {prefix + name: entry for name, entry in entries.items()}
    return replace(checkpoint, entries=entries)


def _check_dtype(label: str, name: str, entry: Entry) -> None:
    if entry.dtype not in FLOAT_TYPES:
        kind = entry.dtype or "a quantized or unusual type"
        raise InputError(
            f"{label} stores {name!r} as {kind}. Save it in 16 bits or more, {OR_EXCLUDE}."
        )


def _check_headers(checkpoint: Checkpoint, wanted: dict[str, Entry]) -> None:
    for name, entry in checkpoint.entries.items():
        if name not in wanted:
            continue
        _check_dtype(checkpoint.label, name, entry)
        if entry.shape != wanted[name].shape:
            raise InputError(
                f"{checkpoint.label} has {name!r} in shape {list(entry.shape)}, and the base in "
                f"{list(wanted[name].shape)}. Use the base that it was tuned from, {OR_EXCLUDE}."
            )


def _entry_for(names: list[str], checkpoint: Checkpoint, base: Checkpoint) -> Entry | None:
    found = [checkpoint.entries[name] for name in names if name in checkpoint.entries]
    if not found and not checkpoint.is_adapter:
        others = [name for name in checkpoint.entries if name not in base.entries]
        instead = f", and has {some_of(others, 2)}, which the base lacks" if others else ""
        raise InputError(
            f"{checkpoint.label} lacks {names[0]!r}{instead}. Use the base that it was tuned "
            f"from, {OR_EXCLUDE}.{IF_RENAMED if others else ''}"
        )
    if not all(same_values(found[0], other) for other in found[1:]):
        raise InputError(
            f"{some_of(names)} are tied in the base, but differ in {checkpoint.label}. Use a base "
            f"that stores them apart, {OR_EXCLUDE}."
        )
    return found[0] if found else None


def _add_alias(
    name: str,
    checkpoint: Checkpoint,
    groups: list[list[str]],
    entries: list[Entry | None],
    base: Checkpoint,
) -> None:
    """Records a tensor that the base lacks as another name of a tied weight, or refuses it."""
    extra = checkpoint.entries[name]
    if extra.dtype in FLOAT_TYPES:
        for group, entry in zip(groups, entries, strict=True):
            if entry is not None and same_values(entry, extra):
                if name not in group:
                    group.append(name)
                return
    raise InputError(
        f"{checkpoint.label} holds {name!r}, which the base {base.label} lacks. Use the base that "
        f"it was tuned from (saved by torch.save, if this is a tied weight), {OR_EXCLUDE}."
        f"{IF_RENAMED if checkpoint.is_adapter else ''}"
    )
