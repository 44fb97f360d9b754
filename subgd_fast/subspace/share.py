"""The columns of D, and so the rows of V, that each process of a decomposition works on."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..backends.basis import Tiles, round_rows_up, split_rows
from ..ranks import ALONE, Ranks


@dataclass(frozen=True)
class Share:
    """One process's columns. With very few parameters, some processes get none."""

    size: int  # the number of columns of all processes together
    processes: Ranks = ALONE

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A `Sketch` that an earlier release pickled has `ranks` in place of `processes`."""
        vars(self).update({"processes" if k == "ranks" else k: v for k, v in state.items()})

    @property
    def columns(self) -> slice:
        return split_rows(self.size, self.processes.count)[self.processes.index]

    @property
    def count(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def widest(self) -> int:
        """An upper bound on the `count` of every process."""
        return min(self.size, round_rows_up(-(-self.size // self.processes.count)))

    def complete(self, basis: Tiles, mean: Tensor) -> None:
        """Exchanges rows, so that every process has the whole basis and the whole mean."""
        for index, rows in enumerate(split_rows(self.size, self.processes.count)):
            part = basis.part(rows)
            for tensor in (part.values, part.scales, mean[rows]):
                if tensor is not None:
                    self.processes.spread(tensor, index)
