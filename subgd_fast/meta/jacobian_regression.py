"""Jacobian feature regression (Forgione, Muni, Piga and Gallieri, 2022)."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import jvp, vmap

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..errors import InputError, check_number
from ..fleet.batching import group_by
from ..fleet.budget import Budget, even_chunks
from ..fleet.engine_choice import Work, choose_engine
from ..fleet.engines import Batch, Engine, differentiable_twice, quiet_vmap
from ..fleet.flat_model import FlatModel, WorkingCopy
from ..fleet.tasks import MODEL_ERRORS, Task, blaming, check_finite, check_samples, check_tasks


class LinearizedModels:
    """Task t's model is f(x; θ₀) + J(x) · deltas[t], with J the Jacobian at θ₀."""

    def __init__(self, model: FlatModel, deltas: Tensor) -> None:
        self._model, self._working, self.deltas = model, WorkingCopy(model), deltas

    def __len__(self) -> int:
        return len(self.deltas)

    def predict(self, inputs: Iterable[Tensor]) -> list[Tensor]:
        """Each task's linearized model on that task's tensor of inputs."""
        xs = [check_samples(x, f"The inputs of task {i}") for i, x in enumerate(inputs)]
        check_finite(xs, "The inputs of task {}".format)
        if len(xs) != len(self):
            raise InputError(f"There are {len(self)} tasks and {len(xs)} inputs. Pass one each.")
        outputs: dict[int, Tensor] = {}
        for rows in group_by(lambda i: (xs[i].shape, xs[i].dtype), range(len(xs))):
            stacked = torch.stack([xs[row].to(self._model.device) for row in rows])
            with blaming(*rows):
                outputs.update(zip(rows, self._along(self.deltas[rows], stacked), strict=True))
        return [outputs[row] for row in range(len(self))]

    def _along(self, deltas: Tensor, inputs: Tensor) -> Tensor:
        def linearized(delta: Tensor, x: Tensor, product: Any = jvp) -> Tensor:
            def f(theta: Tensor) -> Tensor:
                return self._working.call_with(theta, x.clone())

            value, change = product(f, (self._model.base,), (delta,))
            return value + change

        with differentiable_twice():
            with suppress(*MODEL_ERRORS), torch.no_grad(), quiet_vmap():
                return vmap(linearized)(deltas, inputs)
            by_two_backward_passes = torch.autograd.functional.jvp
            return torch.stack(
                [
                    linearized(*task, by_two_backward_passes)
                    for task in zip(deltas, inputs, strict=True)
                ]
            )


def _picked(outputs: Tensor, selectors: Tensor) -> Tensor:
    return (outputs * selectors).sum()


def _jacobian(engine: Engine, x: Tensor, y: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """[outputs, n], and the outputs. Each is a task of its own, whose loss is that output."""
    base, rows = engine.model.base, []
    for chunk in even_chunks(y.numel(), most):
        count = len(chunk)
        selectors = (
            nn.functional.one_hot(torch.tensor(chunk), y.numel()).to(y).view(count, *y.shape)
        )
        batch = Batch(
            x.expand(count, *x.shape), selectors, base.new_zeros(count, dtype=torch.int64)
        )
        rows.append(engine.gradients(_picked, base.repeat(count, 1), batch, 0))
    return torch.cat([J for J, _ in rows]), torch.cat([outputs for _, outputs in rows])


@torch.inference_mode(False)
def jacobian_regression(
    model: nn.Module,
    supports: Iterable[Task],
    ridge: float = 1e-2,
    *,
    memory: str | int | None = None,
    engine: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
) -> LinearizedModels:
    """Ridge regression on the model's Jacobian: δ minimizes ‖y − f − J δ‖² + ridge · ‖δ‖².

    The model runs in eval mode. A task's J, of outputs × n, comes on top of `memory`.
    """
    check_number("ridge", ridge)
    if not ridge:
        raise InputError("ridge must be above 0. The variance of the noise is a good first try.")
    flat, tasks = FlatModel(model, device), check_tasks(supports)
    if not all(y.is_floating_point() for _, y in tasks):
        raise InputError("Regression needs floating-point targets. For classes, pass one-hot rows.")
    flat.module.eval()
    work = Work(_picked, tasks, None, [], max(y.numel() for _, y in tasks), stepwise=True)
    chosen = choose_engine(
        engine, model, flat, select(backend, flat.device, flat.dtype, FleetSteps()), work
    )
    most, deltas = Budget(chosen, memory).tasks_in_training(tasks, None, []), []
    for index, task in enumerate(tasks):
        x, y = (part.to(flat.device) for part in task)
        with blaming(index):
            if (shape := chosen.outputs(flat.base[None], x[None])[0].shape) != y.shape:
                raise ValueError(f"the outputs are {list(shape)}, and the targets {list(y.shape)}")
            J, outputs = (part.double() for part in _jacobian(chosen, x, y, most))
        if not J.isfinite().all():
            raise InputError(f"The model's Jacobian on task {index} is not finite. Check its data.")
        U, S, Vh = torch.linalg.svd(J, full_matrices=False)
        deltas.append(((y.flatten() - outputs) @ U * S / (S**2 + ridge)) @ Vh)
    return LinearizedModels(flat, torch.stack(deltas).to(flat.base))
