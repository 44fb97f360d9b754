"""Randomness that depends on the seed, the task and the step, and not on the other tasks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..reference.randomness import mix


def task_keys(seed: int, ids: Sequence[int], device: torch.device) -> Tensor:
    """The root of each task's dropout masks."""
    return mix(torch.tensor(seed, device=device), torch.tensor(ids, device=device))


def _task_generator(seed: int, task: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64([seed, task]))


def generator_words(seed: int, ids: Sequence[int]) -> Tensor:
    """int64 [tasks, 4], from which a kernel continues each task's Shuffler."""
    words = {}
    for task in set(ids):
        pcg = _task_generator(seed, task).bit_generator.state["state"]
        words[task] = (*divmod(pcg["state"], 2**64), *divmod(pcg["inc"], 2**64))
    return torch.from_numpy(np.array([words[task] for task in ids], np.uint64).view(np.int64))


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
        self._generator = _task_generator(seed, task)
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
