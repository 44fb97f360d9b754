"""What a device can do at best, in bytes or floating-point operations per second."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from subgd_fast.backends.basis import allocate

from .timing import CPU, fastest, seconds_per_call

BARE_TRANSFER = "seconds of one read and one write"

_TRIES = 10  # for the first measurement of each limit
_BLOCK = memoryview(bytearray(os.urandom(4 << 20)))


class Limits:
    """`rates` are measured first. On a shared machine they drift, so the quick ones can be measured
    again beside a timing.

    The bandwidth is that of reading on a processor, and of copying on a GPU. `size` bytes should be
    far more than the caches hold.
    """

    def __init__(self, device: torch.device, folder: Path, size: int) -> None:
        self._device = device
        memory = allocate((size // 4,), torch.float32, device).fill_(1)
        first, second = memory.chunk(2)
        ways: dict[str, Callable[[], object]] = {"copy": partial(second.copy_, first)}
        if device == CPU:
            ways = {"sum": memory.sum, "amax": memory.amax, "dot": partial(first.dot, second)}
        self._probes = {"bandwidth": (size, ways[fastest(ways, 1, device)])}

        side = round((size / 1024) ** 0.5) * (1 if device == CPU else 6)
        for name, dtype in (("sgemm", torch.float32), ("dgemm", torch.float64)):
            square, out = torch.randn(2, side, side, dtype=dtype, device=device)
            self._probes[name] = 2 * side**3, partial(torch.mm, square, square, out=out)

        self.rates = {name: self._rate(name, _TRIES) for name in self._probes}
        if device == CPU:
            self.rates |= _disk_rates(folder / "limit", size)

    def now(self, names: Sequence[str]) -> dict[str, float]:
        """Measures the named rates again, except the disk's, which keep their first values."""
        return {n: self._rate(n, 2) if n in self._probes else self.rates[n] for n in names}

    def _rate(self, name: str, tries: int) -> float:
        amount, probe = self._probes[name]
        return amount / min(seconds_per_call(probe, 1, self._device) for _ in range(tries))


def evict(*files: Path) -> None:
    """Drops the files from the page cache, where the system can."""
    if hasattr(os, "posix_fadvise"):
        for file in files:
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_through(file: Path, size: int) -> None:
    """Writes so many bytes, and waits until they are on the disk."""
    with file.open("wb", buffering=0) as opened:
        for start in range(0, size, len(_BLOCK)):
            opened.write(_BLOCK[: size - start])
        os.fsync(opened.fileno())


def read_through(file: Path) -> None:
    with file.open("rb", buffering=0) as opened:
        while opened.readinto(_BLOCK):
            pass


def _disk_rates(file: Path, size: int) -> dict[str, float]:
    writes, reads = [], []
    for _ in range(2):
        writes.append(seconds_per_call(partial(write_through, file, size)))
        evict(file)
        reads.append(seconds_per_call(partial(read_through, file)))
        file.unlink()
    return {"disk read": size / min(reads), "disk write": size / min(writes)}
