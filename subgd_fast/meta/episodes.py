"""Drawing batches of episodes from a pool of tasks."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..fleet.engines import Batch
from ..fleet.tasks import Task

_JOINED_BYTES = 64 << 20
_DRAWN_TOGETHER = 64  # iterations


class Episodes:
    """Yields the supports and queries of `count` tasks at a time. The two share no sample."""

    def __init__(
        self,
        tasks: Sequence[Task],
        count: int,
        shots: int,
        queries: int,
        seed: int,
        device: torch.device,
    ) -> None:
        for index, task in enumerate(tasks):
            if len(task[0]) < shots + queries:
                raise InputError(
                    f"The task {index} has {len(task[0])} samples, and an episode takes "
                    f"{shots + queries}. Leave it out, or lower `shots` or `queries`."
                )
            if any(
                (a.shape[1:], a.dtype) != (b.shape[1:], b.dtype)
                for a, b in zip(task, tasks[0], strict=True)
            ):
                raise InputError(
                    f"The samples of task {index} have another shape or dtype than those of task "
                    "0. Meta-learning batches them, so cut them to one shape."
                )
        self._tasks, self._count, self._shots, self._samples = tasks, count, shots, shots + queries
        self._random, self._device = np.random.default_rng(seed), device
        self._lengths = np.array([len(x) for x, _ in tasks])
        self._starts = self._lengths.cumsum() - self._lengths
        small = sum(x.nbytes + y.nbytes for x, y in tasks) <= _JOINED_BYTES
        self._joined = [torch.cat(part) for part in zip(*tasks, strict=True)] if small else None

    def __iter__(self) -> Iterator[tuple[Batch, Batch]]:
        while True:
            tasks = self._random.integers(len(self._tasks), size=(_DRAWN_TOGETHER, self._count))
            picks = self._distinct_samples(self._lengths[tasks])
            keys = torch.from_numpy(self._random.integers(2**62, size=tasks.shape)).to(self._device)
            for chosen, samples, key in zip(tasks, picks, keys, strict=True):
                support, query = (
                    self._gather(chosen, part) for part in np.split(samples, [self._shots], axis=1)
                )
                yield Batch(support[0], support[1], key), Batch(query[0], query[1], key)

    def _distinct_samples(self, lengths: np.ndarray) -> np.ndarray:
        """Floyd's algorithm, for all episodes at once."""
        picks = np.empty((*lengths.shape, self._samples), dtype=np.int64)
        for done in range(self._samples):
            top = lengths - self._samples + done
            drawn = self._random.integers(top + 1)
            picks[..., done] = np.where((picks[..., :done] == drawn[..., None]).any(-1), top, drawn)
        return self._random.permuted(picks, axis=-1)

    def _gather(self, tasks: np.ndarray, samples: np.ndarray) -> list[Tensor]:
        if self._joined is not None:
            rows = torch.from_numpy(self._starts[tasks, None] + samples)
            return [part[rows].to(self._device) for part in self._joined]
        pairs = list(zip(tasks, torch.from_numpy(samples), strict=True))
        return [
            torch.stack([self._tasks[task][side][rows] for task, rows in pairs]).to(self._device)
            for side in range(2)
        ]
