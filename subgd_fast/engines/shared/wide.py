"""A wide head and its cross-entropy on the CPU, where fresh memory costs as much as the product.

A batch's logits are too large for the allocator to keep, so each pass would fault in every page of
them, of their softmax and of both gradients. Here two buffers serve all passes instead.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from ...backends.basis import allocate

LEAST_WIDTH, LEAST_BYTES = 4096, 1 << 22
_MOST_IDLE = 2
_COLUMNS = 1024  # BLAS is at its peak on a result that stays in cache, and at half on a whole head


def is_wide(x: Tensor, width: int) -> bool:
    """Whether a result with these rows and this width is worth it."""
    plain = type(x) is Tensor and x.is_cpu and not torch.is_autocast_enabled("cpu")
    size = x.shape[:-1].numel() * width * x.itemsize
    return plain and width >= LEAST_WIDTH and size >= LEAST_BYTES


class Scratch:
    """Lends memory, and takes it back once no tensor lies in it."""

    def __init__(self) -> None:
        self._idle: list[Tensor] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        memory = self._idle.pop() if self._idle else None
        if memory is None or len(memory) < size:
            memory = allocate((size,), torch.uint8)
        lent = memory[:size].numpy()
        weakref.finalize(lent, self._take_back, memory)
        return torch.from_numpy(lent).view(dtype).view(*shape).detach()  # as if it were no view

    def _take_back(self, memory: Tensor) -> None:
        self._idle = sorted([*self._idle, memory], key=len)[-_MOST_IDLE:]


class FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scratch: Scratch, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.weight, y = weight, scratch.empty((*x.shape[:-1], len(weight)), x.dtype)
        for rows, out in zip(weight.split(_COLUMNS), y.split(_COLUMNS, dim=-1), strict=True):
            out.copy_(x @ rows.T)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None, None]:
        return None, grads[0] @ ctx.weight, None, None


class CrossEntropies(torch.autograd.Function):
    """Each task's mean cross-entropy. Its gradient is taken while the logits are still in cache."""

    @staticmethod
    def forward(
        ctx: Any, scratch: Scratch, logits: Tensor, labels: Sequence[Tensor], ignored: int
    ) -> Tensor:
        ctx.rows, ctx.grads = list(map(len, labels)), scratch.empty(logits.shape, logits.dtype)
        losses = []
        for z, grad, y in zip(
            logits.split(ctx.rows), ctx.grads.split(ctx.rows), labels, strict=True
        ):
            losses.append(nll_loss(torch.log_softmax(z, 1, out=grad), y, ignore_index=ignored))
            if ctx.needs_input_grad[1]:  # (softmax − one-hot) / the number of labels
                counts = y != ignored
                grad.exp_()[counts, y[counts]] -= 1
                grad *= (counts.to(grad) / counts.sum().clamp_min(1))[:, None]
        return torch.stack(losses)

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> tuple[None, Tensor, None, None]:
        grads, ctx.grads = ctx.grads, None
        with torch._C.DisableTorchFunction():  # or this would count as the model reading a value
            by_task = factors[0].tolist()
        for grad, factor in zip(grads.split(ctx.rows), by_task, strict=True):
            if factor != 1:
                grad *= factor
        return None, grads, None, None
