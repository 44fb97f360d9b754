"""Tasks that do not begin at the base, but where an earlier result has left them."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.peft_model import effective_state
from ..engines.flat_model import FlatModel
from ..errors import InputError, some_of, warn
from ..subspace.bases import Basis, changes_of, coordinates_in, subspace_in
from ..tasks.form import Tasks
from ..tasks.names import listed
from ..tasks.stacks import as_stack
from .coverage import names_in
from .fleet import Start
from .task_models import TaskModels

MEAN = "mean"


def paired(
    start: Any, given: Tasks, what: str, of: str = "tasks in `start`"
) -> tuple[Start | str | None, Tasks]:
    """Lines a call's `start` up with its tasks: by name if both have names, or else by position."""
    if start is None or (isinstance(start, str) and start == MEAN):
        return start, given
    if not isinstance(start, TaskModels):
        found = repr(start) if isinstance(start, str) else f"a {type(start).__name__}"
        raise InputError(
            f"start must be the result of finetune, adapt, solve or fit_heads, or 'mean', not "
            f"{found}. To start all tasks from one model, pass that as the model."
        )
    named = any(isinstance(name, str) for name in start.names)
    if named and isinstance(given, Mapping):
        return start._start(list(given)), given
    given = given if isinstance(given, Mapping) else listed(as_stack(given), "task")
    if len(given) != len(start):
        raise InputError(
            f"There are {len(start)} {of} and {len(given)} {what}. Pass one for each, in the same "
            "order."
        )
    return start._start(None), dict(zip(start.names, given, strict=True)) if named else given


def names_of(start: Start, model: nn.Module) -> list[str]:
    """What `model` calls the tensors that the start changes. It warns if the two bases differ."""
    theirs = start.model
    try:
        names = names_in(model, theirs.layout)
    except InputError as error:
        raise InputError(
            f"`start` was adapted from another model, with {some_of(theirs.layout.names, 2)} in "
            "other places or shapes. Pass its base, which for fitted heads is their `base`."
        ) from error
    (weights, adapters), (own_weights, own_adapters) = (
        effective_state(theirs.module, theirs.layout.names),
        effective_state(model, names),
    )
    known, own = weights | adapters, own_weights | own_adapters
    pairs = ((known[name].to(own[name]), own[name]) for name in known.keys() & own.keys())
    if adapters.keys() != own_adapters.keys() or not all(torch.equal(*pair) for pair in pairs):
        warn(
            "The model's weights or adapters are not those that `start` was adapted from, and its "
            "tasks will be added to them as they are. Pass that model, or it with a fresh adapter."
        )
    return names


def rows_in(basis: Basis, flat: FlatModel, start: Start, names: list[str], kept: bool) -> Tensor:
    """The start's coefficients in a basis that has a coordinate for each weight that it changes, or
    that has `kept` its subspace. `names` are those of its tensors in `flat`."""
    rows = torch.zeros(len(start.coefficients), basis.rank, dtype=flat.dtype, device=flat.device)
    source, c = start.basis, start.coefficients
    if kept and (subspace := subspace_in(source)):
        c, rows[:, -subspace.rank :] = c.tensor_split([-subspace.rank], dim=1)
        if (own := coordinates_in(source)) is None:
            return rows
        source = own
    head = coordinates_in(basis)
    assert head is not None
    size_of = dict(zip(flat.layout.names, flat.layout.sizes, strict=True))
    in_head = head.names(flat.layout)
    first = dict(
        zip(in_head, accumulate(map(size_of.__getitem__, in_head), initial=0), strict=False)
    )
    renamed = dict(zip(start.model.layout.names, names, strict=True))
    for name, change, _ in changes_of(source, start.model.layout, c):
        own_name = renamed[name]
        rows[:, first[own_name] : first[own_name] + size_of[own_name]] += change.dense().to(rows)
    return rows
