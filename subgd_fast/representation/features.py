"""Running a body on many tasks' inputs."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..engines.admission import admitted, without_idle_samples
from ..engines.calling import call_model
from ..engines.randomness import TrialGenerator
from ..errors import InputError
from ..tasks.batch import Batch
from ..tasks.buckets import even_chunks
from ..tasks.form import Fields
from ..tasks.ragged import Ragged
from ..tasks.task_set import TaskSet, non_finite_rows
from .bodies import features_in

# A pass of the body takes whole tasks, up to this many samples and entries of their inputs.
_PASS_SAMPLES, _PASS_VALUES = 1 << 14, 1 << 20


class Features(NamedTuple):
    """The features of some tasks whose samples have one shape, one task after another."""

    tasks: list[int]
    values: Tensor  # [samples, ..., k]
    ragged: Ragged  # of `rows`
    others: Fields  # the samples' targets and weights, as far as the tasks have any

    @property
    def rows(self) -> Tensor:
        """[N, k]. Each step of a sequence is a row."""
        return self.values.flatten(0, -2)


class TargetForm(NamedTuple):
    outputs: int
    scalar: bool  # whether the targets lack the axis of outputs

    def shape_for(self, features: Tensor) -> tuple[int, ...]:
        """The shape of a head's outputs on these features."""
        return features.shape[:-1] if self.scalar else (*features.shape[:-1], self.outputs)


@dataclass(frozen=True)
class Body:
    """A module in eval mode, on its device. `key` names the features among its outputs."""

    module: nn.Module
    device: torch.device
    key: str | None = None

    def example(self, tasks: TaskSet) -> tuple[Tensor, Tensor, dict[str, Any] | None]:
        """Some features of the first task and their targets, and `calling_of` its network."""
        samples = tasks.piece(0, tasks.pieces(0, None)[0], self.device)[0]
        outputs = self._outputs(samples.map(torch.clone), tasks, [0])
        plain = isinstance(outputs, Tensor) and isinstance(samples.inputs, Tensor)
        values = self._checked(outputs, samples, tasks, [0])
        return values, samples.fields[tasks.form.input_count], None if plain else {"key": self.key}

    def admitting(
        self, tasks: TaskSet, loss_takes: Callable[[Tensor, Tensor], bool] = lambda *_: False
    ) -> TaskSet:
        """Refuses NaN, unless the features stay finite and the loss can take the targets."""

        def takes(batch: Batch) -> bool:
            samples = batch[0].to(self.device, copy=True)
            with suppress(InputError):
                values = features_in(self._outputs(samples, tasks, [0]), self.key)
                y = samples.fields[tasks.form.input_count]
                return bool(
                    values.isfinite().all() and (y.isfinite().all() or loss_takes(values, y))
                )
            return False

        tasks.form.check_one_target()

        def forward(batch: Batch) -> Any:
            return self._outputs(batch[0].to(self.device), tasks, [0])

        return admitted(without_idle_samples(tasks, forward), takes, None)

    def features(self, tasks: TaskSet) -> Iterator[Features]:
        """Small tasks share a pass, unless the body lets one sample affect another's features."""
        for some in _passes(tasks):
            values, others = self._together(tasks, some)
            steps = values.shape[1:-1].numel()
            ragged = Ragged([tasks.lengths[task] * steps for task in some], self.device)
            yield Features(some, values, ragged, others)

    def _together(self, tasks: TaskSet, some: list[int]) -> tuple[Tensor, Fields]:
        """What the tasks would give one by one. In one pass, if that suits the last task."""
        last = self._alone(tasks, some[-1])
        if len(some) > 1 and len(last[0][0]):
            with suppress(InputError):  # one by one, the message names the task
                values, others = self._run(tasks.joined(some, self.device), tasks, some)
                alone = last[0][0]
                tolerance = max(1e-5, 4 * torch.finfo(alone.dtype).eps) * alone.float().norm()
                if (values[-len(alone) :] - alone).float().norm() <= tolerance:
                    return values, others
        parts = [part for task in some[:-1] for part in self._alone(tasks, task)] + last
        values, others = zip(*parts, strict=True)  # type: ignore[assignment]
        return torch.cat(values), tuple(map(torch.cat, zip(*others, strict=True)))  # type: ignore[arg-type]

    def _alone(self, tasks: TaskSet, task: int) -> list[tuple[Tensor, Fields]]:
        pieces = (tasks.piece(task, rows, self.device) for rows in tasks.pieces(task, None))
        return [self._run(piece[0].map(torch.clone), tasks, [task]) for piece in pieces]

    def _run(self, samples: Batch, tasks: TaskSet, some: list[int]) -> tuple[Tensor, Fields]:
        values = self._checked(self._outputs(samples, tasks, some), samples, tasks, some)
        return values, samples.fields[tasks.form.input_count :]

    @torch.no_grad()
    def _outputs(self, samples: Batch, tasks: TaskSet, some: list[int]) -> Any:
        """The samples are a copy, since a layer may work in place."""
        with TrialGenerator(self.device) as own, tasks.blaming(*some):
            own.seed(0)
            return call_model(self.module, samples.inputs)

    def _checked(self, outputs: Any, samples: Batch, tasks: TaskSet, some: list[int]) -> Tensor:
        values = features_in(outputs, self.key)
        if values.ndim < 2 or len(values) != len(samples) or not values.shape[-1]:
            raise InputError(
                f"The body turns inputs {list(samples.fields[0].shape)} into {list(values.shape)}. "
                "It must give [samples, features], or [samples, steps, features]."
            )
        if len(non_finite_rows(values)):
            tasks.subset(some).check_finite()
            raise InputError(
                f"The body's features of {tasks.label(some[0])} are not finite. Check its weights, "
                "and the scale of the inputs."
            )
        return values


