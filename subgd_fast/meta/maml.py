"""MAML (Finn, Abbeel and Levine, 2017)."""

from typing import Any

import torch
from torch import nn

from ..engines.losses import LossFn
from ..tasks.form import Tasks
from .training import MetaLearned, MetaTraining, Settings, learn_through_steps


@torch.inference_mode(False)
def maml(
    model: nn.Module,
    tasks: Tasks,
    loss_fn: LossFn | None,
    *,
    first_order: bool = False,
    **options: Any,
) -> MetaLearned:
    """Learns the start from which a few gradient steps do best on a task. `model` is not changed.

    Args:
        tasks: as in `finetune`, with samples of one shape. Episodes are drawn from them.
        first_order: leaves out the Hessians. On a native model it is then far faster.

    Options:
        iterations (10,000), lr (0.001): of the outer loop, which is Adam.
        tasks_per_batch (25), shots (5), queries (10): the episodes of one iteration.
        inner_steps (1), inner_lr (0.01): of the adaptation that is being learned for.
        max_grad_norm (None): clips the outer gradient.
        seed, engine, backend, device, progress: as in `finetune`.
    """
    training = MetaTraining(model, tasks, loss_fn, Settings.of(options))
    return learn_through_steps("MAML", training, None, first_order)
