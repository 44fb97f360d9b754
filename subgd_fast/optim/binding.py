"""The tie between an optimizer's parameters, a subspace and a back end."""

from typing import Any

import torch
from torch import Tensor

from ..backends.interface import HALF_TYPES, Plan, Slot, Tensors
from ..backends.selection import select
from ..backends.self_checks import OptimizerSteps
from ..errors import InputError
from ..subspace.layout import common_device
from ..subspace.matching import match_bare, match_named
from ..subspace.subspace import Subspace, check_subspace


class Binding:
    """`params` are in the subspace's order. Groups without parameters are not counted."""

    plan: Plan

    def __init__(
        self, groups: list[dict[str, Any]], space: Subspace, backend: str, weights: Tensor | None
    ) -> None:
        check_subspace(space)
        self.space = space
        self._requested_backend = backend
        self._weights = space.weights if weights is None else weights
        self.params = self.match(groups)
        self.residuals: Tensors = [None] * len(self.params)
        self.prepare()

    def match(self, groups: list[dict[str, Any]]) -> list[Tensor]:
        groups = [group for group in groups if group["params"]]
        layout, digests = self.space.contents.layout, self.space.contents.base_digests
        given = [param for group in groups for param in group["params"]]
        names = [name for group in groups for name in group.get("param_names", ())]
        if len(names) == len(given):
            params = match_named(layout, zip(names, given, strict=True))
        else:
            names = [f"shape {list(param.shape)}" for param in given]
            params = match_bare(layout, digests, given)

        addresses = [p.data_ptr() for p in params if p.numel() and not p.is_meta]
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

    def prepare(self) -> None:
        """Sets up for the device and dtypes that the parameters have now."""
        self.device = common_device(self.params)
        backend = select(
            self._requested_backend, self.device, check=OptimizerSteps(self.space.dtype)
        )
        self.backend = backend.name
        self.plan = backend.plan(self.space.storage.to(self.device), self._weights, self._slots)
        self.weights = self._weights.to(self.device)
        self.residuals = [
            self._residual_for(param, old)
            for param, old in zip(self.params, self.residuals, strict=True)
        ]
        self._prepared_for = self._placement()

    def is_stale(self) -> bool:
        """Whether the model was moved or cast since `prepare`."""
        return self._placement() != self._prepared_for

    def _placement(self) -> list[tuple[torch.device, torch.dtype]]:
        return [(param.device, param.dtype) for param in self.params]

    def _residual_for(self, param: Tensor, old: Tensor | None) -> Tensor | None:
        if param.dtype not in HALF_TYPES:
            return None
        if old is None:
            return torch.zeros(param.numel(), dtype=torch.float32, device=self.device)
        return old.to(self.device)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "plan"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.prepare()
