"""How many tasks may run at once within a memory budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..errors import InputError
from ..sizes import format_size, parse_size
from ..tasks.batch import Batch
from ..tasks.task_set import TaskSet
from .choice import Work
from .engine import Engine

# Weights, Adam's two moments, the best weights so far, and a gradient in its stages.
_VECTORS_PER_TASK = 9


@dataclass(frozen=True)
class Budget:
    """An estimate of working memory. The caller's data and the results are not counted."""

    engine: Engine
    memory: str | int | None
    reserved_bytes: int = 0  # of `memory`, for the caller
    recorded_vectors: int = 0  # per task

    def tasks_in_prediction(self, batch: Batch) -> int:
        """How many tasks like the first of this batch can predict at once."""
        first = batch[:1]
        return self._fit([first], sum(x.nbytes for x in first.input_fields), strict=False)

    def tasks_in_training(self, work: Work) -> int:
        data_bytes = sum(_largest(tasks, work.batch_size) for tasks in work.sets)
        return self._fit(work.examples, data_bytes, strict=self.memory is not None)

    @cached_property
    def _shared_bytes(self) -> int:
        return self.reserved_bytes + self.engine.held_bytes

    def _fit(self, batches: Sequence[Batch], data_bytes: int, strict: bool) -> int:
        working, at_a_time = max(map(self.engine.working_bytes, batches), key=lambda w: w[0])
        vectors = _VECTORS_PER_TASK + self.recorded_vectors
        each = vectors * self.engine.origin.nbytes + data_bytes
        limit = self.engine.default_memory if self.memory is None else parse_size(self.memory)
        left = limit - self._shared_bytes
        fitting = left // (each + working)
        if at_a_time is not None:
            fitting = max(fitting, (left - at_a_time * working) // each)
        if fitting < 1 and strict:
            raise InputError(
                f"memory={self.memory!r} is too small for one task. Allow at least "
                f"{format_size(self._shared_bytes + each + working)}, or use fewer samples at a "
                "time."
            )
        return max(fitting, 1)


def _largest(tasks: TaskSet, batch_size: int | None) -> int:
    """Bytes of one task's data: twice while it is stacked, and two indices per sample."""

    def size(task: int) -> int:
        held = tasks.pieces(task, batch_size)[0]
        return 2 * sum(part[held].nbytes for part in tasks.tasks[task]) + 16 * tasks.lengths[task]

    return max(map(size, tasks.one_of_each))
