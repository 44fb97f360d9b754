"""Noticing targets in very different units, of which a plain loss sees only the largest."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import warn
from ..tasks.task_set import TaskSet

_FUNCTIONS = (
    functional.mse_loss,
    functional.l1_loss,
    functional.huber_loss,
    functional.smooth_l1_loss,
)
_MODULES = nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss
_MOST_RATIO = 100
_MOST_OUTPUTS = 32  # more are usually pixels or steps, which share a unit
_TASKS, _ROWS, _LEAST_VALUES = 16, 64, 16  # that are looked at


def warn_of_units(loss_fn: object, tasks: TaskSet) -> None:
    """Any other loss may weigh the outputs itself, and so may weights."""
    plain = loss_fn in _FUNCTIONS or type(loss_fn) in _MODULES
    if not plain or tasks.weighted or not isinstance(tasks.form.targets, int):
        return
    first = tasks.tasks[0][tasks.form.targets]
    if (
        first.ndim not in (2, 3)
        or not 2 <= first.shape[-1] <= _MOST_OUTPUTS
        or not first.is_floating_point()
    ):
        return
    some = range(0, len(tasks), -(-len(tasks) // _TASKS))
    in_memory = (tasks.tasks[t][tasks.form.targets] for t in some if t not in tasks.datasets)
    rows: list[Tensor] = [
        y[:_ROWS].flatten(0, -2).cpu() for y in in_memory if y.shape[1:] == first.shape[1:]
    ]
    if sum(map(len, rows)) < _LEAST_VALUES:
        return
    scales = torch.cat(rows).double().std(dim=0)
    smallest, largest = int(scales.where(scales > 0, torch.inf).argmin()), int(scales.argmax())
    if scales[largest] > _MOST_RATIO * scales[smallest] > 0:
        warn(
            f"The targets have very different scales: output {smallest} varies by "
            f"{scales[smallest]:.2g} and output {largest} by {scales[largest]:.2g}. The loss "
            "hardly sees the small one, and nor will a subspace. Standardize the targets, or weigh "
            "them in a loss_fn of your own."
        )
