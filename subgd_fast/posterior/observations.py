"""Tasks of any lengths, stacked into rectangular batches of the outputs that were observed."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, some_of
from ..fleet.budget import even_chunks
from ..fleet.tasks import Task, blaming, check_finite, check_samples, group_by
from .likelihoods import Likelihood
from .subspace_model import SubspaceModel

Weights = Sequence[Tensor] | None


@dataclass(frozen=True)
class Observations:
    """Of B tasks, with m observed outputs each. Those with fewer are filled up at weight 0."""

    tasks: Tensor  # [B]
    inputs: Tensor  # [B, samples, ...]
    picks: Tensor  # [B, m]: places among a task's flattened outputs
    targets: Tensor  # [B, m]
    weights: Tensor  # [B, m]
    at_base: Tensor  # [B, m]: the base model's outputs, and 0 at weight 0
    counts: Tensor  # [B]: how many outputs were observed
    has_gaps: bool  # whether any weight may be 0
    shape: torch.Size  # of a task's outputs
    precision: float  # the relative rounding error of the outputs

    @property
    def channels(self) -> int:
        """The length of the outputs' last axis, unless that is the axis of samples."""
        return self.shape[-1] if len(self.shape) > 1 else 1

    def __getitem__(self, rows: Tensor) -> "Observations":
        """By indices. A mask would be searched again for each field."""
        fields = vars(self).values()
        some: list[Any] = [x.index_select(0, rows) if isinstance(x, Tensor) else x for x in fields]
        return Observations(*some)

    def outputs_at(self, model: SubspaceModel, z: Tensor) -> Tensor:
        """[B, m], and 0 at weight 0."""
        f = model.trial_outputs(z, self.inputs, self.picks)
        return f.where(self.weights > 0, 0) if self.has_gaps else f


def check_weights(weights: Iterable[Tensor] | None, tasks: Sequence[Task]) -> list[Tensor] | None:
    """Returns them in the shapes of the targets."""
    if weights is None:
        return None
    given = list(weights) if isinstance(weights, Iterable) else []
    if len(given) != len(tasks):
        raise InputError(f"There are {len(tasks)} tasks and {len(given)} weights. Pass one each.")
    given = [check_samples(w, f"The weights of task {i}").double() for i, w in enumerate(given)]
    check_finite(given, "The weights of task {}".format)
    for index, (w, (_, y)) in enumerate(zip(given, tasks, strict=True)):
        if w.shape != y.shape[: w.ndim] or (w < 0).any():
            raise InputError(
                f"The weights of task {index} must be at least 0, with the shape {list(y.shape)} "
                f"of its targets or its first axes. They are {list(w.shape)}."
            )
        given[index] = w[(..., *[None] * (y.ndim - w.ndim))].expand_as(y)
    return given


def observe(
    model: SubspaceModel, likelihood: Likelihood, tasks: Sequence[Task], weights: Weights
) -> list[Observations]:
    lengths = [x.shape[0] for x, _ in tasks]

    def kind(task: int) -> Hashable:
        # Lengths within a factor of two are padded to a common one, where that changes nothing.
        band = (lengths[task] - 1).bit_length() if model.separable else lengths[task]
        x, y = tasks[task]
        return band, x.shape[1:], x.dtype, x.device, y.shape[1:], y.dtype, y.device

    batches = []
    for alike in group_by(kind, range(len(tasks))):
        most = model.budget.tasks_in_prediction([tasks[max(alike, key=lengths.__getitem__)][0]])
        for chunk in even_chunks(len(alike), most):
            some = alike[chunk.start : chunk.stop]
            batches.append(_stacked(model, likelihood, tasks, weights, some))
    return batches


def _stacked(
    model: SubspaceModel,
    likelihood: Likelihood,
    tasks: Sequence[Task],
    weights: Weights,
    ids: list[int],
) -> Observations:
    device = model.directions.device
    lengths = torch.tensor([tasks[i][0].shape[0] for i in ids])[:, None]
    places = torch.arange(int(lengths.max()))
    samples = lengths.cumsum(0) - lengths + places.minimum(lengths - 1)  # the last one repeats
    inputs, targets = (torch.cat([tasks[i][k] for i in ids])[samples].to(device) for k in (0, 1))
    with blaming(*ids):
        outputs = model.outputs(model.directions.new_zeros((len(ids), model.rank)), inputs)
    try:
        y, present = likelihood.encode(targets, outputs.shape)
    except ValueError as error:
        if len(ids) > 1:  # to name the task at fault
            for task in ids:
                _stacked(model, likelihood, tasks, weights, [task])
        raise InputError(
            f"The targets of task {some_of(ids)} do not fit the model's outputs: {error}."
        ) from error

    w = (places < lengths).to(y).view(*samples.shape, *[1] * (targets.ndim - 2)).expand_as(targets)
    if weights is not None:
        w = w * torch.cat([weights[i].to(device) for i in ids])[samples]
    w = w.reshape(*y.shape[:-1], -1).expand_as(y) * (1 if present is None else present)
    if likelihood.name == "cross_entropy" and (w != w[..., :1]).any():
        raise InputError("The classes of one sample must have one weight. Leave out that axis.")

    w, y, channels = w.flatten(1), y.flatten(1), y.shape[-1] if y.ndim > 2 else 1
    counts = (w > 0).sum(dim=1)
    count = max(int(counts.max()), channels)
    picks = (w == 0).to(torch.uint8).argsort(dim=1, stable=True)[:, :count].contiguous()
    w, y, f = (part.gather(1, picks) for part in (w, y, outputs.flatten(1).double()))
    return Observations(
        *(torch.tensor(ids, device=device), inputs, picks, y, w, f.where(w > 0, 0), counts),
        has_gaps=bool(counts.min() < count),
        shape=outputs.shape[1:],
        precision=torch.finfo(outputs.dtype).eps,
    )
