"""A learned body with its source heads, and its file."""

import json
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, warn
from ..files import PathLike
from ..storage.container import Format, StoredFile, write
from .bodies import calling_of, copy_of, device_of, has_forward_hooks, split, wide, with_head
from .head_models import HeadModels, head_models

_FORMAT = Format("representation", 2, "Representation.save")
_TENSORS = "heads", "biases", "feature_moments", "losses"


@dataclass(frozen=True, eq=False, repr=False)
class Representation:
    """What `learn_representation` found. Pass it to `fit_heads`.

    Attributes:
        heads: [T, outputs, features], of the source tasks.
        biases: [T, outputs], or None.
        feature_moments: [features, features], the mean of φφᵀ over the source tasks. With biases,
            φ is centered within each task.
        losses: the objective, weight decay included, before each step and after the last.
        optimizer, optimizer_reason: "als", "adam" or "sgd", and why.
    """

    _network: nn.Sequential  # with the mean of the heads
    heads: Tensor
    biases: Tensor | None
    feature_moments: Tensor | None = None
    losses: Tensor = field(default_factory=lambda: torch.empty(0, device="cpu"))
    optimizer: str = "none"
    optimizer_reason: str = "it was taken from a model"
    _names: list[str] | None = None  # of the source tasks

    @classmethod
    @torch.inference_mode(False)
    def from_model(cls, model: nn.Sequential) -> "Representation":
        """Takes the last layer as the one source head, and the rest as the body.

        Parameters keep their names, so a subspace of `model` serves in `refine`.
        """
        plain = isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward
        if not plain or not len(model) or type(model[-1]) is not nn.Linear:
            raise InputError(
                "The model must be an nn.Sequential that ends in an nn.Linear. Otherwise pass its "
                "body to fit_heads."
            )
        if has_forward_hooks(model) or has_forward_hooks(model[-1]):
            raise InputError(
                "The model or its last layer has hooks, as weight_norm adds, and a fitted head "
                "would bypass them. Remove them, or pass the body to fit_heads."
            )
        if any(
            param is model[-1].weight for layer in list(model)[:-1] for param in layer.parameters()
        ):
            raise InputError("The last layer shares its weight with the body. Give it a copy.")
        network = copy_of(model).eval()
        head = split(network)[1].requires_grad_()
        weight, bias = (
            None if part is None else part.detach().to(wide(part.dtype), copy=True)[None]
            for part in (head.weight, head.bias)
        )
        assert weight is not None
        return cls(network, weight, bias)

    @property
    def body(self) -> nn.Module:
        """A copy, in eval mode."""
        return split(self.model())[0]

    @torch.inference_mode(False)
    def model(self) -> nn.Sequential:
        """A copy of the body with the mean of the source heads: a base model for SubGD."""
        return copy_of(self._network)

    @property
    def source_models(self) -> HeadModels:
        names, reason = self._names or range(len(self.heads)), "they were trained with the body"
        return head_models(self._network, self.heads, self.biases, names, reason)

    def save(self, path: PathLike) -> None:
        """Writes one safetensors file, atomically."""
        body, head, scalar = split(self._network)
        tensors = {f"body.{name}": value for name, value in body.state_dict().items()}
        tensors |= {n: getattr(self, n) for n in _TENSORS if getattr(self, n) is not None}
        tensors["head"] = head.weight  # for its dtype
        fields = {
            "scalar": scalar,
            "optimizer": self.optimizer,
            "optimizer_reason": self.optimizer_reason,
            "names": list(self._network._modules),
            "kinds": _kinds(body),
            "calling": calling_of(self._network),
            "tasks": self._names,
        }
        write(path, _FORMAT, fields, tensors)

    @classmethod
    @torch.inference_mode(False)
    def load(cls, path: PathLike, body: nn.Module) -> "Representation":
        """A file holds no code, so `body` gives the architecture, and the device. It is copied."""
        file, body = StoredFile(path, _FORMAT), copy_of(body)
        fields, device = _fields_of(file), device_of(body, torch.device("cpu"))
        tensors = {name: file.unchecked(name).to(device) for name in file.names}
        weights = {n.removeprefix("body."): t for n, t in tensors.items() if n.startswith("body.")}
        scalar, names, dtype = fields["scalar"], fields["names"], file.unchecked("head").dtype
        heads, biases = file.unchecked("heads").to(device), tensors.get("biases")
        if heads.ndim != 3 or (biases is not None and biases.shape != heads.shape[:2]):
            raise file.damaged("invalid heads")
        if (tasks := fields.get("tasks")) and (
            len(tasks) != len(heads) or {*map(type, tasks)} != {str}
        ):
            raise file.damaged("invalid tasks")
        depth = len(names) - 1 - scalar if names else 1  # of the body, in layers of the network
        if isinstance(body, nn.Sequential):  # as model[:-1] is, for a model that was split
            if depth != 1:
                body = nn.Sequential(*body)
            elif len(body) == 1 and weights and body[0].state_dict().keys() == weights.keys():
                body = body[0]
        try:
            for name, own in body.state_dict().items():
                if weights.get(name, own).dtype != own.dtype:
                    raise RuntimeError(f"{name} is {own.dtype}, and was {weights[name].dtype}")
            body.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(
                f"The body does not fit {path}: {' '.join(str(error).split())}. Pass one of the "
                "architecture that was trained."
            ) from error
        if (kinds := _kinds(body)) != fields.get("kinds", kinds):
            warn(
                f"{path} was saved from a body of {fields['kinds']}, and this one has {kinds}. "
                "The weights fit, but the features may be others. Pass the body that was trained."
            )
        network = with_mean_head(body, heads, biases, scalar, dtype, fields.get("calling"))
        if depth != 1 and isinstance(body, nn.Sequential):
            network = nn.Sequential(*body, *list(network)[1:])
        if len(names) == len(network) and not calling_of(network):  # subspaces go by them
            network = nn.Sequential(OrderedDict(zip(names, network, strict=True)))
        return cls(
            network.eval(),
            *(heads, biases, tensors.get("feature_moments"), file.unchecked("losses")),
            *(fields["optimizer"], fields["optimizer_reason"], fields.get("tasks")),
        )

    def __repr__(self) -> str:
        tasks, outputs, features = self.heads.shape
        return (
            f"Representation(features={features}, tasks={tasks}, outputs={outputs}, "
            f"optimizer={self.optimizer!r})"
        )


