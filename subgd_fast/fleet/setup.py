"""What a call trains and by which steps, which is settled before its tasks are read."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ..backends.interface import Slot
from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..engines.flat_model import FlatModel
from ..errors import InputError
from ..preconditioners.base import Preconditioner
from ..subspace.bases import TiledBasis
from ..subspace.subspace import Subspace
from .coverage import covered_by
from .options import Options
from .updates import Update


class Start(NamedTuple):
    """Each task begins with changes of its own to some of the base's parameters."""

    parameters: Sequence[str]
    changes: Tensor  # [T, the entries of those parameters]


class Setup(NamedTuple):
    model: nn.Module  # the caller's own
    space: Subspace | Preconditioner | None
    options: Options
    flat: FlatModel
    subspace: TiledBasis | None  # `space`, in the order of `flat`
    update: Update
    start: Start | None


def set_up(
    model: nn.Module,
    space: Subspace | Preconditioner | None,
    options: Options,
    start: Start | None = None,
) -> Setup:
    if space is not None and options.optimizer != "sgd":
        raise InputError(
            f"optimizer={options.optimizer!r} needs space=None. In a subspace, use sg.SubAdam on "
            "one model."
        )
    if space is None or isinstance(space, Preconditioner):
        flat = FlatModel(model, options.device)
        backend = select(options.backend, flat.device, flat.dtype, FleetSteps())
        if space is not None:
            space.check_fits(model)
        own = None if space is None else copy.deepcopy(space).to(flat.base).eval()
        update = Update(backend, options.optimizer, preconditioner=own)
        return Setup(model, space, options, flat, None, update, start)
    flat, basis = covered_by(space, model, options.device, also=start.parameters if start else ())
    backend = select(options.backend, flat.device, flat.dtype, FleetSteps(space.dtype))
    plan = backend.plan(basis.tiles, space.weights, [Slot("theta", (basis.size,))])
    update = Update(backend, "subgd", plan, basis.rank)
    return Setup(model, space, options, flat, basis, update, start)
