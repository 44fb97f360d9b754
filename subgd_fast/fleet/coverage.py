"""A model whose weights θ are those that a subspace covers. The rest is left alone."""

from collections.abc import Collection, Sequence

import torch
from torch import nn

from ..engines.flat_model import FlatModel
from ..subspace.bases import SubspaceBasis
from ..subspace.layout import Layout, movable
from ..subspace.matching import match_named, warn_if_not_base
from ..subspace.subspace import Subspace, check_subspace
from ..subspace.tiled import TiledBasis

MOST_SOLVED_VALUES = 1 << 26


def covered_by(
    space: Subspace,
    model: nn.Module,
    device: torch.device | str | None,
    *,
    also: Collection[str] = (),
    evaluating: bool = False,
) -> tuple[FlatModel, SubspaceBasis]:
    """θ holds the parameters `also` in any case, with zeros in V where the subspace has no rows."""
    check_subspace(space)
    layout, may_move = space.contents.layout, movable(model)
    names = names_in(model, layout)
    warn_if_not_base(space.contents.base_digests, [model.get_parameter(name) for name in names])
    only = {*(name for name in names if name in may_move), *also}
    flat = FlatModel(model, device, only=only, evaluating=evaluating)
    return flat, placed(space.operator, layout, names, flat)


def in_tiles_for_solve(V: SubspaceBasis) -> TiledBasis | None:
    """solve works on one dense basis. None if V has another form, and is too large for that."""
    fits = isinstance(V, TiledBasis) or V.size * V.rank <= MOST_SOLVED_VALUES
    return V.tiled() if fits else None


def names_in(model: nn.Module, layout: Layout) -> list[str]:
    """What the model calls each of these tensors."""
    own = {param: name for name, param in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return [own[param] for param in match_named(layout, named, partial=True)]  # type: ignore[index]


def placed(
    V: SubspaceBasis, layout: Layout, names: Sequence[str], flat: FlatModel
) -> SubspaceBasis:
    """V, whose rows are those of `layout`, with the rows of θ. `names` are as from `names_in`."""
    index_of = {name: index for index, name in enumerate(names)}
    order = [index_of.get(name) for name in flat.layout.names]
    return V.arranged(layout.sizes, order, flat.layout.sizes).to(flat.device)
