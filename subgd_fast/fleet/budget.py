"""How many tasks may run at once within a memory budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..errors import InputError
from ..sizes import format_size, parse_size
from .engines import Engine
from .stretches import one_of_each
from .tasks import Task, distinct_batches

DEFAULT_MEMORY = "1GB"

# Weights, Adam's two moments, the best weights so far, and a gradient in its stages.
_VECTORS_PER_TASK = 9
# A snapshot, a copy to run, and its gradients.
_MODEL_COPIES = 3


@dataclass(frozen=True)
class Budget:
    """An estimate of working memory. The caller's data and the results are not counted."""

    engine: Engine
    memory: str | int | None
    reserved_bytes: int = 0  # of `memory`, for the caller
    recorded_vectors: int = 0  # per task

    def tasks_in_prediction(self, inputs: Sequence[Tensor]) -> int:
        return self._fit(inputs, max(x.nbytes for x in inputs), strict=False)

    def tasks_in_training(
        self, tasks: Sequence[Task], batch_size: int | None, evaluated: Sequence[Task]
    ) -> int:
        inputs = [x for x, _ in distinct_batches(tasks, batch_size, evaluated)]
        return self._fit(
            inputs, _largest(tasks) + _largest(evaluated), strict=self.memory is not None
        )

    def _fit(self, inputs: Sequence[Tensor], data_bytes: int, strict: bool) -> int:
        model = self.engine.model
        by_shape = {x.shape: x for x in inputs}.values()
        working, at_a_time = max(map(self.engine.working_bytes, by_shape), key=lambda w: w[0])
        shared = (
            self.reserved_bytes
            + model.base.nbytes
            + _MODEL_COPIES * sum(p.nbytes for p in model.module.parameters())
        )
        each = (_VECTORS_PER_TASK + self.recorded_vectors) * model.base.nbytes + data_bytes
        left = parse_size(DEFAULT_MEMORY if self.memory is None else self.memory) - shared
        fitting = left // (each + working)
        if at_a_time is not None:
            fitting = max(fitting, (left - at_a_time * working) // each)
        if fitting < 1 and strict:
            raise InputError(
                f"memory={self.memory!r} is too small for one task. Allow at least "
                f"{format_size(shared + each + working)}, or use fewer samples at a time."
            )
        return max(fitting, 1)


def _largest(tasks: Sequence[Task]) -> int:
    """Bytes of one task's data: twice while it is stacked, and two indices per sample."""
    sizes = (2 * (x.nbytes + y.nbytes) + 16 * x.shape[0] for x, y in one_of_each(tasks))
    return max(sizes, default=0)


def even_chunks(count: int, most: int) -> list[range]:
    chunks = -(-count // most)
    return [range(count * i // chunks, count * (i + 1) // chunks) for i in range(chunks)]
