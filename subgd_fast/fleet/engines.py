"""What an engine does, and the two that run any model: under vmap, or in a loop."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map, tree_map_only

from ..errors import InputError
from ..reference.randomness import mix
from .flat_model import FlatModel, WorkingCopy
from .per_task_ops import PerTaskOps
from .randomness import private_generator
from .tasks import LossFn


@dataclass(frozen=True)
class Batch:
    """The samples of B tasks for one step."""

    inputs: Tensor  # [B, m, ...]
    targets: Tensor  # [B, m, ...]
    keys: Tensor  # [B]: the root of each task's randomness
    shares: Tensor | None = None  # [B, m] if padded: 1 / length for real samples, 0 for the rest

    def __getitem__(self, tasks: Tensor | slice) -> "Batch":
        shares = None if self.shares is None else self.shares[tasks]
        return Batch(self.inputs[tasks], self.targets[tasks], self.keys[tasks], shares)


class Engine:
    """Inputs are cloned on their way to the model, whose first layer may work in place."""

    name: str
    pads = False  # whether tasks of unequal lengths may share a batch
    keeps_shapes = False  # whether stopped tasks should stay in their batches
    tasks_at_a_time: int | None = 1  # whose activations exist at once; None for all

    def __init__(self, model: FlatModel, replaces_ops: bool = False) -> None:
        self.model, self.working = model, WorkingCopy(model)
        if model.device.type == "cuda":
            self.working.prepare_for_cudnn()
        self.replaces_ops = replaces_ops
        self.reason = "it was asked for"
        self.bytes_per_input = 0.0  # that one entry of the inputs causes in a training step

    def working_bytes(self, inputs: Tensor) -> tuple[int, int | None]:
        """What a task's activations take on these inputs, and `tasks_at_a_time`."""
        return int(self.bytes_per_input * inputs.numel()), self.tasks_at_a_time

    def outputs(self, theta: Tensor, inputs: Tensor) -> list[Any]:
        """One output per task, in eval mode."""
        raise NotImplementedError

    def losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch) -> Tensor:
        """[B], in eval mode."""
        raise NotImplementedError

    def gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int
    ) -> tuple[Tensor, Tensor]:
        """Gradients [B, n] and losses [B]."""
        raise NotImplementedError

    def trial_gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Of a batch that will not come again."""
        return self.gradients(loss_fn, theta, batch, 0)

    @torch.enable_grad()
    def hessian_products(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int, vectors: Tensor
    ) -> Tensor:
        """Each task's Hessian times its row of `vectors`, with the masks of `gradients`."""
        theta = theta.detach().requires_grad_()
        with differentiable_twice():
            losses = self._differentiable_losses(loss_fn, theta, batch, mix(batch.keys, step))
            return hessian_times(losses, theta, vectors)

    def _differentiable_losses(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, keys: Tensor
    ) -> Tensor:
        losses = []
        with private_generator(self.model.device) as seed:
            for row, inputs, targets, key in zip(
                theta, batch.inputs, batch.targets, keys, strict=True
            ):
                seed(int(key))
                with self._ops(key):
                    outputs = self.working.call_with(row, inputs.clone())
                losses.append(one_number(loss_fn(outputs, targets)))
        return torch.stack(losses)

    def _ops(self, key: Tensor) -> AbstractContextManager[object]:
        return PerTaskOps(key) if self.replaces_ops else nullcontext()


@contextmanager
def differentiable_twice() -> Iterator[None]:
    """Switches off the fused recurrent and attention kernels, which have no second derivative."""
    libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    enabled = [library.enabled for library in libraries]
    try:
        for library in libraries:
            library.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for library, before in zip(libraries, enabled, strict=True):
            library.enabled = before


def hessian_times(losses: Tensor, theta: Tensor, vectors: Tensor) -> Tensor:
    (grads,) = torch.autograd.grad(losses.sum(), theta, create_graph=True)
    if not grads.requires_grad:
        return torch.zeros_like(grads)
    return torch.autograd.grad(grads, theta, vectors, materialize_grads=True)[0]


