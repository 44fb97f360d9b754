"""Adam on the evidence bound, with a diagonal Gaussian q for each task's z.

Task t costs N_t · ℓ(θ₀ + A z_t) + KL(q_t ‖ N(0, I)) at z_t = μ_t + σ_t ε, where ℓ is the cost of
one target. With g_t the engine's gradient of that in the weights, the rest is three products:
dθ₀ = Σ g_t, dA = Σ g_t z_tᵀ and dz_t = Aᵀ g_t.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from ..backends.interface import Backend
from ..engines.engine import Engine
from ..tasks.batch import Batch
from ..tasks.sampling import Pool
from ..tasks.task_set import TaskSet
from ..tasks.weights import along
from .linear_family import Family

TASKS_PER_STEP = 32
_JOINED_BYTES = 256 << 20
_MOST_COUNTED = 256  # targets of a task. More are not independent, and would drown out the prior
_ADAM = 0.9, 0.99, 1e-8

# A's rate over that of θ₀, and the rate of μ and log σ.
_SHARE_OF_A, _LOCAL_RATE = 0.5, 0.05
# The decay of A removes the directions that change the weights and not the function.
_DECAYS = 0.01, 1.5
_FIRST_A, _FIRST_MEAN, _FIRST_LOG_DEVIATION = 0.003, 0.1, -2.0
_AVERAGED_STEPS = 200  # in place of a falling rate, so that any step can be the last
_OUTLYING = 8.0  # times a task's usual loss, beyond which its gradient is scaled down


@dataclass
class State:
    """All that the steps change."""

    W: Tensor  # [4, 1 + r, n]: θ₀ and Aᵀ, Adam's two moments of them, and their running mean
    q: Tensor  # [3, T, 2 r]: μ and log σ of the present tasks, and Adam's two moments of them
    losses: Tensor  # [T]: a running mean, and empty at first
    steps: int = 0
    rounds: int = 0

    def copy(self) -> "State":
        return replace(self, W=self.W.clone(), q=self.q.clone(), losses=self.losses.clone())

    def family(self) -> Family:
        mean, log_deviations = self.q[0].chunk(2, dim=1)
        averaged = Family(self.W[3, 0], self.W[3, 1:])
        return averaged.fitted_to(mean, (2 * log_deviations).exp())


class EvidenceAscent:
    """It goes round some tasks at a time. `power` is as from `noise_power`."""

    def __init__(
        self,
        engine: Engine,
        backend: Backend,
        power: int | None,
        rank: int,
        lr: float,
        batch_size: int,
        generator: torch.Generator,
    ) -> None:
        self._engine, self._backend, self._power = engine, backend, power
        self._batch_size, self._generator, base = batch_size, generator, engine.origin
        W = base.new_zeros((4, 1 + rank, len(base)))
        W[::3] = torch.cat([base[None], _FIRST_A * self._normal(rank, len(base))])
        self.state = State(W, W.new_empty((3, 0, 2 * rank)), W.new_empty(0))
        self._rates = lr * base.new_tensor([1] + [_SHARE_OF_A] * rank)
        self._kept = (
            1 - (self._rates * base.new_tensor([_DECAYS[0]] + [_DECAYS[1]] * rank))[:, None]
        )

    def take_on(self, tasks: TaskSet, solved: Callable[[Family], Tensor]) -> None:
        """These replace the present tasks. `solved` gives their z in a family."""
        state, rank = self.state, self.state.W.shape[1] - 1
        q = state.W.new_zeros((3, len(tasks), 2 * rank))
        if state.rounds:
            q[0], q[2] = state.q[0].mean(dim=0), state.q[2].mean(dim=0)
            q[0, :, :rank] = solved(Family(state.W[0, 0], state.W[0, 1:]))
        else:
            q[0] = _FIRST_LOG_DEVIATION
            q[0, :, :rank] = _FIRST_MEAN * self._normal(len(tasks), rank)
        state.q, state.losses = q, q.new_empty(0)
        self._pool = Pool(tasks, q.device, _JOINED_BYTES)
        self._lengths = torch.tensor(tasks.lengths, device="cpu")
        counts = [_observed(Batch(tasks.form, fields)) for fields in tasks.tasks]
        self._counts = q.new_tensor(counts).clamp_max(_MOST_COUNTED)

    def run(self, steps: int, report: Callable[[int], object]) -> None:
        """Whole rounds, of at least so many steps."""
        count = len(self._lengths)
        parts = -(-count // TASKS_PER_STEP)
        slices = [slice(*ends) for ends in pairwise(count * i // parts for i in range(parts + 1))]
        for _ in range(-(-steps // parts)):
            self._round(slices)
            report(parts)

    def _round(self, slices: list[slice]) -> None:
        """A step of θ₀ and A for each slice of the tasks, and one of all their q."""
        state, batch = self.state, self._draw()
        (W, W_mean, W_square, average), (q, q_mean, q_square) = state.W, state.q
        mean, log_deviations = q.chunk(2, dim=1)
        deviations = log_deviations.exp()
        spread = deviations * self._normal(*mean.shape)
        phi = torch.cat([torch.ones_like(mean[:, :1]), mean + spread], dim=1)
        if not len(state.losses):
            first = torch.cat([self._engine.losses(phi[s] @ W, batch[s]) for s in slices]).to(W)
            state.losses = first.where(
                first.isfinite(), first.nan_to_num(torch.nan, torch.nan).nanmedian()
            )

        # A task's noise is halfway between its own loss and that of the usual task.
        usual = (state.losses + state.losses.mean()).mul_(0.5).clamp_min_(1e-20)
        factors = self._counts / (self._power * usual) if self._power else self._counts
        pull, dz = phi * (factors / factors.mean())[:, None], torch.empty_like(mean)
        bounds, losses = _OUTLYING * usual, torch.empty_like(usual)
        for some in slices:
            state.steps += 1
            g, losses[some] = self._engine.gradients(phi[some] @ W, batch[some], state.steps)
            if not g.is_cpu or not (losses[some] <= bounds[some]).all():
                trust = (bounds[some] / losses[some]).clamp_max_(1)
                g = g.mul_(trust[:, None]).nan_to_num_(0, 0, 0)
            torch.mm(g, W[1:].T, out=dz[some])
            operands = pull[some].T @ g, W.mul_(self._kept), W_mean, W_square
            self._backend.fleet_adam_step(self._rates, *operands, state.steps, *_ADAM)
        average.lerp_(W, min(1, len(slices) / min(_AVERAGED_STEPS, state.steps / 6)))

        state.rounds += 1
        dz *= factors[:, None]
        slopes = torch.cat([dz + mean, torch.addcmul(deviations**2 - 1, dz, spread)], dim=1)
        rates = torch.full_like(usual, _LOCAL_RATE)
        self._backend.fleet_adam_step(rates, slopes, q, q_mean, q_square, state.rounds, *_ADAM)
        state.losses.lerp_(losses.fmin(bounds), 0.1)

    def _draw(self) -> Batch:
        count, size = len(self._lengths), self._batch_size
        rows = torch.randint(2**31, (count, size + 1), generator=self._generator, device="cpu")
        batch = self._pool.rows(
            torch.arange(count, device="cpu"), rows[:, 1:] % self._lengths[:, None]
        )
        if (w := batch.weights) is not None:
            batch = batch.with_weights(w / along(w.flatten(1).sum(dim=1).clamp_min(1e-30), w))
        return batch.with_keys(rows[:, 0].contiguous().to(self._rates.device))

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self._engine.origin)


def _observed(task: Batch) -> int:
    targets = task.fields[task.form.input_count]
    if task.weights is None:
        return targets.numel()
    return int((task.weights > 0).sum()) * (targets.numel() // task.weights.numel())
