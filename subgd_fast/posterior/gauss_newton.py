"""The most probable z of each task, by damped Gauss-Newton (Levenberg-Marquardt) steps."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .likelihoods import Likelihood
from .linear_system import LinearSystem, times
from .noise import GivenNoise, NoNoise
from .observations import Observations
from .subspace_model import SubspaceModel

_TRIES = 8  # of ever more damping, on one Jacobian
_DAMPING_FACTOR = 4.0
_GOOD_SHARE = 0.25  # of the fall that the linear model promises

# The first steps take the noise's variance as at least this share of the mean squared residual.
# Far from the solution, a close fit would bend the weak directions to the linearization's errors.
_EASED_STEPS, _EASING = 4, 0.05

# A task is taken up again if its noise has changed by more than this share since its last step.
_NOISE_DRIFT = 0.2
_DOUBTFUL_NOISE = 1.5

# A recurrent network's Jacobian is dear, so it starts on the strongest quarter of the directions.
_LEAST_ROUGH_RANK, _ROUGH_STEPS = 32, 3

_HUGE = 1e18  # a Jacobian or a residual beyond it has diverged: its square is not a float32


class Linearized(NamedTuple):
    outputs: Tensor  # [B, m]
    residuals: Tensor  # [B, m], whitened
    system: LinearSystem
    sound: Tensor  # [B]: whether all these are finite. If not, they are zero


class GaussNewton:
    """Minimizes cost(f(z)) / variance + ‖z‖² / 2 for each task, starting from `z` [T, r].

    Attributes, one for each task:
        costs: the likelihood's, at `z`.
        spreads: the sum of the whitened outputs' prior variances.
        narrowing: log √(det of the posterior's precision).
        moving: whether the last step still gained more than the tolerance.
    """

    def __init__(
        self,
        model: SubspaceModel,
        likelihood: Likelihood,
        batches: Sequence[Observations],
        noise: GivenNoise,
        z: Tensor,
    ) -> None:
        self.model, self.likelihood, self.batches, self.noise = model, likelihood, batches, noise
        self.z = z.clone()
        self._easing = 0 if isinstance(noise, NoNoise) else _EASING
        self.steps = z.new_zeros(len(z), dtype=torch.int64)
        self.diverged = z.new_zeros(len(z), dtype=torch.bool)
        self.moving = ~self.diverged
        self.costs, self.spreads, self.narrowing = z.new_zeros((3, len(z)))
        self._gains, self._damping = z.new_zeros((2, len(z)))

    def run(self, max_steps: int, tolerance: float, report: Callable[[int], object]) -> None:
        if self.model.recurrent and self.model.rank >= _LEAST_ROUGH_RANK and not self.z.any():
            self._start_roughly(rough_steps := min(_ROUGH_STEPS, max_steps // 2), tolerance)
            max_steps -= rough_steps
        eased, stepped_with = min(_EASED_STEPS, max_steps - 1), self.noise.deviations
        for step in range(max_steps):
            for batch in self.chunks(self.moving):
                self._step(batch, tolerance, self._easing * (step < eased))
                stepped_with[batch.tasks] = self.noise.deviations[batch.tasks]
            self.noise.pool()
            # Far more noise than the others have may be a fit that is not done, and hide its gains.
            doubtful = self.noise.levels > _DOUBTFUL_NOISE * self.noise.levels.median()
            self.moving |= doubtful & (self._gains > tolerance / 100)
            drift = (self.noise.deviations / stepped_with).log().abs().amax(dim=1)
            self.moving = (self.moving | (drift > _NOISE_DRIFT)) & ~self.diverged
            report(1)
            if not self.moving.any():
                break

    def contractions(self) -> Tensor:
        """[T, k, r]: the Laplace posteriors at `z`. See `LinearSystem.contraction`."""
        rank, most = self.model.rank, max(batch.picks.shape[1] for batch in self.batches)
        contractions = self.model.directions.new_zeros((len(self.z), min(rank, most), rank))
        for batch in self.chunks(~self.diverged):
            K = self._linearize(batch).system.contraction(self.noise.variances[batch.tasks])
            contractions[batch.tasks, : K.shape[1]] = K.to(contractions)
        return contractions

    def _start_roughly(self, steps: int, tolerance: float) -> None:
        model = self.model.truncated(rank := self.model.rank // 4)
        rough = GaussNewton(model, self.likelihood, self.batches, self.noise, self.z[:, :rank])
        for _ in range(steps):
            for batch in rough.chunks(rough.moving & ~rough.diverged):
                rough._step(batch, tolerance, self._easing)
            self.noise.pool()
        self.z[:, :rank], self.steps = rough.z, rough.steps

    def chunks(self, chosen: Tensor) -> Iterator[Observations]:
        for batch in self.batches:
            most = self.model.tasks_at_a_time(batch.inputs[0], batch.shape.numel())
            if len(rows := chosen[batch.tasks].nonzero()[:, 0]):
                yield from (batch[some] for some in rows.split(most))

    def outputs(self, batch: Observations, z: Tensor) -> Tensor:
        return self.model.trial_outputs(z, batch.inputs, batch.picks).where(batch.weights > 0, 0)

    def _linearize(self, batch: Observations) -> Linearized:
        z, w = self.z[batch.tasks], self.noise.precisions(batch)
        f = self.outputs(batch, z)
        J = self.model.jacobians(z, batch.inputs, batch.picks, batch.shape.numel()).double()
        if not (observed := w > 0).all():  # the rest may be anything, even NaN
            J[~observed] = 0
        J = self.likelihood.whiten(J, f, w, batch.channels)
        residuals = self.likelihood.residuals(f, batch.targets, w, batch.channels)
        sound = J.flatten(1).norm(dim=1) + residuals.norm(dim=1) < _HUGE
        if not sound.all():
            J[~sound], residuals[~sound] = 0, 0
        return Linearized(f, residuals, LinearSystem(J), sound)

    def _step(self, batch: Observations, tolerance: float, easing: float) -> None:
        tasks, here = batch.tasks, self._linearize(batch)
        if not here.sound.all():
            broken = tasks[~here.sound]
            self.diverged[broken], self.z[broken], self.steps[broken] = True, 0, 0
            if here.sound.any():
                self._step(batch[here.sound], tolerance, easing)
            return
        self.noise.observe(batch, here.system, here.residuals + times(here.system.J, self.z[tasks]))
        variance = self.noise.variances[tasks]
        eased = easing * (here.residuals**2).sum(dim=1) / batch.counts.clamp_min(1)
        self._gains[tasks] = gain = self._search(batch, here, variance.maximum(eased), tolerance)
        self.steps[tasks] += gain > 0
        self.moving[tasks] = (gain > tolerance) | (eased > variance)
        self.spreads[tasks] = here.system.s.sum(dim=1)
        self.narrowing[tasks] = (here.system.s / variance[:, None]).log1p().sum(dim=1) / 2

    def _search(
        self, batch: Observations, here: Linearized, variance: Tensor, tolerance: float
    ) -> Tensor:
        """Moves each task to the best z that it finds, and returns how far the objective fell."""
        tasks, (f, residuals, system, _) = batch.tasks, here
        z, damping, w = self.z[tasks], self._damping[tasks], self.noise.precisions(batch)
        costs = self.likelihood.cost(f, batch.targets, w, batch.channels)
        start = lowest = costs / variance + (z**2).sum(dim=1) / 2
        best, pending = z, torch.ones_like(here.sound)
        some, rows = batch, torch.arange(len(z), device=z.device)

        def attempt(d: Tensor) -> Tensor:
            nonlocal best, costs, lowest
            reached = f.index_copy(0, rows, self.outputs(some, (z + d)[rows]))
            new_costs = self.likelihood.cost(reached, batch.targets, w, batch.channels)
            value = new_costs / variance + ((z + d) ** 2).sum(dim=1) / 2
            better = pending & (value < lowest)  # never, if it is NaN
            best = (z + d).where(better[:, None], best)
            costs, lowest = new_costs.where(better, costs), value.where(better, lowest)
            return reached

        for _ in range(_TRIES):
            d = system.step(z, residuals, variance, damping)
            Jd = times(system.J, d)
            promised = (Jd * (residuals - Jd / 2)).sum(1) / variance - (d * (z + d / 2)).sum(1)
            # A second attempt allows for how the outputs bent on the way, with no new Jacobian.
            moved = self.likelihood.whiten((attempt(d) - f)[..., None], f, w, batch.channels)
            bend = (moved[..., 0] - Jd).nan_to_num(0, 0, 0)
            attempt(system.step(z, residuals - bend, variance, damping))
            pending = pending & (start - lowest < _GOOD_SHARE * promised) & (promised > tolerance)
            if not len(rows := pending.nonzero()[:, 0]):
                break
            some = batch[rows]
            # The curvature along the failed step tells how much damping would halve it.
            curvature = (2 * promised / (d**2).sum(dim=1)).nan_to_num(1, 1).clamp_min(1)
            damping = damping.where(~pending, _DAMPING_FACTOR * damping + curvature)

        self.z[tasks], self.costs[tasks] = best, costs
        self._damping[tasks] = damping / _DAMPING_FACTOR
        return start - lowest
