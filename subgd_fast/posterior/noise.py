"""The noise of each task: given, or estimated from all tasks together.

Five points say little about their own noise, but hundreds of such tasks say much about their
family's. So log σ of each task is drawn from one Student-t distribution, whose center and width are
integrated out on a grid. A lone task falls back on a wide prior, and an odd one lies in the tail,
where it hardly moves the others.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .correlation import correlation_lengths
from .likelihoods import Likelihood
from .linear_system import LinearSystem, dot
from .observations import Observations

# In natural logarithms of σ, relative to the typical error of the base model.
_LOWEST, _HIGHEST, _SPACING = -12.0, 8.0, 0.25
LEVELS = round((_HIGHEST - _LOWEST) / _SPACING)
_PRIOR_CENTER, _PRIOR_WIDTH = -1.2, 1.5
_WIDTHS, _FREEDOM = (0.15, 0.3, 0.6, 1.2), 4
_NEGLIGIBLE = 40.0  # a log probability so far below the highest
_CHUNK = 512  # tasks whose probabilities under every family exist at once

# An output's own scale takes so many observations, and its first guess counts as so many.
_LEAST_PER_CHANNEL, _GUESS_COUNT = 3, 4

NOISE_KINDS = "none", "given", "given by task", "estimated"


def channels_of(batches: Sequence[Observations]) -> int:
    """How many outputs may have a noise of their own."""
    return batches[0].channels if len({batch.channels for batch in batches}) == 1 else 1


def _from_the_top(logs: Tensor) -> Tensor:
    """Each row less its largest value, in float32."""
    return (logs - logs.amax(dim=1, keepdim=True)).float().clamp_min_(-1e30)


def _exp(logs: Tensor) -> Tensor:
    """Never subnormal, which would be slow."""
    return logs.clamp_min(-_NEGLIGIBLE).exp_()


def sum_by_channel(batch: Observations, values: Tensor, channels: int) -> Tensor:
    sums = values.new_zeros((len(values), channels), dtype=torch.float64)
    return sums.scatter_add_(1, batch.output_indices % channels, values.double())


class NoisePrior(NamedTuple):
    """What a fleet's first tasks have shown about the noise of their family."""

    kind: str  # one of NOISE_KINDS
    scales: Tensor  # [channels]
    log_prior: Tensor  # [levels]: of a new task's level, if that is estimated
    typical: float  # the median task's level
    yardstick: float  # the level of a task that is known to be sound

    def for_others(self, count: int) -> "GivenNoise":
        """For other tasks of the same family, which do not learn from each other."""
        if self.kind == "estimated":
            return EstimatedNoise(self.scales, self.log_prior.repeat(count, 1))
        return (NoNoise if self.kind == "none" else GivenNoise)(self.scales.expand(count, -1))

    def measured_by(self, deviations: Tensor) -> "NoisePrior":
        """With these deviations [channels] of sound tasks as the yardstick."""
        level = (deviations.log().mean() - self.scales.log().mean()).exp()
        return self._replace(yardstick=float(level))


class GivenNoise:
    """The standard deviation of an output of task t is levels[t] · scales[t, its channel]."""

    def __init__(self, scales: Tensor, lengths: Tensor | None = None) -> None:
        self.scales, self.levels = scales, scales.new_ones(len(scales))
        # See `correlation_lengths`.
        self.lengths = torch.ones_like(self.levels) if lengths is None else lengths
        self.raised = torch.zeros_like(self.levels, dtype=torch.bool)
        self.log_priors = scales.new_zeros((len(scales), 0), dtype=torch.float32)
        self.given_typical: float | None = None

    @property
    def typical(self) -> Tensor | float:
        return self.levels.median() if self.given_typical is None else self.given_typical

    def arrays(self) -> dict[str, Tensor]:
        """For the native loop, which changes them in place as `observe` and `pool` would."""
        self.scales, self.lengths = self.scales.contiguous().clone(), self.lengths.clone()
        return {"scales": self.scales, "levels": self.levels, "lengths": self.lengths}

    @property
    def deviations(self) -> Tensor:
        """[T, channels]"""
        return self.levels[:, None] * self.scales

    @property
    def predictive(self) -> Tensor:
        """The deviations of new samples."""
        return self.deviations

    @property
    def variances(self) -> Tensor:
        """[T]: what the fit divides its squares by, after weighting them with `precisions`."""
        return self.levels**2 * self.lengths

    def prior(self, kind: str) -> NoisePrior:
        # torch's median of an expanded tensor is garbage, hence the copy.
        scales, level = self.scales.contiguous().median(dim=0).values, float(self.typical)
        return NoisePrior(kind, scales, self._for_new(), level, level)

    def _for_new(self) -> Tensor:
        return self.log_priors[0]

    def precisions(self, batch: Observations) -> Tensor:
        """[B, m]"""
        by_channel = self.scales[batch.tasks] ** -2
        if (channels := by_channel.shape[1]) > 1:
            by_channel = by_channel.gather(1, batch.output_indices % channels)
        return batch.weights * by_channel

    def observe(self, batch: Observations, system: LinearSystem) -> None:
        """Learns from the model as it is linearized at the tasks' z."""

    def pool(self) -> None:
        """Lets the tasks learn from each other, after each has been observed."""

    def resolution(self, batch: Observations) -> Tensor:
        """[B]: the level of the outputs' own rounding. Below it, a system would be singular."""
        squares = dot(self.precisions(batch) * batch.targets, batch.targets)
        return batch.precision / 2 * (squares / batch.counts.clamp_min(1)).sqrt()