def _fields_of(file: StoredFile) -> dict[str, Any]:
    """The checked fields, as version 2 has them. In version 1 each was a string."""
    fields = dict(file.fields)
    with file.refusing_damage():
        if file.version == 1:
            fields["scalar"] = fields["scalar"] == "True"
            fields["names"] = json.loads(fields.get("names", "[]"))
    types: dict[str, Any] = {
        "scalar": bool,
        "names": list,
        "optimizer": str,
        "optimizer_reason": str,
        "calling": dict | None,
        "tasks": list | None,
    }
    if wrong := [key for key, kind in types.items() if not isinstance(fields.get(key), kind)]:
        raise file.damaged(f"invalid {wrong[0]}")
    if not all(isinstance(name, str) and name and "." not in name for name in fields["names"]):
        raise file.damaged("invalid names")
    return fields


def _kinds(body: nn.Module) -> str:
    """The classes of the innermost layers. Weights alone do not tell a ReLU from a Tanh."""
    return ", ".join(type(part).__name__ for part in body.modules() if not part._modules)


def with_mean_head(
    body: nn.Module, heads: Tensor, biases: Tensor | None, *form: Any
) -> nn.Sequential:
    """`form` is the other arguments of `with_head`."""
    return with_head(body, heads.mean(0), None if biases is None else biases.mean(0), *form)
