"""An optimizer's step as its three parts: `project`, the rule in plain torch, `back_project`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import ops
from .interface import SubAdamGroup, SubGDGroup, Tensors, operands


class SplitStep:
    weights: Tensor

    def project(self, tensors: Tensors) -> Tensor:
        raise NotImplementedError

    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        raise NotImplementedError

    def subgd_step(
        self, params: list[Tensor], residuals: Tensors, groups: list[SubGDGroup]
    ) -> bool:
        return self._step(ops.subgd_step, params, residuals, groups)

    def subadam_step(
        self, params: list[Tensor], residuals: Tensors, groups: list[SubAdamGroup]
    ) -> bool:
        return self._step(ops.subadam_step, params, residuals, groups)

    @torch.no_grad()
    def _step(
        self,
        rule: Callable[..., tuple[Tensor, ...]],
        params: list[Tensor],
        residuals: Tensors,
        groups: Sequence[tuple[Any, ...]],
    ) -> bool:
        """`rule` returns Δc, then the state that follows c at the end of a group."""
        grads, targets = operands(params)
        p = self.project(grads)
        finite = p.isfinite().all()
        if p.is_cpu and not torch.compiler.is_compiling() and not finite:
            return False
        # Elsewhere the step is masked instead: looking at `finite` would wait for the device,
        # or break the graph.
        results = [rule(p, self.weights, *group) for group in groups]
        steps = torch.stack([result[0].float().where(finite, 0) for result in results])
        self.back_project(steps, targets, residuals)
        for group, step, (_, *new_state) in zip(groups, steps, results, strict=True):
            c, *state = group[-1 - len(new_state) :]
            c += step
            for old, new in zip(state, new_state, strict=True):
                old.copy_(new.where(finite, old))
        return True
