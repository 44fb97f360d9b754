"""What torch would raise on, and the kernels would only answer with NaN."""

import torch
from torch import Tensor

from ..backends.networks import Unsupported
from ..errors import InputError
from ..reference.losses import Loss
from ..tasks.batch import Batch
from ..tasks.stacks import copied_together
from ..tasks.task_set import TaskSet
from ..tasks.weights import along
from .native import NativeEngine


def check_lookups(engine: NativeEngine, tasks: TaskSet, example: Batch) -> None:
    """Refuses an index that an embedding lacks. Those of a Dataset are checked as it is read."""
    if not engine.recognized.trace(example.input_fields).lookups:
        return
    held = tasks.subset([task for task in range(len(tasks)) if task not in tasks.datasets])
    if all(engine.sequences(Batch(held.form, fields)) is not None for fields in held.blocks()):
        return
    for task in range(len(held)):
        batch = held.piece(task, slice(None), engine.model.device)
        if engine.sequences(batch) is None:
            rows = range(held.lengths[task])
            row = next(i for i in rows if engine.sequences(batch.samples(slice(i, i + 1))) is None)
            with held.blaming(task, row=row):
                engine.recognized.sequences(batch.input_fields)


def check_targets(loss: Loss, classes: int, tasks: TaskSet) -> None:
    if loss.kind not in ("cross_entropy", "binary"):
        return

    def out_of_bounds(y: Tensor) -> Tensor:
        if loss.kind == "binary":
            return (y < 0) | (y > 1)
        return ((y < 0) | (y >= classes)) & (y != loss.ignored)

    batches, first = [Batch(tasks.form, fields) for fields in tasks.blocks()], 0
    if loss.weighted and loss.kind == "cross_entropy":
        for batch in batches:
            counts = True if batch.weights is None else along(batch.weights > 0, batch.targets)
            if ((batch.targets == loss.ignored) & counts).any():
                raise Unsupported("ignored labels stand beside weights")
    flags = [(out_of_bounds(batch.targets).any(),) for batch in batches]
    if not any(flag for (flag,) in copied_together(flags, torch.device("cpu"))):
        return
    for targets in (batch.targets for batch in batches):
        if (wrong := out_of_bounds(targets)).any():
            task, row, *_ = wrong.nonzero()[0].tolist()
            remedy = f"Number the classes from 0 to {classes - 1}"
            raise InputError(
                f"The model or loss_fn failed on the data of {tasks.label(first + task)}: the "
                f"label {targets[wrong][0].item()} is out of bounds, in row "
                f"{tasks.origin(first + task, row)} of the targets. "
                f"{'Give values from 0 to 1' if loss.kind == 'binary' else remedy}."
            )
        first += len(targets)


def check_outputs(engine: NativeEngine, example: Batch) -> None:
    """Torch says what is wrong with a logit in place of a probability, or a negative variance."""
    assert engine.loss is not None
    is_partial = engine.loss.kind in ("binary", "gaussian")
    theta = engine.origin[None]
    if is_partial and not engine.losses(theta, example.to(theta.device)).isfinite().all():
        raise Unsupported("the outputs lie outside what the loss takes")
