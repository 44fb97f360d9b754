"""Finding the task and the row on which the caller's model or loss fails."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..errors import MODEL_ERRORS, SubGDError
from ..tasks.batch import Batch
from ..tasks.task_set import DATASET_ROWS, TaskSet
from .engine import Engine
from .loop import LoopEngine

_TRIAL_SAMPLES = 8


@contextmanager
def blaming_a_row(
    engine: Engine, tasks: TaskSet, task: int | None, batch_size: int | None
) -> Iterator[None]:
    """As `tasks.blaming`, and names the row if the model or the loss fails on only some.

    With `task=None` it looks through all tasks.
    """
    suspects = range(len(tasks)) if task is None else [task]
    with tasks.blaming(*suspects):
        try:
            yield
        except (SubGDError, torch.OutOfMemoryError):
            raise
        except MODEL_ERRORS:
            for suspect in suspects:
                _raise_for_a_row(engine, tasks, suspect, batch_size)
            raise


def checked_outputs(
    engine: Engine, theta: Tensor, batch: Batch, tasks: TaskSet, members: Sequence[int]
) -> list[Any]:
    """The outputs of a batch of these tasks. If the model fails, the error says on which."""
    with tasks.blaming(*members):
        try:
            return engine.outputs(theta, batch)
        except MODEL_ERRORS:
            for place, task in enumerate(members):
                with blaming_a_row(engine, tasks, task, None):
                    engine.outputs(theta[place : place + 1], batch[place : place + 1])
            raise


def _raise_for_a_row(engine: Engine, tasks: TaskSet, task: int, batch_size: int | None) -> None:
    def run(rows: range) -> None:
        batch = tasks.piece(task, slice(rows.start, rows.stop), engine.model.device)
        LoopEngine(engine.model, engine.loss_fn).losses(engine.model.base[None], batch)

    def fails(rows: range) -> bool:
        try:
            run(rows)
        except MODEL_ERRORS:
            return True
        return False

    length = tasks.lengths[task]
    most = batch_size or min(length, DATASET_ROWS) or 1
    parts = (range(start, min(start + most, length)) for start in range(0, length, most))
    rows = next(filter(fails, parts), range(0))
    while len(rows) > 1:
        rows = next(filter(fails, (rows[: len(rows) // 2], rows[len(rows) // 2 :])), range(0))
    others = (range(row, row + 1) for row in range(min(length, _TRIAL_SAMPLES)))
    if rows and not all(map(fails, others)):
        with tasks.blaming(task, row=rows[0]):
            run(rows)
