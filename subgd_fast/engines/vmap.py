"""All tasks of a batch at once, under torch.func.vmap."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import tree_map

from ..errors import MODEL_ERRORS
from ..tasks.batch import Batch
from .engine import Engine, Step, at_step, keys_of
from .flat_model import WorkingCopy
from .loop import LoopEngine
from .losses import task_loss
from .process_state import quiet_vmap


class VmapEngine(Engine):
    name, pads, tasks_at_a_time = "vmap", True, None

    @torch.no_grad()
    def outputs(self, theta: Tensor, batch: Batch) -> list[Any]:
        # vmap returns only tensors, and was tried on other inputs. A real fault will recur.
        with suppress(*MODEL_ERRORS), self.model.working_copy() as working, working.evaluating():
            stacked = self._mapped(working, theta, batch, lambda f, samples: f(samples))
            if isinstance(stacked, Tensor):
                return list(stacked)
            return [tree_map(lambda part, i=i: part[i], stacked) for i in range(len(theta))]
        return LoopEngine(*(getattr(self, f.name) for f in fields(Engine))).outputs(theta, batch)

    @torch.no_grad()
    def losses(self, theta: Tensor, batch: Batch) -> Tensor:
        with self.model.working_copy() as working, working.evaluating():
            return self._differentiable_losses(working, theta, batch)

    def gradients(self, theta: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        return self.keyed_gradients(theta, at_step(batch, step) if self.replaces_ops else batch)

    @torch.enable_grad()
    def keyed_gradients(self, theta: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """With the batch's keys as those of this step."""
        theta = theta.detach().requires_grad_()
        with self.model.working_copy() as working:
            losses = self._differentiable_losses(working, theta, batch)
            # A task's loss depends on its own row alone, so the sum's gradient holds every task's.
            return torch.autograd.grad(losses.sum(), theta)[0], losses.detach()

    def _differentiable_losses(self, working: WorkingCopy, theta: Tensor, batch: Batch) -> Tensor:
        return self._mapped(working, theta, batch, lambda *task: task_loss(self.loss_fn, *task))

    def _mapped(
        self, working: WorkingCopy, theta: Tensor, batch: Batch, run: Callable[..., Any]
    ) -> Any:
        def of_one_task(row: Tensor, key: Tensor, *own: Tensor) -> Any:
            return run(self._forward(working, key, row), Batch(batch.form, own))

        with quiet_vmap():
            return vmap(of_one_task)(theta, keys_of(batch), *batch.fields)
