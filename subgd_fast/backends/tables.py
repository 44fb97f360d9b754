"""The steps of both GPU back ends, which find each tensor through a table on the device.

A tensor's entry is 24 int64 words: address, dtype, first row, end row, first piece, the residual's
address, group, the number of axes, then 8 lengths and 8 strides from the innermost axis outwards.
A piece is one tensor's part of one tile.

The settings are a word for the kernel's own use, then 10 for each group: the address of a tensor
rate or 0; as float64 the rate, weight decay, β₁, β₂ and eps; the addresses of the coefficients,
both moments and the count. SubGD has momentum in β₁, `nesterov` in β₂ and its velocity as a moment.
"""

import math
import struct
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..errors import InputError
from .basis import TILE, Tiles, count_tiles, unit_of
from .checks import check_addressable, check_exactly, check_sources, check_targets
from .interface import HALF_TYPES, Slot, SubAdamGroup, SubGDGroup, Tensors, operands
from .queues import Uploads, on_device, upload
from .strides import merged_axes

PROJECT, SUBGD, SUBADAM, BACK_PROJECT = range(4)

_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
_MOST_AXES = 8
_ENTRY_WORDS = 8 + 2 * _MOST_AXES


class Table(NamedTuple):
    words: Tensor
    entries: int
    pieces: int
    strided: bool  # whether any tensor is not contiguous


