"""The result of `finetune` and `adapt`: one model per task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..backends.basis import Basis
from ..backends.cpu import CpuBackend
from ..backends.interface import Slot
from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..errors import InputError
from ..files import PathLike
from ..sizes import parse_size
from ..subspace.subspace import Subspace, check_subspace
from . import fleet_file
from .budget import DEFAULT_MEMORY, Budget, even_chunks
from .engines import Engine, LoopEngine
from .evaluation import evaluation_engine
from .flat_model import FlatModel
from .live_model import LiveModel
from .tasks import blaming, check_finite, check_samples, group_by
from .training import Training

_Fleet = TypeVar("_Fleet", bound="TaskModels")


class TaskModels:
    """T models that share a base.

    Attributes:
        coefficients: [T, r] with deltas = coefficients @ V.T, or None without a subspace.
        increments: [T, K, n], the differences over each `record_every` steps, or None. Along K
            they add up to `deltas`.
        steps: [T], how many steps each task's weights have had.
        diverged: the indices of the tasks that diverged.
        engine, engine_reason: "native", "vmap", "loop" or "compile", and why.
    """

    # A loaded fleet has met no inputs yet, and chooses its engine by the first.
    _choose_engine: Callable[[Sequence[Tensor]], Engine] | None = None

    def __init__(
        self, training: Training, basis: Basis | None, description: str, progress: bool | None
    ) -> None:
        self._run_on(training.budget)
        self._basis = basis
        base, count = training.engine.model.base, training.count
        recorded = len(training.schedule.recorded_steps)

        # With a subspace a task is r numbers, and its difference is worked out when it is needed.
        self._rows = base.new_empty((count, len(base) if basis is None else basis.rank))
        increments = base.new_empty((count, recorded, len(base)))
        self.steps = torch.empty(count, dtype=torch.int64)
        diverged = torch.empty(count, dtype=torch.bool)
        for rows, outcome in training.run(description, progress):
            self._rows[rows] = outcome.deltas if basis is None else outcome.coefficients
            increments[rows] = outcome.increments
            self.steps[rows], diverged[rows] = outcome.steps, outcome.diverged
        self.coefficients = None if basis is None else self._rows
        self.increments = None if training.schedule.record_every is None else increments
        self.diverged: list[int] = diverged.nonzero().flatten().tolist()

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def deltas(self) -> Tensor:
        """[T, n]: θₜ − θ₀, in the order of the trainable `model.named_parameters()`."""
        return self._deltas_of(self._rows)

    def predict(self, inputs: Iterable[Tensor]) -> list[Any]:
        """Each task's model, in eval mode, on that task's tensor of inputs."""
        xs = self._checked(inputs)
        outputs: dict[int, Any] = {}
        for rows, stacked in self._batches(xs, self._budget.tasks_in_prediction(xs)):
            theta = self._engine.model.base + self._deltas_of(self._rows[rows])
            with blaming(*rows):
                outputs.update(zip(rows, self._engine.outputs(theta, stacked), strict=True))
        return [outputs[row] for row in range(len(self))]

    def model(self, index: int) -> nn.Module:
        """Task `index` as an ordinary module of its own, in eval mode."""
        model = self._engine.model
        return model.with_weights(model.base + self._deltas_of(self._row(index)[None])[0])

    def state_dict(self, index: int) -> dict[str, Any]:
        """Task `index` for the model's `load_state_dict`, with buffers and frozen weights."""
        return self.model(index).state_dict()

    @torch.inference_mode(False)
    def attach(self, model: nn.Module, *, backend: str = "auto") -> LiveModel:
        """For switching `model` between these tasks, in place.

        The result's `put(index)` adds a task in one fused call, and its `remove()` restores the
        weights bit for bit, as does the end of a `with` block. `model` may be the base on another
        device or in another dtype.
        """
        return LiveModel(model, self._engine.model, self._basis, self._row, backend)

    def save(self, path: PathLike) -> None:
        """Writes the coefficients to one small file, atomically. It opens only with this basis."""
        self._save(path, {})

    @classmethod
    def load(
        cls: type[_Fleet],
        path: PathLike,
        model: nn.Module,
        space: Subspace,
        *,
        memory: str | int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
    ) -> _Fleet:
        """`model` and `space` are those that the fleet was made with."""
        check_subspace(space)
        parse_size(DEFAULT_MEMORY if memory is None else memory)
        with torch.inference_mode(False):
            file, flat = fleet_file.FleetFile.read(path), FlatModel(model, device)
            chosen = select(backend, flat.device, flat.dtype, FleetSteps(space.dtype))
            fleet = cls.__new__(cls)
            fleet._basis = space.for_model(model).storage.to(flat.device)
            file.check_made_with(flat, fleet._basis)
            fleet._run_on(Budget(LoopEngine(flat), memory))
            fleet._restore(file)
        saved = file.fields.get("engine")
        name = "loop" if saved == "loop" else "auto"
        fleet._choose_engine = partial(evaluation_engine, name, flat.module, flat, chosen)
        fleet.engine = "native" if saved == "native" and chosen.name == "cpu" else "loop"
        fleet.engine_reason = "the fleet was loaded, and the first prediction will choose"
        return fleet

    def _save(self, path: PathLike, more: dict[str, Tensor]) -> None:
        if self._basis is None:
            raise InputError(
                "These tasks lie in no subspace, so each is a whole model. Save state_dict(i) of "
                "each, or adapt with a Subspace."
            )
        diverged = torch.zeros(len(self), dtype=torch.bool, device="cpu")
        diverged[self.diverged] = True
        tensors = {"coefficients": self._rows, "steps": self.steps, "diverged": diverged, **more}
        fleet_file.write(path, self._engine.model, self._basis, self.engine, tensors)

    def _restore(self, file: fleet_file.FleetFile) -> None:
        assert self._basis is not None
        rows = file.tensor("coefficients", None, self._basis.rank).to(self._engine.model.base)
        self.coefficients, self._rows, self.increments = rows, rows, None
        self.steps = file.tensor("steps", len(rows), dtype=torch.int64)
        diverged = file.tensor("diverged", len(rows), dtype=torch.bool)
        self.diverged = diverged.nonzero().flatten().tolist()

    def _run_on(self, budget: Budget) -> None:
        self._engine, self._budget = budget.engine, budget
        self.engine, self.engine_reason = budget.engine.name, budget.engine.reason

    def _row(self, index: int) -> Tensor:
        self._check_index(index)
        return self._rows[index]

    def _check_index(self, index: int) -> None:
        if isinstance(index, bool) or not hasattr(index, "__index__"):
            raise IndexError(f"A task goes by its place in the order given, not by {index!r}.")
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no task {index} among {len(self)}.")

    def _checked(self, inputs: Iterable[Tensor]) -> list[Tensor]:
        xs = [check_samples(x, f"The inputs of task {i}") for i, x in enumerate(inputs)]
        check_finite(xs, "The inputs of task {}".format)
        if len(xs) != len(self):
            raise InputError(
                f"There are {len(self)} tasks and {len(xs)} inputs. Pass one tensor per task; for "
                "the same inputs everywhere, [inputs] * len(models)."
            )
        if self._choose_engine is not None:
            with torch.inference_mode(False):
                self._run_on(Budget(self._choose_engine(xs), self._budget.memory))
            self._choose_engine = None
        return xs

    def _batches(self, xs: Sequence[Tensor], most: int) -> Iterator[tuple[list[int], Tensor]]:
        """Tasks whose inputs are alike, and those inputs stacked."""
        for alike in group_by(lambda i: (xs[i].shape, xs[i].dtype), range(len(xs))):
            for chunk in even_chunks(len(alike), most):
                rows = alike[chunk.start : chunk.stop]
                yield rows, torch.stack([xs[row].to(self._engine.model.device) for row in rows])

    def _deltas_of(self, rows: Tensor) -> Tensor:
        if self._basis is None:
            return rows
        deltas = rows.new_empty((len(rows), self._basis.size))
        if self.engine == "native" and rows.is_cpu:  # BLAS would round by the number of tasks
            slots = [Slot("theta", (self._basis.size,))]
            plan = CpuBackend().plan(self._basis, torch.ones(self._basis.rank), slots)
            for coefficients, delta in zip(rows[:, None], deltas.zero_(), strict=True):
                plan.back_project(coefficients, [delta], [None])
            return deltas
        for start, stop in self._basis.blocks():
            torch.mm(rows, self._basis.rows(start, stop).T.to(rows), out=deltas[:, start:stop])
        return deltas

    def __repr__(self) -> str:
        return (
            f"TaskModels(tasks={len(self)}, engine={self.engine!r}, diverged={len(self.diverged)})"
        )
