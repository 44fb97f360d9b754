"""Tasks of any lengths, stacked into rectangular batches of the outputs that were observed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import InputError
from ..tasks.batch import Batch
from ..tasks.buckets import even_chunks
from ..tasks.form import IGNORED
from ..tasks.task_set import TaskSet
from ..tasks.weights import along
from .likelihoods import Likelihood
from .repeats import counted_once
from .subspace_model import SubspaceModel


@dataclass(frozen=True)
class Observations:
    """B tasks with m observed outputs each. Those with fewer are filled up at weight 0."""

    tasks: Tensor  # [B]
    inputs: Batch
    output_indices: Tensor  # [B, m]: places among a task's flattened outputs
    targets: Tensor  # [B, m]
    weights: Tensor  # [B, m]
    at_base: Tensor  # [B, m]: the base model's outputs, and 0 at weight 0
    counts: Tensor  # [B]: how many outputs were observed
    has_gaps: bool  # whether any weight may be 0
    shape: torch.Size  # of a task's outputs
    precision: float  # the relative rounding error of the outputs
    shares: Tensor | None = None  # [B, m]: how far each counts, if not 1 wherever it has a weight

    @property
    def channels(self) -> int:
        """The length of the outputs' last axis, unless that is the axis of samples."""
        return self.shape[-1] if len(self.shape) > 1 else 1

    def __getitem__(self, rows: Tensor) -> "Observations":
        """By indices. A mask would be searched again for each field."""
        fields = vars(self).values()
        some: list[Any] = [x.index_select(0, rows) if isinstance(x, Tensor) else x for x in fields]
        some[1] = self.inputs.map(lambda x: x.index_select(0, rows))
        return Observations(*some)

    def outputs_at(self, model: SubspaceModel, z: Tensor) -> Tensor:
        """[B, m], and 0 at weight 0."""
        f = model.trial_outputs(z, self.inputs, self.output_indices)
        return f.where(self.weights > 0, 0) if self.has_gaps else f


def observe(
    model: SubspaceModel, likelihood: Likelihood, tasks: TaskSet, once: bool
) -> list[Observations]:
    """With `once`, a row that is repeated counts once."""
    batches = []
    for alike in tasks.buckets(padded=model.separable):
        longest = Batch(tasks.form, tasks.tasks[max(alike, key=tasks.lengths.__getitem__)])[None]
        for some in even_chunks(alike, model.budget.tasks_in_prediction(longest)):
            batches.append(_stacked(model, likelihood, tasks, some, once))
    return batches


def _stacked(
    model: SubspaceModel, likelihood: Likelihood, tasks: TaskSet, ids: list[int], once: bool
) -> Observations:
    batch, real = tasks.batch(ids, model.directions.device)
    inputs, targets = batch.only_inputs(), batch.fields[batch.form.input_count]
    outputs = model.outputs(
        model.directions.new_zeros((len(ids), model.rank)), inputs, (tasks, ids)
    )
    w = torch.ones_like(targets, dtype=torch.float64)
    for factors in (real, batch.weights):
        w = w if factors is None else w.mul_(along(factors, w))
    if likelihood.shifted:
        targets, w = pad(targets[..., 1:], (0, 1), value=IGNORED), pad(w[..., 1:], (0, 1))
    try:
        y, w = likelihood.encode(targets, w, outputs.shape)
    except ValueError as error:
        if len(ids) > 1:  # to name the task at fault
            for task in ids:
                _stacked(model, likelihood, tasks, [task], once)
        problem, *rows = error.args
        where = "".join(f", in row {tasks.origin(ids[0], row)}" for row in rows)
        raise InputError(
            f"The targets of {tasks.label(*ids)} do not fit the model's outputs: {problem}{where}."
        ) from error

    w = counted_once(inputs, y, outputs, w) if once else w
    w, y, channels = w.flatten(1), y.flatten(1), y.shape[-1] if y.ndim > 2 else 1
    counts = (w > 0).sum(dim=1)
    count = max(int(counts.max()), channels)
    indices = (w == 0).to(torch.uint8).argsort(dim=1, stable=True)[:, :count].contiguous()
    w, y, f = (part.gather(1, indices) for part in (w, y, outputs.flatten(1).double()))
    return Observations(
        *(counts.new_tensor(ids), inputs, indices, y, w, f.where(w > 0, 0), counts),
        has_gaps=bool(counts.min() < count),
        shape=outputs.shape[1:],
        precision=torch.finfo(outputs.dtype).eps,
    )
