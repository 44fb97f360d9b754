"""Random numbers as a function of a key and a counter, the same in every engine."""

from torch import Tensor

# The multipliers of SplitMix64, as int64. Products wrap around.
_MULTIPLIERS = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def mix(key: Tensor, counter: Tensor | int) -> Tensor:
    """Hashes int64 keys with counters."""
    x = (key + 1) * _MULTIPLIERS[0] + counter
    for multiplier in _MULTIPLIERS[1:]:
        x = (x ^ x.bitwise_right_shift(32) & 0xFFFFFFFF) * multiplier
    return x ^ x.bitwise_right_shift(32) & 0xFFFFFFFF


def dropout_factors(key: Tensor, draw: int, entries: Tensor, rate: float, like: Tensor) -> Tensor:
    """0 or 1 / (1 − rate) for each of the numbered entries, in a pass's `draw`-th dropout."""
    kept = mix(mix(key, draw), entries) & 0xFFFFFF >= round(rate * 2**24)
    return kept.to(like.dtype) * (1 / (1 - rate) if rate < 1 else 0)
