"""Which tensors the user wants decomposed."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError, some_of, warn
from .entries import Checkpoint, Entry
from .names import is_buffer, matches

OR_EXCLUDE = "or leave the tensor out with --exclude (exclude= in Python)"


@dataclass(frozen=True)
class Selection:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    buffers: bool = False
    frozen: frozenset[str] = frozenset()  # names that are known to be no trainable parameters
    kept: frozenset[str] = frozenset()  # names to cover even if no adapter changes them

    def wants(self, name: str, entry: Entry) -> bool:
        # A quantized weight is no buffer: it is wanted, so that it can be refused aloud.
        is_integer_buffer = is_integer(entry) and not name.endswith("weight")
        if not entry.size or is_integer_buffer or name in self.frozen:
            return False
        if is_buffer(name, entry.shape) and not (self.buffers or name in self.include):
            return False
        return self.is_chosen(name)

    def is_chosen(self, name: str) -> bool:
        included = not self.include or matches(name, self.include)
        return included and not matches(name, self.exclude)


def is_integer(entry: Entry) -> bool:
    dtype = entry.dtype
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)


def check_patterns(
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
