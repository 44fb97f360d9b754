"""Which values of a model's parameters this process holds, under FSDP2."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import InputError
from ..ranks import Ranks

_REMEDY = "Shard with torch.distributed.fsdp.fully_shard, along its default axis 0, or use DDP."


def is_dtensor(tensor: Tensor | None) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this process holds. Call it with gradients off."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Gathers a sharded tensor, so every process must call it."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def shaped_like(values: Tensor, param: Any) -> Tensor:
    """This process's flat `values`, as a tensor with the parameter's shape and sharding."""
    own = values.view(local(param).shape)
    if not is_dtensor(param):
        return own
    placed = own, param.device_mesh, param.placements
    return type(param).from_local(*placed, shape=param.shape, stride=param.stride())


class Held(NamedTuple):
    """The values of one parameter that this process holds."""

    values: range  # in row-major order
    shape: tuple[int, ...]
    is_shard: bool
    placements: Any  # None for a plain tensor


class Sharding(NamedTuple):
    held: list[Held]
    processes: Ranks  # which hold the other shards

    @property
    def applies(self) -> bool:
        return any(own.placements is not None for own in self.held)


def check_supported(named: Iterable[tuple[str, Any]]) -> None:
    for name, param in named:
        kind = None
        if hasattr(param, "_fsdp_flattened") or type(param).__name__ == "FlatParameter":
            kind = "FullyShardedDataParallel (FSDP1)"
        elif hasattr(param, "ds_id"):
            kind = "DeepSpeed ZeRO-3"
        elif is_dtensor(param):
            cuts = [place for place in param.placements if not place.is_replicate()]
            if len(cuts) > 1 or any(type(c).__name__ != "Shard" or c.dim != 0 for c in cuts):
                kind = f"the placements {param.placements}"
        if kind:
            raise InputError(
                f"Parameter {name!r} is sharded by {kind}, which is not supported. {_REMEDY}"
            )


def sharding_of(names: Sequence[str], params: Sequence[Any]) -> Sharding:
    held, groups = [], {}
    for name, param in zip(names, params, strict=True):
        places = param.placements if is_dtensor(param) else None
        axis = next((axis for axis, place in enumerate(places or ()) if place.is_shard()), None)
        if axis is None:
            held.append(Held(range(param.numel()), tuple(param.shape), False, places))
            continue
        mesh, (length, *row) = param.device_mesh, param.shape
        groups[mesh.get_group(axis)] = name
        each, width = -(-length // mesh.size(axis)), math.prod(row)  # as torch.chunk cuts
        rows = range(length)[each * mesh.get_local_rank(axis) :][:each]
        held.append(
            Held(range(rows.start * width, rows.stop * width), (len(rows), *row), True, places)
        )
    if len(groups) > 1:
        first, second, *_ = groups.values()
        raise InputError(
            f"Parameters {first!r} and {second!r} are sharded over different process groups, which "
            "is not supported. Give every fully_shard the same mesh."
        )
    return Sharding(held, Ranks.of(next(iter(groups), False)))
