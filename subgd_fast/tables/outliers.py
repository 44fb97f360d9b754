"""Targets such as 9999 for a failed reading. One of them would outweigh a whole table."""

import numpy as np

_GAP, _SHARE, _FEWEST_ROWS = 10, 0.005, 20
_NO_FENCE = float(np.finfo(float).min), float(np.finfo(float).max)


def fence_around(y: np.ndarray) -> tuple[float, float]:
    """Ten times the range of the bulk, on each side of it. The bulk takes in whatever lies within
    its fence, so a long tail without such a gap is all inside."""
    outer = max(1, int(_SHARE * len(y)))
    bulk = np.sort(y)[outer:-outer]
    if len(y) < _FEWEST_ROWS or not np.ptp(bulk):
        return _NO_FENCE
    while True:
        low, high = np.array([bulk.min(), bulk.max()]) + _GAP * np.ptp(bulk) * np.array([-1, 1])
        if len(inside := y[(low <= y) & (y <= high)]) == len(bulk):
            return float(low), float(high)
        bulk = inside


def strays(y: np.ndarray, groups: np.ndarray, fence: tuple[float, float]) -> np.ndarray:
    """The rows outside the fence, unless several and most of their group's are."""
    outside = (y < fence[0]) | (y > fence[1])
    counts = np.bincount(groups, outside)
    return outside & ((counts < 2) | (2 * counts <= np.bincount(groups)))[groups]
