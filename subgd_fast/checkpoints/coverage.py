"""Accounting for the tensors that a decomposition leaves out."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ..errors import InputError, warn
from .entries import Checkpoint, Entry
from .names import is_buffer
from .selection import OR_EXCLUDE, Selection, is_integer
from .ties import same_bytes

_QUANTIZERS_WORDS = "scale", "zero", "absmax", "quant", "scb"
_MOST_COUNTED = 64  # values of an integer buffer that counts or points, such as BatchNorm's


def left_out(
    base: Checkpoint, covered: Collection[str], selection: Selection
) -> dict[str, list[str]]:
    """The names of the base's other tensors, by the reason."""
    found = defaultdict(list)
    for name, entry in base.entries.items():
        if name in covered or not entry.size:
            continue
        if not selection.is_chosen(name):
            found["excluded"].append(name)
        elif is_integer(entry) or is_buffer(name, entry.shape):
            found["buffers"].append(name)
        else:
            found["frozen" if name in selection.frozen else "not adapted"].append(name)
    return dict(found)


def check_integers(
    base: Checkpoint, checkpoints: Sequence[Checkpoint], selection: Selection
) -> None:
    """Integer tensors stay out as buffers. One that differs may be quantized weights instead."""

    def is_suspect(name: str, entry: Entry) -> bool:
        is_counter = entry.size <= _MOST_COUNTED and len(entry.shape) < 2
        chosen = selection.is_chosen(name) and name not in selection.frozen
        return chosen and is_integer(entry) and entry.size > 0 and not is_counter

    told = set()
    for checkpoint in checkpoints:
        for name, entry in checkpoint.entries.items():
            if name in told or not is_suspect(name, entry):
                continue
            known = base.entries.get(name)
            if known is not None and same_bytes(known, entry):
                continue
            if _has_scales(name, checkpoint):
                raise InputError(
                    f"{checkpoint.label} stores {name!r} as {entry.dtype} beside scales, so its "
                    f"weights are quantized. Save them in 16 bits or more, {OR_EXCLUDE}."
                )
            if known is not None:  # what the base lacks is a buffer that old versions saved
                told.add(name)
                warn(
                    f"{name!r} differs in {checkpoint.label}, and is left out since it holds "
                    f"integers. If those are packed weights, save them in 16 bits, {OR_EXCLUDE}."
                )


def _has_scales(name: str, checkpoint: Checkpoint) -> bool:
    module = name[: name.rfind(".") + 1]
    siblings = (other[len(module) :] for other in checkpoint.entries if other.startswith(module))
    own = (other.lower() for other in siblings if module or "." not in other)
    return any(word in other for other in own for word in _QUANTIZERS_WORDS)