def one_number(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError("loss_fn must return a tensor of one number. Take the mean.")
    return loss.reshape(())


class LoopEngine(Engine):
    """An ordinary module with ordinary backward passes, so it runs what a training loop can."""

    name = "loop"

    def outputs(self, theta: Tensor, inputs: Tensor) -> list[Any]:
        keys = torch.zeros(len(theta), dtype=torch.int64, device=theta.device)
        return self._evaluate(theta, inputs, keys, lambda _, outputs: outputs)

    def losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch) -> Tensor:
        def score(index: int, outputs: Any) -> Tensor:
            return one_number(loss_fn(outputs, batch.targets[index]))

        return torch.stack(self._evaluate(theta, batch.inputs, batch.keys, score))

    @torch.enable_grad()
    def gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int
    ) -> tuple[Tensor, Tensor]:
        grads, losses = theta.new_empty(theta.shape), theta.new_empty(len(theta))
        keys = mix(batch.keys, step)
        with private_generator(self.model.device) as seed:
            for index, key in enumerate(keys):
                seed(int(key))
                self.working.load(theta[index])
                loss = one_number(
                    loss_fn(self._forward(batch.inputs[index], key), batch.targets[index])
                )
                loss.backward()
                self.working.collect_gradient(grads[index])
                losses[index] = loss.detach()
        return grads, losses

    @torch.enable_grad()  # for a model that differentiates in its forward pass
    def _evaluate(
        self, theta: Tensor, inputs: Tensor, keys: Tensor, finish: Callable[[int, Any], Any]
    ) -> list[Any]:
        results = []
        with private_generator(self.model.device) as seed:
            for index, key in enumerate(keys):
                seed(int(key))
                self.working.load(theta[index])
                with self.working.evaluating():
                    result = finish(index, self._forward(inputs[index], key))
                # Cloned, since an output may be a parameter, which the next task overwrites.
                results.append(tree_map_only(Tensor, lambda part: part.detach().clone(), result))
        return results

    def _forward(self, inputs: Tensor, key: Tensor) -> Any:
        with self._ops(key):
            return self.working.module(inputs.clone())


@contextmanager
def quiet_vmap() -> Iterator[None]:
    with warnings.catch_warnings():
        # vmap loops over an op that it cannot batch. The result is right, and nobody can act on it.
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


class VmapEngine(Engine):
    name, pads, tasks_at_a_time = "vmap", True, None

    @torch.no_grad()
    def outputs(self, theta: Tensor, inputs: Tensor) -> list[Any]:
        keys = torch.zeros(len(theta), dtype=torch.int64, device=theta.device)
        try:
            with quiet_vmap(), self.working.evaluating():
                stacked = vmap(self._forward)(theta, inputs, keys)
        except ValueError:  # vmap can return only tensors; any other fault will recur
            return LoopEngine(self.model, self.replaces_ops).outputs(theta, inputs)
        if isinstance(stacked, Tensor):
            return list(stacked)
        return [tree_map(lambda part, i=i: part[i], stacked) for i in range(len(theta))]

    @torch.no_grad()
    def losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch) -> Tensor:
        with self.working.evaluating():
            return self._losses(loss_fn, theta, batch)

    def gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int
    ) -> tuple[Tensor, Tensor]:
        if self.replaces_ops:
            batch = replace(batch, keys=mix(batch.keys, step))
        return self.keyed_gradients(loss_fn, theta, batch)

    @torch.enable_grad()
    def keyed_gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """With the batch's keys as those of this step."""
        theta = theta.detach().requires_grad_()
        losses = self._losses(loss_fn, theta, batch)
        # A task's loss depends on its own row alone, so the sum's gradient holds every task's.
        return torch.autograd.grad(losses.sum(), theta)[0], losses.detach()

    def _differentiable_losses(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, keys: Tensor
    ) -> Tensor:
        return self._losses(loss_fn, theta, replace(batch, keys=keys))

    def _forward(self, theta: Tensor, inputs: Tensor, key: Tensor) -> Any:
        with self._ops(key):
            return self.working.call_with(theta, inputs.clone())

    def _losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch) -> Tensor:
        def of_one_sample(output: Any, target: Tensor) -> Tensor:
            return one_number(loss_fn(tree_map(lambda part: part[None], output), target[None]))

        def of_one_task(
            row: Tensor, inputs: Tensor, targets: Tensor, key: Tensor, *shares: Tensor
        ) -> Tensor:
            outputs = self._forward(row, inputs, key)
            if shares:
                return (vmap(of_one_sample)(outputs, targets) * shares[0]).sum()
            return one_number(loss_fn(outputs, targets))

        shares = () if batch.shares is None else (batch.shares,)
        with quiet_vmap():
            return vmap(of_one_task)(theta, batch.inputs, batch.targets, batch.keys, *shares)


def agree(rows: Tensor, true_rows: Tensor, tolerance: float) -> bool:
    """Whether each task's gradient or loss is within this share of the true one."""
    rows, true_rows = (part.reshape(len(part), -1) for part in (rows, true_rows))
    return bool(((rows - true_rows).norm(dim=1) <= tolerance * true_rows.norm(dim=1)).all())
