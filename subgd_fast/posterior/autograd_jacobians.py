"""The Jacobian of any model along r directions of its weights, by reverse or forward mode."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.func import jvp, vmap

from ..fleet.budget import Budget
from ..fleet.engines import Batch, VmapEngine, agree, differentiable_twice, quiet_vmap
from ..fleet.randomness import private_generator
from ..fleet.tasks import MODEL_ERRORS

_Forward = Callable[[Tensor, Tensor], Tensor]


def picked_rows(J: Tensor, picks: Tensor) -> Tensor:
    """[B, outputs, r] and [B, m] to [B, m, r]."""
    return J[torch.arange(len(J), device=J.device)[:, None], picks]


def _picked(outputs: Tensor, selectors: Tensor) -> Tensor:
    return (outputs.flatten() * selectors).sum()


class AutogradJacobians:
    """`directions` is [n, r]. The model is that of the budget's engine."""

    def __init__(self, budget: Budget, directions: Tensor) -> None:
        self.engine, self.budget = budget.engine, budget
        self.directions, self.rank = directions, directions.shape[1]
        self._forward_mode: _Forward | None = None
        self._tried_forward_mode = False

    def __call__(self, theta: Tensor, inputs: Tensor, picks: Tensor, outputs: int) -> Tensor:
        if picks.shape[1] > self.rank and (forward := self._sound_forward_mode(inputs, outputs)):
            return picked_rows(forward(theta, inputs), picks)
        return self._by_backward_passes(theta, inputs, picks, outputs)

    def _by_backward_passes(
        self, theta: Tensor, inputs: Tensor, picks: Tensor, outputs: int
    ) -> Tensor:
        rows = []
        for tasks, places in self._pairs(picks, inputs[0]):
            selectors = theta.new_zeros((len(tasks), outputs)).scatter_(1, places[:, None], 1)
            rows.append(self._projected_gradients(theta[tasks], inputs[tasks], selectors))
        return torch.cat(rows).view(*picks.shape, -1)

    def _projected_gradients(self, theta: Tensor, inputs: Tensor, selectors: Tensor) -> Tensor:
        batch = Batch(inputs, selectors, theta.new_zeros(len(theta), dtype=torch.int64))
        return self.engine.gradients(_picked, theta, batch, 0)[0] @ self.directions

    def _pairs(self, picks: Tensor, inputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each task with each of its picks, in chunks that fit in memory."""
        tasks = torch.arange(len(picks), device=picks.device).repeat_interleave(picks.shape[1])
        most = max(1, self.budget.tasks_in_prediction([inputs]) // 2)
        return zip(tasks.split(most), picks.flatten().split(most), strict=True)

    def _sound_forward_mode(self, inputs: Tensor, outputs: int) -> _Forward | None:
        """Not every op has one, so each is tried against the engine's own backward pass."""
        if not self._tried_forward_mode:
            self._tried_forward_mode = True
            theta, inputs = self.engine.model.near_base(1), inputs[:1]
            generator = torch.Generator().manual_seed(0)
            selectors = torch.randn(1, outputs, generator=generator, device="cpu").to(theta)
            true = self._projected_gradients(theta, inputs, selectors)
            coarsest = max(torch.finfo(p.dtype).eps for p in self.engine.working.params.values())
            modes = [self._by_vmap] * isinstance(self.engine, VmapEngine) + [self._by_transposing]
            for mode in modes:
                try:
                    ours = selectors @ mode(theta, inputs)[0]
                except MODEL_ERRORS:
                    continue
                if agree(ours, true, max(1e-3, 16 * coarsest)):
                    self._forward_mode = mode
                    break
        return self._forward_mode

    def _call(self, x: Tensor, theta: Tensor) -> Tensor:
        return self.engine.working.call_with(theta, x.clone()).flatten().to(theta.dtype)

    def _by_vmap(self, theta: Tensor, inputs: Tensor) -> Tensor:
        def along(direction: Tensor, row: Tensor, x: Tensor) -> Tensor:
            return jvp(partial(self._call, x), (row,), (direction,))[1]

        most = max(1, self.budget.tasks_in_prediction([inputs[0]]) // 2)
        of_task = vmap(along, (1, None, None), 1, chunk_size=min(most, self.rank))
        with differentiable_twice(), quiet_vmap(), torch.no_grad():
            of_all = vmap(of_task, (None, 0, 0), chunk_size=max(1, most // self.rank))
            return of_all(self.directions, theta, inputs)

    @torch.enable_grad()
    def _by_transposing(self, theta: Tensor, inputs: Tensor) -> Tensor:
        """Jᵀv is linear in v, so the gradient of its entry k is column k of J."""
        jacobians = []
        with differentiable_twice(), private_generator(theta.device) as seed:
            for row, x in zip(theta, inputs, strict=True):
                seed(0)
                y = self._call(x, row := row.detach().requires_grad_())
                v = torch.zeros_like(y, requires_grad=True)
                (pulled,) = torch.autograd.grad(y, row, v, create_graph=True)
                columns = [
                    torch.autograd.grad(pulled, v, direction, retain_graph=True)[0]
                    for direction in self.directions.T
                ]
                jacobians.append(torch.stack(columns, dim=1))
        return torch.stack(jacobians)
