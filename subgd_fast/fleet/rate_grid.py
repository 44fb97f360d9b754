"""Choosing from the scores [rates, steps] of a grid of rates, and widening that grid."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import warn

SPACING = 10 ** (1 / 3)
_RATES_PER_WIDENING = 3
_MOST_WIDENINGS = 8

# Scores that differ by less than this share count as equal.
_TIE = 1e-5

# A rate has blown up once a score is this many times the unadapted one.
_BLOWN = 10.0
_NEARLY = 1.1  # a rate of the grid so little beyond the margin stands in for a trial at it


def widened(
    grid: list[float], scores: Tensor, score: Callable[[list[float]], Tensor], spacing: float
) -> tuple[list[float], Tensor, bool]:
    """Adds rates while the best is at an edge. The last result says whether that came to an end."""
    for _ in range(_MOST_WIDENINGS):
        if not (side := _side_to_widen(scores)):
            break
        edge = grid[0] if side < 0 else grid[-1]
        more = sorted(edge * spacing ** (side * i) for i in range(1, _RATES_PER_WIDENING + 1))
        grid = more + grid if side < 0 else grid + more
        scores = torch.cat([score(more), scores] if side < 0 else [scores, score(more)])
    return grid, scores, not _side_to_widen(scores)


def with_margin(
    grid: list[float],
    scores: Tensor,
    score: Callable[[list[float]], Tensor],
    margin: float,
    widen: bool,
) -> tuple[list[float], Tensor, int, int]:
    """The grid, its scores, and the best row and column of those rates that have the margin."""
    ceiling = scores[0, 0] + (_BLOWN - 1) * scores[0, 0].abs()

    def holds(rate: float, column: int) -> bool:
        known = [
            (r, bool(s[: column + 1].max() <= ceiling)) for r, s in zip(grid, scores, strict=True)
        ]
        if any(rate < r <= _NEARLY * margin * rate and not stable for r, stable in known):
            return False
        higher = next((stable for r, stable in known if r >= margin * rate), False)
        return higher or bool(score([margin * rate])[0, : column + 1].max() <= ceiling)

    for _ in range(_MOST_WIDENINGS):
        lowest, columns = scores.min(dim=1)
        for row in lowest.argsort(stable=True).tolist():
            if _below(lowest[row], scores[0, 0]) and holds(grid[row], int(columns[row])):
                return grid, scores, row, int(columns[row])
        if not widen:
            break
        more = [grid[0] / SPACING**i for i in range(_RATES_PER_WIDENING, 0, -1)]
        grid, scores = more + grid, torch.cat([score(more), scores])
    row = next(row for row, own in enumerate(scores) if _below(own.min(), scores[0, 0]))
    warn(
        f"No rate has a margin: adapting blows up at {margin:g} times lr={grid[row]:.3g}, so new "
        "tasks may do so at that rate. Add lower rates, or pass margin=1."
    )
    return grid, scores, row, int(scores[row].argmin())


def best_of(scores: Tensor) -> tuple[int, int]:
    """The row and column of the lowest score; (0, 0) if that is no better than the start."""
    row, steps = divmod(int(scores.argmin()), scores.shape[1])
    return (row, steps) if _below(scores[row, steps], scores[0, 0]) else (0, 0)


def _below(score: Tensor, other: Tensor) -> bool:
    return bool(score + _TIE * score.abs() < other)


def _side_to_widen(scores: Tensor) -> int:
    """−1 for lower rates, +1 for higher ones, 0 if the grid is wide enough."""
    row, steps = best_of(scores)
    if steps == 0:  # nothing helped: every rate may be too large, or too small to matter
        if _below(scores[0, 0], scores[:2].max()):
            return -1
        return 0 if _below(scores[0, 0], scores[-1].max()) else 1
    if row == len(scores) - 1 and (row == 0 or _below(scores[row, steps], scores[-2].min())):
        return 1
    return -1 if row == 0 and _below(scores[0, steps], scores[1].min()) else 0
