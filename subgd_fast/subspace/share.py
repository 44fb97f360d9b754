"""The columns of D, and so the rows of V, that each rank of a decomposition works on."""

from dataclasses import dataclass

from torch import Tensor

from ..backends.basis import Basis, round_rows_up, split_rows
from ..ranks import ALONE, Ranks


@dataclass(frozen=True)
class Share:
    """One process's columns. With very few parameters, some processes get none."""

    size: int  # of the whole
    ranks: Ranks = ALONE

    @property
    def columns(self) -> slice:
        return split_rows(self.size, self.ranks.count)[self.ranks.index]

    @property
    def count(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def widest(self) -> int:
        """No rank's count is above this."""
        return min(self.size, round_rows_up(-(-self.size // self.ranks.count)))

    def complete(self, basis: Basis, mean: Tensor) -> None:
        """Fills in the other ranks' rows."""
        for index, rows in enumerate(split_rows(self.size, self.ranks.count)):
            part = basis.part(rows)
            for tensor in (part.values, part.scales, mean[rows]):
                if tensor is not None:
                    self.ranks.spread(tensor, index)
