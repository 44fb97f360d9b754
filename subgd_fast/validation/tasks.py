"""What every family of tasks is made of."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

import subgd_fast as sg

Task = tuple[Tensor, Tensor]  # inputs and targets
Episode = tuple[Task, Task]  # a support and a query


def pooled(tasks: Sequence[Task]) -> Task:
    inputs, targets = zip(*tasks, strict=True)
    return torch.cat(inputs), torch.cat(targets)


def squared_errors(fleet: sg.TaskModels, queries: Sequence[Task]) -> Tensor:
    """Returns each task's mean squared error on its query."""
    outputs = fleet.predict(x for x, _ in queries)
    return torch.stack([mse_loss(out, y) for out, (_, y) in zip(outputs, queries, strict=True)])
