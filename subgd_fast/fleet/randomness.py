"""Randomness that depends on the seed, the task and the step, and not on the other tasks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

# The multipliers of SplitMix64, as int64. Products wrap around.
_MULTIPLIERS = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def mix(key: Tensor, counter: Tensor | int) -> Tensor:
    """Hashes int64 keys with counters."""
    x = (key + 1) * _MULTIPLIERS[0] + counter
    for multiplier in _MULTIPLIERS[1:]:
        x = (x ^ x.bitwise_right_shift(32) & 0xFFFFFFFF) * multiplier
    return x ^ x.bitwise_right_shift(32) & 0xFFFFFFFF


@contextmanager
def private_generator(device: torch.device) -> Iterator[Callable[[int], object]]:
    """Yields a function that seeds torch's generator, and puts the caller's state back after."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng(
        [] if on_cpu else None, device_type="cuda" if on_cpu else device.type
    ):
        yield torch.default_generator.manual_seed if on_cpu else torch.manual_seed


class Shuffler:
    """One task's minibatches: each epoch is a new shuffle, less the samples that fill no batch."""

    def __init__(self, seed: int, task: int, length: int, batch_size: int) -> None:
        self._generator = np.random.default_rng([seed, task])
        self._length = length
        self._batch_size = batch_size
        self._pending = np.empty((0, batch_size), dtype=np.int64)

    def take(self, count: int) -> np.ndarray:
        """The sample indices [count, batch_size] of the next steps."""
        if len(self._pending) < count:
            per_epoch = self._length // self._batch_size
            epochs = -(-(count - len(self._pending)) // per_epoch)
            order = self._generator.permuted(np.tile(np.arange(self._length), (epochs, 1)), axis=1)
            fresh = order[:, : per_epoch * self._batch_size].reshape(-1, self._batch_size)
            self._pending = np.concatenate([self._pending, fresh])
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken
