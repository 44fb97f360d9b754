"""Builds an optimizer's step plan: the back end's object that applies V to the parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.basis import Tiles, take_rows
from ..backends.interface import Backend, Plan, Slot, StepPlan
from ..backends.torch_ops import TracedPlan
from ..ranks import Ranks
from ..subspace.block_file import Arrangement, BlockReader
from ..subspace.blocks import BlockBasis
from ..subspace.sharding import Sharding
from ..subspace.stored import StoredSubspace
from ..subspace.subspace import Subspace
from .across_processes import AveragedPlan, ShardedPlan, local_slots

AnySubspace = Subspace | StoredSubspace


class Plans(NamedTuple):
    eager: StepPlan
    traced: StepPlan  # the same, in a form that torch.compile can follow
    basis_bytes: int


class OwnRows:
    """The rows of V that this process needs. They are kept, so a cast reads no file again."""

    def __init__(self, space: AnySubspace) -> None:
        self.space = space
        self._rows: list[range] | None = None

    def blocks(self, sharding: Sharding, device: torch.device) -> BlockBasis | None:
        """Those rows of a factored or per-tensor subspace, and None for any other."""
        space, held = self.space, [own.values for own in sharding.held]
        read: Callable[[int], Any]
        if isinstance(space, StoredSubspace):
            if not isinstance(reader := space.file.reader, BlockReader):
                return None
            arrangement, read = reader.arrangement, reader.read
        elif isinstance(V := space.operator, BlockBasis):
            arrangement, read = Arrangement.of(V), V.block
        else:
            return None

        def own_part(index: int) -> Any:
            basis = read(index)
            return (basis if len(held[index]) == basis.size else basis.part(held[index])).to(device)

        if held != self._rows:
            columns = {index: own for index, own in arrangement.columns.items() if held[index]}
            with torch.inference_mode(False):
                sizes = list(map(len, held))
                self._blocks = arrangement._replace(columns=columns).filled(sizes, own_part, device)
        self._rows, self._blocks = held, self._blocks.to(device)
        return self._blocks

    def take(self, sharding: Sharding, device: torch.device) -> tuple[Tiles, list[int]]:
        """Returns those rows as a basis, and where in it each parameter's rows start."""
        space, layout = self.space, self.space.contents.layout
        pairs = zip(accumulate(layout.sizes, initial=0), sharding.held, strict=False)
        rows = [range(first + own.values.start, first + own.values.stop) for first, own in pairs]
        if rows != self._rows:
            stored: Any = (
                space if isinstance(space, StoredSubspace) else space.operator.tiled().tiles
            )
            shape = layout.size, space.rank
            self._basis, self._starts = take_rows(stored.read, rows, shape, space.dtype, device)
        self._rows, self._basis = rows, self._basis.to(device)
        return self._basis, self._starts


def make_plans(
    backend: Backend,
    rows: OwnRows,
    weights: Tensor,
    slots: Sequence[Slot],
    sharding: Sharding,
    replicas: Ranks | None,
) -> Plans:
    """Builds the step plan, for eager and for compiled use, on the device of `weights`."""
    space, device = rows.space, weights.device
    basis: Tiles | BlockBasis
    if blocks := rows.blocks(sharding, device):
        pairs = list(zip(slots, sharding.held, strict=True))
        basis, slots = blocks, [slot._replace(shape=own.shape) for slot, own in pairs]
        owners = [index if own.values else None for index, (_, own) in enumerate(pairs)]
    elif sharding.applies:
        basis, starts = rows.take(sharding, device)
        slots, owners = local_slots(slots, sharding.held, starts, basis.size)
    elif isinstance(space, StoredSubspace):
        basis = replace(rows.take(sharding, device)[0], size=space.contents.layout.size)
    else:
        basis = space.operator.tiled().tiles.to(device)

    def across_processes(plan: StepPlan) -> StepPlan:
        if sharding.applies:
            return ShardedPlan(plan, weights, owners, sharding)
        return plan if replicas is None else AveragedPlan(plan, weights, replicas)

    if isinstance(basis, BlockBasis):
        plan: Plan = basis.plan(backend, weights, slots)
    else:
        plan = backend.plan(basis, weights, slots)
    traced = TracedPlan(plan, weights, len(slots))
    return Plans(across_processes(plan), across_processes(traced), basis.nbytes)