class NoNoise(GivenNoise):
    """Of labels, whose likelihood has no scale."""


def checked_noise(noise: Any, likelihood: Likelihood) -> Tensor | None:
    if noise is None:
        return None
    if not likelihood.has_noise:
        raise InputError("Labels have no noise= to set. Leave it out, or pass weights=.")
    try:
        deviations = torch.as_tensor(noise, dtype=torch.float64, device="cpu").detach().clone()
    except (TypeError, ValueError, RuntimeError):
        deviations = torch.tensor(torch.nan, device="cpu")
    if not (deviations.numel() and ((deviations > 1e-100) & (deviations < 1e100)).all()):
        raise InputError(
            f"noise must be standard deviations above 0, not {noise!r}: without noise the system "
            "is singular. Leave it out to have it estimated."
        )
    return deviations


def given_noise(deviations: Tensor, batches: Sequence[Observations], channels: int) -> GivenNoise:
    """Raised where it is below the rounding of the outputs."""
    count = sum(len(batch.tasks) for batch in batches)
    try:
        noise = GivenNoise(deviations.to(batches[0].targets).expand(count, channels).clone())
    except RuntimeError as error:
        raise InputError(
            f"noise has the shape {list(deviations.shape)}. Pass one number, one for each of the "
            f"{channels} outputs, or [{count}, 1] or {[count, channels]} for each task."
        ) from error
    for batch in batches:
        factors = noise.resolution(batch).clamp_min(1)
        noise.scales[batch.tasks] *= factors[:, None]
        noise.raised[batch.tasks] = factors > 1
    return noise


def _grid(device: torch.device) -> tuple[Tensor, Tensor]:
    """The levels of log σ, and their powers 0 to 2."""
    grid = torch.arange(_LOWEST, _HIGHEST, _SPACING, dtype=torch.float64, device=device)
    return grid, torch.linalg.vander(grid, N=3)


@cache
def _families() -> tuple[Tensor, Tensor]:
    """Each possible family's distribution over the grid, and its prior log probability."""
    centers = torch.arange(_LOWEST, _HIGHEST, _SPACING / 2, dtype=torch.float64, device="cpu")
    centers, widths = torch.cartesian_prod(centers, centers.new_tensor(_WIDTHS)).T
    distances = (_grid(centers.device)[0] - centers[:, None]) / widths[:, None]
    densities = -(_FREEDOM + 1) / 2 * (distances**2 / _FREEDOM).log1p()
    return densities.softmax(dim=1).float(), -(((centers - _PRIOR_CENTER) / _PRIOR_WIDTH) ** 2) / 2


def _errors_of_the_base(batches: Sequence[Observations], channels: int) -> Tensor:
    """[channels, or 1 if some have too few observations]: the median task's root mean square."""
    squares, counts = (
        torch.cat([sum_by_channel(batch, values(batch), channels) for batch in batches])
        for values in (
            lambda batch: (batch.weights * (batch.targets - batch.at_base) ** 2).nan_to_num(0, 0),
            lambda batch: batch.weights > 0,
        )
    )
    if counts.sum(dim=0).min() < _LEAST_PER_CHANNEL:
        squares, counts = squares.sum(dim=1, keepdim=True), counts.sum(dim=1, keepdim=True)
    typical = (squares / counts).where(squares > 0, torch.nan).nanmedian(dim=0).values
    return typical.where(typical.isfinite(), typical.nanmedian().nan_to_num(1e-12)).sqrt()