def _passes(tasks: TaskSet) -> Iterator[list[int]]:
    """Lengths are mixed only where a pass would otherwise be small."""
    waiting: dict[Hashable, tuple[list[int], int]] = {}
    for alike in sorted(tasks.buckets(), key=lambda group: tasks.tasks[group[0]][0].shape):
        inputs, length = tasks.tasks[alike[0]][: tasks.form.input_count], tasks.lengths[alike[0]]
        most = min(_PASS_SAMPLES, _PASS_VALUES // max(sum(x.shape[1:].numel() for x in inputs), 1))
        if alike[0] in tasks.datasets:
            yield from ([task] for task in alike)
            continue
        for some in even_chunks(alike, most // max(length, 1)):
            if len(some) * length >= most // 16:
                yield some
                continue
            others, samples = waiting.get(kind := tasks.sample_kind(some[0]), ([], 0))
            others += some
            waiting[kind] = others, samples + len(some) * length
            if waiting[kind][1] >= most // 2:
                yield waiting.pop(kind)[0]
    yield from (some for some, _ in waiting.values())


def target_form(
    features: Tensor, targets: Tensor, label: str, expected: TargetForm | None = None
) -> TargetForm:
    """The form of regression targets [samples, ...] or [samples, ..., outputs]."""
    if not targets.is_floating_point():
        raise InputError(
            f"The targets of {label} are {targets.dtype}, and regression needs floating-point "
            "ones. For classes, pass one-hot rows."
        )
    steps, shape = features.shape[1:-1], targets.shape[1:]
    scalar = shape == steps
    if not scalar and (shape[:-1] != steps or not shape or not shape[-1]):
        raise InputError(
            f"A sample of {label} has features {list(features.shape[1:])} and targets "
            f"{list(shape)}. Only their last axes may differ: flatten them, or pick a step."
        )
    form = TargetForm(1 if scalar else shape[-1], scalar)
    if expected is not None and form != expected:
        raise InputError(
            f"The targets of {label} are {list(shape)} a sample, unlike those of task 0. Give all "
            "tasks the same outputs."
        )
    return form


def check_width(features: Tensor, expected: int, label: str) -> None:
    if features.shape[-1] != expected:
        raise InputError(
            f"The body gives {features.shape[-1]} features on {label}, and the heads take "
            f"{expected}. Give all tasks inputs of one form."
        )
