"""What a task's targets say about its outputs f, and the same as a least-squares problem.

Near f, the cost of a change Δf is ½ ‖residuals − whiten(Δf)‖², up to a constant. Outputs, targets
and weights are [B, m] in float64, with the `channels` entries of one place side by side.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ..tasks.form import IGNORED
from .links import FROM_SIGMOID, FROM_SOFTMAX, Link

# Rarer classes are given this curvature. The gradient, and so the solution, stay exact.
_LEAST_PROBABILITY = 1e-8

_FREEDOM = 4  # of Student's distribution
_OUTLYING = 2.0  # deviations, at which a target counts half towards the noise
_KEPT_VARIANCE = 0.753  # the mean square of standard normal values, weighted in that way


@dataclass(frozen=True)
class Squared:
    """Gaussian noise. A weight is a precision."""

    name: ClassVar[str] = "squared"
    has_noise: ClassVar[bool] = True

    shifted: bool = False  # each output predicts the next label, as in a language model
    of_probabilities: bool = False  # the model returns them, and not logits

    @property
    def link(self) -> Link | None:
        """What turns the model's outputs into f."""
        return None

    def encode(self, targets: Tensor, w: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """The targets of B tasks and their weights, in the outputs' `shape`.

        Raises ValueError(what is wrong), with the row as a second argument if there is one.
        """
        if [n for n in targets.shape[1:] if n != 1] != [n for n in shape[1:] if n != 1]:
            raise ValueError(
                f"a sample's outputs are {list(shape[2:])}, its targets {list(targets.shape[2:])}"
            )
        return targets.reshape(shape).double(), w.reshape(shape)

    def cost(self, f: Tensor, y: Tensor, w: Tensor, channels: int) -> Tensor:
        """[B]: the negative log-likelihood, less its constant."""
        return (y - f).square_().mul_(w).sum(dim=1) / 2

    def residuals(self, f: Tensor, y: Tensor, w: Tensor, channels: int) -> Tensor:
        return w.sqrt() * (y - f)

    def whiten(self, changes: Tensor, f: Tensor, w: Tensor, channels: int) -> Tensor:
        """Of changes [B, m, k], in place."""
        return changes.mul_(w.sqrt().to(changes)[..., None])


class Student(Squared):
    """Noise with heavy tails. Each step is a Gaussian one, in which far targets weigh little."""

    name = "student"

    def trust(self, squares: Tensor) -> Tensor:
        """The factors on the precisions, from the squared residuals in units of σ²."""
        return (_FREEDOM + 1) / (_FREEDOM + squares)

    def shares_of_the_noise(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """How far each target counts as an observation of σ, and the factor on its precision.

        They fall faster than `trust`, under which a fifth of outliers would inflate σ without end.
        """
        shares = (1 + (squares / _OUTLYING**2) ** 2) ** -1
        return shares, shares / _KEPT_VARIANCE


class BinaryCrossEntropy(Squared):
    """Each output is the logit of a target from 0 to 1."""

    name, has_noise = "binary_cross_entropy", False

    @property
    def link(self) -> Link | None:
        return FROM_SIGMOID if self.of_probabilities else None

    def encode(self, targets: Tensor, w: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        _refuse((targets < 0) | (targets > 1), "binary targets must lie from 0 to 1")
        return super().encode(targets, w, shape)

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

    name, has_noise = "cross_entropy", False

    @property
    def link(self) -> Link | None:
        return FROM_SOFTMAX if self.of_probabilities else None

    def encode(self, targets: Tensor, w: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        classes = shape[-1]
        if len(shape) < 3 or classes < 2:
            raise ValueError(
                "whole-number targets are labels, and need two or more logits on the last axis; "
                "for one logit pass loss_fn='binary_cross_entropy', and for regression floats"
            )
        if targets.is_floating_point():
            y, w = super().encode(targets, w, shape)
            _refuse(w != w[..., :1], "the classes of one sample must have one weight")
            y = y.where(w > 0, 1 / classes)
            wrong = (y < 0).any(dim=-1) | ((y.sum(dim=-1) - 1).abs() > 1e-2)
            _refuse(wrong, "floating-point targets must be probabilities that add up to 1")
            return y / y.sum(dim=-1, keepdim=True), w
        if targets.shape not in (shape[:-1], (*shape[:-1], 1)):
            raise ValueError(
                f"a sample's logits are {list(shape[2:])}, its labels {list(targets.shape[2:])}, "
                "and the classes must be the logits' last axis"
            )
        labels = targets.reshape(shape[:-1]).long()
        present = labels != IGNORED
        if (wrong := present & ((labels < 0) | (labels >= classes))).any():
            _refuse(wrong, f"the label {int(labels[wrong][0])} is not from 0 to {classes - 1}")
        w = (w.reshape(labels.shape) * present)[..., None].expand(shape)
        return functional.one_hot(labels * present, classes).double(), w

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


def _refuse(wrong: Tensor, problem: str) -> None:
    if wrong.any():
        raise ValueError(problem, *wrong.nonzero()[0, 1:2].tolist())


Likelihood = Squared

KINDS = Squared, CrossEntropy, BinaryCrossEntropy, Student  # files hold places in this tuple
