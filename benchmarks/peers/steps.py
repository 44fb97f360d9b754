"""θ ← θ − lr · V diag(w) Vᵀ g for one model, with none of torch.optim's overhead."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from subgd_fast.backends.basis import TILE, Tiles, unit_of

Step = Callable[[Sequence[Tensor]], None]  # of the gradients


def eager_step(params: Sequence[Tensor], V: Tensor, w: Tensor, lr: float) -> Step:
    """Builds the step in eager torch, with its buffers allocated beforehand."""
    targets, Vt = [param.detach() for param in params], V.T
    g, change = V.new_empty((2, len(V)))
    pieces = _shaped_like(change, params)

    def step(grads: Sequence[Tensor]) -> None:
        torch.cat([grad.view(-1) for grad in grads], out=g)
        torch.mv(V, torch.mv(Vt, g).mul_(w), out=change)
        torch._foreach_add_(targets, pieces, alpha=-lr)

    return step


def compiled_step(params: Sequence[Tensor], basis: Tiles, w: Tensor, lr: float) -> Step:
    """Builds the step with torch.compile, on our own tiles and storage type, which the compiled
    code decodes as it reads."""
    targets, scales = [param.detach() for param in params], basis.scales
    factors = -lr * w * unit_of(basis.values.dtype) ** 2

    @torch.compile(fullgraph=True, dynamic=False)
    def change_for(g: Tensor) -> Tensor:
        by_tile = (basis.values * pad(g, (0, -len(g) % TILE)).view(-1, 1, TILE)).sum(dim=2)
        c = factors * (by_tile if scales is None else by_tile * scales).sum(dim=0)
        return (basis.values * (c if scales is None else c * scales)[..., None]).sum(dim=1)

    g = factors.new_empty(basis.size)

    def step(grads: Sequence[Tensor]) -> None:
        change = change_for(torch.cat([grad.view(-1) for grad in grads], out=g))
        torch._foreach_add_(targets, _shaped_like(change.view(-1)[: len(g)], targets))

    return step


def _shaped_like(flat: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([param.numel() for param in params])
    return [piece.view_as(param) for piece, param in zip(pieces, params, strict=True)]
