"""The most probable z of each task, by damped Gauss-Newton (Levenberg-Marquardt) steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.interface import LeastSquaresOps
from .damping import Search
from .likelihoods import Likelihood, Student
from .linear_system import LinearSystem, dot
from .noise import GivenNoise, NoNoise
from .observations import Observations
from .subspace_model import SubspaceModel

# The first steps take the noise's variance as at least this share of the mean squared residual.
# Far from the solution, a close fit would bend the weak directions to the linearization's errors.
_EASED_STEPS, _EASING = 4, 0.05

# Noise above this many times the median task's, and this share of the outputs' spread under the
# prior, may be a fit that is not done. It hides that fit's gains, so smaller ones count.
_DOUBTFUL_NOISE, _DOUBTFUL_SHARE = 1.5, 0.1
_SCALE_DRIFT = 0.1  # of the outputs' noise against each other, which settles over several steps

_HUGE = 1e36  # a Jacobian or residuals whose squares add up to more have diverged


class GaussNewton:
    """Minimizes cost(f(z)) / variance + ‖z‖² / 2 for each task, starting from `z` [T, r].

    Attributes, one for each task:
        spreads: the root mean square of the whitened outputs' deviations under the prior.
        narrowing: log √(det of the posterior's precision).
        moving: whether the last step still gained more than the tolerance.
    """

    def __init__(
        self,
        ops: LeastSquaresOps,
        model: SubspaceModel,
        likelihood: Likelihood,
        batches: Sequence[Observations],
        noise: GivenNoise,
        z: Tensor,
    ) -> None:
        self.model, self.likelihood, self.batches, self.noise = model, likelihood, batches, noise
        self._ops, self.z = ops, z.clone()
        self._easing = 0 if isinstance(noise, NoNoise) else _EASING
        self.steps = z.new_zeros(len(z), dtype=torch.int64)
        self.diverged = z.new_zeros(len(z), dtype=torch.bool)
        self.moving = ~self.diverged
        self.spreads, self.narrowing = z.new_zeros((2, len(z)))
        self._gains, self._damping, self._drifts, self._sensitivities = z.new_zeros((4, len(z)))
        self._chunk_sizes = [model.tasks_at_a_time(b.inputs, b.shape.numel()) for b in batches]

        # All tasks' observed outputs at z lie in one row.
        widths = torch.zeros_like(self.steps)
        for batch in batches:
            widths[batch.tasks] = batch.output_indices.shape[1]
        self._first_outputs, self._outputs = (
            widths.cumsum(0) - widths,
            z.new_empty(int(widths.sum())),
        )
        for batch in batches:
            f = batch.outputs_at(model, z[batch.tasks]) if z.any() else batch.at_base
            self._outputs[self._places(batch)] = f

    def run(self, max_steps: int, tolerance: float, report: Callable[[int], object]) -> None:
        eased = min(_EASED_STEPS, max_steps - 1)
        for step in range(max_steps):
            for batch in self.chunks(self.moving):
                self._step(batch, tolerance, self._easing * (step < eased))
            self._pool_noise(tolerance)
            report(1)
            if not self.moving.any():
                break

    def contractions(self) -> list[Tensor]:
        """For each task [k, r]: its Laplace posterior at `z`. See `LinearSystem.contraction`."""
        found = list(self.model.directions.new_zeros((len(self.z), 1, self.model.rank)))
        for batch in self.chunks(~self.diverged):
            system = self._linearize(self.jacobians(batch), batch, self.precisions(batch))
            K = system.contraction(self.noise.variances[batch.tasks]).nan_to_num_(0, 0, 0)
            for task, own in zip(batch.tasks.tolist(), K.to(found[0]), strict=True):
                found[task] = own
        return found

    def _pool_noise(self, tolerance: float) -> None:
        """A task that had stopped is taken up again if its new noise would move it."""
        noise, levels, scales = self.noise, self.noise.levels.clone(), self.noise.scales[0]
        noise.pool()
        self._drifts += (noise.levels / levels).log()
        self.moving |= self._drifts**2 * self._sensitivities > tolerance / 10
        self.moving |= (noise.scales[0] / scales).log().abs().max() > _SCALE_DRIFT
        least = (_DOUBTFUL_SHARE * self.spreads).clamp_min(_DOUBTFUL_NOISE * noise.typical)
        self.moving |= (noise.levels > least) & (self._gains > tolerance / 100)
        self.moving &= ~self.diverged

    def chunks(self, chosen: Tensor) -> Iterator[Observations]:
        for batch, most in zip(self.batches, self._chunk_sizes, strict=True):
            rows = chosen[batch.tasks].nonzero()[:, 0]
            if len(rows) == len(batch.tasks) <= most:
                yield batch
            elif len(rows):
                yield from (batch[some] for some in rows.split(most))

    def outputs(self, batch: Observations) -> Tensor:
        """[B, m]: the observed ones at `z`."""
        return self._outputs[self._places(batch)]

    def move(self, batch: Observations, z: Tensor, f: Tensor) -> None:
        self.z[batch.tasks], self._outputs[self._places(batch)] = z, f

    def _places(self, batch: Observations) -> Tensor:
        offsets = torch.arange(batch.output_indices.shape[1], device=batch.output_indices.device)
        return self._first_outputs[batch.tasks, None] + offsets

    def precisions(self, batch: Observations, eased: bool = False) -> Tensor:
        """[B, m], at `z`. Far from the solution all targets would be outliers, unless `eased`."""
        w = self.noise.precisions(batch)
        if not isinstance(self.likelihood, Student):
            return w
        squares = self._squares(batch)
        if eased:
            usual = squares.where(w > 0, torch.nan).nanmedian(dim=1, keepdim=True).values
            squares = squares / usual.nan_to_num(1).clamp_min(1)
        return w * self.likelihood.trust(squares)

    def _squares(self, batch: Observations) -> Tensor:
        """[B, m]: of the residuals, in units of the noise."""
        errors = (batch.targets - self.outputs(batch)) / self.noise.levels[batch.tasks, None]
        return self.noise.precisions(batch) * errors**2

    def jacobians(self, batch: Observations) -> Tensor:
        z = self.z[batch.tasks]
        J = self.model.jacobians(z, batch.inputs, batch.output_indices, batch.shape.numel())
        if batch.has_gaps:  # those rows may be anything, even NaN
            J[batch.weights == 0] = 0
        return J

    def _linearize(self, J: Tensor, batch: Observations, w: Tensor) -> LinearSystem:
        """J is whitened in place."""
        f, z = self.outputs(batch), self.z[batch.tasks]
        J = self.likelihood.whiten(J, f, w, batch.channels)
        residuals = self.likelihood.residuals(f, batch.targets, w, batch.channels)
        return LinearSystem(self._ops, J, residuals, z)

    def _without_outliers(
        self, J: Tensor, batch: Observations
    ) -> tuple[Observations, LinearSystem]:
        """What the noise is estimated from."""
        assert isinstance(self.likelihood, Student)
        shares, factors = self.likelihood.shares_of_the_noise(self._squares(batch))
        shares = shares * (batch.weights > 0)
        kept = replace(
            batch, weights=batch.weights * factors, counts=shares.sum(dim=1), shares=shares
        )
        return kept, self._linearize(J, kept, self.noise.precisions(kept))

    def _step(self, batch: Observations, tolerance: float, easing: float) -> None:
        tasks, f, w = batch.tasks, self.outputs(batch), self.precisions(batch, easing > 0)
        J, robust = self.jacobians(batch), isinstance(self.likelihood, Student)
        system = self._linearize(J.clone() if robust else J, batch, w)
        energies, squares = system.s.sum(dim=1), dot(system.residuals, system.residuals)
        if not (sound := energies + squares < _HUGE).all():
            broken = tasks[~sound]
            self.diverged[broken], self.z[broken], self.steps[broken] = True, 0, 0
            if sound.any():
                self._step(batch[sound.nonzero()[:, 0]], tolerance, easing)
            return
        self.noise.observe(*(self._without_outliers(J, batch) if robust else (batch, system)))
        variance, counts = self.noise.variances[tasks], batch.counts.clamp_min(1)
        eased = easing * squares / counts
        search = Search(self.model, self.likelihood, batch, f, w, system, variance.maximum(eased))
        (z, f, gain), self._damping[tasks] = search.run(self._damping[tasks], tolerance)
        self.move(batch, z, f)
        self._gains[tasks] = gain
        self.steps[tasks] += gain > 0
        self.moving[tasks] = (gain > tolerance) | (eased > variance) | (robust and easing > 0)
        # A drift of log σ by Δ moves the solution by a step that gains 2 Δ² zᵀ Σ z.
        self._sensitivities[tasks] = 2 * system.variance_along(z, variance)
        self._drifts[tasks] = 0
        self.spreads[tasks] = (energies / counts).sqrt()
        self.narrowing[tasks] = (system.s / variance[:, None]).log1p().sum(dim=1) / 2
