"""A model whose weights θ are those that a subspace covers. The rest is left alone."""

from collections.abc import Collection

import torch
from torch import nn

from ..backends.basis import Tiles
from ..engines.flat_model import FlatModel
from ..subspace.bases import TiledBasis
from ..subspace.layout import trainable
from ..subspace.matching import match_named
from ..subspace.subspace import Subspace, check_subspace


def covered_by(
    space: Subspace,
    model: nn.Module,
    device: torch.device | str | None,
    *,
    also: Collection[str] = (),
    evaluating: bool = False,
) -> tuple[FlatModel, TiledBasis]:
    """θ holds the parameters `also` in any case, with zeros in V where the subspace has no rows."""
    check_subspace(space)
    params, named = trainable(model), model.named_parameters(remove_duplicate=False)
    covered = set(match_named(space.contents.layout, named, partial=True))
    only = {name for name, param in params.items() if param in covered}
    flat = FlatModel(model, device, only=only, evaluating=evaluating)
    tiles = space.for_model(flat.module).storage
    if not only.issuperset(also):
        rows = dict(zip(flat.layout.names, tiles.dense().split(flat.layout.sizes), strict=True))
        flat = FlatModel(model, device, only={*only, *also}, evaluating=evaluating)
        zeros = torch.zeros(1, tiles.rank, device=space.device)
        sizes = zip(flat.layout.names, flat.layout.sizes, strict=True)
        tiles = Tiles.from_dense(torch.cat([rows.get(n, zeros.expand(m, -1)) for n, m in sizes]))
    return flat, TiledBasis(tiles.to(flat.device))
