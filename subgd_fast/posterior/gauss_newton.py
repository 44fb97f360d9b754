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

# Noise above this many times the median task's, and this share of the outputs' spread under the
# prior, may be a fit that is not done. It hides that fit's gains, so smaller ones count.
_DOUBTFUL_NOISE, _DOUBTFUL_SHARE = 1.5, 0.1
_SCALE_DRIFT = 0.1  # of the outputs' noise against each other, which settles over several steps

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
        spreads: the root mean square of the whitened outputs' deviations under the prior.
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
        self._gains, self._damping, self._drifts, self._sensitivities = z.new_zeros((4, len(z)))

    def run(self, max_steps: int, tolerance: float, report: Callable[[int], object]) -> None:
        if self.model.recurrent and self.model.rank >= _LEAST_ROUGH_RANK and not self.z.any():
            self._start_roughly(rough_steps := min(_ROUGH_STEPS, max_steps // 2), tolerance)
            max_steps -= rough_steps
        eased = min(_EASED_STEPS, max_steps - 1)
        for step in range(max_steps):
            for batch in self.chunks(self.moving):
                self._step(batch, tolerance, self._easing * (step < eased))
            self._pool_noise(tolerance)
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

    def _pool_noise(self, tolerance: float) -> None:
        """A task that had stopped is taken up again if its new noise would move it."""
        noise, levels, scales = self.noise, self.noise.levels.clone(), self.noise.scales[0]
        noise.pool()
        self._drifts += (noise.levels / levels).log()
        self.moving |= self._drifts**2 * self._sensitivities > tolerance / 10
        self.moving |= (noise.scales[0] / scales).log().abs().max() > _SCALE_DRIFT
        least = (_DOUBTFUL_SHARE * self.spreads).maximum(_DOUBTFUL_NOISE * noise.levels.median())
        self.moving |= (noise.levels > least) & (self._gains > tolerance / 100)
        self.moving &= ~self.diverged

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

    def outputs(self, batch: Observations, z: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """The observed ones, of these rows of the batch."""
        f = self.model.trial_outputs(z[rows], batch.inputs[rows], batch.picks[rows])
        return f.where(batch.weights[rows] > 0, 0)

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
        # A drift of log σ by Δ moves the solution by a step that gains 2 Δ² zᵀ Σ z.
        self._sensitivities[tasks] = 2 * here.system.variance_along(self.z[tasks], variance)
        self._drifts[tasks] = 0
        self.spreads[tasks] = (here.system.s.sum(dim=1) / batch.counts.clamp_min(1)).sqrt()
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

        def attempt(d: Tensor) -> Tensor:
            nonlocal best, costs, lowest
            there, rows = z + d, pending.nonzero()[:, 0]
            reached = f.index_copy(0, rows, self.outputs(batch, there, rows))
            new_costs = self.likelihood.cost(reached, batch.targets, w, batch.channels)
            value = new_costs / variance + there.square().sum(dim=1) / 2
            better = pending & (value < lowest)  # never, if it is NaN
            best = there.where(better[:, None], best)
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
            if not pending.any():
                break
            # The curvature along the failed step tells how much damping would halve it.
            curvature = (2 * promised / (d**2).sum(dim=1)).nan_to_num(1, 1).clamp_min(1)
            damping = damping.where(~pending, _DAMPING_FACTOR * damping + curvature)

        self.z[tasks], self.costs[tasks] = best, costs
        self._damping[tasks] = damping / _DAMPING_FACTOR
        return start - lowest