class EstimatedNoise(GivenNoise):
    """Each task's level, on a grid of log σ, under its own prior. The channels' scales are common.

    `log_priors` [T, levels] are log probabilities in float32. `typical` is by default the median.
    """

    def __init__(self, scales: Tensor, log_priors: Tensor, typical: float | None = None) -> None:
        super().__init__(scales.expand(len(log_priors), -1))
        self.log_priors, self.given_typical = log_priors, typical
        self.grid, self._powers = _grid(scales.device)
        self._evidence = torch.zeros_like(log_priors)  # of each task's data
        self._floors, self.doubts = torch.zeros_like(self.levels), torch.ones_like(self.levels)

    def arrays(self) -> dict[str, Tensor]:
        of_levels = {"grid": self.grid, "log_priors": self.log_priors, "evidence": self._evidence}
        return {**super().arrays(), **of_levels, "doubts": self.doubts}

    @property
    def predictive(self) -> Tensor:
        """The root of σ²'s posterior mean, which is the larger the less is known about σ."""
        return self.doubts[:, None] * self.deviations

    def observe(self, batch: Observations, system: LinearSystem) -> None:
        tasks, channels = batch.tasks, self.scales.shape[1]
        evidence = system.log_evidence(batch.counts, (2 * self.grid).exp())
        self._evidence[tasks], self._floors[tasks] = _from_the_top(evidence), self.resolution(batch)
        self._estimate(tasks)
        variance = self.levels[tasks] ** 2
        self.lengths[tasks] = correlation_lengths(system, variance, batch.counts, channels)

    def _estimate(self, tasks: Tensor | slice) -> None:
        log_posterior = self._evidence[tasks] + self.log_priors[tasks]
        top, peak = log_posterior.max(dim=1, keepdim=True)
        total, first, second = (_exp(log_posterior - top).double() @ self._powers).unbind(1)
        mean = first / total
        variance = second / total - mean * mean
        # Many samples make the posterior narrower than the grid. A parabola then finds its peak.
        peak = peak.clamp_(1, len(self.grid) - 2)
        around = peak + torch.arange(-1, 2, device=peak.device)
        below, top, above = log_posterior.gather(1, around).unbind(1)
        shift = ((above - below) / (2 * top - above - below) / 2).nan_to_num().clamp(-1, 1)
        at_peak = self.grid[peak[:, 0]].add(shift, alpha=_SPACING)
        mean = mean.where(variance > (_SPACING / 2) ** 2, at_peak)
        self.levels[tasks] = mean.exp().maximum(self._floors[tasks])
        self.doubts[tasks] = variance.clamp_max(math.log(3)).exp()  # as for a log-normal σ


class PooledNoise(EstimatedNoise):
    """Each task's prior is what all the others show, and they share the channels' scales."""

    def __init__(self, batches: Sequence[Observations]) -> None:
        self._guess = _errors_of_the_base(batches, channels_of(batches))
        self._families, self._belief = (part.to(self._guess.device) for part in _families())
        count = sum(len(batch.tasks) for batch in batches)
        super().__init__(self._guess, self._log_prior(self._belief).repeat(count, 1))
        self._chunks = [slice(start, start + _CHUNK) for start in range(0, count, _CHUNK)]
        self._squares, self._freedom = self.scales.new_zeros((2, *self.scales.shape))

    def arrays(self) -> dict[str, Tensor]:
        shared = {"families": self._families, "belief": self._belief, "guess": self._guess}
        return super().arrays() | shared

    def observe(self, batch: Observations, system: LinearSystem) -> None:
        super().observe(batch, system)
        tasks, channels = batch.tasks, self.scales.shape[1]
        if channels > 1:
            variance = self.levels[tasks] ** 2
            counting = batch.weights > 0 if batch.shares is None else batch.shares
            freedom = counting * (1 - system.leverages(variance)).clamp_min(0)
            squares = system.left_over(variance) ** 2 / variance[:, None]
            self._squares[tasks] = sum_by_channel(batch, squares, channels)
            self._freedom[tasks] = sum_by_channel(batch, freedom, channels)

    def pool(self) -> None:
        belief = _from_the_top(self._posterior()[None])
        likely = (belief[0] > -2 * _NEGLIGIBLE).nonzero()[:, 0]
        families = self._families[likely]
        for tasks in self._chunks:
            from_the_others = belief[:, likely] - self._marginals(tasks, families)
            self.log_priors[tasks] = (_exp(_from_the_top(from_the_others)) @ families).log_()
            self._estimate(tasks)
        if self.scales.shape[1] > 1:
            self._rescale_channels()

    def _for_new(self) -> Tensor:
        return self._log_prior(self._posterior())

    def _posterior(self) -> Tensor:
        """The log probability of each family."""
        each = (self._marginals(tasks, self._families).sum(dim=0) for tasks in self._chunks)
        return sum(each, self._belief)

    def _marginals(self, tasks: slice, families: Tensor) -> Tensor:
        """The log probability of each task's data in each family."""
        return (_exp(self._evidence[tasks]) @ families.T).log_()

    def _log_prior(self, belief: Tensor) -> Tensor:
        return (_exp(_from_the_top(belief[None])) @ self._families).log_()[0]

    def _rescale_channels(self) -> None:
        """MacKay's rule: a channel's squared residuals over the freedom that the fit left it."""
        squares, freedom = self._squares.sum(dim=0), self._freedom.sum(dim=0)
        by_data = (squares / freedom).nan_to_num(1).clamp(1e-4, 1e4).log() / 2
        by_guess = (self._guess / self.scales[0]).log()
        change = (freedom * by_data + _GUESS_COUNT * by_guess) / (freedom + _GUESS_COUNT)
        # The levels carry the common factor. No channel may leave the others far behind.
        from_guess = (change - by_guess).clamp(_LOWEST / 2, -_LOWEST / 2)
        scales = self._guess * (from_guess - from_guess.mean()).exp()
        self._squares = self._squares * (self.scales[0] / scales) ** 2
        self.scales = scales.expand_as(self.scales)
