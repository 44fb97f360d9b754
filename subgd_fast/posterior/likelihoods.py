"""What a task's targets say about its outputs f, and the same as a least-squares problem.

Near f, the cost of a change Δf is ½ ‖residuals − whiten(Δf)‖², up to a constant. Outputs, targets
and weights are [B, m] in float64, with the `channels` entries of one place side by side.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import InputError

IGNORED = -100  # a label that is left out, as by torch's cross_entropy

# Rarer classes are given this curvature. The gradient, and so the solution, stay exact.
_LEAST_PROBABILITY = 1e-8


class Squared:
    """Gaussian noise. A weight is a precision."""

    name = "squared"

    def encode(self, targets: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
        """The targets of B tasks in the outputs' `shape`, and which are present if not all."""
        if [n for n in targets.shape[1:] if n != 1] != [n for n in shape[1:] if n != 1]:
            raise ValueError(
                f"a sample's outputs are {list(shape[2:])}, its targets {list(targets.shape[2:])}"
            )
        return targets.reshape(shape).double(), None

    def cost(self, f: Tensor, y: Tensor, w: Tensor, channels: int) -> Tensor:
        """[B]: the negative log-likelihood, less its constant."""
        return (y - f).square_().mul_(w).sum(dim=1) / 2

    def residuals(self, f: Tensor, y: Tensor, w: Tensor, channels: int) -> Tensor:
        return w.sqrt() * (y - f)

    def whiten(self, changes: Tensor, f: Tensor, w: Tensor, channels: int) -> Tensor:
        """Of changes [B, m, k], in place."""
        return changes.mul_(w.sqrt().to(changes)[..., None])


class BinaryCrossEntropy(Squared):
    """Each output is the logit of a target from 0 to 1."""

    name = "binary_cross_entropy"

    def encode(self, targets: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
        y, _ = super().encode(targets, shape)
        if ((y < 0) | (y > 1)).any():
            raise ValueError("binary targets must lie from 0 to 1")
        return y, None

    def cost(self, f: Tensor, y: Tensor, w: Tensor, channels: int) -> Tensor:
        return (w * (functional.softplus(f) - y * f)).sum(dim=1)

    def residuals(self, f: Tensor, y: Tensor, w: Tensor, channels: int) -> Tensor:
        return (w / self._variances(f)).sqrt() * (y - f.sigmoid())

    def whiten(self, changes: Tensor, f: Tensor, w: Tensor, channels: int) -> Tensor:
        return super().whiten(changes, f, w * self._variances(f), channels)

    def _variances(self, f: Tensor) -> Tensor:
        return (f.sigmoid() * (-f).sigmoid()).clamp_min(_LEAST_PROBABILITY)


class CrossEntropy(Squared):
    """The last axis holds logits. The curvature diag(p) − ppᵀ is LᵀL with L = √p · (I − 1pᵀ)."""

    name = "cross_entropy"
    is_torchs = False  # the caller passed the function whose classes lie on axis 1

    def encode(self, targets: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
        classes = shape[-1]
        if len(shape) < 3 or classes < 2:
            raise ValueError(
                "whole-number targets are labels, and need two or more logits on the last axis; "
                "for one logit pass loss_fn='binary_cross_entropy', and for regression floats"
            )
        also_torchs_layout = targets.shape[2:] in (shape[2:], shape[3:])
        if self.is_torchs and len(shape) > 3 and also_torchs_layout:
            raise ValueError(
                "torch's cross_entropy would take the classes from axis 1, and solve takes them "
                "from the last; put them there, and pass loss_fn='cross_entropy'"
            )
        if targets.is_floating_point():
            y, _ = super().encode(targets, shape)
            if (y < 0).any() or ((y.sum(dim=-1) - 1).abs() > 1e-2).any():
                raise ValueError("floating-point targets must be probabilities that add up to 1")
            return y / y.sum(dim=-1, keepdim=True), None
        if targets.shape not in (shape[:-1], (*shape[:-1], 1)):
            raise ValueError(
                f"a sample's logits are {list(shape[2:])}, its labels {list(targets.shape[2:])}, "
                "and the classes must be the logits' last axis"
            )
        labels = targets.reshape(shape[:-1]).long()
        present = labels != IGNORED
        if (wrong := present & ((labels < 0) | (labels >= classes))).any():
            raise ValueError(f"the label {int(labels[wrong][0])} is not from 0 to {classes - 1}")
        return functional.one_hot(labels * present, classes).double(), present[..., None]

    def cost(self, f: Tensor, y: Tensor, w: Tensor, channels: int) -> Tensor:
        return -(w * y * self._log_probabilities(f, channels)).sum(dim=1)

    def residuals(self, f: Tensor, y: Tensor, w: Tensor, channels: int) -> Tensor:
        p = self._log_probabilities(f, channels).exp()
        return (w / p.clamp_min(_LEAST_PROBABILITY)).sqrt() * (y - p)

    def whiten(self, changes: Tensor, f: Tensor, w: Tensor, channels: int) -> Tensor:
        p = self._log_probabilities(f, channels).exp()
        by_class = changes.unflatten(1, (-1, channels))
        by_class -= p.to(changes).unflatten(1, (-1, 1, channels)) @ by_class
        return super().whiten(changes, f, w * p.clamp_min(_LEAST_PROBABILITY), channels)

    def _log_probabilities(self, f: Tensor, channels: int) -> Tensor:
        return f.unflatten(1, (-1, channels)).log_softmax(dim=2).flatten(1)


Likelihood = Squared

_KNOWN: list[tuple[type[Likelihood], Callable[..., Tensor], type[nn.Module]]] = [
    (Squared, functional.mse_loss, nn.MSELoss),
    (CrossEntropy, functional.cross_entropy, nn.CrossEntropyLoss),
    (BinaryCrossEntropy, functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
]
NAMES = [likelihood.name for likelihood, _, _ in _KNOWN]  # files hold places in this list


def likelihood_for(loss_fn: Any, targets: list[Tensor]) -> Likelihood:
    if loss_fn is None:
        kinds = {y.is_floating_point() for y in targets}
        if len(kinds) > 1:
            raise InputError(
                "Some tasks' targets are floating-point and others' are labels. Convert them, or "
                "pass loss_fn."
            )
        return Squared() if kinds.pop() else CrossEntropy()
    for likelihood, function, module in _KNOWN:
        plain = type(loss_fn) is module and repr(vars(loss_fn)) == repr(vars(module()))
        if loss_fn == likelihood.name or loss_fn is function or plain:
            if isinstance(found := likelihood(), CrossEntropy):
                found.is_torchs = not isinstance(loss_fn, str)
            return found
    raise InputError(
        f"solve cannot read {loss_fn!r} as a likelihood. Pass torch's mse_loss, cross_entropy or "
        "binary_cross_entropy_with_logits, with any weights as weights=, or use tune and adapt."
    )
