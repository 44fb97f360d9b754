"""Builds an optimizer's step plan: the back end's object that applies V to the parameters."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.basis import Tiles, take_rows
from ..backends.interface import Backend, Slot, StepPlan
from ..backends.torch_ops import TracedPlan
from ..ranks import Ranks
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

    def take(self, sharding: Sharding, device: torch.device) -> tuple[Tiles, list[int]]:
        """Returns those rows as a basis, and where in it each parameter's rows start."""
        space, layout = self.space, self.space.contents.layout
        pairs = zip(accumulate(layout.sizes, initial=0), sharding.held, strict=False)
        rows = [range(first + own.values.start, first + own.values.stop) for first, own in pairs]
        if rows != self._rows:
            read = space.read if isinstance(space, StoredSubspace) else space.storage.read
            shape = layout.size, space.rank
            self._basis, self._starts = take_rows(read, rows, shape, space.dtype, device)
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
    if sharding.applies:
        basis, starts = rows.take(sharding, device)
        slots, owners = local_slots(slots, sharding.held, starts, basis.size)
    elif isinstance(space, StoredSubspace):
        basis = replace(rows.take(sharding, device)[0], size=space.contents.layout.size)
    else:
        basis = space.storage.to(device)

    def across_processes(plan: StepPlan) -> StepPlan:
        if sharding.applies:
            return ShardedPlan(plan, weights, owners, sharding)
        return plan if replicas is None else AveragedPlan(plan, weights, replicas)

    plan = backend.plan(basis, weights, slots)
    traced = TracedPlan(plan, weights, len(slots))
    return Plans(across_processes(plan), across_processes(traced), basis.nbytes)
