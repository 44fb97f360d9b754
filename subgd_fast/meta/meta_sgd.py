"""Meta-SGD (Li, Zhou, Chen and Li, 2017)."""

from typing import Any

import torch
from torch import Tensor, nn

from ..engines.losses import LossFn
from ..tasks.form import Tasks
from .training import LearnedStep, MetaLearned, MetaTraining, Settings, learn_through_steps


class LearnedRates(LearnedStep):
    """P = diag(α) / inner_lr. It is α that is trained, so the outer rate is in its units."""

    def __init__(self, model: nn.Module, inner_lr: float) -> None:
        super().__init__(model)
        self.inner_lr = inner_lr
        self.alpha = nn.Parameter(torch.full((self.layout.size,), float(inner_lr), device="cpu"))

    def forward(self, g: Tensor) -> Tensor:
        return g * (self.alpha / self.inner_lr)


@torch.inference_mode(False)
def meta_sgd(
    model: nn.Module,
    tasks: Tasks,
    loss_fn: LossFn | None,
    *,
    first_order: bool = False,
    **options: Any,
) -> MetaLearned:
    """`maml` that also learns a rate for each weight, starting from inner_lr."""
    training = MetaTraining(model, tasks, loss_fn, Settings.of(options))
    step = LearnedRates(model, training.settings.inner_lr)
    return learn_through_steps("Meta-SGD", training, step, first_order)
