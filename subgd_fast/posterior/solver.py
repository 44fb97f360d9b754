"""The settings of one call of `solve`, which later samples and validation tasks share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import LeastSquaresOps
from ..errors import InputError, some_of, warn
from ..fleet.tasks import Task
from ..progress import progress_bar
from .gauss_newton import GaussNewton
from .likelihoods import Likelihood
from .noise import EstimatedNoise, GivenNoise, NoNoise, channels_of
from .observations import Observations, Weights, observe
from .subspace_model import SubspaceModel


def checked_noise(noise: Any, likelihood: Likelihood) -> Tensor | None:
    if noise is None:
        return None
    if likelihood.name != "squared":
        raise InputError("Labels have no noise= to set. Leave it out, or pass weights=.")
    try:
        deviations = torch.as_tensor(noise, dtype=torch.float64).detach().clone()
    except (TypeError, ValueError, RuntimeError):
        deviations = torch.tensor(torch.nan)
    if not (deviations.numel() and ((deviations > 1e-100) & (deviations < 1e100)).all()):
        raise InputError(
            f"noise must be standard deviations above 0, not {noise!r}: without noise the system "
            "is singular. Leave it out to have it estimated."
        )
    return deviations


@dataclass(frozen=True)
class Solver:
    ops: LeastSquaresOps
    model: SubspaceModel
    likelihood: Likelihood
    given_noise: Tensor | None
    max_steps: int
    tolerance: float
    progress: bool | None

    def fit(
        self,
        tasks: Sequence[Task],
        weights: Weights,
        start: Tensor | None = None,
        noise: GivenNoise | None = None,
    ) -> GaussNewton:
        batches = observe(self.model, self.likelihood, tasks, weights)
        noise = noise or self._noise_for(batches, len(tasks))
        if start is None:
            start = batches[0].targets.new_zeros((len(tasks), self.model.rank))
        fit = GaussNewton(self.ops, self.model, self.likelihood, batches, noise, start)
        with progress_bar("solving", self.max_steps, " steps", self.progress) as bar:
            fit.run(self.max_steps, self.tolerance, bar.update)
        return fit

    def _noise_for(self, batches: Sequence[Observations], count: int) -> GivenNoise:
        ones = batches[0].targets.new_ones((count, 1))
        if self.likelihood.name != "squared":
            return NoNoise(ones)
        if self.given_noise is None:
            return EstimatedNoise(batches)
        shape = count, channels_of(batches)
        try:
            noise = GivenNoise(self.given_noise.to(ones).expand(shape).clone())
        except RuntimeError as error:
            raise InputError(
                f"noise has the shape {list(self.given_noise.shape)}. Pass one number, one for "
                f"each of the {shape[1]} outputs, or [{count}, 1] or {list(shape)} for each task."
            ) from error
        noise.raise_to_resolution(batches)
        return noise


def report_trouble(fit: GaussNewton) -> None:
    def listed(chosen: Tensor) -> str:
        tasks = chosen.nonzero().flatten().tolist()
        return f"{len(tasks)} of {len(chosen)} tasks ({some_of(tasks)})" if tasks else ""

    if tasks := listed(fit.diverged):
        warn(
            f"The model diverged on {tasks}: its outputs or their derivatives are not finite. "
            "They keep the base's weights, with infinite error bars. Check their inputs."
        )
    if tasks := listed((fit.spreads == 0) & ~fit.diverged):
        warn(
            f"The system of {tasks} is singular: no direction of the subspace moves an observed "
            "output. They keep the base's weights. Check their inputs and weights."
        )
    if tasks := listed(fit.noise.raised):
        warn(
            f"The system of {tasks} is singular at that noise, which is below the rounding of the "
            "model's outputs. That rounding is used instead; see the result's `noise`."
        )
