"""Between the plain step and a preconditioned one."""

from torch import Tensor, nn

from ..errors import InputError, check_number
from ..subspace.subspace import Subspace, check_subspace, in_trainable_order
from .base import Preconditioner
from .per_tensor import LowRank


class Blend(Preconditioner):
    """P = plain · I + (1 − plain) · Q, where Q is a subspace's V diag(w) Vᵀ or any preconditioner.

    A little of the plain step lets a task with many samples leave the subspace.
    """

    def __init__(self, space: Subspace | Preconditioner, model: nn.Module, plain: float) -> None:
        super().__init__(model)
        check_number("plain", plain)
        if plain > 1:
            raise InputError(f"plain is a share, from 0 to 1, not {plain!r}.")
        self.plain = float(plain)
        self.inner: nn.Module
        if isinstance(space, Preconditioner):
            space.check_fits(model)
            self.inner = space
        else:
            check_subspace(space)
            self.inner = LowRank(in_trainable_order(space, model).basis(), space.weights)

    def forward(self, g: Tensor) -> Tensor:
        return self.inner(g).lerp(g, self.plain)
