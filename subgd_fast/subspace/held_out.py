"""How much of a task's difference lies in the subspace of the other tasks, by cross-validation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .spectrum import NOISE_FLOOR, eigenpairs

MOST_TASKS = 512  # beyond them, an even sample is taken
LEAST_TASKS = 3

_FOLDS = 10
_SAME = 1e-10  # of a squared length
_EVERY_RANK_TO, _RANK_STEP = 32, 1.15


class HeldOut(NamedTuple):
    """Fractions of the held-out differences' squared length."""

    tasks: int
    by_mean: float  # that subtracting the others' mean difference removes
    by_rank: tuple[tuple[int, float], ...]  # that so many of the others' directions hold


def sampled(tasks: int) -> slice:
    """Evenly spaced tasks, at most MOST_TASKS of them."""
    return slice(None, None, -(-tasks // MOST_TASKS))


def cross_validate(gram: Tensor) -> HeldOut | None:
    """Measures how much of each task the other tasks' subspace holds. None if they are too few.

    D Dᵀ is enough: with V = DᵀU Σ⁻¹ of the other tasks, Vᵀd = Σ⁻¹ Uᵀ (D d). Neighbours are held
    out together, since they may be steps of one run.
    """
    gram = _without_copies(gram.cpu())
    tasks = len(gram)
    if tasks < LEAST_TASKS or not (energy := float(gram.trace())):
        return None
    folds = torch.arange(tasks, device="cpu").tensor_split(min(_FOLDS, tasks))
    most = tasks - len(folds[0])
    by_direction, by_mean = gram.new_zeros(most), 0.0
    for fold in folds:
        others = gram.new_ones(tasks, dtype=torch.bool).index_fill_(0, fold, False)
        among, across = gram[others][:, others], gram[fold][:, others]
        squares, U = eigenpairs(among)
        sound = squares > squares[0] * NOISE_FLOOR**2
        by_direction += ((across @ U).square().sum(dim=0) / squares).where(sound, 0)[:most]
        by_mean += float(2 * across.mean(dim=1).sum() - len(fold) * among.mean())
    fractions = (by_direction.cumsum(0) / energy).clamp_max(1)
    return HeldOut(
        tasks, by_mean / energy, tuple((r, float(fractions[r - 1])) for r in _ranks_to_report(most))
    )


def _without_copies(gram: Tensor) -> Tensor:
    """Drops repeated tasks, since a held-out task would be explained by its own copy."""
    lengths = gram.diagonal()
    distances = lengths[:, None] + lengths - 2 * gram
    is_copy = (distances <= _SAME * lengths).tril(-1).any(dim=1)
    all_alike = is_copy[1:].all()  # then the mean explains everything, and the verdict says so
    return gram if all_alike else gram[~is_copy][:, ~is_copy]


def _ranks_to_report(most: int) -> list[int]:
    ranks = [1]
    while (last := ranks[-1]) < most:
        ranks.append(last + 1 if last < _EVERY_RANK_TO else min(math.ceil(last * _RANK_STEP), most))
    return ranks
