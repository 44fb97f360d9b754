"""Differences between checkpoints and their base, read while the previous block is worked on."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from threading import Event

import numpy as np
import torch
from torch import Tensor

from ..backends.basis import CPU, allocate
from ..backends.interface import Differences
from ..checkpoints.alignment import Alignment
from ..checkpoints.entries import Entry
from ..errors import InputError
from ..ranks import Ranks
from .layout import Layout, digest_blocks
from .share import Share

_BYTES_PER_ENTRY = 1000  # of the Python objects that describe one tensor of one checkpoint
_CHECK_BLOCK = 1 << 18
_SKEW = 96  # between rows, which would share their places in the caches at a power of two
_READERS = 4  # a disk or a network is only at full speed with several requests under way

_Span = tuple[int, int, slice]


class CheckpointSource:
    """Yields this process's share of the columns. `layout` and `bytes_per_pass` cover them all."""

    device, dtype, rows_per_task = CPU, torch.float32, 1

    def __init__(self, alignment: Alignment, processes: Ranks) -> None:
        self._aligned = alignment
        shapes = tuple(entry.shape for entry in alignment.base)
        self.layout = Layout(tuple(alignment.names), shapes, alignment.aliases)
        self.share = Share(self.layout.size, processes)
        self.tasks, self.size = len(alignment.tasks), self.share.count
        self._starts = list(accumulate(self.layout.sizes, initial=-self.share.columns.start))

        entries = [entry for task in alignment.tasks for entry in task]
        stored = [entry for entry in entries if entry is not None]
        dtypes = {entry.dtype or torch.float32 for entry in stored}
        wide = torch.float64 in dtypes or any(e.dtype == torch.float64 for e in alignment.base)
        # Weights of one type go from the file to the kernels as they are, and those subtract the
        # base. Anything else is made a difference while it is read.
        self._as_stored = (
            len(dtypes) == 1 and not wide and all(e and not e.is_difference for e in entries)
        )
        self._base_dtype = torch.float64 if wide else torch.float32
        self._values_dtype = dtypes.pop() if self._as_stored else torch.float32
        everything = stored + alignment.base
        self._fixed_bytes = sum(entry.held_bytes + _BYTES_PER_ENTRY for entry in everything)
        self._fixed_bytes += (scratch := max(entry.scratch_bytes for entry in everything))
        self._readers = _READERS if self._as_stored and not scratch else 1  # others need memory
        self.bytes_per_pass = sum(
            entry.size * entry.dtype.itemsize
            for entry in everything
            if entry.dtype and not entry.is_difference
        )

    def by_tensor(self) -> dict[int, "CheckpointSource"]:
        """A source for each tensor, by its index."""
        whole = self._aligned
        return {
            index: CheckpointSource(
                replace(
                    whole,
                    names=[name],
                    base=[whole.base[index]],
                    tasks=[[entries[index]] for entries in whole.tasks],
                ),
                self.share.processes,
            )
            for index, name in enumerate(whole.names)
        }

    def buffer_bytes(self, tasks: int, width: int) -> int:
        block = tasks * self._values_dtype.itemsize + self._base_dtype.itemsize
        return self._fixed_bytes + (width + _SKEW) * (2 * block + 24)  # and one row being converted

    def blocks(self, tasks: range, width: int) -> Iterator[Differences]:
        if not (width := min(width, self.size)):
            return
        buffers = [
            (
                allocate((len(tasks), width + _SKEW), self._values_dtype)[:, :width],
                allocate((width,), self._base_dtype),
            )
            for _ in range(2)
        ]
        with ThreadPoolExecutor(self._readers) as threads:

            def request(start: int) -> tuple[Differences, list[Future[None]]]:
                values, base = (
                    part[..., : self.size - start] for part in buffers[start // width % 2]
                )
                spans = list(self._spans(start, len(base)))
                reads = [threads.submit(self._read_base, spans, base)]
                for first in range(min(self._readers, len(tasks))):
                    own = slice(first, None, self._readers)
                    reads.append(threads.submit(self._read, tasks[own], spans, values[own], base))
                return Differences(values, base if self._as_stored else None), reads

            upcoming = request(0)
            for stop in range(width, self.size + width, width):
                block, reads = upcoming
                for read in reads:
                    read.result()
                if stop < self.size:
                    upcoming = request(stop)
                yield block

    def base_digests(self) -> tuple[str, ...]:
        """The digest of each tensor of the base. It refuses values that are not finite."""
        return self._of_all_processes(self._own_digests())

    @contextmanager
    def base_digests_meanwhile(self) -> Iterator[Callable[[], tuple[str, ...]]]:
        """Works them out in a thread, and yields a call that waits for them."""
        abandoned = Event()
        with ThreadPoolExecutor(1) as thread:
            own = thread.submit(self._own_digests, abandoned.is_set)
            try:
                yield lambda: self._of_all_processes(own.result())
            finally:
                abandoned.set()

    def _of_all_processes(self, own: list[str]) -> tuple[str, ...]:
        return tuple(" ".join(self.share.processes.texts(" ".join(own))).split())

    def _own_digests(self, is_abandoned: Callable[[], bool] = lambda: False) -> list[str]:
        def checked(name: str, entry: Entry) -> Iterator[Tensor]:
            for start in range(0, entry.size, _CHECK_BLOCK):
                if is_abandoned():
                    return
                block = entry.read(start, _CHECK_BLOCK)
                if not np.isfinite(block.numpy()).all():  # torch would wake a team of threads
                    raise not_finite(self._aligned.base_label, name)
                yield block

        # Each process takes the tensors that start among its columns.
        last = self.layout.size - 1 - self.share.columns.start
        return [
            digest_blocks(checked(name, entry))
            for name, entry, start in zip(
                self.layout.names, self._aligned.base, self._starts, strict=False
            )
            if 0 <= min(start, last) < self.size
        ]

    def sample_of_base(self) -> str:
        """A digest of each tensor's first values."""
        return digest_blocks(entry.read(0, 64) for entry in self._aligned.base if entry.size)

    def blame(self, tasks: list[int], start: int, stop: int) -> InputError:
        label, entries = self._aligned.labels[tasks[0]], self._aligned.tasks[tasks[0]]
        for index, offset, columns in self._spans(start, stop - start):
            own = (self._aligned.base_label, self._aligned.base), (label, entries)
            for name, entry in ((name, each[index]) for name, each in own):
                if entry and not entry.read(offset, columns.stop - columns.start).isfinite().all():
                    return not_finite(name, self.layout.names[index])
        return InputError(f"{label} is so far from the base that float32 overflows. Leave it out.")

    def _spans(self, start: int, count: int) -> Iterator[_Span]:
        """For each tensor in a block: its index, where in it the block begins, and its columns."""
        index = bisect_right(self._starts, start) - 1
        while self._starts[index] < start + count:
            begin = max(self._starts[index], start)
            end = min(self._starts[index + 1], start + count)
            yield index, begin - self._starts[index], slice(begin - start, end - start)
            index += 1

    @torch.inference_mode()  # this thread writes to buffers of a caller that may be in that mode
    def _read_base(self, spans: list[_Span], base: Tensor) -> None:
        for index, offset, columns in spans:
            self._aligned.base[index].read_into(offset, base[columns])

    @torch.inference_mode()
    def _read(self, tasks: range, spans: list[_Span], values: Tensor, base: Tensor) -> None:
        """Where it subtracts `base`, there is one reader, which has read that first."""
        for row, task in zip(values, tasks, strict=True):
            for index, offset, columns in spans:
                entry, out = self._aligned.tasks[task][index], row[columns]
                if entry is None:
                    out.zero_()
                elif self._as_stored or entry.is_difference:
                    entry.read_into(offset, out)
                else:
                    weights = torch.empty_like(base[columns])
                    entry.read_into(offset, weights)
                    torch.sub(weights, base[columns], out=out)


def not_finite(label: str, name: str) -> InputError:
    return InputError(
        f"{label} has values that are not finite (NaN or infinity) in {name!r}. Leave the file "
        "out, or the tensor with --exclude (exclude= in Python)."
    )
