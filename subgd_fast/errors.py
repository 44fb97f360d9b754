"""What the library raises and warns, and the argument checks that several layers share."""

import math
import sys
import warnings
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral
from typing import Any

_NOT_THE_CALLER = ("subgd_fast", "torch", "contextlib")


class SubGDError(Exception):
    """Base of every error that the library raises on purpose."""


class InputError(SubGDError, ValueError):
    """An argument, tensor or file cannot be used. Nothing has been changed."""


class UnknownTaskError(InputError, IndexError, KeyError):
    """No task has that name or position."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class BackendError(SubGDError, RuntimeError):
    """A back end or engine that was asked for by name cannot do the work."""


class RankError(SubGDError, RuntimeError):
    """Another process of a distributed call has failed or died."""


class SubGDWarning(UserWarning):
    """The work went on, but not quite as asked."""


# What a model or a loss raises when it is given something that it cannot take.
MODEL_ERRORS = (RuntimeError, ValueError, TypeError, IndexError)


def warn(message: str) -> None:
    """Warns, pointing at the nearest caller that is the user's code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_CALLER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SubGDWarning, stacklevel=level)


def some_of(items: Sequence[object], most: int = 5) -> str:
    """Lists the first few items for a message."""
    listed = ", ".join(repr(item) for item in items[:most])
    return listed if len(items) <= most else f"{listed} and {len(items) - most} more"


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}={value!r} is unknown. Use one of {some_of(list(choices), 9)}.")


def check_options(given: Iterable[str], known: Sequence[str]) -> None:
    """For the names in a call's `**options`."""
    if unknown := sorted(set(given) - set(known)):
        raise InputError(f"There is no option {some_of(unknown)}. Use {', '.join(known)}.")


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_number(name: str, value: Any, below: float = math.inf) -> None:
    """Accepts a number, or a tensor of one number, in [0, below)."""
    try:
        valid = bool(0 <= value < below)
    except (TypeError, ValueError, RuntimeError):
        valid = False
    if not valid:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise InputError(f"{name} must be one number, at least 0 and {limit}, not {value!r}.")


def check_seed(seed: int) -> None:
    check_count("seed", seed, 0)
    if seed >= 2**63:
        raise InputError(f"seed must be below 2**63, not {seed}.")
