"""Copies a source's blocks to a GPU, each while the one before it is worked on."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import Differences
from ..backends.queues import has_streams
from ..errors import InputError
from .sources import MatrixSource, Source


class _Lane:
    """One of two pairs of buffers, pinned and on the device. Events guard their reuse."""

    def __init__(self, device: torch.device, copy_stream: Any) -> None:
        self._device, self._copy_stream = device, copy_stream
        self._runtime = torch.get_device_module(device)
        self._copied, self._used = self._runtime.Event(), self._runtime.Event()
        self._buffers: list[tuple[Tensor, Tensor]] = []

    def send(self, block: Differences) -> Differences:
        parts = [part for part in block if part is not None]
        if not self._buffers:  # the first block is the widest
            self._buffers = [self._allocate(part) for part in parts]
            self.release()  # earlier work may still be using the memory that was just allocated
        self._copied.synchronize()
        self._used.wait(self._copy_stream)
        sent = []
        for part, buffers in zip(parts, self._buffers, strict=True):
            pinned, arrived = (buffer[: part.numel()].view(part.shape) for buffer in buffers)
            pinned.copy_(part)
            with self._runtime.stream(self._copy_stream):
                sent.append(arrived.copy_(pinned, non_blocking=True))
        self._copied.record(self._copy_stream)
        return Differences(*sent)

    def acquire(self) -> None:
        self._copied.wait(self._runtime.current_stream(self._device))

    def release(self) -> None:
        self._used.record(self._runtime.current_stream(self._device))

    def _allocate(self, part: Tensor) -> tuple[Tensor, Tensor]:
        size, pin = part.numel(), self._device.type == "cuda"
        return part.new_empty(size, pin_memory=pin), part.new_empty(size, device=self._device)


class DeviceSource:
    def __init__(self, source: Source, device: torch.device) -> None:
        self._source, self.device, self.blame = source, device, source.blame
        self.tasks, self.size, self.dtype = source.tasks, source.size, source.dtype
        self.rows_per_task = source.rows_per_task

    def buffer_bytes(self, tasks: int, width: int) -> int:
        """The memory needed on the host. The device needs as much as the pinned buffers."""
        row = min(width, self.size) * self.dtype.itemsize
        # Torch rounds each pinned buffer up to a power of two. A lane has the values and the base.
        pinned = 2 * sum(1 << (size - 1).bit_length() for size in (tasks * row, row))
        return self._source.buffer_bytes(tasks, width) + pinned

    def blocks(self, tasks: range, width: int) -> Iterator[Differences]:
        copy_stream = torch.get_device_module(self.device).Stream(self.device)
        lanes = [_Lane(self.device, copy_stream) for _ in range(2)]
        blocks = self._source.blocks(tasks, width)
        current: Differences | None = lanes[0].send(next(blocks))
        try:
            while current is not None:
                following = next(blocks, None)
                following = None if following is None else lanes[1].send(following)
                lanes[0].acquire()
                yield current
                lanes[0].release()
                current, lanes = following, lanes[::-1]
        finally:  # the buffers are about to be freed, perhaps with a copy under way
            for lane in lanes:
                lane.acquire()


def streamed_to(source: Source, device: torch.device | None) -> Source:
    if device is None or device == source.device:
        return source
    if not source.size:  # this process has no columns
        return MatrixSource(torch.empty(source.tasks, 0, device=device))
    if source.device.type != "cpu" or not has_streams(device):
        raise InputError(
            f"Differences on {source.device} cannot be streamed to {device}. Leave device= out, "
            "or stream from the CPU to a CUDA device."
        )
    return DeviceSource(source, device)
