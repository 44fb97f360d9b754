"""What every engine offers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ..reference.randomness import mix
from ..sizes import parse_size
from ..subspace.bases import Basis
from ..tasks.batch import Batch
from .flat_model import FlatModel, WorkingCopy
from .losses import LossFn
from .per_task_ops import PerTaskOps

_Engine = TypeVar("_Engine", bound="Engine")

Step = int | Tensor  # a tensor where a CUDA graph may replay it

DEFAULT_MEMORY = "1GB"

# A snapshot, a copy to run, and its gradients.
_MODEL_COPIES = 3


def bytes_in(memory: str | int | None) -> int:
    return parse_size(DEFAULT_MEMORY if memory is None else memory)


@dataclass(frozen=True, eq=False)
class Engine:
    """Runs one model and one loss on B tasks, each at its own row of θ [B, n].

    It never changes, so any number of threads may use it.
    """

    name: ClassVar[str]
    pads: ClassVar[bool] = False  # whether tasks of unequal lengths may share a batch
    keeps_shapes: ClassVar[bool] = False  # whether stopped tasks should stay in their batches
    drops_padding: ClassVar[bool] = False  # whether it takes them with `counts`, and exactly
    tasks_at_a_time: ClassVar[int | None] = 1  # whose activations exist at once; None for all

    model: FlatModel
    loss_fn: LossFn | None  # None is the model's own loss
    reason: str = "it was asked for"
    replaces_ops: bool = False  # with those of PerTaskOps
    draws: bool | None = None  # whether it takes numbers from torch's generator. None is unknown
    draws_in_eval: bool | None = None  # the same, when it predicts
    predicts_with_graph: bool = True  # as a model needs that differentiates in its forward pass
    bytes_per_input: float = 0.0  # that one entry of the inputs causes in a training step

    @property
    def origin(self) -> Tensor:
        """The row of θ that is the base."""
        return self.model.base

    @property
    def held_bytes(self) -> int:
        """What it needs for any number of tasks."""
        return self.origin.nbytes + _MODEL_COPIES * self.model.nbytes

    @property
    def default_memory(self) -> int:
        return bytes_in(None)

    def at(self, basis: Basis, coefficients: Tensor) -> Tensor:
        """The rows of θ for tasks with these coefficients."""
        return self.origin + basis.expand(coefficients)

    def with_loss(self: _Engine, loss_fn: LossFn) -> _Engine:
        """For a plain function of tensors, which any engine can run."""
        return replace(self, loss_fn=loss_fn)

    def working_bytes(self, batch: Batch) -> tuple[int, int | None]:
        """What the activations of this one task take, and `tasks_at_a_time`."""
        return int(self.bytes_per_input * batch.input_entries), self.tasks_at_a_time

    def outputs(self, theta: Tensor, batch: Batch) -> list[Any]:
        """One output per task, in eval mode."""
        raise NotImplementedError

    def losses(self, theta: Tensor, batch: Batch) -> Tensor:
        """The losses [B], in eval mode."""
        raise NotImplementedError

    def gradients(self, theta: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        """The gradients [B, n] and the losses [B]."""
        raise NotImplementedError

    def trial_gradients(self, theta: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """As `gradients`, for a shape of batch that will not come again."""
        return self.gradients(theta, batch, 0)

    @torch.enable_grad()
    def hessian_products(self, theta: Tensor, batch: Batch, step: int, vectors: Tensor) -> Tensor:
        """Each task's Hessian times its row of `vectors`, with the masks of `gradients`."""
        theta = theta.detach().requires_grad_()

        def products() -> Tensor:
            with self.model.working_copy() as working:
                losses = self._differentiable_losses(working, theta, at_step(batch, step))
                return hessian_times(losses, theta, vectors)

        return self.model.differentiating_twice(products)

    def _differentiable_losses(self, working: WorkingCopy, theta: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def _forward(
        self, working: WorkingCopy, key: Tensor, theta: Tensor | None = None
    ) -> Callable[[Batch], Any]:
        """The model as a function of one task's samples."""
        ops: AbstractContextManager[Any] = PerTaskOps(key) if self.replaces_ops else nullcontext()

        def forward(samples: Batch) -> Any:
            inputs = samples.copied_inputs()
            with ops:
                return working.call(inputs, theta)

        return forward


def keys_of(batch: Batch) -> Tensor:
    if batch.keys is not None:
        return batch.keys
    return torch.zeros(len(batch), dtype=torch.int64, device=batch.fields[0].device)


def at_step(batch: Batch, step: Step) -> Batch:
    """With the keys of this step's randomness."""
    return batch.with_keys(mix(keys_of(batch), step))


def hessian_times(losses: Tensor, theta: Tensor, vectors: Tensor) -> Tensor:
    if not losses.requires_grad:
        return torch.zeros_like(theta)
    (grads,) = torch.autograd.grad(losses.sum(), theta, create_graph=True)
    if not grads.requires_grad:
        return torch.zeros_like(grads)
    return torch.autograd.grad(grads, theta, vectors, materialize_grads=True)[0]


def agree(rows: Tensor, true_rows: Tensor, tolerance: float) -> bool:
    """Whether each task's gradient or loss is within this share of the true one."""
    rows, true_rows = (part.reshape(len(part), -1) for part in (rows, true_rows))
    return bool(((rows - true_rows).norm(dim=1) <= tolerance * true_rows.norm(dim=1)).all())
