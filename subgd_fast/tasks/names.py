"""Tasks go by a name, which is a string, or by their position, which is an integer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..errors import InputError, UnknownTaskError, some_of
from .stacks import Stack, as_stack

Name = str | int


def positions_of(names: Sequence[Name]) -> dict[str, int]:
    return {name: place for place, name in enumerate(names) if isinstance(name, str)}


def position(name: Any, positions: Mapping[str, int], count: int) -> int:
    if isinstance(name, str):
        if name not in positions:
            known = f"Use one of {some_of(list(positions))}"
            if not positions:
                known = f"Without names, they go by their place in the order given, not by {name!r}"
            raise UnknownTaskError(f"There is no task {name!r} among {count}. {known}.")
        return positions[name]
    name = name.tolist() if hasattr(name, "tolist") else name  # so that a mask shows as one
    if isinstance(name, bool) or not isinstance(name, int):
        raise UnknownTaskError(f"A task goes by its name or its position, not by {name!r}.")
    if not -count <= name < count:
        raise UnknownTaskError(f"There is no task {name} among {count}. Count from 0.")
    return name % count


def listed(given: Any, what: str) -> Sequence[Any]:
    if isinstance(given, str | bytes) or not (
        isinstance(given, Iterable) or hasattr(given, "__len__")
    ):
        raise InputError(
            f"There is no {what} to be read from an object of type {type(given).__name__}. Pass a "
            "sequence or a mapping by name, and check the order of the arguments."
        )
    return given if isinstance(given, Stack) else list(given)


def named(given: Any, what: str) -> tuple[Sequence[Name], Sequence[Any]]:
    """The names and the entries of a mapping. Those of a sequence go by their positions."""
    given = as_stack(_as_mapping(given))
    entries = listed(given.values() if isinstance(given, Mapping) else given, what)
    if not entries:
        raise InputError(f"There is no {what}. Pass at least one.")
    if not isinstance(given, Mapping):
        return range(len(entries)), entries
    if odd := [name for name in given if not isinstance(name, str)]:
        raise InputError(
            f"The name of a {what} must be a string, not {odd[0]!r}: integers stand for positions. "
            "Convert the names with str()."
        )
    return [str(name) for name in given], entries


def one_each(given: Any, count: int, what: str) -> Sequence[Any]:
    if len(entries := listed(given, what)) != count:
        raise InputError(
            f"There are {count} tasks and {len(entries)} {what}. Pass one for each task, or a "
            "mapping by name."
        )
    return entries


def aligned(given: Any, names: Sequence[Name], what: str) -> Sequence[Any]:
    """One entry for each of `names`: None where a mapping has none."""
    if not isinstance(given := _as_mapping(given), Mapping):
        return one_each(given, len(names), what)
    entries, positions = [None] * len(names), positions_of(names)
    for name, entry in given.items():
        entries[position(name, positions, len(names))] = entry
    return entries


def _as_mapping(given: Any) -> Any:
    """A pandas Series with names in its index is one, in all but its class."""
    if isinstance(given, Mapping) or not hasattr(given, "items"):
        return given
    return dict(given.items()) if any(isinstance(key, str) for key, _ in given.items()) else given
