"""Differences between checkpoints and their base, read while the previous block is worked on."""

from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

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
        self._fixed_bytes += max(entry.scratch_bytes for entry in everything)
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
        return self._fixed_bytes + width * (2 * block + 24)  # and one row being converted

    def blocks(self, tasks: range, width: int) -> Iterator[Differences]:
        if not (width := min(width, self.size)):
            return
        buffers = [
            (
                allocate((len(tasks), width), self._values_dtype),
                allocate((width,), self._base_dtype),
            )
            for _ in range(2)
        ]
        with ThreadPoolExecutor(1) as thread:
            upcoming = thread.submit(self._read, tasks, 0, *buffers[0])
            for number, stop in enumerate(range(width, self.size + width, width), start=1):
                block = upcoming.result()
                if stop < self.size:
                    upcoming = thread.submit(self._read, tasks, stop, *buffers[number % 2])
                yield block

    def base_digests(self) -> tuple[str, ...]:
        """The digest of each tensor of the base. It refuses values that are not finite."""

        def checked(name: str, entry: Entry) -> Iterator[Tensor]:
            for start in range(0, entry.size, _CHECK_BLOCK):
                block = entry.read(start, _CHECK_BLOCK)
                if not block.sum().isfinite() and not block.isfinite().all():
                    raise not_finite(self._aligned.base_label, name)
                yield block

        # Each process takes the tensors that start among its columns.
        processes, last = self.share.processes, self.layout.size - 1 - self.share.columns.start
        own = [
            digest_blocks(checked(name, entry))
            for name, entry, start in zip(
                self.layout.names, self._aligned.base, self._starts, strict=False
            )
            if 0 <= min(start, last) < self.size
        ]
        return tuple(" ".join(processes.texts(" ".join(own))).split())

    def sample_of_base(self) -> str:
        """A digest of each tensor's first values."""
        return digest_blocks(entry.read(0, 64) for entry in self._aligned.base if entry.size)

    def blame(self, tasks: list[int], start: int, stop: int) -> InputError:
        label = self._aligned.labels[tasks[0]]
        for index, offset, columns in self._spans(start, stop - start):
            entry = self._aligned.tasks[tasks[0]][index]
            if entry and not entry.read(offset, columns.stop - columns.start).isfinite().all():
                return not_finite(label, self.layout.names[index])
        return InputError(f"{label} is so far from the base that float32 overflows. Leave it out.")

    def _spans(self, start: int, count: int) -> Iterator[tuple[int, int, slice]]:
        """For each tensor in a block: its index, where in it the block begins, and its columns."""
        index = bisect_right(self._starts, start) - 1
        while self._starts[index] < start + count:
            begin = max(self._starts[index], start)
            end = min(self._starts[index + 1], start + count)
            yield index, begin - self._starts[index], slice(begin - start, end - start)
            index += 1

    @torch.inference_mode()  # this thread writes to buffers of a caller that may be in that mode
    def _read(self, tasks: range, start: int, values: Tensor, base: Tensor) -> Differences:
        count = min(len(base), self.size - start)
        spans = list(self._spans(start, count))
        for index, offset, columns in spans:
            self._aligned.base[index].read_into(offset, base[columns])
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
        return Differences(values[:, :count], base[:count] if self._as_stored else None)


def not_finite(label: str, name: str) -> InputError:
    return InputError(
        f"{label} has values that are not finite (NaN or infinity) in {name!r}. Leave the file "
        "out, or the tensor with --exclude (exclude= in Python)."
    )
