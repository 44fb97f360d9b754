"""Training any body together with a head for each task, by Adam or SGD."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ..backends.interface import Backend
from ..engines.calling import call_model
from ..engines.flat_model import copy_module
from ..engines.losses import LossFn, one_number
from ..engines.randomness import Stream, TrialGenerator
from ..errors import InputError
from ..fleet.options import DIVERGENCE_FACTOR
from ..fleet.updates import Update
from ..progress import progress_bar
from ..tasks.buckets import group_by
from ..tasks.ragged import Ragged
from ..tasks.sampling import Mixed, mixed_batches
from ..tasks.task_set import TaskSet
from .bodies import features_in, wide
from .features import TargetForm

_MOST_BLANK_STEPS = 100
_NOT_FINITE = "The loss is not finite even before training. Check loss_fn."


class Trained(NamedTuple):
    heads: Tensor  # [T, outputs, k]
    biases: Tensor | None  # [T, outputs]
    losses: Tensor


@dataclass(frozen=True)
class Settings:
    optimizer: str
    steps: int
    lr: float
    anneal: bool
    batch_size: int | None
    tasks_per_batch: int | None
    weight_decay: float
    bias: bool
    seed: int
    progress: bool | None


class _MeanLoss:
    """The mean of the tasks' losses.

    Tasks of one length share a call of `loss_fn`, if on the first batch that changes nothing. It
    does where the loss takes a root, skips some labels or divides by the targets' variance.
    """

    def __init__(self, loss_fn: LossFn | None) -> None:
        self._loss_fn = loss_fn
        self._shares: bool | None = None
        self.has_counted = loss_fn is None  # any target so far

    def __call__(self, outputs: Tensor, batch: Mixed) -> Tensor:
        if self._loss_fn is None:
            return batch.ragged.mean(((outputs - batch.targets) ** 2).reshape(len(outputs), -1))
        lengths = batch.ragged.lengths
        if self._shares is None and len(set(lengths)) < len(lengths):
            generator = torch.Generator().manual_seed(0)  # heads of zeros would hide differences
            trial = torch.randn(outputs.shape, generator=generator, device="cpu").to(outputs)
            shared, apart = (self._mean(trial, batch, shares) for shares in (True, False))
            self._shares = bool((shared - apart).abs() <= 1e-5 * apart.abs())
        return self._mean(outputs, batch, bool(self._shares))

    def _mean(self, outputs: Tensor, batch: Mixed, shares: bool) -> Tensor:
        lengths = batch.ragged.lengths
        if shares and batch.ragged.even:
            return self._of(outputs, batch.targets)
        pieces = outputs.split(lengths), batch.targets.split(lengths)
        losses = [
            len(some) * self._of(*(torch.cat([p[t] for t in some]) for p in pieces))
            for some in group_by(lambda t: lengths[t] if shares else t, range(len(lengths)))
        ]
        return torch.stack(losses).sum() / len(lengths)

    def _of(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Targets that are all masked give NaN whatever the outputs, and count as 0."""
        loss_fn = cast(LossFn, self._loss_fn)
        loss = one_number(loss_fn(outputs, targets.clone()))
        if loss.isnan() and loss_fn(torch.full_like(outputs, 0.5), targets.clone()).isnan():
            return 0 * outputs.sum()
        self.has_counted = True
        return loss


