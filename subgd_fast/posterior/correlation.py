"""How many successive residuals of a series say as much as one independent one."""

import torch
from torch import Tensor

from .linear_system import LinearSystem, dot

_CHANCE = 2.0  # standard errors, within which a correlation counts as none
_LEAST_INDEPENDENT = 16  # residuals; fewer could as well be a fit that is not done
_ROUNDS = 4


def correlation_lengths(
    system: LinearSystem, variance: Tensor, counts: Tensor, stride: int
) -> Tensor:
    """[B], of the residuals at the most probable z. Those of one output lie `stride` apart.

    What the model cannot fit in a series is smooth, and would be overfitted as independent noise.
    A looser fit leaves smoother residuals, hence the rounds.
    """
    lengths = torch.ones_like(variance)
    if system.residuals.shape[1] <= _LEAST_INDEPENDENT:
        return lengths
    left = system.left_over(variance)
    neighbours = dot(left[:, stride:], left[:, :-stride])
    rows = (neighbours > _CHANCE * counts**-0.5 * dot(left, left)).nonzero()[:, 0]
    if not len(rows):
        return lengths
    system, variance, counts = system[rows], variance[rows], counts[rows]
    found = _of_residuals(left[rows], counts, stride)
    for _ in range(_ROUNDS - 1):
        found, before = _of_residuals(system.left_over(variance * found), counts, stride), found
        if torch.equal(found, before):
            break
    return lengths.index_copy_(0, rows, found)


def _of_residuals(residuals: Tensor, counts: Tensor, stride: int) -> Tensor:
    """1 + 2 Σ ρₖ, over the lags before the first whose correlation ρ could be chance."""
    length = residuals.shape[1]
    spectrum = torch.fft.rfft(residuals, 2 * length)
    covariances = torch.fft.irfft(spectrum * spectrum.conj(), 2 * length)[:, :length:stride]
    rho = (covariances[:, 1:] / covariances[:, :1]).nan_to_num(0)
    real = (rho > _CHANCE * counts[:, None] ** -0.5).cumprod(dim=1)
    return (1 + 2 * (rho * real).sum(dim=1)).minimum(counts / _LEAST_INDEPENDENT).clamp_min(1)
