"""Which tensors make up the flat parameter vector, and in what order."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from ..checkpoints.peft_model import base_weights
from ..errors import InputError
from .sharding import whole

_DIGEST_BLOCK = 1 << 20


@dataclass(frozen=True)
class Layout:
    """Tensors follow each other in this order, each row-major whatever its strides."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    aliases: dict[str, list[str]] = field(default_factory=dict)  # other names of tied weights

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        return cls(tuple(tensors), tuple(tuple(tensor.shape) for tensor in tensors.values()))

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of flat [..., n] by name, each [..., *shape]."""
        pieces = flat.split(self.sizes, dim=-1)
        return {
            name: piece.view(flat.shape[:-1] + shape)
            for name, shape, piece in zip(self.names, self.shapes, pieces, strict=True)
        }


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """The trainable parameters by name, tied ones once, in the order of the differences.

    A state dict is refused, since its order may be another.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    tensors: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.UninitializedParameter):
            raise InputError(f"Parameter {name!r} is lazy. Run the model once to give it a shape.")
        if not tensor.is_floating_point():
            raise InputError(f"{name!r} is not a real floating-point tensor. Freeze it.")
    if not any(tensor.numel() for tensor in tensors.values()):
        raise InputError("The model has no trainable parameters. Set requires_grad on some.")
    return tensors


def movable(model: nn.Module) -> dict[str, Tensor]:
    """What a subspace may move: the trainable parameters, and the base weights of a PeftModel."""
    if not isinstance(model, nn.Module) or not (frozen_by_peft := base_weights(model)):
        return trainable(model)
    return {n: p for n, p in model.named_parameters() if p.requires_grad or n in frozen_by_peft}


def common_device(tensors: Iterable[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        found = ", ".join(sorted(map(str, devices)))
        raise InputError(f"The parameters lie on several devices ({found}). Move them to one.")
    return devices.pop()


def digest_blocks(blocks: Iterable[Tensor]) -> str:
    """A hash of the values, whatever their dtype, strides or division into blocks."""
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block.to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()[:16]


def digest(tensor: Tensor) -> str:
    return digest_blocks(whole(tensor.detach()).reshape(-1).split(_DIGEST_BLOCK))
