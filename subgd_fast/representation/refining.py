"""Going on from fitted heads to move the body too.

`adapt` and `tune` start every task from one model. So the tasks run from the heads' base model,
and the loss adds what each task's fitted head differs by, which gives the same gradients.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.selection import checked_device
from ..errors import BackendError, InputError
from ..fleet.adaptation import adapt
from ..fleet.task_models import TaskModels
from ..fleet.tasks import Episode, LossFn, Task, check_episodes, check_tasks
from ..fleet.tuning import Tuning, tune
from ..preconditioners.base import Preconditioner
from ..subspace.subspace import Subspace
from .bodies import split, wide
from .head_models import HeadModels, ModelsWithHeads

_NOT_NATIVE = "its kernels start all tasks from the same weights"


@torch.inference_mode(False)
def refine(
    heads: HeadModels,
    space: Subspace | Preconditioner | None,
    supports: Iterable[Task],
    loss_fn: LossFn,
    lr: float,
    steps: int,
    *,
    validation: Iterable[Task] | None = None,
    **options: Any,
) -> "RefinedModels":
    """`adapt`, with each task starting from its own fitted head. Body and head both move.

    Args:
        heads: from `fit_heads`, with one head for each support set.
        space: None for plain fine-tuning, or a subspace of `heads.base` for SubGD.
        options: those of `adapt`. A task that diverges keeps its fitted head.
    """
    start = _Start(heads, loss_fn, options)
    tasks = start.numbered(check_tasks(supports), "support sets")
    if validation is not None:
        validation = start.numbered(check_tasks(validation, "validation set"), "validation sets")
    moved = adapt(
        start.model, space, tasks, start.loss, lr, steps, validation=validation, **options
    )
    return RefinedModels(heads, start, moved)


@torch.inference_mode(False)
def tune_refinement(
    heads: HeadModels,
    space: Subspace | Preconditioner | None,
    episodes: Iterable[Episode],
    loss_fn: LossFn,
    **options: Any,
) -> Tuning:
    """`tune` for `refine`. `heads` were fitted to the supports of the episodes."""
    start = _Start(heads, loss_fn, options)
    supports, queries = (start.numbered(part, "episodes") for part in check_episodes(episodes))
    return tune(start.model, space, zip(supports, queries, strict=True), start.loss, **options)


class _AlsoFeatures(nn.Sequential):
    """The same layers under the same names, so that the same subspaces fit."""

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        values, last = [inputs], len(self) - 1 - isinstance(self[-1], nn.Flatten)
        for layer in self:
            values.append(layer(values[-1]))
        return values[-1], values[last]


def _rebuilt(kind: type[nn.Sequential], network: nn.Module) -> nn.Sequential:
    layers = OrderedDict((n, m) for n, m in network._modules.items() if m is not None)
    return kind(layers).eval()


class _Start:
    def __init__(self, heads: HeadModels, loss_fn: LossFn, options: dict[str, Any]) -> None:
        if options.get("engine") == "native":
            raise BackendError(f"engine='native' cannot run: {_NOT_NATIVE}. Use engine='auto'.")
        if not isinstance(heads, HeadModels):
            raise InputError(
                f"Refining starts from the result of fit_heads, not from a {type(heads).__name__}. "
                "From one model, use adapt."
            )
        self.model, self._loss_fn = _rebuilt(_AlsoFeatures, heads.base), loss_fn
        device = options.get("device")
        where = heads.heads.device if device is None else checked_device(device)
        weights, biases = heads.head_changes()
        self.weights = weights.to(where)
        self.biases = torch.zeros_like(weights[..., 0]) if biases is None else biases
        self.biases = self.biases.to(where)
        self._target_dtype: torch.dtype | None = None

    def numbered(self, tasks: Sequence[Task], what: str) -> list[Task]:
        """Each target carries the number of its task, on a new last axis."""
        if len(tasks) != len(self.weights):
            raise InputError(
                f"There are {len(self.weights)} heads and {len(tasks)} {what}. Pass one for each "
                "head, in the same order."
            )
        dtype = self._target_dtype = self._target_dtype or tasks[0][1].dtype
        if odd := [t for t, (_, y) in enumerate(tasks) if not torch.can_cast(y.dtype, dtype)]:
            raise InputError(
                f"The targets of task {odd[0]} are {tasks[odd[0]][1].dtype}, and those of task 0 "
                f"{dtype}. Give all {what} one dtype."
            )
        targets = [y.to(wide(dtype)) for _, y in tasks]
        return [
            (x, torch.stack([y, torch.full_like(y, number)], dim=-1))
            for number, ((x, _), y) in enumerate(zip(tasks, targets, strict=True))
        ]

    def loss(self, results: tuple[Tensor, Tensor], numbered: Tensor) -> Tensor:
        task = numbered[..., 1].flatten()[:1].long()
        weight, bias = (part.index_select(0, task)[0] for part in (self.weights, self.biases))
        return self._loss_fn(
            _outputs(*results, weight, bias), numbered[..., 0].to(self._target_dtype)
        )


def _outputs(base_outputs: Tensor, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    change = features.to(weight.dtype) @ weight.T + bias
    return (base_outputs + change.reshape(base_outputs.shape)).to(base_outputs.dtype)


class RefinedModels(ModelsWithHeads):
    """`deltas` are measured from `base`, so they hold the fitted head and the refinement.
    `coefficients` and `steps` describe the refinement alone."""

    def __init__(self, heads: HeadModels, start: _Start, moved: TaskModels) -> None:
        self.base, self._heads, self._start, self._moved = heads.base, heads, start, moved
        self.engine, why = moved.engine, moved.engine_reason.partition("; not native")[0]
        self.engine_reason = f"{why}; not native, because {_NOT_NATIVE}"
        self.coefficients, self.increments = moved.coefficients, None
        self.steps, self.diverged = moved.steps, moved.diverged

    def __len__(self) -> int:
        return len(self._moved)

    @cached_property
    def deltas(self) -> Tensor:
        return self._moved.deltas + self._heads.deltas.to(self._moved.deltas)

    def predict(self, inputs: Iterable[Tensor]) -> list[Any]:
        parts = zip(
            self._moved.predict(inputs), self._start.weights, self._start.biases, strict=True
        )
        return [_outputs(outputs, features, w, b) for (outputs, features), w, b in parts]

    @torch.inference_mode(False)
    @torch.no_grad()
    def model(self, index: int) -> nn.Module:
        network = _rebuilt(nn.Sequential, self._moved.model(index))
        head = split(network)[1]
        head.weight.add_(self._start.weights[index])
        if head.bias is not None:
            head.bias.add_(self._start.biases[index])
        return network
