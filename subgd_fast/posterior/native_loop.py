"""All steps of a fit in one call of the kernels. With few tasks, torch's overhead is most of it."""

from ..backends.cpu import LARGEST_SMALL_SYSTEM
from ..backends.networks import GaussNewtonJob
from .gauss_newton import GaussNewton
from .noise import EstimatedNoise, PooledNoise


def ran_natively(fit: GaussNewton, max_steps: int, tolerance: float) -> bool:
    """Does what `fit.run` does, or nothing: for labels, recurrent networks and pooled noise, and
    where torch has the quicker Jacobian or decomposition."""
    model, noise = fit.model, fit.noise
    if fit.likelihood.name != "squared" or model.recurrent or isinstance(noise, PooledNoise):
        return False
    sequences = [model.for_kernels(batch.inputs, batch.output_indices) for batch in fit.batches]
    largest = min(model.rank, max(batch.targets.shape[1] for batch in fit.batches))
    if model.kernels is None or any(x is None for x in sequences) or largest > LARGEST_SMALL_SYSTEM:
        return False
    for batch, x in zip(fit.batches, sequences, strict=True):
        assert x is not None
        tasks = batch.tasks
        job = GaussNewtonJob(
            operands=model.operands(z := fit.z[tasks], x, batch.output_indices),
            targets=batch.targets,
            precisions=noise.precisions(batch),
            grid=noise.grid if isinstance(noise, EstimatedNoise) else z.new_empty(0),
            log_priors=noise.log_priors[tasks],
            floors=noise.resolution(batch),
            stride=noise.scales.shape[1],
            typical_level=float(noise.typical),
            max_steps=min(int(max_steps), 2**62),
            tolerance=float(tolerance),
            z=z,
            outputs=fit.outputs(batch),
        )
        estimates, fit.spreads[tasks], counts = model.kernels.fleet_gauss_newton(job)
        fit.move(batch, job.z, job.outputs)
        fit.steps[tasks], (fit.diverged[tasks], fit.moving[tasks]) = counts[0], counts[1:].bool()
        if isinstance(noise, EstimatedNoise):
            noise.levels[tasks], noise.doubts[tasks], noise.lengths[tasks] = estimates
    return True
