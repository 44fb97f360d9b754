"""What our optimizers add to a state dict. docs/file-format.md specifies it.

It all goes under torch's own two keys, which every training framework keeps.
"""

from typing import Any

import torch

from ..backends.interface import Tensors
from ..errors import InputError
from ..subspace.sharding import is_dtensor, local, sharding_of
from .binding import Binding, Groups

VERSION = 1

_STAMP = "subgd_fast"
_RESIDUAL = "rounding_residual"

StateDict = dict[str, Any]


def _tensor_names(binding: Binding, groups: Groups) -> list[list[str]]:
    name_of = dict(zip(binding.params, binding.space.names, strict=True))
    return [[name_of.get(param, "") for param in group["params"]] for group in groups]


def indices_in(saved: StateDict, binding: Binding, groups: Groups) -> list[Any]:
    """The key of each covered parameter in a state dict's "state"."""
    index_of = {
        param: index
        for group, own in zip(groups, saved["param_groups"], strict=True)
        for param, index in zip(group["params"], own["params"], strict=True)
    }
    return [index_of[param] for param in binding.params]


def stamp(plain: StateDict, kind: str, binding: Binding, groups: Groups) -> StateDict:
    """Adds the subspace's identity, never its basis, and the residuals of 16-bit parameters."""
    mark = {"version": VERSION, "optimizer": kind, "subspace": binding.space.identity}
    saved_groups = [
        {**saved, _STAMP: {**mark, "tensors": names}}
        for saved, names in zip(plain["param_groups"], _tensor_names(binding, groups), strict=True)
    ]
    state = dict(plain["state"])
    residuals = binding.shaped_residuals() if binding.sharding.applies else binding.residuals
    for index, residual in zip(indices_in(plain, binding, groups), residuals, strict=True):
        if residual is not None:
            state[index] = {**state.get(index, {}), _RESIDUAL: residual}
        elif plain["state"]:  # torch.distributed.checkpoint looks for every parameter's entry
            state.setdefault(index, {})
    return {**plain, "state": state, "param_groups": saved_groups}


def unstamp(
    saved: StateDict, kind: str, binding: Binding, groups: Groups
) -> tuple[StateDict, Tensors]:
    """Checks that `saved` belongs to this optimizer; returns the plain dict and the residuals."""
    marks = [group.get(_STAMP, {}) for group in saved.get("param_groups", [{}])]
    for mark in marks:
        if mark.get("version", VERSION) > VERSION:
            raise InputError(
                f"The optimizer state has format version {mark['version']}, newer than this "
                f"release reads ({VERSION}). Upgrade subgd_fast."
            )
        if mark.get("optimizer") != kind:
            raise InputError(
                f"The state was saved by {mark.get('optimizer', 'another optimizer')}, not by "
                f"{kind}. Load it into the same kind of optimizer, or start afresh."
            )
        if mark.get("subspace") != binding.space.identity:
            raise InputError(
                "The optimizer state was saved with a different subspace (or another rank, "
                "weighting or storage type). Use the one it was saved with, or start afresh."
            )
    if [list(mark["tensors"]) for mark in marks] != _tensor_names(binding, groups):
        raise InputError(
            "The optimizer state was saved with the parameters in another order or other groups. "
            "Build the optimizer as it was built then."
        )

    state = {index: dict(entry) for index, entry in saved["state"].items()}
    residuals: Tensors = []
    indices = indices_in(saved, binding, groups)
    for index, param, current in zip(indices, binding.params, binding.residuals, strict=True):
        residual = state.get(index, {}).pop(_RESIDUAL, None)
        if current is None:
            residuals.append(None)
        else:
            fresh = torch.zeros_like(current)
            residuals.append(fresh if residual is None else fresh.copy_(_own_part(residual, param)))
    plain_groups = [{k: v for k, v in g.items() if k != _STAMP} for g in saved["param_groups"]]
    state = {index: entry for index, entry in state.items() if entry}
    return {**saved, "state": state, "param_groups": plain_groups}, residuals


@torch.no_grad()
def _own_part(residual: Any, param: Any) -> torch.Tensor:
    """This process's part of a saved residual, flat. It may have been saved whole or sharded."""
    if not is_dtensor(residual):
        (held,), _ = sharding_of([""], [param])
        return residual.flatten()[held.values.start : held.values.stop]
    if not is_dtensor(param) or local(residual).shape != local(param).shape:
        raise InputError(
            "The optimizer state was saved under another sharding. Save and load it with "
            "torch.distributed.checkpoint, which shards it anew."
        )
    return local(residual).flatten()
