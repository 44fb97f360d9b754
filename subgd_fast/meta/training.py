"""The outer loop that all the methods share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..engines.admission import trainable_on
from ..engines.blame import blaming_a_row
from ..engines.blanks import sound_gradients
from ..engines.choice import Work, choose_engine
from ..engines.engine import Engine
from ..engines.flat_model import FlatModel
from ..engines.losses import LossFn
from ..errors import InputError, check_count, check_number, check_options, check_seed, warn
from ..fleet.options import ADAM_SETTINGS
from ..preconditioners.base import Preconditioner
from ..progress import progress_bar
from ..tasks.batch import Batch
from ..tasks.form import Tasks
from ..tasks.reading import dtype_for, read_tasks
from ..tasks.sampling import Episodes
from ..tasks.task_set import TaskSet


@dataclass(frozen=True)
class MetaLearned:
    """Adapt it with `sg.adapt(result.model, result.preconditioner, ...)`."""

    model: nn.Module  # a copy, in eval mode
    preconditioner: Preconditioner | None
    inner_lr: float
    losses: Tensor = field(repr=False)  # [iterations]: the mean loss after the inner steps
    engine: str
    engine_reason: str


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of every method."""

    iterations: int = 10_000
    tasks_per_batch: int = 25
    shots: int = 5
    queries: int = 10
    inner_steps: int = 1
    inner_lr: float = 0.01
    lr: float = 1e-3
    max_grad_norm: float | None = None
    seed: int = 0
    engine: str = "auto"
    backend: str = "auto"
    device: torch.device | str | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        for name in ("tasks_per_batch", "shots", "inner_steps"):
            check_count(name, getattr(self, name), 1)
        check_count("iterations", self.iterations, 0)
        check_count("queries", self.queries, 0)
        check_number("inner_lr", self.inner_lr)
        check_number("lr", self.lr)
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm)
        if not self.inner_lr:
            raise InputError("inner_lr must be above 0, or there is no adapting to learn from.")
        if self.max_grad_norm == 0:
            raise InputError("max_grad_norm=0 would allow no step. Pass None for no clipping.")
        check_seed(self.seed)

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Settings":
        check_options(options, [setting.name for setting in fields(cls)])
        return cls(**options)


class LearnedStep(Preconditioner):
    """A preconditioner whose parameters the outer loop trains too."""

    def start(self, theta: Tensor) -> Tensor:
        """The model's weights [1, n], from the outer loop's."""
        return theta


class MetaTraining:
    def __init__(
        self, model: nn.Module, tasks: Tasks, loss_fn: LossFn | None, settings: Settings
    ) -> None:
        self.settings = s = settings
        self.model = FlatModel(model, s.device)
        if any(getattr(part, "num_batches_tracked", None) == 0 for part in model.modules()):
            warn(
                "A BatchNorm layer has seen no data, and buffers are frozen here, so it will not "
                "normalize. Run the model on some data first, or set track_running_stats=False."
            )
        pool = read_tasks(tasks, dtype_for(model), own_loss=loss_fn is None)
        pool, device = trainable_on(self.model, loss_fn, pool, s.shots), self.model.device
        self._episodes = Episodes(pool, s.tasks_per_batch, s.shots, s.queries, s.seed, device)
        query = (
            TaskSet(pool.form, [pool.read(0, slice(s.queries))], pool.names[:1])
            if s.queries
            else None
        )
        work = Work(loss_fn, pool, s.tasks_per_batch, s.shots, query)
        self.backend = select(s.backend, device, self.model.dtype, FleetSteps())
        self.engine = choose_engine(s.engine, model, self.model, self.backend, work)
        self._tasks, self.theta = pool, self.model.base.clone()

    def run(self, name: str, iterate: Callable[[int, Batch, Batch], Tensor]) -> Tensor:
        """`iterate` takes one outer step and returns the loss, or NaN if it took none."""
        total, losses = self.settings.iterations, []
        bar = progress_bar(name, total, " iterations", self.settings.progress)
        with bar, blaming_a_row(self.engine, self._tasks, None, self.settings.shots):
            for index, episode in zip(range(total), self._episodes, strict=False):
                losses.append(float(iterate(index, *episode)))
                bar.update()
        history = torch.tensor(losses, device="cpu")
        if skipped := int(history.isnan().sum()):
            warn(
                f"{skipped} of {total} iterations of {name} diverged and were skipped. Lower "
                "inner_lr or lr, or set max_grad_norm."
            )
        return history

    def clipped(self, changes: Iterable[Tensor]) -> list[Tensor] | None:
        """The changes, scaled down to `max_grad_norm`. None if they are not finite."""
        parts = list(changes)
        norms = [torch.linalg.vector_norm(part) for part in parts]
        norm = float(torch.linalg.vector_norm(torch.stack(norms)) if norms[1:] else norms[0])
        if not norm < torch.inf:
            return None
        most = self.settings.max_grad_norm
        return parts if most is None or norm <= most else [part * (most / norm) for part in parts]

    def result(self, losses: Tensor, step: LearnedStep | None = None) -> MetaLearned:
        theta = self.theta.detach()
        if step is not None:
            theta = step.requires_grad_(False).eval().start(theta[None])[0]
        model, engine = self.model.with_weights(theta), self.engine
        return MetaLearned(model, step, self.settings.inner_lr, losses, engine.name, engine.reason)


