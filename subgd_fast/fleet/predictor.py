"""The base model of a result, and the engine that runs it."""

from collections.abc import Hashable, Iterator

import torch

from ..backends.interface import Backend
from ..engines.budget import Budget
from ..engines.choice import Work, evaluation_engine
from ..engines.engine import Engine, bytes_in
from ..engines.flat_model import FlatModel
from ..engines.losses import size_of_outputs
from ..engines.process_state import PROCESS_STATE
from ..engines.shared.choice import choose_for_coefficients
from ..subspace.bases import Basis
from ..tasks.batch import Batch
from ..tasks.buckets import even_chunks
from ..tasks.reading import dtype_for
from ..tasks.task_set import TaskSet


class Predictor:
    """That of a loaded fleet chooses its engine at the first inputs. Until then, `name` is the
    engine to expect."""

    def __init__(
        self,
        model: FlatModel,
        memory: str | int | None,
        backend: Backend,
        name: str,
        reason: str,
        basis: Basis | None = None,
    ) -> None:
        """`basis` is the result's. Only with it can a loaded fleet's tasks share the base."""
        bytes_in(memory)  # a mistake in it shows now
        self.model, self.memory, self.dtype = model, memory, dtype_for(model.module)
        self.name, self.reason = name, reason
        self.backend, self._basis = backend, basis
        self._budget: Budget | None = None
        self._for_odd_inputs: dict[Hashable, Budget] = {}

    @classmethod
    def of(cls, engine: Engine, memory: str | int | None, backend: Backend) -> "Predictor":
        predictor = cls(engine.model, memory, backend, engine.name, engine.reason)
        predictor._budget = Budget(engine.with_loss(size_of_outputs), memory)
        return predictor

    def budget(self, inputs: TaskSet) -> Budget:
        if self._budget is not None:
            return self._budget
        kind = inputs.sample_kind(0), (empty := not min(inputs.lengths))
        with PROCESS_STATE:
            if self._budget is None and kind not in self._for_odd_inputs:
                budget = self._for_odd_inputs[kind] = Budget(self._choose(inputs), self.memory)
                # One odd request must not cost all later ones their engine.
                if not empty and (self.name != "native" or budget.engine.name == "native"):
                    self.name, self.reason = budget.engine.name, budget.engine.reason
                    self._budget = budget
            return self._budget or self._for_odd_inputs[kind]

    def batches(self, inputs: TaskSet) -> Iterator[tuple[list[int], Batch]]:
        """Tasks whose inputs are alike, as many as fit in memory, and those inputs stacked."""
        budget = self.budget(inputs)
        for alike in inputs.buckets():
            most = budget.tasks_in_prediction(Batch(inputs.form, inputs.tasks[alike[0]])[None])
            for some in even_chunks(alike, most):
                yield some, inputs.batch(some, self.model.device)[0]

    def _choose(self, inputs: TaskSet) -> Engine:
        name, model = "loop" if self.name == "loop" else "auto", self.model

        def other(name: str) -> Engine:
            return evaluation_engine(name, model.module, model, self.backend, inputs, runs=2)

        with torch.inference_mode(False), torch.autocast(model.device.type, enabled=False):
            if self.name != "shared" or self._basis is None:
                return other(name)
            parts = self._basis, slice(None), Work(size_of_outputs, inputs, runs=2), self.memory
            return choose_for_coefficients(name, model.module, model, *parts, other)
