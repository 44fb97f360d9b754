"""A store of rows of bytes that forgets the oldest."""

from collections import OrderedDict
from collections.abc import Hashable

import torch
from torch import Tensor

from ...backends.basis import allocate


class Ring:
    """It is one allocation. Rows of their own would outlive the activations around them, and leave
    the heap in pieces of many times their size."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._memory, self._end = allocate((size,), torch.uint8, device), 0
        self._places = OrderedDict[Hashable, slice]()  # the oldest first

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def __getitem__(self, key: Hashable) -> Tensor:
        """A view, which the next `put` may overwrite."""
        return self._memory[self._places[key]]

    def put(self, key: Hashable, row: Tensor) -> None:
        if len(row) > len(self._memory):
            return
        if self._end + len(row) > len(self._memory):
            self._forget(slice(self._end, len(self._memory)))
            self._end = 0
        self._forget(place := slice(self._end, self._end + len(row)))
        self._memory[place], self._places[key], self._end = row, place, place.stop

    def _forget(self, span: slice) -> None:
        """The rows that start in it. They are the oldest."""
        while self._places:
            oldest, place = next(iter(self._places.items()))
            if not span.start <= place.start < span.stop:
                return
            del self._places[oldest]
