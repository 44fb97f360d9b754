"""Which tasks, and which outputs, the subspace cannot explain."""

import math

import torch
from torch import Tensor

from ..errors import warn
from .gauss_newton import GaussNewton
from .noise import EstimatedNoise, NoisePrior, NoNoise, sum_by_channel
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

# An output is neglected if its scale is so many times below the largest, and the fit leaves so much
# of the base's error in it, and so many times the share that it leaves in that one.
_SMALLER, _LEFT, _WORSE = 10.0, 0.25, 3.0


def misfit_of(fit: GaussNewton) -> Tensor:
    """[T, 4]: what `unexplained` needs, which is whether a task is flagged at any noise, its
    squared residuals, their number, and the spread of its outputs under the prior."""
    counts, costs, by_chance = fit.z.new_zeros((3, len(fit.z)))
    for batch in fit.batches:
        f, given = fit.outputs(batch), (batch.targets, fit.precisions(batch), batch.channels)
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


def warn_of_neglected_outputs(fit: GaussNewton) -> None:
    """A subspace holds the directions that moved the weights most, which serve large outputs."""
    if isinstance(fit.noise, NoNoise) or (channels := fit.noise.scales.shape[1]) < 2:
        return
    sums = fit.z.new_zeros((3, len(fit.z), channels))
    for batch in fit.chunks(~fit.diverged):
        errors = batch.targets - batch.at_base, batch.targets - fit.outputs(batch)
        for own, values in zip(sums, (*errors, torch.ones_like(batch.weights)), strict=True):
            own[batch.tasks] = sum_by_channel(batch, batch.weights * values**2, channels)
    before, after = (sums[:2] / sums[2]).sqrt().nanmedian(dim=1).values
    noise = fit.noise.deviations.median(dim=0).values  # a few samples are fitted too well
    estimated = isinstance(fit.noise, EstimatedNoise)
    left = (after.maximum(noise) if estimated else after.where(after > 2 * noise, 0)) / before
    largest = int(before.nan_to_num(0).argmax())
    small = (before > 0) & (_SMALLER * before < before[largest])
    if len(neglected := (small & (left > (_WORSE * left[largest]).clamp_min(_LEFT))).nonzero()):
        output = int(neglected[0])
        warn(
            f"The outputs have very different scales, and output {output} is fitted poorly: the "
            f"base misses it by {before[output]:.2g} and output {largest} by "
            f"{before[largest]:.2g}. Unless it is mostly noise, standardize the targets and learn "
            "the subspace again."
        )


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
    residuals.scatter_(1, batch.output_indices, errors * fit.precisions(batch).sqrt())
    some = slice(None, None, -(-samples // _COMPARED_SAMPLES))
    r, x = residuals.view(count, samples, -1)[:, some], torch.cat([x[:, some] for x in inputs], 2)
    x = x.nan_to_num(0, 0, 0)  # which a model may take as missing

    observed = r.any(dim=2)
    distances = torch.cdist(x.double(), x.double()).masked_fill_(~observed[:, None], torch.inf)
    distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    beside = r.gather(1, distances.argmin(dim=2, keepdim=True).expand_as(r)) * observed[..., None]
    correlations = torch.cosine_similarity(r.flatten(1), beside.flatten(1), eps=1e-100)
    return correlations > (_CHANCE * observed.sum(dim=1) ** -0.5).clamp_min(_PATTERN)
