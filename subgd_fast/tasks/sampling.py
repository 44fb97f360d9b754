"""Drawing samples at random, in ways that depend on the seed and not on torch's generator."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..reference.randomness import mix
from .batch import Batch
from .ragged import Ragged
from .task_set import TaskSet

_JOINED_BYTES = 64 << 20
_DRAWN_TOGETHER = 64  # iterations


class Pool:
    """Gives any rows of any tasks, whose samples must be of one kind.

    Tasks of up to `most_bytes` in all are joined, so that one lookup serves them all.
    """

    def __init__(self, tasks: TaskSet, device: torch.device, most_bytes: float = math.inf) -> None:
        check_alike(tasks)
        self._tasks, self._device = tasks, device
        self._joined: list[Tensor] | None = None
        size = sum(part.nbytes for fields in tasks.tasks for part in fields)
        if not tasks.datasets and size <= most_bytes:
            columns = zip(*tasks.to(device).tasks, strict=True)
            self._joined = [torch.cat([part.to(device) for part in column]) for column in columns]
            lengths = torch.tensor(tasks.lengths, device=device)
            self._starts = lengths.cumsum(0) - lengths

    def rows(self, tasks: Tensor, rows: Tensor) -> Batch:
        """Rows [B, m] of the tasks [B], or rows [N] with the task [N] of each."""
        if self._joined is not None:
            return self._at(self._places(tasks, rows))
        if not rows.numel():
            empty = (part.new_empty(*rows.shape, *part.shape[1:]) for part in self._tasks.tasks[0])
            return Batch(self._tasks.form, tuple(empty))
        by_row = tasks.repeat_interleave(rows[0].numel())
        owners, counts = by_row.unique_consecutive(return_counts=True)
        parts = map(self._tasks.read, owners.tolist(), rows.flatten().cpu().split(counts.tolist()))
        fields = (torch.cat(column).unflatten(0, rows.shape) for column in zip(*parts, strict=True))
        return Batch(self._tasks.form, tuple(part.to(self._device) for part in fields))

    def each(self, tasks: Tensor, rows: Tensor) -> Iterator[Batch]:
        """`rows` for each entry along axis 0 of both, which is quicker than one by one."""
        if self._joined is None:
            return map(self.rows, tasks, rows)
        return map(self._at, self._places(tasks, rows))

    def _places(self, tasks: Tensor, rows: Tensor) -> Tensor:
        starts = self._starts[tasks.to(self._device)]
        return rows.to(self._device) + (starts[..., None] if rows.ndim > tasks.ndim else starts)

    def _at(self, places: Tensor) -> Batch:
        assert self._joined is not None
        flat, shape = places.flatten(), places.shape  # index_select is twice as fast as indexing
        fields = (x.index_select(0, flat).view(*shape, *x.shape[1:]) for x in self._joined)
        return Batch(self._tasks.form, tuple(fields))


def check_alike(tasks: TaskSet) -> None:
    for task in tasks.one_of_each:
        for path, own, first in zip(tasks.form.paths, tasks.tasks[task], tasks.tasks[0]):  # noqa: B905
            if (own.shape[1:], own.dtype) != (first.shape[1:], first.dtype):
                raise InputError(
                    f"The {path} of {tasks.label(task)} are {own.dtype} {list(own.shape)}, which "
                    f"is another shape or dtype than those of {tasks.label(0)}, {first.dtype} "
                    f"{list(first.shape)}. Only their lengths may differ."
                )


def task_keys(seed: int, ids: Sequence[int], device: torch.device) -> Tensor:
    """The root of each task's dropout masks."""
    return mix(torch.tensor(seed, device=device), torch.tensor(ids, device=device))


def task_generator(seed: int, task: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64([seed, task]))


def generator_words(seed: int, ids: Sequence[int]) -> Tensor:
    """int64 [tasks, 4], from which a kernel continues each task's Shuffler."""
    words = {}
    for task in set(ids):
        pcg = task_generator(seed, task).bit_generator.state["state"]
        words[task] = (*divmod(pcg["state"], 2**64), *divmod(pcg["inc"], 2**64))
    return torch.from_numpy(np.array([words[task] for task in ids], np.uint64).view(np.int64))


