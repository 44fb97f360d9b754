"""The noise of each task: given, or estimated from all tasks together.

Five points say little about their own noise, but hundreds of such tasks say much about their
family's. So log σ of each task is drawn from one Student-t distribution, whose center and width are
integrated out on a grid. A lone task falls back on a wide prior, and an odd one lies in the tail,
where it hardly moves the others.
"""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .correlation import correlation_lengths
from .linear_system import LinearSystem, dot
from .observations import Observations

# In natural logarithms of σ, relative to the typical error of the base model.
_LOWEST, _HIGHEST, _SPACING = -12.0, 8.0, 0.25
_PRIOR_CENTER, _PRIOR_WIDTH = -1.2, 1.5
_WIDTHS, _FREEDOM = (0.15, 0.3, 0.6, 1.2), 4
_NEGLIGIBLE = 40.0  # a log probability so far below the highest

# An output's own scale takes so many observations, and its first guess counts as so many.
_LEAST_PER_CHANNEL, _GUESS_COUNT = 3, 4


def channels_of(batches: Sequence[Observations]) -> int:
    """How many outputs may have a noise of their own."""
    return batches[0].channels if len({batch.channels for batch in batches}) == 1 else 1


def _from_the_top(logs: Tensor) -> Tensor:
    """Each row less its largest value, in float32."""
    return (logs - logs.amax(dim=1, keepdim=True)).float().clamp_min_(-1e30)


def _exp(logs: Tensor) -> Tensor:
    """Never subnormal, which would be slow."""
    return logs.clamp_min(-_NEGLIGIBLE).exp_()


def _sum_by_channel(batch: Observations, values: Tensor, channels: int) -> Tensor:
    sums = values.new_zeros((len(values), channels), dtype=torch.float64)
    return sums.scatter_add_(1, batch.picks % channels, values.double())


class GivenNoise:
    """The standard deviation of an output of task t is levels[t] · scales[t, its channel]."""

    def __init__(self, scales: Tensor) -> None:
        self.scales, self.levels = scales, scales.new_ones(len(scales))
        self.lengths = torch.ones_like(self.levels)  # see `correlation_lengths`
        self.raised = torch.zeros_like(self.levels, dtype=torch.bool)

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

    def for_others(self, count: int) -> "GivenNoise":
        """For other tasks of the same family: the median of these."""
        return type(self)(self.scales.median(dim=0).values.expand(count, -1))

    def precisions(self, batch: Observations) -> Tensor:
        """[B, m]"""
        by_channel = self.scales[batch.tasks] ** -2
        if (channels := by_channel.shape[1]) > 1:
            by_channel = by_channel.gather(1, batch.picks % channels)
        return batch.weights * by_channel

    def observe(self, batch: Observations, system: LinearSystem) -> None:
        """Learns from the model as it is linearized at the tasks' z."""

    def pool(self) -> None:
        """Lets the tasks learn from each other, after each has been observed."""

    def raise_to_resolution(self, batches: Sequence[Observations]) -> None:
        for batch in batches:
            factors = self._resolution(batch).clamp_min(1)
            self.scales[batch.tasks] *= factors[:, None]
            self.raised[batch.tasks] = factors > 1

    def _resolution(self, batch: Observations) -> Tensor:
        """[B]: the level of the outputs' own rounding. Below it, a system would be singular."""
        squares = dot(self.precisions(batch) * batch.targets, batch.targets)
        return batch.precision / 2 * (squares / batch.counts.clamp_min(1)).sqrt()


class NoNoise(GivenNoise):
    """Of labels, whose likelihood has no scale."""


