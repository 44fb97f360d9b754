"""Which tasks the subspace cannot explain."""

import math

import torch
from torch import Tensor

from .gauss_newton import GaussNewton
from .noise import EstimatedNoise, NoisePrior, NoNoise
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


def misfit_of(fit: GaussNewton) -> Tensor:
    """[T, 4]: what `unexplained` needs, which is whether a task is flagged at any noise, its
    squared residuals, their number, and the spread of its outputs under the prior."""
    counts, costs, by_chance = fit.z.new_zeros((3, len(fit.z)))
    for batch in fit.batches:
        f, given = fit.outputs(batch), (batch.targets, fit.noise.precisions(batch), batch.channels)
        counts[batch.tasks] = batch.counts.double()
        costs[batch.tasks] = fit.likelihood.cost(f, *given)
        by_chance[batch.tasks] = fit.likelihood.cost(torch.zeros_like(f), *given)
    length = (fit.z**2).sum(dim=1)
    flagged = _surprising(length, counts.clamp_max(fit.model.rank))

    if isinstance(fit.noise, NoNoise):  # labels that are 1,000 times as probable under guessing
        flagged |= costs + length / 2 + fit.narrowing > by_chance + math.log(1000)
    if isinstance(fit.noise, EstimatedNoise):
        large = 2 * costs > counts * (_LARGE * fit.spreads) ** 2
        for batch in fit.chunks(large & (counts > _CHANCE**2)):
            flagged[batch.tasks] |= _leaves_a_pattern(fit, batch)
    misfit = torch.stack([flagged.double(), 2 * costs, counts, fit.spreads], dim=1)
    return misfit.masked_fill_(fit.diverged[:, None], 0).nan_to_num_()


def unexplained(misfit: Tensor, noise: NoisePrior) -> Tensor:
    """[T]: whether a task lies far out in the prior, or is still far from its data."""
    flagged, squares, counts, spreads = misfit.unbind(dim=1)
    if noise.kind == "estimated":
        squares = (
            squares
            / (_ALWAYS * spreads).clamp_min(_PEERS * noise.yardstick).minimum(_NEVER * spreads) ** 2
        )
    return ((flagged > 0) | (_surprising(squares, counts) & (noise.kind != "none"))).cpu()


def _surprising(squares: Tensor, freedom: Tensor) -> Tensor:
    """For a χ² distribution."""
    return torch.special.gammaincc(freedom.clamp_min(1) / 2, squares / 2) < _SURPRISE


def _leaves_a_pattern(fit: GaussNewton, batch: Observations) -> Tensor:
    """[B]: whether neighbouring inputs have like residuals. This needs no other tasks."""
    count, samples = batch.inputs.fields[0].shape[:2]
    inputs = [x.reshape(count, samples, -1) for x in batch.inputs.fields if x.is_floating_point()]
    if samples <= _CHANCE**2 or batch.shape[0] != samples or not inputs:
        return torch.zeros_like(batch.tasks, dtype=torch.bool)
    errors = batch.targets - fit.outputs(batch)
    residuals = errors.new_zeros((count, batch.shape.numel()))
    residuals.scatter_(1, batch.output_indices, errors * fit.noise.precisions(batch).sqrt())
    some = slice(None, None, -(-samples // _COMPARED_SAMPLES))
    r, x = residuals.view(count, samples, -1)[:, some], torch.cat([x[:, some] for x in inputs], 2)
    x = x.nan_to_num(0, 0, 0)  # which a model may take as missing

    observed = r.any(dim=2)
    distances = torch.cdist(x.double(), x.double()).masked_fill_(~observed[:, None], torch.inf)
    distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    beside = r.gather(1, distances.argmin(dim=2, keepdim=True).expand_as(r)) * observed[..., None]
    correlations = torch.cosine_similarity(r.flatten(1), beside.flatten(1), eps=1e-100)
    return correlations > (_CHANCE * observed.sum(dim=1) ** -0.5).clamp_min(_PATTERN)
