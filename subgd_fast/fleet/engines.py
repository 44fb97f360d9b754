"""Two ways to run one model with a row of weights per task: under vmap, or in a loop."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import tree_map

from ..errors import InputError
from .flat_model import FlatModel
from .randomness import KeyedDropout, mix, private_generator
from .tasks import LossFn


@dataclass(frozen=True)
class Batch:
    """The samples of B tasks for one step."""

    inputs: Tensor  # [B, m, ...]
    targets: Tensor  # [B, m, ...]
    keys: Tensor  # [B]: the root of each task's randomness
    shares: Tensor | None = None  # [B, m] if padded: 1 / length for real samples, 0 for the rest


@dataclass(frozen=True)
class Engine:
    model: FlatModel
    reason: str = ""  # why this engine was chosen
    has_dropout: bool = False

    name = ""
    runs_together = False  # whether all tasks' activations exist at once

    def outputs(self, theta: Tensor, inputs: Tensor) -> list[Any]:
        """One output per task, in eval mode."""
        raise NotImplementedError

    def losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch) -> Tensor:
        """[B], in eval mode."""
        raise NotImplementedError

    def gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int
    ) -> tuple[Tensor, Tensor]:
        """Gradients [B, n] and losses [B], in training mode."""
        raise NotImplementedError

    def _loss_function(self, loss_fn: LossFn) -> Callable[..., Tensor]:
        def of_one_sample(output: Any, target: Tensor) -> Tensor:
            return loss_fn(tree_map(lambda part: part[None], output), target[None]).reshape(())

        def of_one_task(
            theta: Tensor, inputs: Tensor, targets: Tensor, key: Tensor, *shares: Tensor
        ) -> Tensor:
            with KeyedDropout(key) if self.has_dropout else nullcontext():
                outputs = self.model(theta, inputs)
            if shares:
                return (vmap(of_one_sample)(outputs, targets) * shares[0]).sum()
            loss = loss_fn(outputs, targets)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise InputError("loss_fn must return a tensor of one number. Take the mean.")
            return loss.reshape(())

        return of_one_task


def _differentiate(loss: Tensor, theta: Tensor) -> Tensor:
    if not loss.requires_grad:
        raise InputError(
            "The loss does not depend on any trainable parameter. Look for detach(), item() or "
            "argmax() in the model and in loss_fn."
        )
    return torch.autograd.grad(loss, theta, materialize_grads=True)[0]


@contextmanager
def _quiet_vmap() -> Iterator[None]:
    with warnings.catch_warnings():
        # vmap loops over an op that it cannot batch. The result is right, and nobody can act on it.
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


class VmapEngine(Engine):
    name = "vmap"
    runs_together = True

    @torch.no_grad()
    def outputs(self, theta: Tensor, inputs: Tensor) -> list[Any]:
        with _quiet_vmap():
            stacked = vmap(self.model)(theta, inputs)
        if isinstance(stacked, Tensor):
            return list(stacked)
        return [tree_map(lambda part, i=i: part[i], stacked) for i in range(len(theta))]

    @torch.no_grad()
    def losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch) -> Tensor:
        return self._losses(loss_fn, theta, batch, batch.keys)

    @torch.enable_grad()
    def gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int
    ) -> tuple[Tensor, Tensor]:
        theta = theta.detach().requires_grad_()
        keys = mix(batch.keys, step) if self.has_dropout else batch.keys
        with self.model.training():
            losses = self._losses(loss_fn, theta, batch, keys)
        # A task's loss depends on its own row alone, so the sum's gradient holds every task's.
        return _differentiate(losses.sum(), theta), losses.detach()

    def _losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch, keys: Tensor) -> Tensor:
        shares = () if batch.shares is None else (batch.shares,)
        with _quiet_vmap():
            return vmap(self._loss_function(loss_fn))(
                theta, batch.inputs, batch.targets, keys, *shares
            )


class LoopEngine(Engine):
    name = "loop"

    @torch.no_grad()
    def outputs(self, theta: Tensor, inputs: Tensor) -> list[Any]:
        return [self.model(row, x) for row, x in zip(theta, inputs, strict=True)]

    @torch.no_grad()
    def losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch) -> Tensor:
        loss_of = self._loss_function(loss_fn)
        return torch.stack([loss_of(*task) for task in self._seeded(theta, batch, batch.keys)])

    @torch.enable_grad()
    def gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int
    ) -> tuple[Tensor, Tensor]:
        loss_of = self._loss_function(loss_fn)
        grads, losses = torch.empty_like(theta), theta.new_empty(len(theta))
        tasks = self._seeded(theta.detach(), batch, mix(batch.keys, step))
        with self.model.training():
            for index, (row, *data) in enumerate(tasks):
                loss = loss_of(row.requires_grad_(), *data)
                grads[index], losses[index] = _differentiate(loss, row), loss.detach()
        return grads, losses

    def _seeded(self, theta: Tensor, batch: Batch, keys: Tensor) -> Iterator[tuple[Tensor, ...]]:
        with private_generator(self.model.device) as seed:
            for index, key in enumerate(keys.tolist()):
                seed(key)
                yield theta[index], batch.inputs[index], batch.targets[index], keys[index]
