"""Stand-ins for the two common ops through which vmap would let tasks affect each other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..reference.randomness import dropout_factors


class PerTaskOps(TorchFunctionMode):
    """`key` is the root of the task's dropout masks. `used` says whether any op was replaced."""

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self._key, self._draws = key, 0
        self.used = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.dropout:
            func = self._dropout
        elif func is functional.embedding:
            func = self._embedding
        return func(*args, **(kwargs or {}))

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        """torch's one generator would tie each task's masks to its place in the batch."""
        if not training or p == 0:
            return input
        self._draws, self.used = self._draws + 1, True
        entries = torch.arange(input.numel(), device=input.device).view(input.shape)
        factor = dropout_factors(self._key, self._draws, entries, p, input)
        return input.mul_(factor) if inplace else input * factor

    def _embedding(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        """vmap joins the tasks' tables: only the first would keep its padding row, and an index
        that is too large would reach into the next."""
        self.used = True
        if max_norm is not None or scale_grad_by_freq:
            raise NotImplementedError("an embedding has max_norm or scale_grad_by_freq")
        indices = input.reshape(-1, 1).long()
        rows = weight.gather(0, indices.expand(-1, weight.shape[1]))
        if padding_idx is not None:
            rows = torch.where(indices == padding_idx % len(weight), rows.detach(), rows)
        return rows.view(*input.shape, weight.shape[1])
