"""The result of `fit_heads`: one body, and a head for each task."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..files import PathLike
from ..fleet.task_models import TaskModels
from ..subspace.layout import Layout, trainable
from .bodies import copy_of, features_of, split


class ModelsWithHeads(TaskModels):
    """Each task has a head of its own, so it is more than a fleet's row of coefficients."""

    def save(self, path: PathLike) -> NoReturn:
        raise InputError("A fleet file cannot hold fitted heads. Save state_dict(i) of each task.")

    def attach(self, model: nn.Module, *, backend: str = "auto") -> NoReturn:
        raise InputError(
            "Tasks with fitted heads cannot be attached. Use model.load_state_dict(state_dict(i))."
        )


class HeadModels(ModelsWithHeads):
    """`TaskModels` that differ only in their last layer, and store no more than that.

    Attributes:
        heads: [T, outputs, features].
        biases: [T, outputs], or None.
        base: the body with the head from which `deltas` are measured. Do not change it.
    """

    def __init__(
        self, base: nn.Sequential, heads: Tensor, biases: Tensor | None, reason: str
    ) -> None:
        self.base, self.heads, self.biases = base, heads, biases
        self.engine, self.engine_reason = "heads", reason
        self.coefficients = self.increments = None
        self.steps = torch.zeros(len(heads), dtype=torch.int64, device="cpu")
        self.diverged = []

    def __len__(self) -> int:
        return len(self.heads)

    @cached_property
    def deltas(self) -> Tensor:
        """[T, n], in the order of the trainable `base.named_parameters()`: zero in the body."""
        params, head = trainable(self.base), split(self.base)[1]
        layout = Layout.of(params)
        deltas = self.heads.new_zeros((len(self), layout.size))
        pieces = dict(zip(params.values(), layout.unflatten(deltas).values(), strict=True))
        for param, change in zip((head.weight, head.bias), self.head_changes(), strict=True):
            if change is not None:
                pieces[param].copy_(change)
        return deltas

    @torch.no_grad()
    def head_changes(self) -> tuple[Tensor, Tensor | None]:
        """The heads and the biases, less the base's."""
        head = split(self.base)[1]
        return self.heads - head.weight, None if self.biases is None else self.biases - head.bias

    def predict(self, inputs: Iterable[Tensor]) -> list[Any]:
        """Each task's model, in eval mode, on that task's tensor of inputs."""
        xs = self._checked(inputs)
        body, head, scalar = split(self.base)
        outputs: dict[int, Tensor] = {}
        for features in features_of(body, xs, self.heads.device):
            tasks, values, ragged = features
            check_width(values, head.in_features, tasks[0])
            rows = ragged.times(features.rows.to(self.heads.dtype), self.heads[tasks])
            if self.biases is not None:
                rows = rows + ragged.spread(self.biases[tasks])
            shape = values.shape[:-1] if scalar else (*values.shape[:-1], head.out_features)
            pieces = rows.to(values.dtype).reshape(shape).split([xs[t].shape[0] for t in tasks])
            outputs.update(zip(tasks, pieces, strict=True))
        return [outputs[task] for task in range(len(self))]

    @torch.inference_mode(False)
    @torch.no_grad()
    def model(self, index: int) -> nn.Module:
        """Task `index` as an ordinary module of its own, in eval mode."""
        self._check_index(index)
        network = copy_of(self.base)
        head = split(network)[1]
        head.weight.copy_(self.heads[index])
        if self.biases is not None:
            head.bias.copy_(self.biases[index])
        return network

    def __repr__(self) -> str:
        tasks, outputs, features = self.heads.shape
        return f"HeadModels(tasks={tasks}, outputs={outputs}, features={features})"


def check_width(features: Tensor, expected: int, task: int) -> None:
    if features.shape[-1] != expected:
        raise InputError(
            f"The body gives {features.shape[-1]} features on task {task}, and the heads take "
            f"{expected}. Give all tasks inputs of one form."
        )
