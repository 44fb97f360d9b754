"""Running a body on many tasks' inputs, and putting a head on it."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ..backends.selection import checked_device
from ..errors import InputError
from ..fleet.batching import group_by
from ..fleet.flat_model import _copy_module
from ..fleet.randomness import private_generator
from ..fleet.tasks import MODEL_ERRORS, blaming
from .ragged import Ragged

Module = TypeVar("Module", bound=nn.Module)

# A pass of the body takes whole tasks, up to this many samples and entries of their inputs.
_PASS_SAMPLES, _PASS_VALUES = 1 << 14, 1 << 20


class Features(NamedTuple):
    """Of some tasks whose samples have one shape."""

    tasks: list[int]
    values: Tensor  # [samples, ..., k]
    ragged: Ragged  # of `rows`

    @property
    def rows(self) -> Tensor:
        """[N, k]. Each step of a sequence is a row."""
        return self.values.flatten(0, -2)


def copy_of(body: Module, device: torch.device | str | None = None) -> Module:
    if not isinstance(body, nn.Module):
        raise InputError(f"The body must be a torch.nn.Module, not a {type(body).__name__}.")
    if any(isinstance(param, nn.UninitializedParameter) for param in body.parameters()):
        raise InputError("The body has lazy parameters. Run it once to give them a shape.")
    copied = cast(Module, _copy_module(body))
    return copied if device is None else copied.to(checked_device(device))


def device_of(body: nn.Module, otherwise: torch.device) -> torch.device:
    return next((t.device for t in chain(body.parameters(), body.buffers())), otherwise)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Heads are kept in float32 or wider."""
    return torch.promote_types(dtype, torch.float32)


def features_of(
    body: nn.Module, inputs: Sequence[Tensor], device: torch.device
) -> Iterator[Features]:
    """Small tasks share a pass, unless the body lets one sample affect another's features."""
    kinds = [(x.shape[1:], x.dtype, x.device) for x in inputs]
    for alike in group_by(kinds.__getitem__, range(len(inputs))):
        size = max(kinds[alike[0]][0].numel(), 1)
        most, separable = min(_PASS_SAMPLES, _PASS_VALUES // size), None
        for tasks, lengths in _passes(alike, [inputs[t].shape[0] for t in alike], most):
            if separable is None and len(tasks) > 1:
                separable = _treats_apart(body, inputs, tasks[:2], device)
            parts = [tasks] if separable else [[task] for task in tasks]
            values = torch.cat([_run(body, inputs, part, device) for part in parts])
            steps = values.shape[1:-1].numel()
            yield Features(tasks, values, Ragged([n * steps for n in lengths], device))


def _passes(
    tasks: list[int], lengths: list[int], most: int
) -> Iterator[tuple[list[int], list[int]]]:
    start = samples = 0
    for index, length in enumerate(lengths):
        if samples + length > most and index > start:
            yield tasks[start:index], lengths[start:index]
            start, samples = index, 0
        samples += length
    yield tasks[start:], lengths[start:]


def _treats_apart(
    body: nn.Module, inputs: Sequence[Tensor], pair: list[int], device: torch.device
) -> bool:
    alone = torch.cat([_run(body, inputs, [task], device) for task in pair])
    if any(getattr(part, "track_running_stats", None) is False for part in body.modules()):
        return False
    try:
        together = _run(body, inputs, pair, device)
    except InputError:
        return False
    tolerance = max(1e-5, 4 * torch.finfo(alone.dtype).eps)
    return bool((together - alone).float().norm() <= tolerance * alone.float().norm())


@torch.no_grad()
def _run(
    body: nn.Module, inputs: Sequence[Tensor], tasks: list[int], device: torch.device
) -> Tensor:
    joined = torch.cat([inputs[task] for task in tasks]).to(device)  # a copy, for in-place layers
    with private_generator(device) as seed:
        seed(0)
        try:
            values = body(joined)
        except MODEL_ERRORS:
            with blaming(*tasks):
                raise
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise InputError(
            f"The body must return one floating-point tensor of features, not a "
            f"{getattr(values, 'dtype', type(values).__name__)}. Wrap it in a module that does."
        )
    if values.ndim < 2 or len(values) != len(joined) or not values.shape[-1]:
        raise InputError(
            f"The body turns inputs {list(joined.shape)} into {list(values.shape)}. It must give "
            "[samples, features], or [samples, steps, features]."
        )
    if not values.sum().isfinite() and not values.isfinite().all():
        pieces = zip(tasks, values.split([len(inputs[t]) for t in tasks]), strict=True)
        task = next(t for t, piece in pieces if not piece.isfinite().all())
        raise InputError(
            f"The body's features of task {task} are not finite. Check its weights, and the "
            "scale of the inputs."
        )
    return values


class TargetForm(NamedTuple):
    outputs: int
    scalar: bool  # whether the targets lack the axis of outputs


def target_form(
    features: Tensor, targets: Tensor, task: int, expected: TargetForm | None = None
) -> TargetForm:
    """Of regression targets [samples, ...] or [samples, ..., outputs]."""
    if not targets.is_floating_point():
        raise InputError(
            f"The targets of task {task} are {targets.dtype}, and regression needs floating-point "
            "ones. For classes, pass one-hot rows."
        )
    steps, shape = features.shape[1:-1], targets.shape[1:]
    scalar = shape == steps
    if not scalar and (shape[:-1] != steps or not shape or not shape[-1]):
        raise InputError(
            f"A sample of task {task} has features {list(features.shape[1:])} and targets "
            f"{list(shape)}. Only their last axes may differ: flatten them, or pick a step."
        )
    form = TargetForm(1 if scalar else shape[-1], scalar)
    if expected is not None and form != expected:
        raise InputError(
            f"The targets of task {task} are {list(targets.shape)}, unlike those of other tasks. "
            "Give all tasks the same outputs."
        )
    return form


def with_head(
    body: nn.Module, weight: Tensor, bias: Tensor | None, scalar: bool, dtype: torch.dtype
) -> nn.Sequential:
    """The body itself and then a new linear layer, in eval mode."""
    head = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    head.weight = nn.Parameter(weight.to(dtype, copy=True))
    if bias is not None:
        head.bias = nn.Parameter(bias.to(dtype, copy=True))
    layers: OrderedDict[str, nn.Module] = OrderedDict(body=body, head=head)
    if scalar:
        layers["squeeze"] = nn.Flatten(-2)
    return nn.Sequential(layers).eval()


def split(network: nn.Sequential) -> tuple[nn.Module, nn.Linear, bool]:
    """The body, the head, and whether the axis of outputs is dropped."""
    scalar = isinstance(network[-1], nn.Flatten)
    *layers, head = list(network)[: len(network) - scalar]
    assert isinstance(head, nn.Linear)
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers), head, scalar
