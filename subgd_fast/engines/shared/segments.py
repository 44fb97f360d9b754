"""Which samples of one long batch belong to which task."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...backends.networks import Unsupported
from ...tasks.buckets import padded_places


class Segments:
    """The tasks' samples follow each other on axis 0, perhaps merged with the axes behind it.

    Of one task alone nothing is assumed, so its tensors may have any layout.

    Attributes:
        selected: the lengths of tensors whose rows the model has chosen by their values. The tasks
            do not own equal parts of those.
    """

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        self.counts, self.samples = list(counts), sum(counts)
        self.selected: set[int] = set()
        self._padded: tuple[Tensor, Tensor] | None = None
        if min(counts) < max(counts):
            places, real = padded_places(counts)
            self._padded = places.to(device), real.flatten().nonzero()[:, 0].to(device)

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def are_even(self) -> bool:
        return self._padded is None

    def holds(self, x: object) -> bool:
        rows = len(x) if isinstance(x, Tensor) and x.ndim else 0
        return rows > 0 and rows % self.samples == 0 and rows not in self.selected

    def split(self, x: Tensor) -> Sequence[Tensor]:
        if len(self) == 1:
            return [x]
        self._check(x)
        return x.split([count * len(x) // self.samples for count in self.counts])

    def stacked(self, x: Tensor) -> Tensor:
        """[..., d] as [B, the longest task's rows, d]. Shorter tasks repeat their last sample."""
        if len(self) > 1:
            self._check(x)
        if self._padded is not None:
            x = x.reshape(self.samples, -1)[self._padded[0]].view(-1, x.shape[-1])
        return x.reshape(len(self), -1, x.shape[-1])

    def unstacked(self, y: Tensor, like: Tensor) -> Tensor:
        """Undoes `stacked(like)`, whatever the last axis has become."""
        shape = *like.shape[:-1], y.shape[-1]
        if self._padded is not None:
            y = y.reshape(self._padded[0].numel(), -1)[self._padded[1]]
        return y.reshape(shape)

    def divided(
        self, value: Any, loss: Tensor | None = None, within_object: bool = False
    ) -> list[Any]:
        """Each task's part of a model's outputs. `loss` among them has one number for each task."""
        if isinstance(value, Tensor):
            if value is loss:
                return list(value)
            is_state = within_object and (value.ndim == 0 or not value.numel())
            return [value] * len(self) if is_state else list(self.split(value))
        leaves, tree = tree_flatten(value)
        if not tree.is_leaf():
            parts = [self.divided(leaf, loss, within_object) for leaf in leaves]
            return [tree_unflatten([part[t] for part in parts], tree) for t in range(len(self))]
        if callable(value) or not getattr(value, "__dict__", None):
            return [value] * len(self)
        copies = [copy.copy(value) for _ in self.counts]  # such as a cache of keys and values
        for own, state in zip(copies, self.divided(vars(value), loss, True), strict=True):
            vars(own).update(state)
        return copies

    def _check(self, x: Tensor) -> None:
        if not self.holds(x):
            raise Unsupported("a layer or an output does not have the samples on axis 0")
