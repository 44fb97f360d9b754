"""Amounts of memory, to and from the way people write them."""

import math
import re
from numbers import Real

from .errors import InputError

_PREFIXES = "KMGT"
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(i)?)?B?\s*", re.IGNORECASE)


def parse_size(size: str | float) -> int:
    """Bytes in "2GB" (powers of 1000), "512 MiB" (powers of 1024) or a plain number."""
    amount = 0.0
    if isinstance(size, Real) and not isinstance(size, bool):
        amount = float(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
        amount = float(number) * (1024 if binary else 1000) ** power
    if not 1 <= amount < math.inf:
        raise InputError(f"{size!r} is no amount of memory. Write it as '2GB', '512MiB' or bytes.")
    return int(amount)


def format_size(size: int) -> str:
    """Rounds up, so that the text is a sufficient budget when it is passed back."""
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES))
    if power == 0:
        return f"{size}B"
    return f"{-(-size * 10 // 1000**power) / 10:g}{_PREFIXES[power - 1]}B"
