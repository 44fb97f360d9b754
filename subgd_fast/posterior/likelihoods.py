"""What a task's targets say about its outputs f, and the same as a least-squares problem.

Near f, the cost of a change Δf is ½ ‖residuals − whiten(Δf)‖², up to a constant. Outputs, targets
and weights are [B, m] in float64, with the `channels` entries of one place side by side.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engines.calling import own_loss_of, prediction_of
from ..engines.flat_model import FlatModel
from ..engines.process_state import private_generator
from ..errors import InputError
from ..tasks.form import IGNORED, LABELS
from ..tasks.task_set import TaskSet

# Rarer classes are given this curvature. The gradient, and so the solution, stay exact.
_LEAST_PROBABILITY = 1e-8


@dataclass(frozen=True)
class Squared:
    """Gaussian noise. A weight is a precision."""

    name: ClassVar[str] = "squared"

    shifted: bool = False  # each output predicts the next label, as in a language model
    from_torch: bool = False  # the caller passed torch's function, whose classes lie on axis 1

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


class BinaryCrossEntropy(Squared):
    """Each output is the logit of a target from 0 to 1."""

    name = "binary_cross_entropy"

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

    name = "cross_entropy"

    def encode(self, targets: Tensor, w: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        classes = shape[-1]
        if len(shape) < 3 or classes < 2:
            raise ValueError(
                "whole-number targets are labels, and need two or more logits on the last axis; "
                "for one logit pass loss_fn='binary_cross_entropy', and for regression floats"
            )
        also_torchs_layout = targets.shape[2:] in (shape[2:], shape[3:])
        if self.from_torch and len(shape) > 3 and also_torchs_layout:
            raise ValueError(
                "torch's cross_entropy would take the classes from axis 1, and solve takes them "
                "from the last; put them there, and pass loss_fn='cross_entropy'"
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

KINDS = Squared, CrossEntropy, BinaryCrossEntropy  # files hold places in this tuple
_IN_TORCH = (
    (functional.mse_loss, nn.MSELoss),
    (functional.cross_entropy, nn.CrossEntropyLoss),
    (functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
)


def likelihood_for(loss_fn: Any, tasks: TaskSet, model: FlatModel) -> Likelihood:
    if loss_fn is None:
        place = tasks.form.input_count
        kinds = {tasks.tasks[task][place].is_floating_point() for task in tasks.one_of_each}
        if len(kinds) > 1:
            raise InputError(
                "Some tasks' targets are floating-point and others' are labels. Convert them, or "
                "pass loss_fn."
            )
        usual: Sequence[Likelihood] = (
            [Squared(), BinaryCrossEntropy()]
            if kinds.pop()
            else [CrossEntropy(), CrossEntropy(True)]
        )
        return _the_models_own(usual, tasks, model) if tasks.form.collated else usual[0]
    for kind, (function, module) in zip(KINDS, _IN_TORCH, strict=True):
        plain = type(loss_fn) is module and repr(vars(loss_fn)) == repr(vars(module()))
        if loss_fn == kind.name or loss_fn is function or plain:
            return kind(from_torch=not isinstance(loss_fn, str))
    raise InputError(
        f"solve cannot read {loss_fn!r} as a likelihood. Pass torch's mse_loss, cross_entropy or "
        "binary_cross_entropy_with_logits, with any weights as weights=, or use tune and adapt."
    )


def _the_models_own(
    candidates: Sequence[Likelihood], tasks: TaskSet, model: FlatModel
) -> Likelihood:
    """The one that gives the loss which the model returns for a collator's batch."""
    samples = tasks.piece(0, slice(8), model.device)[0]
    with tasks.blaming(0), model.working_copy() as working, private_generator(model.device):
        working.load(model.near_base(1)[0])
        outputs = working.call({**samples.copied_inputs(), LABELS: samples.targets.clone()})
        own, f, y = own_loss_of(outputs), prediction_of(outputs).detach().float(), samples.targets
    for likelihood in candidates:
        function = _IN_TORCH[KINDS.index(type(likelihood))][0]
        with suppress(RuntimeError, ValueError, IndexError):
            ours, theirs = (f[:, :-1], y[:, 1:]) if likelihood.shifted else (f, y)
            if isinstance(likelihood, CrossEntropy):
                loss = function(ours.flatten(0, -2), theirs.flatten())
            else:
                loss = function(ours.flatten(), theirs.flatten().to(ours))
            if own is not None and (loss - own).abs() <= model.tolerance / 10 * loss.abs():
                return likelihood
    raise InputError(
        "The model returns no loss that solve knows: the mean squared error, or the cross-entropy "
        "of its labels or of the next ones. Name the likelihood as loss_fn, or use tune and adapt."
    )
