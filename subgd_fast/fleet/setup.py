"""What a call trains and by which steps, which is settled before its tasks are read."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backends.interface import Slot
from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..engines.flat_model import FlatModel
from ..errors import InputError
from ..preconditioners.base import Preconditioner
from ..subspace.bases import Basis, Coordinates, JoinedBasis, coordinates_in, subspace_in
from ..subspace.layout import trainable
from ..subspace.subspace import Subspace
from .coverage import covered_by, placed
from .fleet import Start
from .options import Options
from .start import names_of, rows_in
from .updates import Update


class Setup(NamedTuple):
    model: nn.Module  # the caller's own
    space: Subspace | Preconditioner | None
    options: Options
    flat: FlatModel
    basis: Basis  # of the result, over the θ of `flat`
    moving: slice  # the coefficients that training changes
    starts: Tensor | None  # the coefficients at first, unless they are zero: [T, r], or [1, r]
    update: Update  # of θ

    @property
    def update_of_coefficients(self) -> Update:
        """The same steps, for an engine that gives the gradient Vᵀg."""
        if not isinstance(self.space, Subspace):
            return Update(self.update.backend, self.options.optimizer)
        w = torch.zeros(self.basis.rank, dtype=self.flat.dtype, device=self.flat.device)
        w[self.moving] = self.space.weights
        return Update(self.update.backend, "sgd", preconditioner=w.mul)


def set_up(
    model: nn.Module,
    space: Subspace | Preconditioner | None,
    options: Options,
    start: Start | str | None = None,
) -> Setup:
    if space is not None and options.optimizer != "sgd":
        raise InputError(
            f"optimizer={options.optimizer!r} needs space=None. In a subspace, use sg.SubAdam on "
            "one model."
        )
    if space is not None and not isinstance(space, Preconditioner):
        return _in_subspace(model, space, options, start)
    if isinstance(start, str):
        raise InputError(
            "start='mean' is the mean difference of a subspace, and this call has none. Pass "
            "start=adapt(model, space, tasks, loss_fn, 0, 0, start='mean')."
        )
    return _freely(model, space, options, start)


def _in_subspace(
    model: nn.Module, space: Subspace, options: Options, start: Start | str | None
) -> Setup:
    names = names_of(start, model) if isinstance(start, Start) else []
    flat, V = covered_by(space, model, options.device, also=names)
    basis: Basis = V
    starts = None
    if isinstance(start, Start):
        earlier = subspace_in(start.basis)
        earlier = earlier and placed(earlier, start.model.layout, names, flat)
        kept = earlier is not None and earlier.stored_form() == V.stored_form()
        if apart := _changed_apart(start, names, kept):
            basis = JoinedBasis(Coordinates.of(flat.layout, apart), V)
        starts = rows_in(basis, flat, start, names, kept)
    elif start is not None:
        mean = space.operator.mean_coefficients(space.spectrum)  # before any tensor is left out
        starts = mean.to(flat.device, flat.dtype)[None]
    backend = select(options.backend, flat.device, flat.dtype, FleetSteps(space.dtype))
    update = Update(
        backend, "subgd", V.plan(backend, space.weights, [Slot("theta", (V.size,))]), V.rank
    )
    return Setup(
        model, space, options, flat, basis, slice(basis.rank - V.rank, None), starts, update
    )


def _freely(
    model: nn.Module, space: Preconditioner | None, options: Options, start: Start | None
) -> Setup:
    """The trainable parameters move. Frozen ones keep whatever the start has added to them."""
    trained = trainable(model)
    names = names_of(start, model) if start else []
    frozen = [name for name in names if name not in trained]
    flat = FlatModel(model, options.device, only={*trained, *frozen})
    backend = select(options.backend, flat.device, flat.dtype, FleetSteps())
    basis: Basis = Coordinates.of(flat.layout)
    count, earlier = sum(p.numel() for p in trained.values()), start and subspace_in(start.basis)
    kept, mask = bool(earlier and frozen), None
    if start and frozen:
        if space is not None:
            raise InputError(
                f"The start changes {frozen[0]!r}, which the preconditioner does not cover. Leave "
                "either out."
            )
        apart = [name for name in _changed_apart(start, names, kept) if name not in trained]
        basis = head = Coordinates.of(flat.layout, [*trained, *apart])
        if earlier:
            basis = JoinedBasis(head, placed(earlier, start.model.layout, names, flat))
        mask = Coordinates.of(flat.layout, trained)
    if space is not None:
        space.check_fits(model)
    own = None if space is None else copy.deepcopy(space).to(flat.device, flat.dtype).eval()
    update = Update(backend, options.optimizer, preconditioner=own, only=mask)
    starts = start and rows_in(basis, flat, start, names, kept)
    return Setup(model, space, options, flat, basis, slice(0, count), starts, update)


def _changed_apart(start: Start, names: list[str], kept: bool) -> list[str]:
    """The tensors in which the start needs coordinates, if its subspace is `kept` or is not."""
    if subspace_in(start.basis) and not kept:
        return names
    head, layout = coordinates_in(start.basis), start.model.layout
    renamed = dict(zip(layout.names, names, strict=True))
    return [renamed[name] for name in head.names(layout)] if head else []
