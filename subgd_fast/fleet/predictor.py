"""The base model of a result, and the engine that runs it."""

from collections.abc import Iterator

import torch

from ..backends.interface import Backend
from ..engines.budget import Budget, bytes_in
from ..engines.choice import evaluation_engine
from ..engines.engine import Engine
from ..engines.flat_model import FlatModel
from ..engines.losses import size_of_outputs
from ..engines.process_state import PROCESS_STATE
from ..tasks.batch import Batch
from ..tasks.buckets import even_chunks
from ..tasks.reading import dtype_for
from ..tasks.task_set import TaskSet


class Predictor:
    """One that has met no inputs yet, as after loading, chooses its engine by the first."""

    def __init__(
        self,
        model: FlatModel,
        memory: str | int | None,
        backend: Backend,
        name: str,
        reason: str,
    ) -> None:
        bytes_in(memory)  # a mistake in it shows now
        self.model, self.memory, self.dtype = model, memory, dtype_for(model.module)
        self.name, self.reason = name, reason
        self.backend = backend
        self._budget: Budget | None = None

    @classmethod
    def of(cls, engine: Engine, memory: str | int | None, backend: Backend) -> "Predictor":
        predictor = cls(engine.model, memory, backend, engine.name, engine.reason)
        predictor._budget = Budget(engine.with_loss(size_of_outputs), memory)
        return predictor

    def budget(self, inputs: TaskSet) -> Budget:
        if self._budget is None:
            with PROCESS_STATE, torch.inference_mode(False):
                self._budget = self._budget or self._choose(inputs)
        return self._budget

    def batches(self, inputs: TaskSet) -> Iterator[tuple[list[int], Batch]]:
        """Tasks whose inputs are alike, as many as fit in memory, and those inputs stacked."""
        budget = self.budget(inputs)
        for alike in inputs.buckets():
            most = budget.tasks_in_prediction(Batch(inputs.form, inputs.tasks[alike[0]])[None])
            for some in even_chunks(alike, most):
                yield some, inputs.batch(some, self.model.device)[0]

    def _choose(self, inputs: TaskSet) -> Budget:
        name, model = "loop" if self.name == "loop" else "auto", self.model
        engine = evaluation_engine(name, model.module, model, self.backend, inputs, runs=2)
        self.name, self.reason = engine.name, engine.reason
        return Budget(engine, self.memory)
