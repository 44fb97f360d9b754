"""The Jacobian of any model's prediction in its weights, a row or a column at a time."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp, vmap

from ..errors import MODEL_ERRORS
from ..subspace.bases import Basis
from ..tasks.batch import Batch
from .budget import Budget
from .calling import prediction_of
from .engine import agree
from .flat_model import WorkingCopy
from .process_state import quiet_vmap
from .randomness import seeding
from .vmap import VmapEngine

_Forward = Callable[[Tensor, Batch], Tensor]


def indexed_rows(J: Tensor, output_indices: Tensor) -> Tensor:
    """[B, outputs, r] and [B, m] to [B, m, r]."""
    return J[torch.arange(len(J), device=J.device)[:, None], output_indices]


def value_and_change(
    f: Callable[[Tensor], Tensor], x: Tensor, direction: Tensor
) -> tuple[Tensor, Tensor]:
    """f(x) and J · direction, by transposing Jᵀv. torch's forward mode has one level of duals for
    the whole process, which the caller's threads may be using."""
    y, pull, *_ = vjp(f, x)
    return y, vjp(pull, torch.zeros_like(y))[1]((direction,))[0]


def _selected(key: str | None, outputs: Any, selectors: Tensor) -> Tensor:
    return (prediction_of(outputs, key).flatten() * selectors).sum()


class AutogradJacobians:
    """Jacobians along the r directions of a basis. `key` is as in `prediction_of`."""

    def __init__(self, budget: Budget, basis: Basis, key: str | None) -> None:
        self._engine, self._budget = budget.engine.with_loss(partial(_selected, key)), budget
        self._basis, self._key = basis, key
        self._forward_mode: _Forward | None = None
        self._modes_tried = False

    def __call__(self, theta: Tensor, batch: Batch, output_indices: Tensor, outputs: int) -> Tensor:
        """[B, m, r]: the rows `output_indices` [B, m], out of a task's flattened `outputs`."""
        if output_indices.shape[1] > self._basis.rank:
            if not self._modes_tried:
                self._forward_mode = self._sound_forward_mode(batch[:1], outputs)
                self._modes_tried = True
            if self._forward_mode is not None:
                return indexed_rows(self._forward_mode(theta, batch), output_indices)
        rows = []
        for tasks, places in self._pairs(output_indices, batch):
            selectors = theta.new_zeros((len(tasks), outputs)).scatter_(1, places[:, None], 1)
            rows.append(self._projected_gradients(theta[tasks], batch[tasks], selectors))
        return torch.cat(rows).view(*output_indices.shape, -1)

    def _projected_gradients(self, theta: Tensor, batch: Batch, selectors: Tensor) -> Tensor:
        grads = self._engine.gradients(theta, batch.with_targets(selectors), 0)[0]
        return self._basis.project(grads)

    @cached_property
    def _directions(self) -> Tensor:
        """[r, n]"""
        base = self._engine.model.base
        return self._basis.expand(torch.eye(self._basis.rank, dtype=base.dtype, device=base.device))

    def _pairs(self, output_indices: Tensor, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """Each task with each of its indices, in chunks that fit in memory."""
        count, each = output_indices.shape
        tasks = torch.arange(count, device=output_indices.device).repeat_interleave(each)
        most = self._most(batch)
        return zip(tasks.split(most), output_indices.flatten().split(most), strict=True)

    def _most(self, batch: Batch) -> int:
        return max(1, self._budget.tasks_in_prediction(batch) // 2)

    def _sound_forward_mode(self, one_task: Batch, outputs: int) -> _Forward | None:
        """The first forward mode that agrees with the engine's backward pass, if any does."""
        theta, generator = self._engine.model.near_base(1), torch.Generator().manual_seed(0)
        selectors = torch.randn(1, outputs, generator=generator, device="cpu").to(theta)
        true = self._projected_gradients(theta, one_task, selectors)
        for mode in [self._by_vmap] * isinstance(self._engine, VmapEngine) + [self._by_transposing]:
            try:
                ours = selectors @ mode(theta, one_task)[0]
            except MODEL_ERRORS:
                continue
            if agree(ours, true, self._engine.model.tolerance):
                return mode
        return None

    def _call(self, working: WorkingCopy, samples: Batch, theta: Tensor) -> Tensor:
        outputs = working.call(samples.copied_inputs(), theta)
        return prediction_of(outputs, self._key).flatten().to(theta.dtype)

    @torch.no_grad()
    def _by_vmap(self, theta: Tensor, batch: Batch) -> Tensor:
        def along(direction: Tensor, row: Tensor, fields: tuple[Tensor, ...]) -> Tensor:
            f = partial(self._call, working, Batch(batch.form, fields))
            return value_and_change(f, row, direction)[1]

        most, rank = self._most(batch), self._basis.rank
        of_task = vmap(along, (0, None, None), 1, chunk_size=min(most, rank))
        of_all = vmap(of_task, (None, 0, 0), chunk_size=max(1, most // rank))
        with (model := self._engine.model).working_copy() as working, quiet_vmap():
            return model.differentiating_twice(
                lambda: of_all(self._directions, theta, batch.fields)
            )

    def _by_transposing(self, theta: Tensor, batch: Batch) -> Tensor:
        return self._engine.model.differentiating_twice(partial(self._transposed, theta, batch))

    @torch.enable_grad()
    def _transposed(self, theta: Tensor, batch: Batch) -> Tensor:
        """Jᵀv is linear in v, so the gradient of its entry k is column k of J."""
        model, jacobians = self._engine.model, []
        with model.working_copy() as working, seeding(model.device, self._engine.draws) as seed:
            for index, row in enumerate(theta):
                seed(0)
                y = self._call(working, batch[index], row := row.detach().requires_grad_())
                v = torch.zeros_like(y, requires_grad=True)
                (pulled,) = torch.autograd.grad(y, row, v, create_graph=True)
                columns = [
                    torch.autograd.grad(pulled, v, direction, retain_graph=True)[0]
                    for direction in self._directions
                ]
                jacobians.append(torch.stack(columns, dim=1))
        return torch.stack(jacobians)
