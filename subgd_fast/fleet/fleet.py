"""What every result of many tasks is: a base, a basis, and each task's name and coefficients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..engines.flat_model import FlatModel
from ..errors import InputError
from ..files import PathLike
from ..storage.container import StoredFile
from ..subspace.bases import Basis
from ..subspace.subspace import Subspace
from ..tasks.names import Name, listed, one_each
from ..tasks.reading import read_inputs
from ..tasks.task_set import TaskSet
from . import fleet_file
from .predictor import Predictor
from .table import Columns, TaskTable

Contents = tuple[dict[str, Any], dict[str, Tensor]]  # the fields and tensors of a file

Parts = tuple[Predictor, Basis, list[Name], Columns]  # what every file gives

_Fleet = TypeVar("_Fleet", bound="Fleet")


class Start(NamedTuple):
    """Some tasks of a result, for a later call to go on from."""

    model: FlatModel
    basis: Basis
    coefficients: Tensor


class Fleet:
    """Task t has the weights θ₀ + V · its coefficients. Any number of threads may predict."""

    def __init__(self, predictor: Predictor, basis: Basis, table: TaskTable) -> None:
        self._predictor, self._basis, self._table = predictor, basis, table

    def __len__(self) -> int:
        return len(self._table)

    @property
    def names(self) -> list[Name]:
        """Each task's name. One that was given none goes by its position."""
        return self._table.names

    @property
    def deltas(self) -> Tensor:
        """[T, n]: θₜ − θ₀, in the order of the adapted `model.named_parameters()`."""
        table = self._table
        return table.derived("deltas", lambda: self._basis.expand(table.column("coefficients")))

    def predict(self, inputs: Any) -> Any:
        """Each task's outputs on its own inputs, in eval mode.

        A mapping from some tasks' names or positions gives a dict with the same keys. A sequence
        with inputs for every task gives a list.
        """
        return self._answer(inputs, self._outputs, "coefficients")

    def remove(self: _Fleet, tasks: Name | Iterable[Name]) -> _Fleet:
        """Drops tasks, by name or position. Those behind them move up. Returns this fleet."""
        one = (
            isinstance(tasks, str)
            or not isinstance(tasks, Iterable)
            or not getattr(tasks, "ndim", 1)
        )
        self._table.remove([tasks] if one else list(tasks))  # type: ignore[arg-type, list-item]
        return self

    def save(self, path: PathLike) -> None:
        """Writes one file, atomically. In a subspace it holds r numbers for each task."""
        self._save(path, self._stored)

    @classmethod
    def load(
        cls: type[_Fleet],
        path: PathLike,
        model: nn.Module,
        space: Subspace | None = None,
        *,
        memory: str | int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
    ) -> _Fleet:
        """`model` is the fleet's base, and `space` its subspace if it was made in one."""
        with torch.inference_mode(False):
            file = StoredFile(path, fleet_file.FORMAT)
            model = cls._base_for(file, model)
            predictor, basis = fleet_file.read_base(file, model, space, memory, backend, device)
            names, columns = fleet_file.read_table(file, predictor.model, basis)
            return cls._restored(file, (predictor, basis, names, columns))

    @classmethod
    def _base_for(cls, file: StoredFile, model: nn.Module) -> nn.Module:
        """The base model, from what the caller has passed as `model`."""
        return model

    @classmethod
    def _restored(cls: type[_Fleet], file: StoredFile, parts: Parts) -> _Fleet:
        predictor, basis, names, columns = parts
        return cls(predictor, basis, TaskTable(names, columns))

    def _start(self, tasks: Sequence[Name] | None) -> Start:
        """These tasks as a later call's start. None is all of them."""
        rows = self._table.read(tasks, "coefficients")[1]["coefficients"]
        return Start(self._predictor.model, self._basis, rows)

    def _stored(self, names: list[Name], columns: Columns) -> Contents:
        return {}, columns

    def _save(self, path: PathLike, stored: Callable[[list[Name], Columns], Contents]) -> None:
        names, columns = self._table.read(None)
        fleet_file.write(path, self._predictor, self._basis, names, *stored(names, columns))

    def _outputs(self, inputs: TaskSet, columns: Columns) -> Mapping[int, Any]:
        """By the tasks' places in `inputs`, which are also their places in `columns`."""
        raise NotImplementedError

    def _answer(
        self, inputs: Any, compute: Callable[[TaskSet, Columns], Mapping[int, Any]], *columns: str
    ) -> Any:
        keys: Sequence[Name] | None = list(inputs) if isinstance(inputs, Mapping) else None
        entries = listed(inputs if keys is None else inputs.values(), "task's inputs")
        names, found = self._table.read(keys, *columns)
        results = []
        if one_each(entries, len(names), "inputs"):
            tasks = read_inputs(entries, names, self._predictor.dtype)
            doubtful, by_place = list(tasks.non_finite()), compute(tasks, found)
            # A native network treats NaN as a number like any other, and may hide it.
            for task, message in doubtful:
                if self._predictor.name == "native" or not all_finite(by_place[task]):
                    raise InputError(message)
            results = [by_place[task] for task in range(len(tasks))]
        return results if keys is None else dict(zip(keys, results, strict=True))


def all_finite(outputs: Any) -> bool:
    return all(part.isfinite().all() for part in tree_leaves(outputs) if isinstance(part, Tensor))
