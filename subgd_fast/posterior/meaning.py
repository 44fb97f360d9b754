"""Which likelihood a call means, from its loss, its targets and trials of its model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engines.calling import own_loss_of, prediction_of
from ..engines.flat_model import FlatModel
from ..engines.randomness import TrialGenerator
from ..errors import MODEL_ERRORS, InputError, warn
from ..tasks.batch import Batch
from ..tasks.form import LABELS
from ..tasks.task_set import TaskSet
from .likelihoods import KINDS, BinaryCrossEntropy, CrossEntropy, Likelihood, Squared

_IN_TORCH = (
    (Squared(), functional.mse_loss, nn.MSELoss),
    (CrossEntropy(), functional.cross_entropy, nn.CrossEntropyLoss),
    (BinaryCrossEntropy(), functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    (CrossEntropy(), functional.nll_loss, nn.NLLLoss),
    (BinaryCrossEntropy(of_probabilities=True), functional.binary_cross_entropy, nn.BCELoss),
)
_SHAKES = 0.1, -0.1, 1, -1, 10, -10  # of the weights. No logit stays within [0, 1] under them all
_RESHAPING = (
    *("View", "UnsafeView", "Squeeze", "Unsqueeze", "Reshape", "Permute", "Transpose"),
    *("Select", "Slice", "Clone", "ToCopy", "Clamp"),
)
_TRIAL_SAMPLES, _LEAST_BINARY_TARGETS = 8, 16


def likelihood_for(loss_fn: Any, tasks: TaskSet, model: FlatModel) -> Likelihood:
    if loss_fn is None and tasks.form.collated:
        own = [Squared(), BinaryCrossEntropy()], [CrossEntropy(), CrossEntropy(shifted=True)]
        return _the_models_own(own[_are_labels(tasks)], tasks, model)
    if loss_fn is None and not _are_labels(tasks):
        _warn_of_binary_targets(tasks, model)
        return Squared()
    likelihood = CrossEntropy() if loss_fn is None else _named(loss_fn)
    if likelihood.has_noise:
        return likelihood
    trials, named = _Trials(tasks, model), isinstance(loss_fn, str)
    if isinstance(likelihood, BinaryCrossEntropy):
        return _binary(likelihood, trials, named)
    if not named:
        _check_class_axis(trials, from_torch=loss_fn is not None)
    return _categorical(trials)


def _are_labels(tasks: TaskSet) -> bool:
    place = tasks.form.input_count
    kinds = {tasks.tasks[task][place].is_floating_point() for task in tasks.one_of_each}
    if len(kinds) > 1:
        raise InputError(
            "Some tasks' targets are floating-point and others' are labels. Convert them, or "
            "pass loss_fn."
        )
    return not kinds.pop()


def _named(loss_fn: Any) -> Likelihood:
    for kind in KINDS:
        if loss_fn == kind.name:
            return kind()
    for likelihood, function, module in _IN_TORCH:
        plain = type(loss_fn) is module and repr(vars(loss_fn)) == repr(vars(module()))
        if loss_fn is function or plain:
            return likelihood
    raise InputError(
        f"solve cannot read {loss_fn!r} as a likelihood. Pass torch's mse_loss, cross_entropy or "
        "binary_cross_entropy_with_logits, with any weights as weights=; 'student' for outliers; "
        "or use tune and adapt."
    )


class _Trials:
    """The model on a few samples of the first task."""

    def __init__(self, tasks: TaskSet, model: FlatModel) -> None:
        self._model, self._key = model, tasks.form.output_key
        self.samples = tasks.piece(0, slice(_TRIAL_SAMPLES), model.device)[0]
        if (at_base := self.outputs(self.samples)) is None:  # it may need a whole task
            self.samples = tasks.piece(0, slice(None), model.device)[0]
            at_base = self.outputs(self.samples)
        self.at_base = at_base  # None if the model fails, which solving will report
        self.targets = self.samples.fields[tasks.form.input_count]

    @torch.enable_grad()
    def outputs(self, samples: Batch, theta: Tensor | None = None) -> Tensor | None:
        model = self._model
        with model.working_copy() as working, TrialGenerator(model.device):
            working.load(model.base if theta is None else theta)
            with suppress(*MODEL_ERRORS, AttributeError, KeyError, AssertionError):
                return prediction_of(working.call(samples.copied_inputs()), self._key)
        return None

    def shaken(self) -> Iterator[Tensor]:
        """The outputs at the base and at weights far from it, where they are finite."""
        base, generator = self._model.base, torch.Generator().manual_seed(0)
        noise = torch.randn(len(base), generator=generator, device="cpu").to(base)
        for shake in (0, *_SHAKES):
            f = self.outputs(self.samples, base + shake * noise * (1 + base.abs()))
            if f is not None and f.isfinite().all():
                yield f.detach().float()

    def within_unit_range(self) -> Tensor | None:
        """All of `shaken`, if they never leave [0, 1] and are not all 0."""
        found = []
        for f in self.shaken():
            if f.min() < 0 or f.max() > 1:
                return None
            found.append(f)
        outputs = torch.stack(found) if found else None
        return outputs if outputs is not None and outputs.any() else None

    def ends_in_a_sigmoid(self) -> bool:
        node = None if self.at_base is None else self.at_base.grad_fn
        while node is not None and node.name().startswith(_RESHAPING):
            node = node.next_functions[0][0]
        return node is not None and node.name().startswith("Sigmoid")


def _categorical(trials: _Trials) -> Likelihood:
    if (p := trials.within_unit_range()) is None or p.ndim < 3 or p.shape[-1] < 2:
        return CrossEntropy()
    if ((p.sum(dim=-1) - 1).abs() < 1e-2).all():
        return CrossEntropy(of_probabilities=True)
    raise InputError(
        "The model's outputs look like probabilities, but do not add up to 1 along their last "
        "axis, as a softmax over the classes would. Return logits, with the classes last."
    )


def _binary(likelihood: Likelihood, trials: _Trials, named: bool) -> Likelihood:
    if (p := trials.within_unit_range()) is None:
        if likelihood.of_probabilities and trials.at_base is not None:
            raise InputError(
                "binary_cross_entropy takes probabilities, and the model's outputs can leave the "
                "range from 0 to 1. Pass binary_cross_entropy_with_logits."
            )
        return likelihood
    if trials.ends_in_a_sigmoid() or (p.min() < 0.05 and p.max() > 0.95):
        return replace(likelihood, of_probabilities=True)
    if named:
        raise InputError(
            "The model's outputs may be probabilities or logits. Say which, with torch's "
            "binary_cross_entropy or binary_cross_entropy_with_logits as loss_fn."
        )
    return likelihood


def _check_class_axis(trials: _Trials, from_torch: bool) -> None:
    """solve takes the classes from the last axis, and torch's losses from axis 1. Where the
    targets fit both, the axis that shrinks with the inputs holds no classes."""
    f, labels = trials.at_base, trials.targets
    if f is None or f.ndim < 3 or labels.shape[1:] not in (f.shape[1:], f.shape[2:]):
        return
    if from_torch:
        raise InputError(
            "torch's cross_entropy would take the classes from axis 1, and solve takes them from "
            "the last. Put them there, and pass loss_fn='cross_entropy'."
        )
    if labels.shape[1:] != f.shape[1:-1]:  # the labels will be found not to fit
        return
    samples, shrinking = trials.samples.only_inputs(), set()
    for axis in range(1, max(x.ndim for x in samples.fields)):
        for length in {x.shape[axis] for x in samples.fields if x.ndim > axis}:
            shorter = samples.map(
                lambda x, a=axis, n=length: (  # type: ignore[misc]
                    x.narrow(a, 0, -(-n // 2)) if x.shape[a : a + 1] == (n,) else x
                )
            )
            if (other := trials.outputs(shorter)) is not None and other.ndim == f.ndim:
                shrinking |= {a for a in range(f.ndim) if other.shape[a] != f.shape[a]}
    if 1 not in shrinking or f.ndim - 1 in shrinking:
        raise InputError(
            f"A sample's outputs are {list(f.shape[1:])}, and its labels {list(labels.shape[1:])}, "
            "so the classes may lie on the first axis or on the last. Put them on the last axis, "
            "and say so with loss_fn='cross_entropy'."
        )


def _warn_of_binary_targets(tasks: TaskSet, model: FlatModel) -> None:
    targets = [fields[tasks.form.input_count] for fields in tasks.tasks]
    if not all(((y == 0) | (y == 1)).all() for y in targets):
        return
    count, ones = sum(y.numel() for y in targets), sum(int(y.sum()) for y in targets)
    telling = count >= _LEAST_BINARY_TARGETS and 0 < ones < count
    if telling and _Trials(tasks, model).within_unit_range() is None:
        warn(
            "All targets are 0 or 1, and are fitted as numbers. If the model gives logits, pass "
            "loss_fn=binary_cross_entropy_with_logits or cross_entropy; otherwise mse_loss."
        )


def _the_models_own(
    candidates: Sequence[Likelihood], tasks: TaskSet, model: FlatModel
) -> Likelihood:
    """The one that gives the loss which the model returns for a collator's batch."""
    samples = tasks.piece(0, slice(8), model.device)[0]
    with tasks.blaming(0), model.working_copy() as working, TrialGenerator(model.device):
        working.load(model.near_base(1)[0])
        outputs = working.call({**samples.copied_inputs(), LABELS: samples.targets.clone()})
        own, f, y = own_loss_of(outputs), prediction_of(outputs).detach().float(), samples.targets
    for likelihood in candidates:
        function = _IN_TORCH[KINDS.index(type(likelihood))][1]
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
