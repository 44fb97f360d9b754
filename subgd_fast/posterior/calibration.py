"""The factor that makes error bars, or class probabilities, hold on validation tasks.

A posterior that is too wide at five samples need not be so at fifty. So the episodes are also cut
anew, into smaller and larger supports, and the factor follows a task's number of observations.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError
from ..tasks.task_set import TaskSet
from .gauss_newton import GaussNewton
from .likelihoods import Likelihood
from .observations import Observations
from .records import joined

_GROWTH, _LEAST_GROWTH = 3, 1.5  # from one size of the supports to the next
_MOST_SIZES = 3  # on either side
# Times the largest size: up to which the factor is trusted, and a rising one is extrapolated.
_TRUSTED, _FURTHEST = 2, 4
_SETTLED = 1.2
_MOST_TASKS = 1000  # that are cut anew
_LEAST_TASKS = 8  # of about one size, for a factor of their own


class Curve(NamedTuple):
    """At these ascending numbers of observations, the factor is so many times the episodes' own."""

    counts: Sequence[float] = (1.0,)
    ratios: Sequence[float] = (1.0,)
    bounded: bool = False  # whether nothing is known beyond the last

    def factors(self, own: float, counts: Tensor) -> Tensor:
        """Beyond the last count, nothing supports narrow error bars: a factor below 1 fades, and
        one that was rising goes on for a while."""
        n = counts.clamp_min(1).cpu().numpy()
        found = own * np.exp(np.interp(np.log(n), np.log(self.counts), np.log(self.ratios)))
        if self.bounded:
            beyond = np.maximum(n / self.counts[-1], 1)
            rising = found * np.minimum(beyond, _FURTHEST) ** self._last_slope()
            found = np.maximum(rising, found ** (1 / beyond))
        return torch.from_numpy(found).to(counts)

    def outgrown(self, counts: Tensor) -> Tensor:
        """Where `factors` is only a guess: far beyond sizes at which it had not settled."""
        last = self.ratios[-3:]
        return (counts > _TRUSTED * self.counts[-1]) & (max(last) > _SETTLED * min(last))

    def _last_slope(self) -> float:
        """In logarithms. At ½, error bars no longer shrink with more samples."""
        rise, run = (np.log(values[-1] / values[-3:][0]) for values in (self.ratios, self.counts))
        return float(np.clip(rise / run, 0, 0.5)) if run else 0.0


class Scored(NamedTuple):
    """The queries of B tasks, and what was predicted for them."""

    queries: Observations
    values: Tensor  # [B, m]: errors in units of the uncalibrated deviations; for labels, logits
    counts: Tensor  # [B]: the observations in the supports

    def only(self, chosen: Tensor) -> "Scored":
        rows = chosen.nonzero()[:, 0]
        return Scored(self.queries[rows], self.values[rows], self.counts[rows])


def scored(fit: GaussNewton, queries: Sequence[Observations]) -> list[Scored]:
    """`queries` are those of the tasks in `fit`."""
    contractions, found = pad_sequence(fit.contractions(), batch_first=True), []
    counts = fit.z.new_zeros(len(fit.z))
    for batch in fit.batches:
        counts[batch.tasks] = batch.counts.double()
    for batch in queries:
        batch = batch[(~fit.diverged[batch.tasks]).nonzero()[:, 0]]
        if not len(tasks := batch.tasks):
            continue
        z, several = fit.z[tasks], fit.likelihood.name == "cross_entropy"
        f = fit.model.outputs(z, batch.inputs)
        f = centered(f) if several else f
        moments = f, fit.model.variances(z, contractions[tasks], batch.inputs, f.shape, several)
        f, variances = (x.flatten(1).gather(1, batch.output_indices).double() for x in moments)
        values = averaged_logits(f, variances)
        if fit.likelihood.has_noise:
            noise = fit.noise.predictive[tasks]
            variances += noise.gather(1, batch.output_indices % noise.shape[1]) ** 2 / batch.weights
            values = (batch.targets - f) / variances.sqrt()
        found.append(Scored(batch, values, counts[tasks].clamp_min(1)))
    return found


def factor(likelihood: Likelihood, parts: Sequence[Scored], level: float) -> float:
    if not parts:
        raise InputError("The model diverged on every episode's support. Check their inputs.")
    if likelihood.has_noise:
        return _interval_factor(torch.cat([p.values[p.queries.weights > 0] for p in parts]), level)
    return _temperature(likelihood, parts)


