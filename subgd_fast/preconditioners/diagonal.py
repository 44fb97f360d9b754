"""A rate for each weight."""

from torch import Tensor, nn

from ..errors import InputError, check_count
from ..subspace.layout import Layout, trainable
from ..subspace.sources import checked_deltas
from ..subspace.spectrum import check_moved
from .base import Preconditioner


class Diagonal(Preconditioner):
    """P = diag(rates), for `rates` [n]."""

    rates: Tensor

    def __init__(self, model: nn.Module, rates: Tensor) -> None:
        super().__init__(model)
        if not isinstance(rates, Tensor) or rates.shape != (self.layout.size,):
            raise InputError(f"rates must be one tensor of {self.layout.size} numbers.")
        if not rates.isfinite().all():
            raise InputError("The rates are not finite. Leave out the tasks that diverged.")
        self.register_buffer("rates", rates.detach().float().clone())

    @classmethod
    def from_deltas(cls, deltas: Tensor, model: nn.Module, rank: int | None = None) -> "Diagonal":
        """The subspace of the `rank` axes along which the tasks moved most: diag(C) / trace(C)."""
        D = checked_deltas(deltas, Layout.of(trainable(model)).size).flatten(0, -2)
        squares = D.double().square().mean(dim=0)
        check_moved(float(squares.sum()))
        rates = squares / squares.sum()
        if rank is not None:
            check_count("rank", rank, 1)
            rates[rates.argsort(descending=True, stable=True)[rank:]] = 0
        return cls(model, rates)

    def forward(self, g: Tensor) -> Tensor:
        return g * self.rates
