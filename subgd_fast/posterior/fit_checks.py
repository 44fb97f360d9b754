"""Which tasks the subspace cannot explain."""

import math

import torch
from scipy.special import chdtri
from torch import Tensor

from .gauss_newton import GaussNewton
from .noise import EstimatedNoise, NoNoise

# Real tasks have heavier tails than the prior, so only gross surprises count.
_SURPRISE = 1e-6

# Estimated noise can excuse any misfit. So it may be at most this many times the typical task's,
_PEERS = 3.0
# though always this share of the outputs' spread under the prior, and never more than this.
_ALWAYS, _NEVER = 0.1, 10.0


def _chi_squared_limit(freedom: Tensor) -> Tensor:
    limits = chdtri(freedom.clamp_min(1).cpu().numpy(), _SURPRISE)
    return torch.from_numpy(limits).to(freedom.device)


def unexplained(fit: GaussNewton, typical_noise: Tensor | None) -> Tensor:
    """[T]: whether a task lies far out in the prior, or is still far from its data.

    `typical_noise` [channels] is that of tasks that are known to be sound. By default it is the
    median of these.
    """
    counts, by_chance = torch.zeros_like(fit.costs), torch.zeros_like(fit.costs)
    for batch in fit.batches:
        counts[batch.tasks] = batch.counts.double()
        by_chance[batch.tasks] = fit.likelihood.cost(
            0 * batch.targets, batch.targets, batch.weights, batch.channels
        )
    length = (fit.z**2).sum(dim=1)
    far_out = length > _chi_squared_limit(counts.clamp_max(fit.model.rank))

    noise, allowed = fit.noise, fit.noise.levels
    if isinstance(noise, NoNoise):  # labels that are far more probable under mere guessing
        misfit = fit.costs + length / 2 + fit.narrowing > by_chance - math.log(_SURPRISE) / 2
        return (far_out | misfit) & ~fit.diverged
    if isinstance(noise, EstimatedNoise):
        typical = (
            noise.levels.median()
            if typical_noise is None
            else (typical_noise / noise.scales[0]).log().mean().exp()
        )
        spread = (fit.spreads / counts.clamp_min(1)).sqrt()
        allowed = (_PEERS * typical).clamp(_ALWAYS * spread, _NEVER * spread)
    misfit = 2 * fit.costs > allowed**2 * _chi_squared_limit(counts)
    return (far_out | misfit) & ~fit.diverged
