"""Which tasks the subspace cannot explain."""

import math

import torch
from torch import Tensor

from .gauss_newton import GaussNewton
from .noise import EstimatedNoise, NoNoise
from .observations import Observations

# Real tasks have heavier tails than the prior, so only gross surprises count.
_SURPRISE = 1e-6

# Estimated noise can excuse any misfit. So it may be at most this many times the typical task's,
_PEERS = 3.0
# though always this share of the outputs' spread under the prior, and never more than this.
_ALWAYS, _NEVER = 0.1, 10.0

# From this share of that spread on, residuals must look like noise: those of neighbouring inputs
# may not have this correlation, unless it is within so many standard errors.
_LARGE, _PATTERN, _CHANCE = 0.25, 0.6, 3.3
_COMPARED_SAMPLES = 64


def unexplained(fit: GaussNewton, typical_noise: Tensor | None) -> Tensor:
    """[T]: whether a task lies far out in the prior, or is still far from its data.

    `typical_noise` [channels] is that of tasks that are known to be sound. By default it is the
    median of these.
    """
    counts, costs, by_chance = fit.z.new_zeros((3, len(fit.z)))
    for batch in fit.batches:
        f, given = fit.outputs(batch), (batch.targets, fit.noise.precisions(batch), batch.channels)
        counts[batch.tasks] = batch.counts.double()
        costs[batch.tasks] = fit.likelihood.cost(f, *given)
        by_chance[batch.tasks] = fit.likelihood.cost(torch.zeros_like(f), *given)
    length = (fit.z**2).sum(dim=1)
    flagged = _surprising(length, counts.clamp_max(fit.model.rank))

    noise, allowed = fit.noise, fit.noise.levels
    if isinstance(noise, NoNoise):  # labels that are a thousand times as probable under guessing
        flagged |= costs + length / 2 + fit.narrowing > by_chance + math.log(1000)
        return flagged & ~fit.diverged
    if isinstance(noise, EstimatedNoise):
        typical = noise.levels.median()
        if typical_noise is not None:
            typical = (typical_noise.log().mean() - noise.scales[0].log().mean()).exp()
        allowed = (_PEERS * typical).clamp(_ALWAYS * fit.spreads, _NEVER * fit.spreads)
        large = 2 * costs > counts * (_LARGE * fit.spreads) ** 2
        for batch in fit.chunks(large & (counts > _CHANCE**2)):
            flagged[batch.tasks] |= _leaves_a_pattern(fit, batch)
    flagged |= _surprising(2 * costs / allowed**2, counts)
    return flagged & ~fit.diverged


def _surprising(squares: Tensor, freedom: Tensor) -> Tensor:
    """For a χ² distribution."""
    return torch.special.gammaincc(freedom.clamp_min(1) / 2, squares / 2) < _SURPRISE


def _leaves_a_pattern(fit: GaussNewton, batch: Observations) -> Tensor:
    """[B]. This takes no other tasks to compare with."""
    count, samples = batch.inputs.shape[:2]
    if samples <= _CHANCE**2 or batch.shape[0] != samples or not batch.inputs.is_floating_point():
        return torch.zeros_like(batch.tasks, dtype=torch.bool)
    errors = batch.targets - fit.outputs(batch)
    residuals = errors.new_zeros((count, batch.shape.numel()))
    residuals.scatter_(1, batch.picks, errors * fit.noise.precisions(batch).sqrt())
    some = slice(None, None, -(-samples // _COMPARED_SAMPLES))
    r, x = (part.reshape(count, samples, -1)[:, some] for part in (residuals, batch.inputs))

    observed = r.any(dim=2)
    distances = torch.cdist(x.double(), x.double()).masked_fill_(~observed[:, None], torch.inf)
    distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    beside = r.gather(1, distances.argmin(dim=2, keepdim=True).expand_as(r)) * observed[..., None]
    correlations = torch.cosine_similarity(r.flatten(1), beside.flatten(1), eps=1e-100)
    return correlations > (_CHANCE * observed.sum(dim=1) ** -0.5).clamp_min(_PATTERN)
