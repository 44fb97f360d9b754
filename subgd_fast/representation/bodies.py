"""Running a body on many tasks' inputs, and putting a head on it."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ..backends.selection import checked_device
from ..errors import InputError
from ..fleet.budget import even_chunks
from ..fleet.flat_model import copy_module
from ..fleet.randomness import private_generator
from ..fleet.tasks import blaming, group_by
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
    copied = cast(Module, copy_module(body))
    return copied if device is None else copied.to(checked_device(device))


def device_of(body: nn.Module, otherwise: torch.device) -> torch.device:
    device = next((t.device for t in chain(body.parameters(), body.buffers())), otherwise)
    if device.type == "meta":
        raise InputError("The body is on the meta device, which holds no values. Use a real one.")
    return device


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Heads are kept in float32 or wider."""
    return torch.promote_types(dtype, torch.float32)


def head_dtype(features: Tensor) -> torch.dtype:
    """Of a layer that takes these features, also once autocast is over."""
    autocast = torch.is_autocast_enabled(features.device.type)
    return wide(features.dtype) if autocast else features.dtype


def features_of(
    body: nn.Module, inputs: Sequence[Tensor], device: torch.device
) -> Iterator[Features]:
    """Small tasks share a pass, unless the body lets one sample affect another's features."""
    for tasks, lengths in _passes(inputs):
        values = _run_together(body, inputs, tasks, device)
        steps = values.shape[1:-1].numel()
        yield Features(tasks, values, Ragged([n * steps for n in lengths], device))


def _passes(inputs: Sequence[Tensor]) -> Iterator[tuple[list[int], list[int]]]:
    """Tasks and their lengths. Lengths are mixed only where a pass would otherwise be small."""
    kinds = [(x.shape, x.dtype, x.device) for x in inputs]
    groups = sorted(group_by(kinds.__getitem__, range(len(inputs))), key=lambda g: kinds[g[0]][0])
    waiting: dict[Hashable, tuple[list[int], list[int]]] = {}
    for group in groups:
        shape, *rest = kinds[group[0]]
        most = min(_PASS_SAMPLES, _PASS_VALUES // max(shape[1:].numel(), 1))
        for chunk in even_chunks(len(group), max(most // max(shape[0], 1), 1)):
            some = group[chunk.start : chunk.stop], [shape[0]] * len(chunk)
            if sum(some[1]) >= most // 16:
                yield some
                continue
            tasks, lengths = waiting.setdefault(kind := (shape[1:], *rest), ([], []))
            tasks += some[0]
            lengths += some[1]
            if sum(lengths) >= most // 2:
                yield waiting.pop(kind)
    yield from waiting.values()


def _run_together(
    body: nn.Module, inputs: Sequence[Tensor], tasks: list[int], device: torch.device
) -> Tensor:
    """What the tasks would give one by one. In one pass, if that suits the last task."""
    last = _run(body, inputs, tasks[-1:], device)
    if len(tasks) > 1 and len(last):
        with suppress(InputError):  # one by one, the message names the task
            values = _run(body, inputs, tasks, device)
            tolerance = max(1e-5, 4 * torch.finfo(last.dtype).eps)
            if (values[-len(last) :] - last).float().norm() <= tolerance * last.float().norm():
                return values
    return torch.cat([*(_run(body, inputs, [task], device) for task in tasks[:-1]), last])


@torch.no_grad()
def _run(
    body: nn.Module, inputs: Sequence[Tensor], tasks: list[int], device: torch.device
) -> Tensor:
    joined = torch.cat([inputs[task] for task in tasks]).to(device)  # a copy, for in-place layers
    with private_generator(device) as seed, blaming(*tasks):
        seed(0)
        values = body(joined)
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
        raise InputError(
            f"The body's features of task {tasks[0]} are not finite. Check its weights, and the "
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
            f"The targets of task {task} are {list(targets.shape)}, unlike those of task 0. "
            "Give all tasks the same outputs."
        )
    return form


def with_head(
    body: nn.Module, weight: Tensor, bias: Tensor | None, scalar: bool, dtype: torch.dtype
) -> nn.Sequential:
    """The body itself and then a new linear layer, in eval mode."""
    with private_generator(torch.device("cpu")):  # its first weights must not use up the caller's
        head = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="cpu")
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
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers).eval(), head, scalar
