"""The one factor that makes error bars, or class probabilities, hold on validation tasks."""

from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError
from .gauss_newton import GaussNewton
from .likelihoods import Likelihood
from .observations import Observations


def factor(fit: GaussNewton, queries: Sequence[Observations], level: float) -> float:
    """`queries` are those of the tasks in `fit`."""
    contractions, kind = pad_sequence(fit.contractions(), batch_first=True), fit.likelihood.name
    distances, logits = [], []
    for batch in queries:
        batch = batch[(~fit.diverged[batch.tasks]).nonzero()[:, 0]]
        if not len(tasks := batch.tasks):
            continue
        z, several = fit.z[tasks], kind == "cross_entropy"
        f = fit.model.outputs(z, batch.inputs)
        moments = f, fit.model.variances(z, contractions[tasks], batch.inputs, f.shape, several)
        f, variances = (x.flatten(1).gather(1, batch.output_indices).double() for x in moments)
        logits.append((averaged_logits(f, variances), batch))
        noise = fit.noise.predictive[tasks]
        variances += noise.gather(1, batch.output_indices % noise.shape[1]) ** 2 / batch.weights
        distances.append(((batch.targets - f) / variances.sqrt())[batch.weights > 0])
    if not distances:
        raise InputError("The model diverged on every episode's support. Check their inputs.")
    if kind == "squared":
        return _interval_factor(torch.cat(distances), level)
    return _temperature(fit.likelihood, logits)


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


def _temperature(likelihood: Likelihood, logits: Sequence[tuple[Tensor, Observations]]) -> float:
    """What to divide the logits by, for the queries' highest likelihood."""

    def cost(divisor: float) -> float:
        costs = (likelihood.cost(f / divisor, q.targets, q.weights, q.channels) for f, q in logits)
        return sum(float(some.nansum()) for some in costs)

    return min((2 ** (i / 8) for i in range(-32, 33)), key=cost)


def averaged_logits(logits: Tensor, variances: Tensor) -> Tensor:
    """Whose probabilities are about the mean over Gaussian logits (MacKay, 1992)."""
    return logits / (1 + torch.pi / 8 * variances).sqrt()
