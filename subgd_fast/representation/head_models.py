"""The results of `fit_heads` and `refine`: one body, and a head for each task."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..backends.reference import ReferenceBackend
from ..engines.flat_model import FlatModel
from ..errors import InputError
from ..fleet.fleet import Contents, Parts
from ..fleet.predictor import Predictor
from ..fleet.table import Columns, TaskTable
from ..fleet.task_models import TaskModels
from ..storage.container import StoredFile
from ..subspace.bases import Coordinates
from ..tasks.names import Name
from ..tasks.task_set import TaskSet
from .bodies import calling_of, copy_of, device_of, split, with_head
from .features import Body, TargetForm, check_width


class ModelsWithHeads(TaskModels):
    """Their file holds the base's head, so `load` takes the body or the `Representation` too."""

    @property
    def base(self) -> nn.Sequential:
        """The body with the head from which `deltas` are measured. Do not change it."""
        return cast(nn.Sequential, self._predictor.model.module)

    def _stored(self, names: list[Name], columns: Columns) -> Contents:
        _, head, scalar = split(self.base)
        tensors = {f"base_{name}": param for name, param in head.named_parameters()}
        return {"head": {"scalar": scalar, "calling": calling_of(self.base)}}, columns | tensors

    @classmethod
    def _base_for(cls, file: StoredFile, model: Any) -> nn.Module:
        if "head" not in file.fields:
            raise InputError(f"{file.path} holds no fitted heads. Open it with TaskModels.load.")
        learned = not isinstance(model, nn.Module) and hasattr(model, "source_models")
        network = model.model() if learned else model
        with file.refusing_damage():
            shapes, stored = dict(file.fields["parameters"]), file.fields["head"]
            scalar, calling = bool(stored["scalar"]), stored["calling"] and dict(stored["calling"])
            if isinstance(network, nn.Sequential):
                own = {name: list(param.shape) for name, param in network.named_parameters()}
                if all(own.get(name) == shape for name, shape in shapes.items()):
                    return network
            body = copy_of(model.body if learned else model)
            weight = file.unchecked("base_weight").to(device_of(body, torch.device("cpu")))
            bias = file.unchecked("base_bias").to(weight) if "base_bias" in file.names else None
            return with_head(body, weight, bias, scalar, weight.dtype, calling)

    @classmethod
    def _restored(cls, file: StoredFile, parts: Parts) -> Any:
        predictor, basis, names, columns = parts
        if "heads" not in file.names:
            return ModelsWithHeads(predictor, basis, TaskTable(names, columns))
        base = cast(nn.Sequential, predictor.model.module)
        head, device = split(base)[1], predictor.model.device
        heads = file.tensor("heads", len(names), *head.weight.shape).to(device)
        biases = None if head.bias is None else file.tensor("biases", *heads.shape[:2]).to(device)
        return head_models(base, heads, biases, names, "the heads were loaded")


class HeadModels(ModelsWithHeads):
    """`TaskModels` that differ only in their last layer, and store no more than that."""

    @property
    def heads(self) -> Tensor:
        """[T, outputs, features]"""
        return self._table.column("heads")

    @property
    def biases(self) -> Tensor | None:
        """[T, outputs], or None."""
        return self._table.column("biases") if "biases" in self._table else None

    @torch.no_grad()
    def head_changes(self) -> tuple[Tensor, Tensor | None]:
        """The heads and the biases, less the base's."""
        head = split(self.base)[1]
        return self.heads - head.weight, None if self.biases is None else self.biases - head.bias

    @torch.inference_mode(False)
    @torch.no_grad()
    def model(self, index: Name) -> nn.Module:
        """One task as an ordinary module of its own, in eval mode."""
        own, network = self._table.read([index])[1], copy_of(self.base)
        for param, column in zip(split(network)[1].parameters(), ("heads", "biases"), strict=False):
            param.copy_(own[column][0])
        return network

    def predict(self, inputs: Any) -> Any:
        columns = ["heads", "biases"] if "biases" in self._table else ["heads"]
        return self._answer(inputs, self._outputs, *columns)

    def _outputs(self, inputs: TaskSet, columns: Columns) -> Mapping[int, Any]:
        (module, head, scalar), heads = split(self.base), columns["heads"]
        outputs: dict[int, Tensor] = {}
        body = Body(module, heads.device, getattr(self.base, "key", None))
        for features in body.features(inputs):
            some, values, ragged, _ = features
            check_width(values, head.in_features, inputs.label(some[0]))
            rows = ragged.times(features.rows.to(heads.dtype), heads[some])
            if "biases" in columns:
                rows = rows + ragged.spread(columns["biases"][some])
            shape = TargetForm(head.out_features, scalar).shape_for(values)
            pieces = rows.to(values.dtype).reshape(shape).split([inputs.lengths[t] for t in some])
            outputs.update(zip(some, pieces, strict=True))
        return outputs

    def __repr__(self) -> str:
        tasks, outputs, features = self.heads.shape
        return f"HeadModels(tasks={tasks}, outputs={outputs}, features={features})"


@torch.no_grad()
def head_models(
    base: nn.Sequential, heads: Tensor, biases: Tensor | None, names: Sequence[Name], reason: str
) -> HeadModels:
    """The result holds `base` itself, and no copy."""
    model, head = FlatModel(base, copied=False), split(base)[1]
    columns = {"heads": heads} if biases is None else {"heads": heads, "biases": biases}
    changes = [
        (own - p).flatten(1) for own, p in zip(columns.values(), head.parameters(), strict=True)
    ]
    columns["coefficients"] = torch.cat(changes, dim=1)
    predictor = Predictor(model, None, ReferenceBackend(), "heads", reason)
    basis = Coordinates.of(model.layout, _head_parameters(base))
    return HeadModels(predictor, basis, TaskTable.untrained(names, columns))


def _head_parameters(network: nn.Sequential) -> list[str]:
    names = {param: name for name, param in network.named_parameters()}
    return [names[param] for param in split(network)[1].parameters()]
