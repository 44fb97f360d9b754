"""The rows of many groups, in one array."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Rows:
    """Each group's rows lie together, the oldest first. A group may have none."""

    x: np.ndarray  # [N, d]
    y: np.ndarray  # [N]
    w: np.ndarray  # [N]
    counts: np.ndarray  # [G]

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def starts(self) -> np.ndarray:
        return self.counts.cumsum() - self.counts

    @cached_property
    def owners(self) -> np.ndarray:
        """[N]: the position of each row's group."""
        return np.repeat(np.arange(len(self)), self.counts)

    def slices(self) -> Iterator[slice]:
        return map(slice, self.starts.tolist(), self.counts.cumsum().tolist())

    def sums(self, values: np.ndarray) -> np.ndarray:
        """[G]: of one value for each row."""
        return np.bincount(self.owners, values, len(self))

    def places_of(self, groups: np.ndarray) -> np.ndarray:
        counts = self.counts[groups]
        shifts = self.starts[groups] - (counts.cumsum() - counts)
        return np.repeat(shifts, counts) + np.arange(counts.sum())

    def of_groups(self, groups: np.ndarray) -> "Rows":
        return self.at(self.places_of(groups), self.counts[groups])

    def in_groups(self, places: list[np.ndarray]) -> "Rows":
        """A group for each list of row numbers."""
        return self.at(np.concatenate(places), np.array([len(some) for some in places]))

    def at(self, places: np.ndarray, counts: np.ndarray) -> "Rows":
        return Rows(self.x[places], self.y[places], self.w[places], counts)
