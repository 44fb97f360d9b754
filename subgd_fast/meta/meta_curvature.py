"""Meta-Curvature (Park and Oliva, 2019)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.losses import LossFn
from ..tasks.form import Tasks
from .training import LearnedStep, MetaLearned, MetaTraining, Settings, learn_through_steps


class Curvature(LearnedStep):
    """For each tensor, a matrix along its outputs, its inputs and its filter: M_o ⊗ M_i ⊗ M_f."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._axes = [
            (*shape[:2], *([math.prod(shape[2:])] * (len(shape) > 2))) or (1,)
            for shape in self.layout.shapes
        ]
        self.matrices = nn.ParameterList(
            torch.eye(n, device="cpu") for axes in self._axes for n in axes
        )

    def forward(self, g: Tensor) -> Tensor:
        matrices, pieces = iter(self.matrices), []
        for G, axes in zip(g.split(self.layout.sizes, dim=1), self._axes, strict=True):
            G = G.reshape(len(g), *axes)
            for _ in axes:  # each axis in turn goes to the end, which restores their order
                G = G.movedim(1, -1) @ next(matrices).T
            pieces.append(G)
        return self._join(pieces)


@torch.inference_mode(False)
def meta_curvature(
    model: nn.Module,
    tasks: Tasks,
    loss_fn: LossFn | None,
    *,
    first_order: bool = False,
    **options: Any,
) -> MetaLearned:
    """`maml` that also learns a square matrix for each axis of each tensor's gradient."""
    training = MetaTraining(model, tasks, loss_fn, Settings.of(options))
    return learn_through_steps("Meta-Curvature", training, Curvature(model), first_order)
