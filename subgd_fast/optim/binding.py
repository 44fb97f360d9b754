"""The tie between an optimizer's parameters, a subspace and a back end."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..backends.basis import Basis
from ..backends.interface import HALF_TYPES, Slot, StepPlan, Tensors
from ..backends.selection import select
from ..backends.self_checks import OptimizerSteps
from ..backends.torch_ops import TracedPlan
from ..errors import InputError
from ..ranks import Distributed, Ranks
from ..subspace.layout import common_device
from ..subspace.matching import match_bare, match_named
from ..subspace.sharding import check_supported, is_dtensor, local, shaped_like, sharding_of
from ..subspace.stored import StoredSubspace, take_rows
from ..subspace.subspace import Subspace, check_subspace
from .across_ranks import AveragedPlan, ShardedPlan, local_slots

AnySubspace = Subspace | StoredSubspace


def check_any_subspace(space: object) -> None:
    if not isinstance(space, StoredSubspace):
        check_subspace(space)


class Binding:
    """`params` are in the subspace's order. Groups without parameters are not counted.

    `traced` is what `plan` is, in a form that torch.compile can follow.
    """

    plan: StepPlan
    traced: StepPlan

    # The defaults are those of optimizers that earlier releases pickled.
    _distributed: Distributed = False
    _taken: tuple[list[range], Basis, list[int]] | None = None  # rows, and `take_rows` of them

    def __init__(
        self,
        groups: list[dict[str, Any]],
        space: AnySubspace,
        backend: str,
        weights: Tensor | None,
        distributed: Distributed = False,
    ) -> None:
        check_any_subspace(space)
        self.space = space
        self._requested_backend, self._distributed = backend, distributed
        self._weights = space.weights if weights is None else weights
        self.params = self.match(groups)
        self.residuals: Tensors = [None] * len(self.params)
        self.prepare()
        if distributed is not False or self.shard_group is not None:
            ranks = Ranks.of(self.shard_group if distributed is False else distributed)
            ranks.check_same({"the subspace": space.identity})

    @torch.no_grad()
    def match(self, groups: list[dict[str, Any]]) -> list[Tensor]:
        groups = [group for group in groups if group["params"]]
        layout, digests = self.space.contents.layout, self.space.contents.base_digests
        given = [param for group in groups for param in group["params"]]
        names = [name for group in groups for name in group.get("param_names", ())]
        has_names = len(names) == len(given)
        names = names if has_names else [f"shape {list(param.shape)}" for param in given]
        check_supported(zip(names, given, strict=True))
        if has_names:
            params = match_named(layout, zip(names, given, strict=True))
        else:
            params = match_bare(layout, digests, given)

        addresses = [p.data_ptr() for p in map(local, params) if p.numel() and not p.is_meta]
        if len(set(addresses)) < len(addresses):
            raise InputError(
                "Two parameters share their memory without being one object. Tie them by "
                "assigning the same nn.Parameter to both, and learn the subspace again."
            )
        group_of = {param: i for i, group in enumerate(groups) for param in group["params"]}
        self._slots = [
            Slot(name, shape, group_of[param])
            for name, shape, param in zip(layout.names, layout.shapes, params, strict=True)
        ]
        self.group_count = len(groups)
        covered = set(params)
        self.uncovered = [(n, p) for n, p in zip(names, given, strict=True) if p not in covered]
        return params

    @torch.no_grad()
    def prepare(self) -> None:
        """Sets up for the device and dtypes that the parameters have now."""
        self.device = common_device(self.params)
        backend = select(
            self._requested_backend, self.device, check=OptimizerSteps(self.space.dtype)
        )
        self.backend = backend.name
        self.weights = self._weights.to(self.device)
        held, self.shard_group = sharding_of(self.space.names, self.params)
        self.is_sharded = any(map(is_dtensor, self.params))
        slots = self._slots
        if self.is_sharded or isinstance(self.space, StoredSubspace):
            basis, starts = self._own_rows([own.values for own in held])
            if self.is_sharded:
                slots, owners = local_slots(slots, held, starts, basis.size)
            else:
                basis = replace(basis, size=self.space.contents.layout.size)
        else:
            basis = self.space.storage.to(self.device)
        self.basis_bytes = basis.nbytes

        plan = backend.plan(basis, self._weights, slots)
        plans: list[StepPlan] = [plan, TracedPlan(plan, self.weights, len(slots))]
        if self.is_sharded:
            sharding = owners, held, self.params, self.shard_group
            plans = [ShardedPlan(each, self.weights, *sharding) for each in plans]
        if self._distributed is not False:
            if self.is_sharded:
                raise InputError(
                    "FSDP2 has averaged these gradients already. Leave distributed= out."
                )
            group = Ranks.of(self._distributed).group
            plans = [AveragedPlan(each, self.weights, group) for each in plans]
        self.plan, self.traced = plans
        self.residuals = [
            self._residual_for(param, old)
            for param, old in zip(self.params, self.residuals, strict=True)
        ]
        self._prepared_for = self._placement()

    def current_plan(self) -> StepPlan:
        return self.traced if torch.compiler.is_compiling() else self.plan

    def _own_rows(self, held: list[range]) -> tuple[Basis, list[int]]:
        """It keeps them, so that a cast of the model does not read the file again."""
        space, layout = self.space, self.space.contents.layout
        firsts = accumulate(layout.sizes, initial=0)
        rows = [range(at + own.start, at + own.stop) for at, own in zip(firsts, held, strict=False)]
        if self._taken is None or self._taken[0] != rows:
            read = space.read if isinstance(space, StoredSubspace) else space.storage.read
            like = Basis.empty(0, space.rank, space.dtype, self.device)
            self._taken = rows, *take_rows(read, layout.size, rows, like)
        self._taken = rows, self._taken[1].to(self.device), self._taken[2]
        return self._taken[1:]

    @torch.no_grad()
    def shaped_residuals(self) -> Tensors:
        """Views in their parameters' shapes, and sharded as those are."""
        return [
            None if residual is None else shaped_like(residual, param)
            for param, residual in zip(self.params, self.residuals, strict=True)
        ]

    def is_stale(self) -> bool:
        """Whether the model was moved or cast since `prepare`."""
        return self._placement() != self._prepared_for

    def _placement(self) -> list[tuple[torch.device, torch.dtype]]:
        return [(param.device, param.dtype) for param in self.params]

    def _residual_for(self, param: Tensor, old: Tensor | None) -> Tensor | None:
        if param.dtype not in HALF_TYPES:
            return None
        if old is None:
            return torch.zeros(local(param).numel(), dtype=torch.float32, device=self.device)
        return old.to(self.device)

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self.__dict__.items()
            if key not in ("plan", "traced", "shard_group")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.prepare()
