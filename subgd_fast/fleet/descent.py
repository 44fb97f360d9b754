"""Gradient descent on one chunk of tasks, each of which may stop or diverge on its own."""

import torch
from torch import Tensor

from .batching import Objective
from .updates import Update

# A task has diverged when its loss is not finite, or above this times (1 + |its first loss|).
DIVERGENCE_FACTOR = 1e6

# Stopped tasks are taken out of the batches once they make up this share of them.
_IDLE_SHARE = 0.2


class Descent:
    def __init__(self, base: Tensor, objective: Objective, update: Update, rates: Tensor) -> None:
        self._base = base
        self.theta = base.repeat(len(rates), 1)
        self.coefficients = update.start(self.theta)
        self.running = torch.ones(len(rates), dtype=torch.bool, device=base.device)
        self.diverged = ~self.running
        self.steps = 0
        self._objective, self._update, self._rates = objective, update, rates.to(base)
        self._limits = torch.full_like(self._rates, torch.finfo(base.dtype).max)
        self._in_batches = len(rates)

    def step(self) -> None:
        grads, losses = self._objective.gradients(self.theta, self.steps)
        if self.steps == 0:
            self._limits = self._limits.fmin(DIVERGENCE_FACTOR * (1 + losses.abs()))
        self._stop_diverged(losses.abs() <= self._limits)
        self._update(self._rates * self.running, grads, self.theta)
        self.steps += 1

    def check_last_step(self) -> None:
        sound = self._objective.losses(self.theta).abs() <= self._limits
        self._stop_diverged(sound & self.theta.sum(dim=1).isfinite())

    def drop_stopped(self, *others: Objective) -> None:
        """Spends no more work on stopped tasks, here and in `others`."""
        if (running := int(self.running.sum())) <= (1 - _IDLE_SHARE) * self._in_batches:
            for objective in (self._objective, *others):
                objective.keep(self.running)
            self._in_batches = running

    def _stop_diverged(self, sound: Tensor) -> None:
        failed = self.running & ~sound
        self.diverged |= failed
        self.running &= sound
        self.theta[failed] = self._base  # it stays in the batches, where it must do no harm


class EarlyStopping:
    """Remembers each task's weights at its lowest validation loss, the start included."""

    def __init__(self, descent: Descent, validation: Objective, patience: int) -> None:
        self._descent, self._validation, self._patience = descent, validation, patience
        self.theta, self.coefficients = descent.theta.clone(), descent.coefficients.clone()
        self.steps = torch.zeros_like(descent.running, dtype=torch.int64)
        self._lowest = validation.losses(descent.theta).nan_to_num(torch.inf)
        self._misses = torch.zeros_like(self.steps)

    def check(self) -> None:
        descent = self._descent
        losses = self._validation.losses(descent.theta)
        better = descent.running & (losses < self._lowest)
        self._lowest[better] = losses[better]
        self.theta[better] = descent.theta[better]
        self.coefficients[better] = descent.coefficients[better]
        self.steps[better] = descent.steps
        self._misses = (self._misses + 1).masked_fill(better, 0)
        exhausted = descent.running & (self._misses >= self._patience)
        if exhausted.any():
            descent.running &= ~exhausted
            descent.drop_stopped(self._validation)