class Shuffler:
    """One task's minibatches: each epoch is a new shuffle, less the samples that fill no batch."""

    def __init__(self, seed: int, task: int, length: int, batch_size: int) -> None:
        self._generator = task_generator(seed, task)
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


def check_long_enough(label: str, length: int, needed: int) -> None:
    if length < needed:
        raise InputError(
            f"The {label} has {length} samples, and an episode takes {needed}. Leave it out, or "
            "lower `shots` or `queries`."
        )


class Episodes:
    """Yields the supports and queries of `count` tasks at a time. The two share no sample."""

    def __init__(
        self, tasks: TaskSet, count: int, shots: int, queries: int, seed: int, device: torch.device
    ) -> None:
        for task in tasks.one_of_each:
            check_long_enough(tasks.label(task), tasks.lengths[task], shots + queries)
        self._pool, self._lengths = Pool(tasks, device, _JOINED_BYTES), np.array(tasks.lengths)
        self._count, self._shots, self._samples = count, shots, shots + queries
        self._random, self._device = np.random.default_rng(seed), device

    def __iter__(self) -> Iterator[tuple[Batch, Batch]]:
        while True:
            tasks = self._random.integers(len(self._lengths), size=(_DRAWN_TOGETHER, self._count))
            rows = torch.from_numpy(self._distinct_samples(self._lengths[tasks]))
            keys = torch.from_numpy(self._random.integers(2**62, size=tasks.shape)).to(self._device)
            parts = rows.tensor_split([self._shots], dim=2)
            supports, queries = (self._pool.each(torch.from_numpy(tasks), part) for part in parts)
            for support, query, key in zip(supports, queries, keys, strict=True):
                yield support.with_keys(key), query.with_keys(key)

    def _distinct_samples(self, lengths: np.ndarray) -> np.ndarray:
        """Floyd's algorithm, for all episodes at once."""
        rows = np.empty((*lengths.shape, self._samples), dtype=np.int64)
        for done in range(self._samples):
            top = lengths - self._samples + done
            drawn = self._random.integers(top + 1)
            rows[..., done] = np.where((rows[..., :done] == drawn[..., None]).any(-1), top, drawn)
        return self._random.permuted(rows, axis=-1)


class Mixed(NamedTuple):
    """The samples of some tasks, one task after another. They are a copy."""

    tasks: Tensor
    samples: Batch
    ragged: Ragged

    @property
    def targets(self) -> Tensor:
        return self.samples.fields[self.samples.form.input_count]


def mixed_batches(
    tasks: TaskSet, count: int | None, size: int | None, seed: int, device: torch.device
) -> Iterator[Mixed]:
    """`count` tasks drawn without replacement, and `size` samples of each with it. None is all."""
    count = min(count or len(tasks), len(tasks))
    size = size if size and size < max(tasks.lengths) else None
    if count == len(tasks) and size is None:
        whole, ragged = tasks.joined(range(count), device), Ragged(tasks.lengths, device)
        while True:
            inputs = tuple(map(torch.clone, whole.input_fields))
            copied = Batch(whole.form, inputs + whole.fields[len(inputs) :])
            yield Mixed(torch.arange(count, device=device), copied, ragged)
    pool, lengths = Pool(tasks, device), torch.tensor(tasks.lengths, device=device)
    drawn, generator = Ragged([size or 1] * count, device), torch.Generator().manual_seed(seed)
    while True:
        chosen = torch.randperm(len(tasks), generator=generator, device="cpu")[:count].to(device)
        if size is None:
            drawn = Ragged(lengths[chosen].tolist(), device)
            rows = torch.arange(sum(drawn.lengths), device=device) - drawn.spread(drawn.starts)
        else:
            places = torch.randint(2**62, (count, size), generator=generator, device="cpu")
            rows = (places.to(device) % lengths[chosen, None]).flatten()
        yield Mixed(chosen, pool.rows(drawn.spread(chosen), rows), drawn)