def _key_of(tensors: Tensors) -> Hashable:
    """Returns a cache key that is equal for tensors with the same table entries, or None if a
    tensor has no address."""
    try:
        return tuple(
            [None if t is None else (t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]
        )
    except RuntimeError:
        return None


class TablePlan:
    """A plan that builds the tables for a GPU's step. Its subclasses launch the kernels."""

    def __init__(self, basis: Tiles, weights: Tensor, slots: Sequence[Slot]) -> None:
        self.device, self.rank, self.size = basis.values.device, basis.rank, basis.size
        self._slots = slots
        self._starts = [0, *accumulate(math.prod(slot.shape) for slot in slots)]
        self._group_count = 1 + max(slot.group for slot in slots)
        self.values, self.unit = basis.values, unit_of(basis.values.dtype)
        self.weights = weights.to(self.device, torch.float32).contiguous()
        self.scales = self.weights if basis.scales is None else basis.scales  # unread if none
        tiles = count_tiles(self._starts[-1]), len(weights)
        check_exactly(self.values, (*tiles, TILE), self.device, "The basis", self.values.dtype)
        if self.values.dtype == torch.int8:
            check_exactly(self.scales, tiles, self.device, "The basis's scales")
        self._sources, self._targets = Uploads[Table](self.device), Uploads[Table](self.device)
        self._settings = Uploads[Tensor](self.device)

    def launch(
        self, kind: int, sources: Table, targets: Table, settings: Tensor, out: Tensor
    ) -> None:
        """`out` is [1 + groups, r + 1]: Vᵀg and whether it is finite, then each group's Δc."""
        raise NotImplementedError

    def project(self, tensors: Tensors) -> Tensor:
        with on_device(self.device):
            sources, out = self._table(tensors), self._workspace(0)
            self.launch(PROJECT, sources, sources, self._settings_of([]), out)
        return out[0, :-1]

    @torch.no_grad()
    def back_project(self, steps: Tensor, params: Tensors, residuals: Tensors) -> None:
        shape = max(len(steps), self._group_count), self.rank
        check_exactly(steps, shape, self.device, "The steps")
        with on_device(self.device):
            targets, out = self._table(params, residuals), self._workspace(len(steps))
            out[1:, :-1] = steps
            self.launch(BACK_PROJECT, targets, targets, self._settings_of([]), out)
        increment_version([param for param in params if param is not None])

    def subgd_step(
        self, params: list[Tensor], residuals: Tensors, groups: list[SubGDGroup]
    ) -> bool:
        rows = [
            (lr, decay, momentum, nesterov, 0, c, velocity, None, None)
            for lr, momentum, decay, nesterov, c, velocity in groups
        ]
        return self._step(SUBGD, params, residuals, rows)

    def subadam_step(
        self, params: list[Tensor], residuals: Tensors, groups: list[SubAdamGroup]
    ) -> bool:
        rows = [(lr, decay, b1, b2, eps, *state) for lr, b1, b2, eps, decay, *state in groups]
        return self._step(SUBADAM, params, residuals, rows)

    def _step(self, kind: int, params: list[Tensor], residuals: Tensors, groups: list[Any]) -> bool:
        # Converted rates must live until the launch.
        groups = [(self._readable(rate), *rest) for rate, *rest in groups]
        with on_device(self.device):
            sources, targets, settings, out = self._operands_of_step(params, residuals, groups)
            self.launch(kind, sources, targets, settings, out)
        increment_version([param for param in params if param.requires_grad])
        return self.device.type != "cpu" or bool(out[0, -1])

    def _operands_of_step(
        self, params: list[Tensor], residuals: Tensors, groups: list[Any]
    ) -> tuple[Table, Table, Tensor, Tensor]:
        """Checks everything that a step reads or writes."""
        if len(groups) < self._group_count:
            raise InputError("Expected settings for each parameter group.")
        grads, moved = operands(params)
        tables = self._table(grads), self._table(moved, residuals)
        return *tables, self._settings_of(groups), self._workspace(len(groups))

    def _workspace(self, groups: int) -> Tensor:
        return self.weights.new_empty((1 + groups, self.rank + 1))

    def _readable(self, rate: float | Tensor) -> float | Tensor:
        """A kernel reads a rate that is on its device, so that the host need not wait for it."""
        if not isinstance(rate, Tensor) or rate.device != self.device:
            return float(rate)
        return rate.detach().float().reshape(())

    def _table(self, tensors: Tensors, residuals: Tensors | None = None) -> Table:
        """Returns the table of these tensors. Passing `residuals` marks them as ones to be
        written."""
        uploads = self._sources if residuals is None else self._targets
        key = _key_of(tensors if residuals is None else tensors + residuals)
        make = partial(self._new_table, tensors, residuals)
        return make() if key is None else uploads.get(key, make)

    def _new_table(self, tensors: Tensors, residuals: Tensors | None) -> Table:
        role = "The gradient of" if residuals is None else "Parameter"
        if residuals is None:
            check_sources(self._slots, tensors, self.device, role)
        else:
            check_targets(self._slots, tensors, residuals, self.device)
        entries, pieces = [], 0
        for index, (slot, tensor) in enumerate(zip(self._slots, tensors, strict=True)):
            first, end = self._starts[index : index + 2]
            if tensor is None or first == end:
                continue
            label = f"{role} {slot.name!r}"
            check_addressable(tensor, label)
            axes, residual = merged_axes(tensor), 0
            if tensor.dtype not in _DTYPES or len(axes) > _MOST_AXES:
                raise InputError(
                    f"{label} has an unsupported dtype or too many strided axes. Make it a "
                    "contiguous float32, bfloat16, float16 or float64 tensor."
                )
            if residuals is not None and tensor.dtype in HALF_TYPES:
                residual = self._address(residuals[index], (end - first,), "A rounding residual")
            lengths, strides = zip(*axes, *[(1, 0)] * (_MOST_AXES - len(axes)), strict=True)
            place = tensor.data_ptr(), _DTYPES.index(tensor.dtype), first, end, pieces
            entries.append([*place, residual, slot.group, len(axes), *lengths, *strides])
            pieces += count_tiles(end) - first // TILE
        words = torch.tensor(entries or [[0] * _ENTRY_WORDS], dtype=torch.int64, device="cpu")
        strided = any(t is not None and not t.is_contiguous() for t in tensors)
        return Table(upload(words, self.device), len(entries), pieces, strided)

    def _settings_of(self, groups: list[Any]) -> Tensor:
        def make() -> Tensor:
            words = [0]
            for rate, *numbers, c, mean, square, count in groups:
                on_the_device = isinstance(rate, Tensor)
                doubles = struct.pack("5d", 0 if on_the_device else rate, *map(float, numbers))
                words += [rate.data_ptr() if on_the_device else 0, *struct.unpack("5q", doubles)]
                words += [self._address(v, (self.rank,), "The state") for v in (c, mean, square)]
                words.append(self._address(count, (), "The step count"))
            return upload(torch.tensor(words, dtype=torch.int64, device="cpu"), self.device)

        key = tuple(
            (item.data_ptr(), item.dtype, item.shape) if isinstance(item, Tensor) else item
            for group in groups
            for item in group
        )
        return self._settings.get(key, make)

    def _address(self, tensor: Tensor | None, shape: tuple[int, ...], label: str) -> int:
        if tensor is None:
            return 0
        check_exactly(tensor, shape, self.device, label)
        return tensor.data_ptr()
