"""Noticing targets [N] against outputs [N, 1], which sets each output against every target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import warn
from ..tasks.batch import Batch
from .losses import LossFn, size_of_outputs
from .process_state import quiet_trial
from .randomness import TrialGenerator


def warn_of_broadcasting(loss_fn: LossFn, outputs: Tensor, batches: Sequence[Batch]) -> None:
    """`outputs` are those of any one batch. A single sample hides the fault, so each shape of
    targets is tried at its longest."""
    if loss_fn is size_of_outputs:
        return None
    by_length = sorted((b.targets[0] for b in batches if isinstance(b.targets, Tensor)), key=len)
    for targets in {y.shape[1:]: y for y in by_length}.values():
        shape = torch.Size((len(targets), *outputs.shape[1:]))
        fewer, more = sorted([shape, targets.shape], key=len)
        if more == (*fewer, 1) and _ignores_order(loss_fn, outputs.new_empty(shape), targets):
            remedy = "unsqueeze(-1)" if more == shape else "squeeze(-1)"
            return warn(
                "The outputs and the targets differ by a last axis of length 1, and loss_fn "
                "compares each output with every target, so only their mean is learned. Use "
                f"targets.{remedy}."
            )


def _ignores_order(loss_fn: LossFn, outputs: Tensor, targets: Tensor) -> bool:
    """Whether the loss depends on the targets, but not on their order. It sees made-up values."""
    if not targets.is_floating_point() or targets.numel() < 2:
        return False
    ramp = torch.linspace(0.25, 0.75, targets.numel(), device=outputs.device).to(targets.dtype)
    perfect = ramp.to(outputs).view(outputs.shape)
    try:
        with quiet_trial(), TrialGenerator(outputs.device), torch.enable_grad():
            right, reordered, wrong = (
                float(loss_fn(perfect.clone().requires_grad_(), trial.view(targets.shape)))
                for trial in (ramp.clone(), ramp.flip(0), ramp / 4)
            )
    except Exception:  # it takes no such values, and may say so by any error
        return False
    return abs(reordered - right) < 1e-3 * abs(wrong - right)
