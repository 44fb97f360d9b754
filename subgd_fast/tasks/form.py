"""How the tensors of a task nest into the model's inputs and the loss's targets."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, some_of

Fields = tuple[Tensor, ...]  # the tensors of a task, with samples on axis 0
Task = Any  # as the caller gives it; docs/guide.md lists the forms
Tasks = Any  # a sequence of tasks, or a mapping from names to them

LABELS = "labels"  # the targets in a collator's batch
IGNORED = -100  # a label that is left out, as by torch's cross_entropy


@dataclass(frozen=True)
class Form:
    """Tuples and dicts whose leaves number the fields. The inputs' fields come first."""

    inputs: Any
    targets: Any  # None if there are none
    input_count: int
    paths: tuple[str, ...]  # of each field, as messages name it
    collated: bool = field(default=False, compare=False)  # the targets were a batch's labels

    @classmethod
    def of(cls, inputs: Any, targets: Any, *, sample: bool = False) -> tuple["Form", list[Any]]:
        """The form and its leaves. None stays in the form, and so does a flag outside a sample."""
        leaves: dict[str, Any] = {}

        def numbered(tree: Any, path: str) -> Any:
            if isinstance(tree, Mapping):
                if odd := [key for key in tree if not isinstance(key, str)]:
                    raise InputError(f"The keys of {path} must be strings, not {odd[0]!r}.")
                places = {k: numbered(tree[k], f"{path}[{k!r}]") for k in sorted(tree)}
                return {key: places[key] for key in tree}
            if isinstance(tree, tuple) or (isinstance(tree, list) and not _is_array(tree)):
                return _like(tree, (numbered(part, f"{path}[{i}]") for i, part in enumerate(tree)))
            if tree is None or (isinstance(tree, bool) and not sample):
                return tree
            leaves[path] = tree
            return len(leaves) - 1

        of_inputs, count = numbered(inputs, "inputs"), len(leaves)
        of_targets = numbered(targets, "targets")
        return cls(of_inputs, of_targets, count, tuple(leaves)), list(leaves.values())

    @classmethod
    def from_templates(cls, inputs: Any, targets: Any) -> "Form":
        """From a form's `inputs` and `targets` as JSON gives them back."""
        anything = defaultdict[int, Any](object)
        return cls.of(filled(inputs, anything), filled(targets, anything))[0]

    @property
    def output_key(self) -> str | None:
        """Which of a model's outputs the one target is for, if it comes as {name: y}."""
        return next(iter(self.targets)) if isinstance(self.targets, dict) else None

    def check_one_target(self) -> None:
        if len(paths := self.paths[self.input_count :]) != 1:
            raise InputError(
                f"This fits one tensor of targets, and the tasks have {some_of(paths) or 'none'}. "
                "Pass only that one."
            )

    def check_same(self, other: "Form", label: str, first: str) -> None:
        if other != self:
            raise InputError(
                f"The {label} has the fields {', '.join(other.paths)}, and {first} has "
                f"{', '.join(self.paths)}. Give them all the same fields."
            )

    def only_inputs(self) -> "Form":
        return Form(self.inputs, None, self.input_count, self.paths[: self.input_count])


PAIR = Form(0, 1, 1, ("inputs", "targets"))


def filled(template: Any, fields: Any) -> Any:
    """A form's inputs or targets, with these fields in place of their numbers."""
    if type(template) is int:
        return fields[template]
    if isinstance(template, dict):
        return {key: filled(part, fields) for key, part in template.items()}
    if isinstance(template, tuple | list):
        return _like(template, (filled(part, fields) for part in template))
    return template


def _like(sequence: Any, parts: Iterable[Any]) -> Any:
    """A tuple, with the names of the sequence's fields if it has any."""
    return getattr(sequence, "_make", tuple)(parts)


def _is_array(items: list[Any]) -> bool:
    """Whether a list holds plain values, as a tokenizer's does, and not fields."""
    while items and isinstance(items[0], list):
        items = items[0]
    return not items or isinstance(items[0], Number | np.generic | str)


def parts_of(task: Task, label: str, own_loss: bool) -> tuple[Any, Any]:
    """The inputs and the targets. For the model's own loss, all of a mapping is its inputs."""
    if isinstance(task, Mapping):
        if own_loss:
            return task, None
        if LABELS not in task:
            raise InputError(
                f"The {label} is a mapping of {some_of(list(task))}, with no {LABELS!r} to take as "
                "targets. Pass a pair (inputs, targets)."
            )
        return {key: value for key, value in task.items() if key != LABELS}, task[LABELS]
    if not isinstance(task, tuple | list) or len(task) != 2 or task[1] is None:
        raise InputError(
            f"The {label} is not a pair (inputs, targets) or a collator's mapping. Pass a sequence "
            "of tasks, even if there is only one, and several inputs as ((x, z), y)."
        )
    if own_loss:
        raise InputError(
            f"The {label} is a pair, and loss_fn=None leaves its targets unused. Pass a loss_fn, "
            "or one mapping of all that the model needs for its own loss."
        )
    return task[0], task[1]


def as_tensor(leaf: Any, dtype: torch.dtype, label: str) -> Tensor:
    """Tensors stay as they are. Arrays get the model's `dtype`, or int64 for whole numbers."""
    if isinstance(leaf, Tensor):
        return leaf.detach() if leaf.requires_grad else leaf
    if not hasattr(leaf, "__array__") and not isinstance(leaf, list | Number):
        raise InputError(
            f"The {label} must be a tensor or an array, not a {type(leaf).__name__}. Convert them, "
            "or leave them out."
        )
    if np.ma.is_masked(leaf):
        raise InputError(f"The {label} are a masked array. Fill it, and give those rows weight 0.")
    try:
        array = np.asarray(leaf)
        if array.dtype == object and hasattr(leaf, "to_numpy"):  # mixed or nullable columns
            array = leaf.to_numpy(dtype=float, na_value=np.nan)
    except (ValueError, TypeError):  # rows of unequal lengths, or text
        array = np.asarray(None)
    if array.dtype.kind not in "biufc":
        raise InputError(
            f"The {label} must be a tensor or a rectangular array of numbers, not a "
            f"{type(leaf).__name__} of dtype {array.dtype}. Convert them, pad their rows to one "
            "length, or leave them out."
        )
    whole = array.dtype.kind in "iu" and array.dtype != np.uint8  # which images come as
    array = array.astype(np.int64 if whole else array.dtype.newbyteorder("="), copy=False)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    tensor = torch.from_numpy(array)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
