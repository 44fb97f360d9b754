"""The result of `finetune` and `adapt`: one model per task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.adapter_export import write_adapter
from ..engines.blame import checked_outputs
from ..errors import InputError
from ..files import PathLike
from ..precision import exactly
from ..storage.container import StoredFile
from ..subspace.bases import subspace_in
from ..tasks.names import Name
from ..tasks.task_set import TaskSet
from .exporting import TaskChanges
from .fleet import Fleet
from .live_model import LiveModel
from .table import Columns


class TaskModels(Fleet):
    """T models that share a base. A task goes by its name or by its position."""

    @property
    def coefficients(self) -> Tensor | None:
        """[T, r] with deltas = coefficients @ V.T, or None without a subspace."""
        if (subspace := subspace_in(self._basis)) is None:
            return None
        return self._table.column("coefficients")[:, -subspace.rank :]

    @property
    def increments(self) -> Tensor | None:
        """[T, K, n]: the differences over each `record_every` steps, from the start to the end."""
        return self._table.column("increments") if "increments" in self._table else None

    @property
    def steps(self) -> Tensor:
        """[T]: how many steps each task's weights have had."""
        return self._table.column("steps")

    @property
    def diverged(self) -> list[int]:
        """The positions of the tasks that diverged."""
        return positions_where(self._table.column("diverged"))

    @diverged.setter
    def diverged(self, tasks: list[int]) -> None:
        flags = torch.zeros(len(self), dtype=torch.bool, device="cpu")
        flags[tasks] = True
        self._table.write(range(len(self)), {"diverged": flags})

    @property
    def engine(self) -> str:
        """What runs the models: "native", "shared", "vmap", "loop", "compile" or "heads"."""
        return self._predictor.name

    @property
    def engine_reason(self) -> str:
        return self._predictor.reason

    @torch.inference_mode(False)
    def model(self, index: Name) -> nn.Module:
        """One task as an ordinary module of its own, in eval mode."""
        model = self._predictor.model
        return model.with_weights(model.base + self._basis.expand(self._row(index))[0])

    def state_dict(self, index: Name) -> dict[str, Any]:
        """One task for the model's `load_state_dict`, with buffers and frozen weights."""
        return self.model(index).state_dict()

    @torch.inference_mode(False)
    def attach(self, model: nn.Module, *, backend: str = "auto") -> LiveModel:
        """For switching `model` between these tasks, in place.

        The result's `put(task)` adds a task in one fused call, and its `remove()` restores the
        weights bit for bit, as does the end of a `with` block. `model` may be the base on another
        device or in another dtype.
        """
        return LiveModel(model, self._predictor.model, self._basis, self._row, backend)

    @torch.inference_mode(False)
    @torch.no_grad()
    def save_adapter(self, index: Name, folder: PathLike, rank: int | None = None) -> float:
        """Writes one task as a LoRA adapter of the plain base, for `PeftModel.from_pretrained`.

        `rank=None` is exact. A number cuts each matrix to its best approximation of that rank.
        Returns the relative error of the weights' differences, in the Frobenius norm.
        """
        model = self._predictor.model
        changes = TaskChanges(self._basis, model.layout, self._row(index))
        with exactly(model.device):
            return write_adapter(model.as_given(), changes, folder, rank)

    @classmethod
    def _base_for(cls, file: StoredFile, model: nn.Module) -> nn.Module:
        if file.fields.get("linearized"):
            raise InputError(f"{file.path} holds linearized models. Use LinearizedModels.load.")
        return model

    def _row(self, task: Name) -> Tensor:
        return self._table.read([task], "coefficients")[1]["coefficients"]

    def _outputs(self, inputs: TaskSet, columns: Columns) -> Mapping[int, Any]:
        engine, outputs = self._predictor.budget(inputs).engine, dict[int, Any]()
        for some, batch in self._predictor.batches(inputs):
            theta = engine.at(self._basis, columns["coefficients"][some])
            outputs.update(
                zip(some, checked_outputs(engine, theta, batch, inputs, some), strict=True)
            )
        return outputs

    def __repr__(self) -> str:
        return (
            f"TaskModels(tasks={len(self)}, engine={self.engine!r}, diverged={len(self.diverged)})"
        )


def positions_where(flags: Tensor) -> list[int]:
    return flags.nonzero()[:, 0].tolist()