def _hessian_products(
    engine: Engine, theta: Tensor, batch: Batch, step: int, vectors: Tensor, losses: Tensor
) -> Tensor:
    try:
        products = engine.hessian_products(theta, batch, step, vectors)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"The model or loss_fn has no second derivative ({error}). Pass first_order=True."
        ) from error
    if losses.all():
        return products
    return products.masked_fill((losses == 0)[:, None] & products.isnan(), 0)  # blank batches


@torch.inference_mode(False)
@torch.enable_grad()
def learn_through_steps(
    name: str, training: MetaTraining, step: LearnedStep | None, first_order: bool
) -> MetaLearned:
    """Adam on the query loss after the inner steps θ ← θ − inner_lr · P g.

    The slope v of that loss goes back through each step as v ← v − inner_lr · H Pᵀ v. `first_order`
    leaves that out.
    """
    s, engine = training.settings, training.engine
    check_count("queries", s.queries, 1)
    start = training.theta.requires_grad_(step is not None)
    learned = [start, *(() if step is None else step.to(start).parameters())]
    moments = [x.new_zeros((2, 1, x.numel())).unbind() for x in learned]
    shares = start.new_full((s.tasks_per_batch,), 1 / s.tasks_per_batch)  # quicker than a mean
    rate, counts = start.new_full((1,), s.lr), count(1)

    def iterate(_: int, support: Batch, query: Batch) -> Tensor:
        first = start[None] if step is None else step.start(start[None])
        theta, path = first.detach().expand(s.tasks_per_batch, -1).contiguous(), []
        for inner in range(s.inner_steps):
            g, losses = sound_gradients(engine, theta, support, inner)
            change = g if step is None else step(g.requires_grad_())
            path.append((inner, theta, losses, g, change))
            theta = theta.add(change.detach(), alpha=-s.inner_lr)
        v, query_losses = sound_gradients(engine, theta, query, s.inner_steps)

        for inner, theta, losses, g, change in reversed(path):
            if step is not None:
                change.backward(-s.inner_lr / s.tasks_per_batch * v)
            if not first_order:
                along = v if g.grad is None else g.grad * (s.tasks_per_batch / -s.inner_lr)
                curved = _hessian_products(engine, theta, support, inner, along, losses)
                v.add_(curved, alpha=-s.inner_lr)
        grads = [shares @ v]
        if step is not None:
            first.backward(grads[0][None])
            grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in learned]
            for param in learned:
                param.grad = None

        if (clipped := training.clipped(grads)) is None:
            return torch.tensor(torch.nan, device="cpu")
        number = next(counts)
        for param, grad, (mean, square) in zip(learned, clipped, moments, strict=True):
            flat = grad.reshape(1, -1), param.detach().view(1, -1)
            training.backend.fleet_adam_step(rate, *flat, mean, square, number, *ADAM_SETTINGS)
        return query_losses.mean()

    return training.result(training.run(name, iterate), step)
