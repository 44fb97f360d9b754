"""A learned body with its source heads, and its file."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import InputError
from ..files import PathLike, atomic_write
from .bodies import copy_of, device_of, split, wide, with_head
from .head_models import HeadModels

_FORMAT = "subgd_fast.representation/1"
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
    losses: Tensor = field(default_factory=lambda: torch.empty(0))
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
        }
        tensors["head"] = head.weight.detach()  # for its dtype
        with atomic_write(path) as temporary:
            copies = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
            save_file(copies, temporary, metadata)

    @classmethod
    @torch.inference_mode(False)
    def load(cls, path: PathLike, body: nn.Module) -> "Representation":
        """A file holds no code, so `body` gives the architecture, and the device. It is copied."""
        if Path(path).is_dir():
            raise InputError(f"{path} is a folder. Name the file that Representation.save wrote.")
        body = copy_of(body)
        device = device_of(body, torch.device("cpu"))
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                if metadata.get("format") != _FORMAT or not {"head", "heads"} <= set(names):
                    raise SafetensorError("it holds something else")
                tensors = {name: file.get_tensor(name).to(device, copy=True) for name in names}
        except SafetensorError as error:
            raise InputError(
                f"{path} is no representation file ({error}). Write one with Representation.save."
            ) from error
        weights = {n.removeprefix("body."): t for n, t in tensors.items() if n.startswith("body.")}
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
        heads, biases = tensors["heads"], tensors.get("biases")
        scalar, dtype = metadata["scalar"] == "True", tensors["head"].dtype
        return cls(
            with_mean_head(body, heads, biases, scalar, dtype),
            *(heads, biases, tensors.get("feature_moments"), tensors["losses"].cpu()),
            *(metadata["optimizer"], metadata["optimizer_reason"]),
        )

    def __repr__(self) -> str:
        tasks, outputs, features = self.heads.shape
        return (
            f"Representation(features={features}, tasks={tasks}, outputs={outputs}, "
            f"optimizer={self.optimizer!r})"
        )


def with_mean_head(
    body: nn.Module, heads: Tensor, biases: Tensor | None, scalar: bool, dtype: torch.dtype
) -> nn.Sequential:
    return with_head(body, heads.mean(0), None if biases is None else biases.mean(0), scalar, dtype)
