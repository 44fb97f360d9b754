"""The columns of D, and so the rows of V, that each rank of a decomposition works on."""

from dataclasses import dataclass

from torch import Tensor

from ..backends.basis import TILE, Basis, count_tiles
from ..ranks import ALONE, Ranks


@dataclass(frozen=True)
class Share:
    """Shares are whole tiles. With more ranks than tiles, some are empty."""

    size: int  # of the whole
    ranks: Ranks = ALONE

    @property
    def columns(self) -> slice:
        return self._columns_of(self.ranks.index)

    @property
    def count(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def widest(self) -> int:
        """No rank's count is above this."""
        return min(self.size, TILE * -(-count_tiles(self.size) // self.ranks.count))

    def complete(self, basis: Basis, mean: Tensor) -> None:
        """Fills in the other ranks' rows."""
        for index in range(self.ranks.count):
            rows = self._columns_of(index)
            part = basis.part(rows)
            for tensor in (part.values, part.scales, mean[rows]):
                if tensor is not None:
                    self.ranks.spread(tensor, index)

    def _columns_of(self, index: int) -> slice:
        tiles = self.ranks.part(range(count_tiles(self.size)), index)
        return slice(TILE * tiles.start, min(TILE * tiles.stop, self.size))