@torch.enable_grad()
def train_jointly(
    body: nn.Module,
    key: str | None,
    tasks: TaskSet,
    loss_fn: LossFn | None,
    example: Tensor,
    form: TargetForm,
    backend: Backend,
    s: Settings,
) -> Trained:
    """Changes `body`. `example` is some of its features; `loss_fn=None` is the squared error."""
    device, dtype = example.device, wide(example.dtype)
    params = [param for param in body.parameters() if param.requires_grad]
    heads = example.new_zeros((len(tasks), form.outputs, example.shape[-1]), dtype=dtype)
    biases = heads.new_zeros((len(tasks), form.outputs))
    if s.bias and loss_fn is None:
        biases = torch.stack([_mean_target(tasks, task, heads) for task in range(len(tasks))])
    # One vector in float32 or wider holds everything, so that small steps add up.
    parts = [*params, heads.requires_grad_(), biases.requires_grad_(s.bias)]
    sizes = [part.numel() for part in parts]
    theta = torch.cat([part.detach().reshape(-1).to(dtype) for part in parts])
    gradient = torch.empty_like(theta)
    in_body, decayed = sum(sizes[:-2]), sum(sizes[:-1])
    update, _ = Update(backend, s.optimizer).start(theta[None])
    mean_loss = _MeanLoss(loss_fn)

    def objective(body: nn.Module, batch: Mixed) -> Tensor:
        features = features_in(call_model(body, batch.samples.inputs), key)
        rows, steps = features.flatten(0, -2).to(dtype), features.shape[1:-1].numel()
        ragged = batch.ragged
        ragged = ragged if steps == 1 else Ragged([n * steps for n in ragged.lengths], device)
        outputs = ragged.times(rows, heads.index_select(0, batch.tasks))
        if s.bias:
            outputs = outputs + ragged.spread(biases.index_select(0, batch.tasks))
        return mean_loss(outputs.reshape(form.shape_for(features)), batch)

    losses: list[float] = []
    bar = progress_bar("learning the representation", s.steps, " steps", s.progress)
    stream = Stream(device, s.seed)
    with bar:
        batches = mixed_batches(tasks, s.tasks_per_batch, s.batch_size, s.seed, device)
        for step, batch in zip(range(s.steps + 1), batches, strict=False):
            if step == 0:
                with TrialGenerator(device) as trial, tasks.blaming(*batch.tasks[:6].tolist()):
                    copied = batch._replace(samples=batch.samples.map(torch.clone))
                    objective(copy_module(body, sharing=True), copied)
                    draws = trial.has_drawn
            with (
                stream.drawing() if draws else nullcontext(),
                tasks.blaming(*batch.tasks[:6].tolist()),
            ):
                loss = objective(body, batch)
                if not loss.requires_grad:
                    raise InputError(
                        "The loss does not depend on the outputs. Look for detach(), item() or "
                        "argmax() in loss_fn."
                    )
                loss.backward()
            losses.append(float(loss.detach() + s.weight_decay * theta[:decayed].square().sum()))
            if not mean_loss.has_counted and step == min(s.steps, _MOST_BLANK_STEPS):
                raise InputError(_NOT_FINITE)
            _check_sound(losses, s)
            if step == s.steps:  # this pass only looked at the last step's result
                break
            with torch.no_grad():
                for part, piece in zip(parts, gradient.split(sizes), strict=True):
                    if part.grad is None:
                        piece.zero_()
                    else:
                        piece.copy_(part.grad.to_dense().flatten())
                gradient[:decayed].add_(theta[:decayed], alpha=2 * s.weight_decay)
                # A head sees one task's share of the mean loss. This lets one rate suit all parts.
                gradient[in_body:] *= len(batch.tasks)
                rate = s.lr * ((1 + math.cos(math.pi * step / s.steps)) / 2 if s.anneal else 1)
                update(theta.new_full((1,), rate), gradient[None])
                for part, piece in zip(parts, theta.split(sizes), strict=True):
                    part.copy_(piece.view(part.shape)).grad = None
            torch.clear_autocast_cache()  # or it keeps the first step's weights for good
            bar.update()
    body.zero_grad()
    history = torch.tensor(losses, device="cpu")
    return Trained(heads.detach(), biases.detach() if s.bias else None, history)


def _mean_target(tasks: TaskSet, task: int, heads: Tensor) -> Tensor:
    pieces = [tasks.read(task, rows)[-1] for rows in tasks.pieces(task, None)]
    y = torch.cat(pieces) if pieces[1:] else pieces[0]
    return y.to(heads).reshape(-1, heads.shape[1]).mean(dim=0)


def _check_sound(losses: list[float], s: Settings) -> None:
    if not math.isfinite(losses[0]):
        raise InputError(_NOT_FINITE)
    first = next(filter(None, losses), 0)
    if not abs(losses[-1]) <= DIVERGENCE_FACTOR * (1 + abs(first)):
        raise InputError(
            f"Training diverged at step {len(losses) - 1}. Lower lr={s.lr:g}, or scale the inputs "
            "and targets to about 1."
        )
