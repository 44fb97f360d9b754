"""A learned body with its source heads, and its file."""

import json
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import InputError, warn
from ..files import PathLike, atomic_write
from .bodies import copy_of, device_of, has_hooks, split, wide, with_head
from .head_models import HeadModels

_FORMAT = "subgd_fast.representation/1"
_TENSORS = "heads", "biases", "feature_moments", "losses"
_REQUIRED = {"head", "heads", "losses", "scalar", "optimizer", "optimizer_reason"}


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
        if has_hooks(model) or has_hooks(model[-1]):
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
        return HeadModels(self._network, self.heads, self.biases, "they were trained with the body")

    def save(self, path: PathLike) -> None:
        """Writes one safetensors file, atomically."""
        body, head, scalar = split(self._network)
        tensors = {f"body.{name}": value for name, value in body.state_dict().items()}
        tensors |= {n: getattr(self, n) for n in _TENSORS if getattr(self, n) is not None}
        metadata = {
            **{"format": _FORMAT, "scalar": str(scalar)},
            **{"optimizer": self.optimizer, "optimizer_reason": self.optimizer_reason},
            **{"names": json.dumps(list(self._network._modules)), "kinds": _kinds(body)},
        }
        tensors["head"] = head.weight.detach()  # for its dtype
        with atomic_write(path) as temporary:
            copies = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
            save_file(copies, temporary, metadata)

    @classmethod
    @torch.inference_mode(False)
    def load(cls, path: PathLike, body: nn.Module) -> "Representation":
        """A file holds no code, so `body` gives the architecture, and the device. It is copied."""
        if not Path(path).exists():
            raise InputError(f"There is no file {path}. Name one that Representation.save wrote.")
        if Path(path).is_dir():
            raise InputError(f"{path} is a folder. Name the file that Representation.save wrote.")
        body = copy_of(body)
        device = device_of(body, torch.device("cpu"))
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                if metadata.get("format") != _FORMAT or _REQUIRED - {*names, *metadata}:
                    raise SafetensorError("it holds something else")
                tensors = {name: file.get_tensor(name).to(device, copy=True) for name in names}
        except SafetensorError as error:
            raise InputError(
                f"{path} is no representation file ({error}). Write one with Representation.save."
            ) from error
        weights = {n.removeprefix("body."): t for n, t in tensors.items() if n.startswith("body.")}
        scalar, dtype = metadata["scalar"] == "True", tensors["head"].dtype
        names = json.loads(metadata.get("names", "[]"))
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
        if (kinds := _kinds(body)) != metadata.get("kinds", kinds):
            warn(
                f"{path} was saved from a body of {metadata['kinds']}, and this one has {kinds}. "
                "The weights fit, but the features may be others. Pass the body that was trained."
            )
        heads, biases = tensors["heads"], tensors.get("biases")
        network = with_mean_head(body, heads, biases, scalar, dtype)
        if depth != 1 and isinstance(body, nn.Sequential):
            network = nn.Sequential(*body, *list(network)[1:])
        if len(names) == len(network):  # subspaces go by them
            network = nn.Sequential(OrderedDict(zip(names, network, strict=True)))
        return cls(
            network.eval(),
            *(heads, biases, tensors.get("feature_moments"), tensors["losses"].cpu()),
            *(metadata["optimizer"], metadata["optimizer_reason"]),
        )

    def __repr__(self) -> str:
        tasks, outputs, features = self.heads.shape
        return (
            f"Representation(features={features}, tasks={tasks}, outputs={outputs}, "
            f"optimizer={self.optimizer!r})"
        )


def _kinds(body: nn.Module) -> str:
    """The classes of the innermost layers. Weights alone do not tell a ReLU from a Tanh."""
    return ", ".join(type(part).__name__ for part in body.modules() if not part._modules)


def with_mean_head(
    body: nn.Module, heads: Tensor, biases: Tensor | None, scalar: bool, dtype: torch.dtype
) -> nn.Sequential:
    return with_head(body, heads.mean(0), None if biases is None else biases.mean(0), scalar, dtype)