def curve(
    own: Sequence[Scored], others: Sequence[Scored], factor_of: Callable[[Sequence[Scored]], float]
) -> Curve:
    """From the episodes as they came and as they were cut anew, in bands of like sizes."""
    middle, unit = torch.cat([part.counts for part in own]).median(), factor_of(own)
    parts, points = [*own, *others], {0.0: (float(middle), 1.0)}
    bands = [((part.counts / middle).log() / np.log(_LEAST_GROWTH)).round() for part in parts]
    for band in torch.cat(bands).unique().tolist():
        some = [part.only(each == band) for part, each in zip(parts, bands, strict=True)]
        if len(counts := torch.cat([part.counts for part in some])) >= _LEAST_TASKS:
            with suppress(InputError):  # too few queries are left at this size
                points[band] = float(counts.median()), factor_of(some) / unit
    sizes, ratios = zip(*sorted(points.values()), strict=True)
    return Curve(sizes, ratios, bounded=True)


def cut_anew(supports: TaskSet, queries: TaskSet) -> Iterator[tuple[TaskSet, TaskSet]]:
    """With fewer samples in the supports, and with the queries' first samples added to them."""

    def rows(tasks: TaskSet, each: Sequence[slice]) -> TaskSet:
        kept = [tasks.read(task, some) for task, some in enumerate(each)]
        return TaskSet(tasks.form, kept, tasks.names, tasks.what)

    if len(supports) < _LEAST_TASKS:
        return
    some = range(0, len(supports), -(-len(supports) // _MOST_TASKS))
    supports, queries = supports.subset(some), queries.subset(some)
    sizes = np.array(supports.lengths)
    for _ in range(_MOST_SIZES):
        if np.median(sizes) < 2:
            break
        sizes = -(-sizes // _GROWTH)
        yield rows(supports, [slice(size) for size in sizes]), queries
    try:
        whole = joined(supports.tasks, queries)
    except InputError:  # their samples have other shapes
        return
    sizes = np.array(supports.lengths)
    most = sizes + 3 * np.array(queries.lengths) // 4
    for _ in range(_MOST_SIZES):
        before, sizes = sizes, np.minimum(_GROWTH * sizes, most)
        if np.median(sizes / before) < _LEAST_GROWTH:
            break
        yield rows(whole, [slice(n) for n in sizes]), rows(whole, [slice(n, None) for n in sizes])


def _interval_factor(distances: Tensor, level: float) -> float:
    """For standard deviations, such that Gaussian intervals of this level cover that share.

    `distances` are the errors in units of the uncalibrated deviations. As in conformal prediction,
    the rank allows for their finite number.
    """
    rank = int(level * (len(distances) + 1) - 1e-9) + 1
    if rank > len(distances):
        raise InputError(
            f"{len(distances)} query values are too few to calibrate a {level:.0%} interval. "
            "Pass more episodes."
        )
    distance = float(distances.abs().nan_to_num(torch.inf, torch.inf).kthvalue(rank).values)
    if not 0 < distance < torch.inf:
        raise InputError(
            "The validation queries' errors are mostly zero or not finite, so they give no scale. "
            "Use queries apart from the supports, on which the model does not diverge."
        )
    return distance / NormalDist().inv_cdf((1 + level) / 2)


def _temperature(likelihood: Likelihood, parts: Sequence[Scored]) -> float:
    """What to divide the logits by, for the queries' highest likelihood."""

    def cost(divisor: float) -> float:
        costs = (
            likelihood.cost(f / divisor, q.targets, q.weights, q.channels)
            for q, f, _ in parts
            if len(f)
        )
        return sum(float(some.nansum()) for some in costs)

    return min((2 ** (i / 8) for i in range(-32, 33)), key=cost)


def centered(logits: Tensor) -> Tensor:
    """What the classes' logits have in common means nothing, and must not be shrunk."""
    return logits - logits.where(logits.isfinite(), torch.nan).nanmean(dim=-1, keepdim=True)


def averaged_logits(logits: Tensor, variances: Tensor) -> Tensor:
    """Whose probabilities are about the mean over Gaussian logits (MacKay, 1992)."""
    return logits / (1 + torch.pi / 8 * variances).sqrt()
