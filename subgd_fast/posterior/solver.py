"""From tasks to each one's most probable weights, its noise and its posterior."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..backends.reference import least_squares_ops
from ..errors import some_of, warn
from ..fleet.predictor import Predictor
from ..fleet.table import Columns
from ..progress import progress_bar
from ..subspace.tiled import TiledBasis
from ..tasks.task_set import TaskSet
from .fit_checks import misfit_of
from .gauss_newton import GaussNewton
from .native_loop import run_fit
from .noise import GivenNoise
from .observations import Observations, observe
from .problem import Problem
from .records import records_of
from .subspace_model import SubspaceModel


@dataclass(frozen=True, eq=False)
class Solver:
    problem: Problem
    predictor: Predictor
    basis: TiledBasis
    progress: bool | None = None
    _latest: list[SubspaceModel] = field(default_factory=list)  # a loaded fleet's engine may change

    def model(self, tasks: TaskSet) -> SubspaceModel:
        budget, scales, form = self.predictor.budget(tasks), self.problem.scales, self.problem.form
        for model in self._latest[:]:
            if model.budget is budget:
                return model
        directions = self.basis.tiles.dense().to(scales).mul_(scales)
        key, link = form.output_key if form else None, self.problem.likelihood.link
        self._latest[:] = [model := SubspaceModel(budget, directions, key, link)]
        return model

    def observe(self, tasks: TaskSet) -> list[Observations]:
        problem = self.problem
        return observe(self.model(tasks), problem.likelihood, tasks, problem.counts_repeats_once)

    def start(
        self,
        tasks: TaskSet,
        batches: list[Observations],
        noise: GivenNoise,
        z: Tensor | None = None,
    ) -> GaussNewton:
        z = batches[0].targets.new_zeros((len(tasks), self.basis.rank)) if z is None else z
        ops: Any = least_squares_ops(self.predictor.backend)
        return GaussNewton(ops, self.model(tasks), self.problem.likelihood, batches, noise, z)

    def fit(
        self,
        tasks: TaskSet,
        batches: list[Observations],
        noise: GivenNoise,
        z: Tensor | None = None,
    ) -> GaussNewton:
        fit, problem = self.start(tasks, batches, noise, z), self.problem
        with progress_bar("solving", problem.max_steps, " steps", self.progress) as bar:
            run_fit(fit, problem.max_steps, problem.tolerance, bar.update)
        return fit

    def z_of(self, coefficients: Tensor) -> Tensor:
        return coefficients.double() / self.problem.scales.double()

    def columns(self, tasks: TaskSet, fit: GaussNewton) -> Columns:
        """All that a fleet keeps of these tasks, but for `unexplained`."""
        _report_trouble(tasks, fit)
        noise, scales = fit.noise, self.problem.scales
        return {
            "coefficients": (fit.z * scales).to(scales),
            "steps": fit.steps.cpu(),
            "diverged": fit.diverged.cpu(),
            "unconverged": fit.moving.cpu(),
            "misfit": misfit_of(fit),
            "noise": noise.deviations,
            "predictive_noise": noise.predictive,
            "correlation_lengths": noise.lengths,
            "noise_priors": noise.log_priors,
            "records": records_of(tasks),
        }

    def complete(self, names: list[Any], columns: Columns) -> None:
        """Gives each of these records its contraction."""
        records = columns["records"]
        if not (rows := [row for row, record in enumerate(records) if record.contraction is None]):
            return
        assert self.problem.form is not None
        samples, names = [records[row].samples for row in rows], [names[row] for row in rows]
        tasks = TaskSet(self.problem.form, samples, names)
        noise = GivenNoise(columns["noise"][rows], columns["correlation_lengths"][rows])
        fit = self.start(
            tasks, self.observe(tasks), noise, self.z_of(columns["coefficients"][rows])
        )
        fit.diverged |= columns["diverged"][rows].to(fit.diverged)
        for row, contraction in zip(rows, fit.contractions(), strict=True):
            if records[row].contraction is None:  # another thread may have been quicker
                records[row].contraction = contraction


def _unmoved(fit: GaussNewton) -> Tensor:
    """[T]: whether no direction moves an observed output. A huge noise gives a spread of 0 too."""
    unmoved = (fit.spreads == 0) & ~fit.diverged
    for batch in fit.chunks(unmoved.clone()):
        unmoved[batch.tasks] = ~fit.jacobians(batch).flatten(1).any(dim=1)
    return unmoved


def _report_trouble(tasks: TaskSet, fit: GaussNewton) -> None:
    def listed(chosen: Tensor) -> str:
        names = [tasks.names[task] for task in torch.nonzero(chosen)[:, 0].tolist()]
        return f"{len(names)} of {len(chosen)} tasks ({some_of(names)})" if names else ""

    if some := listed(fit.diverged):
        warn(
            f"The model diverged on {some}: its outputs or their derivatives are not finite. "
            "They keep the base's weights, with infinite error bars. Check their inputs."
        )
    if some := listed(_unmoved(fit)):
        warn(
            f"The system of {some} is singular: no direction of the subspace moves an observed "
            "output. They keep the base's weights. Check their inputs and weights."
        )
    if some := listed(fit.noise.raised):
        warn(
            f"The system of {some} is singular at that noise, which is below the rounding of the "
            "model's outputs. That rounding is used instead; see the result's `noise`."
        )
