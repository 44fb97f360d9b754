"""The search for a step that lowers the objective, on one Jacobian (Levenberg-Marquardt)."""

from typing import NamedTuple

import torch
from torch import Tensor

from .likelihoods import Likelihood
from .linear_system import LinearSystem, dot
from .observations import Observations
from .subspace_model import SubspaceModel

_TRIES = 8  # of ever more damping
_DAMPING_FACTOR = 4.0
_GOOD_SHARE = 0.25  # of the fall that the linear model promises


class Point(NamedTuple):
    z: Tensor  # [B, r]
    f: Tensor  # [B, m]: the observed outputs
    gain: Tensor  # [B]: how far the objective has fallen


class Search(NamedTuple):
    """The objective is cost(f(z)) / variance + ‖z‖² / 2."""

    model: SubspaceModel
    likelihood: Likelihood
    batch: Observations
    f: Tensor  # [B, m]: the outputs where `system` was made
    w: Tensor  # [B, m]: their precisions
    system: LinearSystem
    variance: Tensor  # [B]

    def run(self, damping: Tensor, tolerance: float) -> tuple[Point, Tensor]:
        """The best point that it finds for each task, and the damping to start with next time."""
        here = Point(self.system.z, self.f, torch.zeros_like(damping))
        start = self._objective(here.z, here.f)
        best, damping = self._try(start, here, damping, tolerance, _TRIES)
        return best, damping / _DAMPING_FACTOR

    def _try(
        self, start: Tensor, best: Point, damping: Tensor, tolerance: float, tries: int
    ) -> tuple[Point, Tensor]:
        system, variance = self.system, self.variance
        d, Jd = system.step(variance, damping)
        promised = dot(Jd, system.residuals.sub(Jd, alpha=0.5)) / variance
        promised -= dot(d, system.z.add(d, alpha=0.5))
        first = self._reached(d, start)
        # A second attempt allows for how the outputs bent on the way, with no new Jacobian.
        change = (first.f - self.f).unsqueeze(2)
        moved = self.likelihood.whiten(change, self.f, self.w, self.batch.channels).squeeze(2)
        bent, _ = system.step(variance, damping, (moved - Jd).nan_to_num_(0, 0, 0))
        best = _better(_better(best, first), self._reached(bent, start))

        failed = (best.gain < _GOOD_SHARE * promised) & (promised > tolerance)
        if not len(rows := failed.nonzero()[:, 0]):
            return best, damping
        # The curvature along the failed step tells how much damping would halve it.
        curvature = (2 * promised / dot(d, d)).nan_to_num(1, 1).clamp_min(1)
        damping = (_DAMPING_FACTOR * damping + curvature).where(failed, damping)
        if tries > 1:
            so_far, rest = Point(*(part[rows] for part in best)), self._only(rows)
            found, damping[rows] = rest._try(
                start[rows], so_far, damping[rows], tolerance, tries - 1
            )
            best.z[rows], best.f[rows], best.gain[rows] = found
        return best, damping

    def _only(self, rows: Tensor) -> "Search":
        of_tasks = "batch", "f", "w", "system", "variance"
        return self._replace(**{name: getattr(self, name)[rows] for name in of_tasks})

    def _reached(self, d: Tensor, start: Tensor) -> Point:
        f = self.batch.outputs_at(self.model, z := self.system.z + d)
        return Point(z, f, start - self._objective(z, f))

    def _objective(self, z: Tensor, f: Tensor) -> Tensor:
        costs = self.likelihood.cost(f, self.batch.targets, self.w, self.batch.channels)
        return (costs / self.variance).add_(dot(z, z), alpha=0.5)


def _better(old: Point, new: Point) -> Point:
    """For each task. Never a new one whose gain is NaN."""
    wins = (new.gain > old.gain).unsqueeze(1)
    return Point(new.z.where(wins, old.z), new.f.where(wins, old.f), old.gain.fmax(new.gain))
