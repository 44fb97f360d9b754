"""A likelihood as a loss that the engines train on, natively where they can."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from ..engines.calling import prediction_of
from ..engines.losses import LossFn
from ..posterior.likelihoods import BinaryCrossEntropy, CrossEntropy, Likelihood, Student
from ..tasks.form import IGNORED


def mean_loss(likelihood: Likelihood, key: str | None) -> LossFn:
    return partial(_mean_loss, likelihood, key)


def noise_power(likelihood: Likelihood) -> int | None:
    """The p with which the mean loss is σᵖ, so that one target costs log(loss) / p. None for
    labels, which cost the loss itself."""
    return (1 if isinstance(likelihood, Student) else 2) if likelihood.has_noise else None


def _mean_loss(likelihood: Likelihood, key: str | None, outputs: Any, targets: Any) -> Tensor:
    f = outputs if isinstance(outputs, Tensor) else prediction_of(outputs, key)
    y = targets if isinstance(targets, Tensor) else tree_leaves(targets)[0]
    if isinstance(likelihood, CrossEntropy):
        if likelihood.shifted:
            y = functional.pad(y[..., 1:], (0, 1), value=IGNORED)
        logits = (likelihood.link.logits(f) if likelihood.link else f).reshape(-1, f.shape[-1])
        labels = y.reshape(logits.shape) if y.is_floating_point() else y.reshape(-1).long()
        return functional.cross_entropy(logits, labels)
    dtype = torch.float64 if f.dtype == torch.float64 else torch.float32
    f, y = f.to(dtype), y.to(dtype)
    y = y if y.shape == f.shape else y.reshape(f.shape)
    if isinstance(likelihood, BinaryCrossEntropy):
        if likelihood.of_probabilities:
            return functional.binary_cross_entropy(f, y)
        return functional.binary_cross_entropy_with_logits(f, y)
    # Laplace's tails withstand outliers as Student's do, and need no scale.
    return (functional.l1_loss if isinstance(likelihood, Student) else functional.mse_loss)(f, y)
