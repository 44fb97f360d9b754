"""Jacobian feature regression (Forgione, Muni, Piga and Gallieri, 2022)."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..engines.admission import admitted, evaluable
from ..engines.autograd_jacobians import AutogradJacobians, value_and_change
from ..engines.blame import checked_outputs
from ..engines.budget import Budget
from ..engines.calling import prediction_of
from ..engines.choice import Work, choose_engine
from ..engines.flat_model import FlatModel, WorkingCopy
from ..engines.losses import size_of_outputs
from ..engines.process_state import quiet_vmap
from ..errors import MODEL_ERRORS, InputError, check_number
from ..fleet.fleet import Contents, Fleet, Parts
from ..fleet.predictor import Predictor
from ..fleet.table import Columns, TaskTable
from ..storage.container import StoredFile
from ..subspace.bases import Basis, Coordinates
from ..tasks.batch import Batch
from ..tasks.form import Tasks
from ..tasks.names import Name
from ..tasks.reading import dtype_for, read_tasks
from ..tasks.task_set import TaskSet


class LinearizedModels(Fleet):
    """Task t's model is f(x; θ₀) + J(x) · deltas[t], with J the Jacobian at θ₀."""

    def __init__(
        self, predictor: Predictor, basis: Basis, table: TaskTable, key: str | None
    ) -> None:
        super().__init__(predictor, basis, table)
        self._key = key  # as in `prediction_of`

    def _stored(self, names: list[Name], columns: Columns) -> Contents:
        return {"linearized": True, "output": self._key}, columns

    @classmethod
    def _restored(cls, file: StoredFile, parts: Parts) -> "LinearizedModels":
        predictor, basis, names, columns = parts
        if not file.fields.get("linearized"):
            raise InputError(f"{file.path} holds no linearized models. Use TaskModels.load.")
        return cls(predictor, basis, TaskTable(names, columns), file.fields.get("output"))

    def _outputs(self, inputs: TaskSet, columns: Columns) -> Mapping[int, Any]:
        outputs: dict[int, Tensor] = {}
        for some, batch in self._predictor.batches(inputs):
            with inputs.blaming(*some), self._predictor.model.working_copy() as working:
                found = self._along(working, columns["coefficients"][some], batch)
            outputs.update(zip(some, found, strict=True))
        return outputs

    def _along(self, working: WorkingCopy, deltas: Tensor, batch: Batch) -> Tensor:
        def linearized(product: Any, delta: Tensor, *fields: Tensor) -> Tensor:
            def f(theta: Tensor) -> Tensor:
                inputs = Batch(batch.form, fields).copied_inputs()
                return prediction_of(working.call(inputs, theta), self._key)

            value, change = product(f, model.base, delta)
            return value + change

        def one_by_one() -> Tensor:
            tasks = zip(deltas, *batch.fields, strict=True)
            return torch.stack([linearized(torch.autograd.functional.jvp, *t) for t in tasks])

        model, all_at_once = self._predictor.model, vmap(partial(linearized, value_and_change))
        with suppress(*MODEL_ERRORS), torch.no_grad(), quiet_vmap():
            return model.differentiating_twice(partial(all_at_once, deltas, *batch.fields))
        return model.differentiating_twice(one_by_one)


@torch.inference_mode(False)
def jacobian_regression(
    model: nn.Module,
    supports: Tasks,
    ridge: float = 1e-2,
    *,
    memory: str | int | None = None,
    engine: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
) -> LinearizedModels:
    """Ridge regression on the model's Jacobian: δ minimizes ‖y − f − J δ‖² + ridge · ‖δ‖².

    The model runs in eval mode. One task, and its J of outputs × n, come on top of `memory`.
    """
    check_number("ridge", ridge)
    if not ridge:
        raise InputError("ridge must be above 0. The variance of the noise is a good first try.")
    flat, tasks = FlatModel(model, device, evaluating=True), read_tasks(supports, dtype_for(model))
    tasks, key = admitted(tasks, evaluable(flat, tasks), None), tasks.form.output_key
    if not all(fields[-1].is_floating_point() for fields in tasks.tasks):
        raise InputError("Regression needs floating-point targets. For classes, pass one-hot rows.")
    kernels = select(backend, flat.device, flat.dtype, FleetSteps())
    work = Work(size_of_outputs, tasks, max(fields[-1].numel() for fields in tasks.tasks))
    chosen, basis = choose_engine(engine, model, flat, kernels, work), Coordinates.of(flat.layout)
    budget, deltas, theta = Budget(chosen, memory), [], flat.base[None]
    budget.tasks_in_training(work)  # which refuses too little memory
    jacobians = AutogradJacobians(budget, basis, key)
    for task in range(len(tasks)):
        batch = tasks.piece(task, slice(None), flat.device)
        inputs, y = batch.only_inputs(), batch.fields[-1][0]
        f = prediction_of(checked_outputs(chosen, theta, inputs, tasks, [task])[0], key)
        with tasks.blaming(task):
            if f.shape != y.shape:
                raise ValueError(
                    f"the outputs are {list(f.shape)}, and the targets {list(y.shape)}"
                )
            every = torch.arange(y.numel(), device=flat.device)[None]
            J = jacobians(theta, inputs, every, y.numel())[0].double()
        if not J.isfinite().all():
            raise InputError(f"The Jacobian on {tasks.label(task)} is not finite. Check its data.")
        U, S, Vh = torch.linalg.svd(J, full_matrices=False)
        deltas.append(((y - f.double()).flatten() @ U * S / (S**2 + ridge)) @ Vh)
    table = TaskTable.untrained(tasks.names, {"coefficients": torch.stack(deltas).to(flat.base)})
    return LinearizedModels(Predictor.of(chosen, memory, kernels), basis, table, key)