def _errors_of_the_base(batches: Sequence[Observations], channels: int) -> Tensor:
    """[channels, or 1 if some have too few observations]: the median task's root mean square."""
    squares, counts = (
        torch.cat([_sum_by_channel(batch, values(batch), channels) for batch in batches])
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
    """Levels lie on a grid of log σ. The channels' scales are common to all tasks."""

    # Log probabilities, in float32.
    _priors: Tensor  # [T, levels]: of each level, by the other tasks
    _evidence: Tensor  # [T, levels]: of each task's data
    _marginals: Tensor  # [T, families]: the same

    def __init__(self, batches: Sequence[Observations]) -> None:
        self._guess = self._channel_scales = _errors_of_the_base(batches, channels_of(batches))
        self._grid = torch.arange(_LOWEST, _HIGHEST, _SPACING).to(self._guess)
        self._powers = torch.linalg.vander(self._grid, N=3)
        centers = torch.arange(_LOWEST, _HIGHEST, _SPACING / 2).to(self._guess)
        centers, widths = torch.cartesian_prod(centers, centers.new_tensor(_WIDTHS)).T
        distances = (self._grid - centers[:, None]) / widths[:, None]
        # Each row is one possible family: its distribution over the grid.
        densities = -(_FREEDOM + 1) / 2 * (distances**2 / _FREEDOM).log1p()
        self._families = densities.softmax(dim=1).float()
        self._belief = -(((centers - _PRIOR_CENTER) / _PRIOR_WIDTH) ** 2) / 2
        self._learning = True
        self._start(sum(len(batch.tasks) for batch in batches), self._belief)

    def for_others(self, count: int) -> "EstimatedNoise":
        """For tasks that learn from these, and not from each other."""
        others = copy.copy(self)
        others._learning = False
        others._start(count, self._belief + self._marginals.sum(dim=0))
        return others

    @property
    def predictive(self) -> Tensor:
        """The root of σ²'s posterior mean, which is the larger the less is known about σ."""
        return self._doubts[:, None] * self.deviations

    def observe(self, batch: Observations, system: LinearSystem) -> None:
        tasks, channels = batch.tasks, self.scales.shape[1]
        evidence = system.log_evidence(batch.counts, (2 * self._grid).exp())
        self._evidence[tasks] = evidence = _from_the_top(evidence)
        self._marginals[tasks] = (_exp(evidence) @ self._families.T).log_()
        self._floors[tasks] = self._resolution(batch)
        self._estimate(tasks)

        variance = self.levels[tasks] ** 2
        self.lengths[tasks] = correlation_lengths(system, variance, batch.counts, channels)
        if channels > 1:
            freedom = (batch.weights > 0) * (1 - system.leverages(variance)).clamp_min(0)
            squares = system.left_over(variance) ** 2 / variance[:, None]
            self._squares[tasks] = _sum_by_channel(batch, squares, channels)
            self._freedom[tasks] = _sum_by_channel(batch, freedom, channels)

    def pool(self) -> None:
        if not self._learning:
            return
        belief = self._belief + self._marginals.sum(dim=0)
        belief = _from_the_top(belief[None])
        likely = (belief[0] > -2 * _NEGLIGIBLE).nonzero()[:, 0]
        from_the_others = belief[:, likely] - self._marginals.index_select(1, likely)
        self._priors = (_exp(_from_the_top(from_the_others)) @ self._families[likely]).log_()
        self._estimate(slice(None))
        if self.scales.shape[1] > 1:
            self._rescale_channels()

    def _start(self, count: int, belief: Tensor) -> None:
        super().__init__(self._channel_scales.expand(count, -1))
        self._priors = (_exp(_from_the_top(belief[None])) @ self._families).log_().repeat(count, 1)
        self._evidence = torch.zeros_like(self._priors)
        self._marginals = self._priors.new_zeros((count, len(belief)))
        self._squares, self._freedom = self.scales.new_zeros((2, *self.scales.shape))
        self._floors, self._doubts = torch.zeros_like(self.levels), torch.ones_like(self.levels)

    def _estimate(self, tasks: Tensor | slice) -> None:
        log_posterior = self._evidence[tasks] + self._priors[tasks]
        top, peak = log_posterior.max(dim=1, keepdim=True)
        total, first, second = (_exp(log_posterior - top).double() @ self._powers).unbind(1)
        mean = first / total
        variance = second / total - mean * mean
        # Many samples make the posterior narrower than the grid. A parabola then finds its peak.
        peak = peak.clamp_(1, len(self._grid) - 2)
        around = peak + torch.arange(-1, 2, device=peak.device)
        below, top, above = log_posterior.gather(1, around).unbind(1)
        shift = ((above - below) / (2 * top - above - below) / 2).nan_to_num().clamp(-1, 1)
        at_peak = self._grid[peak[:, 0]].add(shift, alpha=_SPACING)
        mean = mean.where(variance > (_SPACING / 2) ** 2, at_peak)
        self.levels[tasks] = mean.exp().maximum(self._floors[tasks])
        self._doubts[tasks] = variance.clamp_max(math.log(3)).exp()  # as for a log-normal σ

    def _rescale_channels(self) -> None:
        """MacKay's rule: a channel's squared residuals over the freedom that the fit left it."""
        squares, freedom = self._squares.sum(dim=0), self._freedom.sum(dim=0)
        by_data = (squares / freedom).nan_to_num(1).clamp(1e-4, 1e4).log() / 2
        by_guess = (self._guess / self._channel_scales).log()
        change = (freedom * by_data + _GUESS_COUNT * by_guess) / (freedom + _GUESS_COUNT)
        # The levels carry the common factor. No channel may leave the others far behind.
        from_guess = (change - by_guess).clamp(_LOWEST / 2, -_LOWEST / 2)
        scales = self._guess * (from_guess - from_guess.mean()).exp()
        self._squares = self._squares * (self._channel_scales / scales) ** 2
        self._channel_scales, self.scales = scales, scales.expand_as(self.scales)
