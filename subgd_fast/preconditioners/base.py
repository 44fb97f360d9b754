"""What every preconditioner offers."""

import torch
from torch import Tensor, nn

from ..errors import InputError, some_of
from ..subspace.layout import Layout, trainable


class Preconditioner(nn.Module):
    """The P of θ ← θ − lr · P g. Calling it maps gradients [T, n], laid out as `deltas` are.

    Pass it to `adapt` or `tune` in place of a subspace, or use `apply_to` in a loop of your own.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.layout = Layout.of(trainable(model))

    def check_fits(self, model: nn.Module) -> None:
        """Raises InputError unless the model trains the tensors that this was made for."""
        theirs, ours = (
            list(zip(layout.names, layout.shapes, strict=True))
            for layout in (Layout.of(trainable(model)), self.layout)
        )
        if theirs != ours:
            odd = sorted({name for name, _ in set(theirs) ^ set(ours)}) or ["their order"]
            raise InputError(
                f"The model and the preconditioner disagree about {some_of(odd)}. Pass the model "
                "that it was made for, with the same layers frozen."
            )

    @torch.no_grad()
    def apply_to(self, model: nn.Module) -> None:
        """Replaces the gradients g by P g. Call it between `backward()` and `optimizer.step()`."""
        self.check_fits(model)
        params = list(trainable(model).values())
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
        g = self._as_own(torch.cat([grad.flatten() for grad in grads]))
        pieces = self.layout.unflatten(self(g[None])[0]).values()
        for param, piece in zip(params, pieces, strict=True):
            param.grad = piece.to(param)

    @torch.no_grad()
    def gain(self) -> float:
        """About the largest factor by which it stretches a gradient."""
        generator = torch.Generator().manual_seed(0)
        g = self._as_own(torch.randn(1, self.layout.size, generator=generator, device="cpu"))
        for _ in range(8):
            g = self(g / g.norm().clamp_min(1e-30))
        return float(g.norm()) or 1.0

    def _as_own(self, g: Tensor) -> Tensor:
        """On its device and in its precision. A subclass may hold only a mask, or nothing."""
        own = [*self.parameters(), *self.buffers(), g]
        return g.to(own[0].device, next(t.dtype for t in own if t.is_floating_point()))

    def _join(self, pieces: list[Tensor]) -> Tensor:
        return torch.cat([piece.reshape(len(piece), -1) for piece in pieces], dim=1)
