"""All steps of a fit in one call of the kernels."""

import math
from collections.abc import Callable

from ..backends.cpu import LARGEST_SMALL_SYSTEM
from ..backends.networks import GaussNewtonJob, ObservedBatch
from .gauss_newton import GaussNewton
from .likelihoods import Student


def run_fit(
    fit: GaussNewton, max_steps: int, tolerance: float, report: Callable[[int], object]
) -> None:
    if not ran_natively(fit, max_steps, tolerance, report):
        fit.run(max_steps, tolerance, report)


def ran_natively(
    fit: GaussNewton, max_steps: int, tolerance: float, report: Callable[[int], object]
) -> bool:
    """Does what `fit.run` does, or nothing: for heavy tails, for a model of probabilities, where
    torch has the quicker decomposition, and in memory too tight for all threads."""
    model, likelihood = fit.model, fit.likelihood
    outputs = max(batch.targets.shape[1] for batch in fit.batches)
    largest = min(model.rank, outputs)
    if isinstance(likelihood, Student) or likelihood.link or largest > LARGEST_SMALL_SYSTEM:
        return False
    if not model.kernels or not model.fits_on_all_threads(outputs):
        return False
    batches = []
    for batch in fit.batches:
        if (x := model.sequences(batch.inputs)) is None:
            return False
        values = batch.targets.contiguous(), batch.weights.contiguous(), fit.outputs(batch)
        batches.append(ObservedBatch(batch.tasks, x, batch.output_indices, batch.channels, *values))
    job = GaussNewtonJob(
        *(model.base, model.directions, likelihood.name, batches, fit.noise.arrays()),
        typical_level=math.nan if fit.noise.given_typical is None else fit.noise.given_typical,
        max_steps=min(int(max_steps), 2**62),
        tolerance=float(tolerance),
        z=fit.z,
    )
    (fit.spreads, fit.narrowing), counts = model.kernels.fleet_gauss_newton(job, report)
    fit.steps, (fit.diverged, fit.moving) = counts[0], counts[1:].bool()
    for batch, observed in zip(fit.batches, batches, strict=True):
        fit.move(batch, fit.z[batch.tasks], observed.outputs)
    return True
