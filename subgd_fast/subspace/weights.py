"""The weights w of the directions, from their eigenvalues."""

import math

import torch
from torch import Tensor

from ..errors import check_choice

WEIGHTINGS = ("eigenvalue", "singular", "uniform")
SCALINGS = ("sum", "max", "sqrt_n", "none")


def check_weighting(weighting: str, scaling: str) -> None:
    check_choice("weighting", weighting, WEIGHTINGS)
    check_choice("scaling", scaling, SCALINGS)


def direction_weights(
    eigenvalues: Tensor, trace: float, size: int, weighting: str, scaling: str
) -> Tensor:
    """Computes w from the kept `eigenvalues`. `trace` counts the dropped ones too."""
    if weighting == "eigenvalue":
        w, total = eigenvalues, trace  # so that truncating leaves the learning rate valid
    else:
        w = eigenvalues.sqrt() if weighting == "singular" else torch.ones_like(eigenvalues)
        total = float(w.sum())
    divisors = {
        "sum": total,
        "max": float(w.max()),
        "sqrt_n": float(w.norm()) / math.sqrt(size),
        "none": 1.0,
    }
    return w / divisors[scaling]
