"""One tensor of a checkpoint, of which any range of the row-major values can be read."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ..errors import InputError
from ..storage.safetensors_file import MAX_HEADER_BYTES, File
from .names import CONV1D_NAMES

MAX_TENSORS = 100_000
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_limits(path: Path, header_bytes: int = 0, tensors: int = 0) -> None:
    """Applies the header limit of safetensors, and a limit on tensors, to every format."""
    if header_bytes > MAX_HEADER_BYTES or tensors > MAX_TENSORS:
        raise InputError(
            f"{path} is beyond the limits of a {MAX_HEADER_BYTES:,}-byte header and "
            f"{MAX_TENSORS:,} tensors. Save the model's state dict alone."
        )


@dataclass(frozen=True, slots=True)
class Entry:
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for one that torch lacks

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_difference(self) -> bool:
        """Whether the base has been subtracted already."""
        return False

    @property
    def held_bytes(self) -> int:
        """Memory that it occupies all the time."""
        return 0

    @property
    def scratch_bytes(self) -> int:
        """Memory that a read may need, however short the range."""
        return 0

    def read_into(self, start: int, out: Tensor) -> None:
        """Fills a flat tensor of any dtype with the values from `start` on."""
        raise NotImplementedError

    def read(self, start: int = 0, count: int | None = None) -> Tensor:
        """Reads up to `count` values from `start` on, as a flat float32 tensor."""
        left = self.size - start
        out = torch.empty(
            left if count is None else min(count, left), dtype=torch.float32, device="cpu"
        )
        self.read_into(start, out)
        return out


def copy_from_rows(rows: Tensor, skipped: int, out: Tensor) -> None:
    out.copy_(rows.reshape(-1)[skipped : skipped + len(out)])


def rows_holding(shape: tuple[int, ...], start: int, count: int) -> tuple[int, int, int]:
    """The range on axis 0 that holds these values, and how many come before them in it."""
    row = math.prod(shape[1:])
    return start // row, -(-(start + count) // row), start % row


@dataclass(frozen=True, slots=True)
class StoredTensor(Entry):
    """A tensor in a file. Two entries are equal if they are the same bytes, as tied weights are."""

    file: File
    offset: int
    strides: tuple[int, ...] | None = None  # None when row-major

    @property
    def scratch_bytes(self) -> int:
        return 0 if self.strides is None else 2 * self.extent(self.shape) * self._itemsize

    @property
    def _itemsize(self) -> int:
        assert self.dtype is not None
        return self.dtype.itemsize

    def extent(self, shape: tuple[int, ...]) -> int:
        """How many values of the file a tensor of this shape spans, gaps included."""
        if self.strides is None or 0 in shape:
            return math.prod(shape)
        return 1 + sum((n - 1) * stride for n, stride in zip(shape, self.strides, strict=True))

    def read_into(self, start: int, out: Tensor) -> None:
        if self.strides is None:
            stored = out if out.dtype == self.dtype else torch.empty_like(out, dtype=self.dtype)
            self.file.read_into(self.offset + start * self._itemsize, stored)
            if stored is not out:
                out.copy_(stored)
        else:
            first, stop, skipped = rows_holding(self.shape, start, len(out))
            shape = (stop - first, *self.shape[1:])
            stored = torch.empty(self.extent(shape), dtype=self.dtype, device="cpu")
            self.file.read_into(self.offset + first * self.strides[0] * self._itemsize, stored)
            copy_from_rows(stored.as_strided(shape, self.strides), skipped, out)


@dataclass(frozen=True, slots=True, eq=False)
class HeldTensor(Entry):
    tensor: Tensor
    counted: bool  # false if the memory is the caller's, or is a mapped file

    @classmethod
    def of(cls, tensor: Tensor, counted: bool) -> "HeldTensor":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach(), counted)

    @property
    def held_bytes(self) -> int:
        return self.tensor.nbytes * self.counted

    def read_into(self, start: int, out: Tensor) -> None:
        tensor = torch.atleast_1d(self.tensor)
        first, stop, skipped = rows_holding(tuple(tensor.shape), start, len(out))
        copy_from_rows(tensor[first:stop], skipped, out)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeldTensor) and self._place() == other._place()

    def __hash__(self) -> int:
        return hash(self._place())

    def _place(self) -> tuple[object, ...]:
        # On the meta device every address is 0.
        memory = self.tensor.untyped_storage() if self.tensor.is_meta else self.tensor.data_ptr()
        return memory, self.shape, self.tensor.stride(), self.dtype


@dataclass(frozen=True)
class Checkpoint:
    label: str  # for messages
    entries: dict[str, Entry]
    is_adapter: bool = False  # then what it lacks is as in the base
    ties_embeddings: bool = False  # by its config, which says more than its tensors do
    format: str | None = None  # by the metadata of a safetensors file
    # A live PeftModel under its own names, and the frozen ones: the base of its whole state dicts.
    wrapped: "tuple[Checkpoint, frozenset[str]] | None" = None

    @cached_property
    def has_conv1d(self) -> bool:
        """Whether it has Conv1D layers. nn.Linear may have their names, so biases decide."""
        for name, weight in self.entries.items():
            module = name.removesuffix(".weight")
            bias = self.entries.get(f"{module}.bias") if module.endswith(CONV1D_NAMES) else None
            if bias and weight.shape[1:] == bias.shape != weight.shape[:1]:
                return True
        return False
