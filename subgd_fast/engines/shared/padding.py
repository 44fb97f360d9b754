"""Padding texts of similar lengths to one length, so that their tasks can share a batch."""

import math
from dataclasses import replace

from torch import Tensor, nn
from torch.nn.functional import pad

from ...tasks.batch import Batch
from ...tasks.buckets import group_by
from ...tasks.form import IGNORED, LABELS
from ...tasks.task_set import TaskSet

_TOKENS = "input_ids"
_BAND = 1.3  # the most by which padding lengthens a text


def with_other_padding(batch: Batch, length: int) -> Batch:
    """With another token in the padding, which begins at `length`."""
    fields, place = list(batch.fields), batch.form.inputs[_TOKENS]
    fields[place] = tokens = fields[place].clone()
    tokens[..., length:] = tokens[..., length:] == 0
    return Batch(batch.form, tuple(fields))


def length_of(batch: Batch) -> int:
    return batch.inputs[_TOKENS].shape[-1]


def padded_texts(tasks: TaskSet, model: nn.Module) -> tuple[TaskSet, int] | None:
    """The tasks padded on the right, and the one that grew the most. None if none would.

    Whether that leaves the loss as it is depends on the model, and has to be tried.
    """
    inputs, count = tasks.form.inputs, len(tasks.form.paths)
    if not isinstance(inputs, dict) or not isinstance(tokens := inputs.get(_TOKENS), int):
        return None
    lengths = {
        task: fields[tokens].shape[1]
        for task, fields in enumerate(tasks.tasks)
        if task not in tasks.datasets and len(fields) == count and fields[tokens].ndim == 2
    }
    bands = group_by(lambda task: int(math.log(max(lengths[task], 1), _BAND)), lengths)
    wanted = {task: max(map(lengths.__getitem__, band)) for band in bands for task in band}
    if not (growing := [task for task in lengths if wanted[task] > lengths[task]]):
        return None
    pad_token = getattr(getattr(model, "config", None), "pad_token_id", None)
    fills = {tokens: pad_token or 0, inputs.get(LABELS, tasks.form.targets): IGNORED}

    def padded(task: int, place: int, field: Tensor) -> Tensor:
        if field.shape[1:] != (lengths[task],) or field.is_floating_point():
            return field
        return pad(field, (0, wanted[task] - lengths[task]), value=fills.get(place, 0))

    fields = list(tasks.tasks)
    for task in growing:
        fields[task] = tuple(padded(task, *field) for field in enumerate(fields[task]))
    return replace(tasks, tasks=fields), max(growing, key=lambda t: wanted[t] / lengths[t])
