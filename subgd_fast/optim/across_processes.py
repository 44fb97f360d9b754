"""Steps in which the processes of a job add up Vᵀg, which is only r numbers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from ..backends.interface import Slot, StepPlan, Tensors
from ..backends.split_step import SplitStep
from ..errors import InputError
from ..ranks import Ranks
from ..subspace.sharding import Held, Sharding, is_dtensor, local


def local_slots(
    slots: Sequence[Slot], held: Sequence[Held], starts: Sequence[int], size: int
) -> tuple[list[Slot], list[int | None]]:
    """Lays this process's parts of the parameters over a basis of `size` rows, at `starts`.

    Returns the slots, and the index of each one's parameter. Rows in between get slots with None.
    """
    placed: list[tuple[Slot, int | None]] = []
    done = 0
    for index, (slot, own, start) in enumerate(zip(slots, held, starts, strict=True)):
        if own.values:
            if start > done:
                placed.append((Slot("", (start - done,)), None))
            placed.append((slot._replace(shape=own.shape), index))
            done = start + len(own.values)
    placed.append((Slot("", (size - done,)), None))
    return [slot for slot, _ in placed], [index for _, index in placed]


class _Sum:
    """One all-reduce, without the checks of `Ranks.total`, which wait for the device."""

    def __init__(self, processes: Ranks, like: Tensor) -> None:
        self._group, self._device = processes.group, processes.device_for(like.device)

    def __call__(self, own: Tensor) -> Tensor:
        sums = own.to(self._device).contiguous()
        if self._group is not None:
            dist.all_reduce(sums, group=self._group)
        return sums.to(own.device)


class ShardedPlan(SplitStep):
    """A step under FSDP2: each process steps its own shards with its own rows of the basis."""

    def __init__(
        self, plan: StepPlan, weights: Tensor, owners: list[int | None], sharding: Sharding
    ) -> None:
        self._plan, self.weights, self._owners = plan, weights, owners
        held, processes = sharding
        self._add_up, self._placements = _Sum(processes, weights), [own.placements for own in held]
        # Every process has the whole gradient of an unsharded parameter, so only one adds it.
        adds = [own.is_shard or processes.index == 0 for own in held]
        self._adders = [index if index is not None and adds[index] else None for index in owners]

    def project(self, tensors: Tensors) -> Tensor:
        return self._add_up(self._plan.project(self._parts(tensors, self._adders)))

    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        own = [None if index is None else residuals[index] for index in self._owners]
        self._plan.back_project(steps, self._parts(params, self._owners), own)
        if not torch.compiler.is_compiling():
            increment_version([param for param in params if param is not None])

    @torch.no_grad()
    def _parts(self, tensors: Sequence[Any], owners: list[int | None]) -> Tensors:
        for tensor, expected in zip(tensors, self._placements, strict=True):
            found = tensor.placements if is_dtensor(tensor) else None
            if tensor is not None and found != expected:
                raise InputError(
                    f"A gradient or a parameter has the placements {found} where {expected} are "
                    "expected. Make the optimizer after fully_shard, and let it reduce the "
                    "gradients before the step."
                )
        return [None if index is None else local(tensors[index]) for index in owners]


class AveragedPlan(SplitStep):
    """A step for replicas that averages Vᵀg, which has the effect of averaging their gradients."""

    def __init__(self, plan: StepPlan, weights: Tensor, replicas: Ranks) -> None:
        self._plan, self.weights = plan, weights
        self._add_up, self._count = _Sum(replicas, weights), replicas.count

    def project(self, tensors: Tensors) -> Tensor:
        return self._add_up(self._plan.project(tensors) / self._count)

    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        self._plan.back_project(steps, params, residuals)
