"""What `solve` would make of a prior, on tasks that it was not learned from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..backends.interface import Backend
from ..backends.reference import least_squares_ops
from ..engines.budget import Budget
from ..posterior.gauss_newton import GaussNewton
from ..posterior.likelihoods import Likelihood
from ..posterior.native_loop import run_fit
from ..posterior.observations import Observations, observe
from ..posterior.solving import noise_for, usual_stop
from ..posterior.subspace_model import SubspaceModel
from ..tasks.task_set import TaskSet
from .linear_family import Family

Episodes = tuple[TaskSet, TaskSet]  # supports and queries


class Solving:
    """`solve` at its defaults, on one engine for any family."""

    def __init__(
        self, budget: Budget, backend: Backend, likelihood: Likelihood, key: str | None
    ) -> None:
        self.budget, self.likelihood, self.key = budget, likelihood, key
        self._ops: Any = least_squares_ops(backend)

    def model(self, family: Family) -> SubspaceModel:
        directions = family.directions.T.contiguous()
        return SubspaceModel(self.budget, directions, self.key, self.likelihood.link, family.base)

    def observe(self, model: SubspaceModel, tasks: TaskSet) -> list[Observations]:
        return observe(model, self.likelihood, tasks, once=False)

    def fit(self, family: Family, tasks: TaskSet) -> GaussNewton:
        model = self.model(family)
        batches = self.observe(model, tasks)
        z = batches[0].targets.new_zeros((len(tasks), family.rank))
        noise = noise_for(self.likelihood, None, batches, len(tasks))[1]
        fit = GaussNewton(self._ops, model, self.likelihood, batches, noise, z)
        run_fit(fit, *usual_stop(self.likelihood, noise_is_given=False), int)
        return fit

    def noise_variance(self, family: Family, tasks: TaskSet) -> float:
        """Of the median task."""
        return float(self.fit(family, tasks).noise.deviations.square().mean(dim=1).median())

    def gram(self, family: Family, tasks: TaskSet) -> Tensor:
        """[r, r]: the mean of JᵀJ at the tasks' own z. It says how far z moves the outputs."""
        fit = self.fit(family, tasks)
        total = fit.z.new_zeros((family.rank, family.rank))
        for batch in fit.chunks(~fit.diverged):
            weights = batch.weights / batch.weights.sum(dim=1, keepdim=True).clamp_min(1e-30)
            J = fit.jacobians(batch).double()
            J = self.likelihood.whiten(J, fit.outputs(batch), weights, batch.channels).flatten(0, 1)
            total += (J.T @ J).nan_to_num(0, 0, 0)
        return total / len(tasks)


class Judge:
    """An error is a mean over each size's episodes, and a geometric mean over the sizes."""

    def __init__(self, solving: Solving, start: Family, episodes: Sequence[Episodes]) -> None:
        self._solving, model = solving, solving.model(start)
        self._episodes = [(supports, solving.observe(model, q)) for supports, q in episodes]

    def error(self, family: Family) -> float:
        errors = []
        for supports, queries in self._episodes:
            fit = self._solving.fit(family, supports)
            errors.append([self._cost(q, q.outputs_at(fit.model, fit.z[q.tasks])) for q in queries])
        return _overall(errors)

    def error_with_offsets(self, base: Tensor) -> float:
        """Each task only shifts each output: by its mean residual, or for labels by one step under
        a standard normal prior."""
        likelihood, errors = self._solving.likelihood, []
        model = self._solving.model(Family.at(base))
        for supports, queries in self._episodes:
            width = max(batch.channels for batch in queries)
            offsets = base.new_zeros((len(supports), width), dtype=torch.float64)
            for s in self._solving.observe(model, supports):
                given = s.weights, s.channels
                J = one_hot(s.output_indices % s.channels, width).double()
                J = likelihood.whiten(J, s.at_base, *given)
                pull = J.mT @ likelihood.residuals(s.at_base, s.targets, *given)[..., None]
                ridge = (1e-9 if likelihood.has_noise else 1) * torch.eye(width, device=J.device)
                offsets[s.tasks] = torch.linalg.solve_ex(J.mT @ J + ridge, pull)[0][..., 0]
            own = []
            for q in queries:
                f = q.outputs_at(model, offsets.new_zeros((len(q.tasks), 1)))
                own.append(
                    self._cost(q, f + offsets[q.tasks].gather(1, q.output_indices % q.channels))
                )
            errors.append(own)
        return _overall(errors)

    def _cost(self, queries: Observations, f: Tensor) -> Tensor:
        """[B]: the mean loss of `mean_losses.py`."""
        likelihood, w = self._solving.likelihood, queries.weights
        if likelihood.name == "student":
            costs = (w * (f - queries.targets).abs()).sum(dim=1)
        else:
            costs = likelihood.cost(f, queries.targets, w, queries.channels)
            costs *= {"squared": 2, "cross_entropy": queries.channels}.get(likelihood.name, 1)
        return (costs / w.sum(dim=1))[w.any(dim=1)]


def _overall(errors: list[list[Tensor]]) -> float:
    means = torch.stack([torch.cat(parts).mean() for parts in errors])
    return float(means.log().mean().exp().nan_to_num(torch.inf, torch.inf))
