"""Connects an optimizer's parameters to a subspace and a back end."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..backends.interface import HALF_TYPES, Slot, StepPlan, Tensors
from ..backends.selection import select
from ..backends.self_checks import OptimizerSteps
from ..errors import InputError
from ..ranks import Distributed, Ranks
from ..subspace.bases import kernel_check
from ..subspace.layout import common_device
from ..subspace.matching import match_bare, match_named
from ..subspace.sharding import check_supported, local, shaped_like, sharding_of
from ..subspace.stored import StoredSubspace
from ..subspace.subspace import check_subspace
from .plans import AnySubspace, OwnRows, Plans, make_plans

Groups = list[dict[str, Any]]


def check_any_subspace(space: object) -> None:
    if not isinstance(space, StoredSubspace):
        check_subspace(space)


class Binding:
    """Matches parameters to a subspace, and keeps the step plan valid as the model changes.

    `params` are in the subspace's order. Groups without parameters are not counted.
    """

    def __init__(
        self,
        groups: Groups,
        space: AnySubspace,
        backend: str,
        weights: Tensor | None,
        distributed: Distributed,
    ) -> None:
        check_any_subspace(space)
        self.space, self._rows, self._requested_backend = space, OwnRows(space), backend
        self._replicas = None if distributed is False else Ranks.of(distributed)
        self._weights = space.weights if weights is None else weights
        self.params = self.match(groups)
        self.residuals: Tensors = [None] * len(self.params)
        self.prepare()
        self._check_processes_agree()

    @torch.no_grad()
    def match(self, groups: Groups) -> list[Tensor]:
        all_groups, groups = groups, [group for group in groups if group["params"]]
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
        self._note(all_groups)
        return params

    def is_replaced(self, groups: Groups) -> bool:
        """Whether the groups may hold other tensors now. It is asked at every step, so it looks
        only at each group's list and its first tensor."""
        try:
            for index, listed, first in self._marks:
                if groups[index]["params"] is not listed or listed[0] is not first:
                    return True
        except IndexError:
            return True
        return False

    def follow(self, groups: Groups) -> dict[Tensor, Tensor]:
        """Takes over the tensors that were put in the places of ours, as Accelerate and the Trainer
        do when they shard a model. Returns the successor of each one that was replaced."""
        old, new = self._given, [group["params"] for group in groups]
        if [[p.shape for p in some] for some in old] != [[p.shape for p in some] for some in new]:
            raise InputError(
                "The optimizer's parameters were replaced by tensors of other shapes, as DeepSpeed "
                "and FSDP1 do, which is not supported. Use DDP or FSDP2."
            )
        pairs = zip(chain(*old), chain(*new), strict=True)
        successors = {before: after for before, after in pairs if before is not after}
        params = [successors.get(param, param) for param in self.params]
        check_supported(zip(self.space.names, params, strict=True))
        if successors:
            kept = zip(self.params, self.residuals, strict=True)
            self.residuals = [None if p in successors else residual for p, residual in kept]
            self.uncovered = [(name, successors.get(p, p)) for name, p in self.uncovered]
            self.params = params
            self.prepare()
            if self.sharding.applies:  # only now is it known which processes step together
                self._check_processes_agree()
        self._note(groups)
        return successors

    def _note(self, groups: Groups) -> None:
        lists = [group["params"] for group in groups]
        self._given = list(map(list, lists))
        self._marks = [(index, listed, listed[0]) for index, listed in enumerate(lists) if listed]

    def _check_processes_agree(self) -> None:
        if (processes := self._replicas or self.sharding.processes).count > 1:
            processes.check_same({"the subspace": self.space.identity})

    @torch.no_grad()
    def prepare(self) -> None:
        """Sets up for the device and dtypes that the parameters have now."""
        self.device = common_device(self.params)
        check = kernel_check(self.space.form, self.space.dtype, OptimizerSteps)
        self._backend = select(self._requested_backend, self.device, check=check)
        self.backend, self.weights = self._backend.name, self._weights.to(self.device)
        self.sharding = sharding_of(self.space.names, self.params)
        if self.sharding.applies and self._replicas is not None:
            raise InputError("FSDP2 has averaged these gradients already. Leave distributed= out.")
        self.residuals = [
            self._residual_for(param, old)
            for param, old in zip(self.params, self.residuals, strict=True)
        ]
        self._prepared_for = self._placement()
        self._plans: Plans | None = None
        # In a job, a whole model may yet be sharded. Reading all its rows would be a waste.
        if self.sharding.applies or not (
            isinstance(self.space, StoredSubspace) and Ranks.in_a_job()
        ):
            self.plans()

    def plans(self) -> Plans:
        if self._plans is None:
            parts = self._rows, self.weights, self._slots, self.sharding, self._replicas
            self._plans = make_plans(self._backend, *parts)
        return self._plans

    @property
    def plan(self) -> StepPlan:
        plans = self._plans or self.plans()
        return plans.traced if is_dynamo_compiling() else plans.eager

    @torch.no_grad()
    def shaped_residuals(self) -> Tensors:
        """The rounding residuals as views, shaped and sharded like their parameters."""
        return [
            None if residual is None else shaped_like(residual, param)
            for param, residual in zip(self.params, self.residuals, strict=True)
        ]

    @property
    def has_replicas(self) -> bool:
        return self._replicas is not None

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
        return {k: v for k, v in vars(self).items() if k not in ("_backend", "_plans", "sharding")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier_releases_lack: dict[str, Any] = {
            "_rows": OwnRows(state["space"]),
            "_replicas": None,
            "_marks": [],
        }
        self.__dict__.update(earlier_releases_lack | state)
        self.prepare()
