"""The processes of a torch.distributed job that share one call, and how they fail together.

Every exchange starts with the same small all-reduce. A rank that has failed joins just that one,
whichever exchange the others have reached, and so they all stop with its message.
"""

import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, BinaryIO, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import InputError, RankError
from .files import PathLike, atomic_write

Distributed: TypeAlias = "bool | dist.ProcessGroup"


@dataclass(frozen=True)
class Ranks:
    """With the defaults there is one process, and no exchange does anything."""

    index: int = 0
    count: int = 1
    group: Any = None

    @classmethod
    def of(cls, distributed: Distributed) -> "Ranks":
        """True stands for the default process group."""
        if distributed is False:
            return cls()
        if not dist.is_available() or not dist.is_initialized():
            raise InputError(
                "distributed= needs a process group. Start the program with torchrun, and call "
                "torch.distributed.init_process_group() first."
            )
        if distributed is not True and not isinstance(distributed, dist.ProcessGroup):
            raise InputError(
                "distributed must be True, False or a process group that has this rank, not "
                f"{distributed!r}."
            )
        group = dist.group.WORLD if distributed is True else distributed
        return cls(dist.get_rank(group), dist.get_world_size(group), group)

    @property
    def is_alone(self) -> bool:
        """A group of one rank still exchanges, so that one GPU is enough to try NCCL."""
        return self.count == 1 and self.group is None

    @staticmethod
    def in_a_job() -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def device_for(self, own: torch.device) -> torch.device:
        """Where a tensor from `own` must lie for the group to send it."""
        if self.is_alone or f"{own.type}:" in dist.get_backend_config(self.group):
            return own
        return torch.device("cuda" if own.type == "cpu" else "cpu")

    def part(self, items: range, index: int | None = None) -> range:
        """This rank's even part, or that of rank `index`. It may be empty."""
        index = self.index if index is None else index
        return items[len(items) * index // self.count : len(items) * (index + 1) // self.count]

    def shows(self, progress: bool | None) -> bool | None:
        """One progress bar is enough."""
        return progress if self.index == 0 else False

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all, and the group stays usable."""
        try:
            yield
        except Exception as error:
            if not self.is_alone and not isinstance(error, RankError) and "told" not in vars(error):
                vars(error)["told"] = True  # for the blocks around this one
                with suppress(RankError):  # this rank's own error says more
                    self._check_in(error)
            raise
        self._check_in()

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks."""
        if self.is_alone:
            return tensor
        self._check_in()
        with self._exchanging() as device:
            dist.all_reduce(sums := tensor.to(device, copy=True).contiguous(), group=self.group)
        return sums.to(tensor.device)

    def spread(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Overwrites the tensor with that of rank `source`, and returns it."""
        if self.is_alone or not tensor.numel():
            return tensor
        self._check_in()
        with self._exchanging() as device:
            sent = tensor.to(device).contiguous()
            as_bytes = sent.view(-1).view(torch.uint8)  # gloo lacks some dtypes
            dist.broadcast(as_bytes, dist.get_global_rank(self.group, source), self.group)
        return tensor if sent is tensor else tensor.copy_(sent)

    def texts(self, own: str) -> list[str]:
        """Every rank's text."""
        self._check_in()
        return [own] if self.is_alone else self._gather(own)

    def check_same(self, arguments: Mapping[str, object]) -> None:
        """Compares each value's repr."""
        for name, value in arguments.items():
            first, *_ = texts = self.texts(repr(value))
            if odd := [index for index, text in enumerate(texts) if text != first]:
                raise InputError(
                    f"Rank {odd[0]} and rank 0 differ in {name}. Make the same call on every "
                    "rank: it divides the work itself."
                )

    @contextmanager
    def shared_file(self, path: PathLike, size: int) -> Iterator[BinaryIO]:
        """A file that all write parts of. It replaces `path` once all have finished."""
        with ExitStack() as stack:
            own = ""
            if self.count > 1:
                stack.enter_context(_ending_by_exception())
            if self.index == 0:
                own = str(stack.enter_context(atomic_write(path)))
                os.truncate(own, size)  # past its known end, an NFS client may write whole pages
            temporary = Path(self.texts(own)[0])
            if not temporary.exists():
                raise InputError(
                    f"Rank {self.index} does not see rank 0's {path}. Write to a file system that "
                    "all ranks share."
                )
            file = temporary.open("rb+")
            try:
                with file:
                    self._check_in()
                    yield file
                    os.fsync(file.fileno())
                self._check_in()
            except BaseException:
                temporary.unlink(missing_ok=True)  # rank 0 may be the one that died
                raise

    def _check_in(self, error: Exception | None = None) -> None:
        if self.is_alone:
            return
        with self._exchanging() as device:
            failures = torch.tensor([int(error is not None)], device=device)
            dist.all_reduce(failures, group=self.group)
        if failures.item():
            messages = self._gather("" if error is None else f"{type(error).__name__}: {error}")
            if error is None:
                index = next(index for index, message in enumerate(messages) if message)
                raise RankError(f"Rank {index} failed with {messages[index]}")

    def _gather(self, text: str) -> list[str]:
        with self._exchanging() as device:
            encoded = list(text.encode(errors="surrogateescape"))
            own = torch.tensor(encoded, dtype=torch.uint8, device="cpu")
            lengths = torch.zeros(self.count, dtype=torch.int64, device=device)
            lengths[self.index] = len(own)
            dist.all_reduce(lengths, group=self.group)
            rows = torch.zeros(self.count, int(lengths.max()) + 1, dtype=torch.uint8, device=device)
            rows[self.index, : len(own)] = own
            dist.all_reduce(rows, group=self.group)
        pairs = zip(rows.tolist(), lengths.tolist(), strict=True)
        return [bytes(row[:length]).decode(errors="surrogateescape") for row, length in pairs]

    @contextmanager
    def _exchanging(self) -> Iterator[torch.device]:
        """Yields the device whose tensors the group can send."""
        try:
            yield self.device_for(torch.device("cpu"))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RankError(
                "Another rank has died or stopped answering. Its own output has the cause; mend "
                f"that and run the job again. ({str(error).splitlines()[0]})"
            ) from error

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.group is not None and self.group is not dist.group.WORLD:
            raise InputError("A process group of your own cannot be pickled. Save a state_dict().")
        return Ranks.of, (self.group is not None,)


@contextmanager
def _ending_by_exception() -> Iterator[None]:
    """When a rank dies, torchrun sends the others SIGTERM, which would skip their cleaning up."""
    ours = current_thread() is main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


ALONE = Ranks()
