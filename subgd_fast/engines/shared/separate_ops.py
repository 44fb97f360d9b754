"""Stand-ins for the ops through which the tasks of one batch would affect each other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...reference.randomness import dropout_factors, mix
from .weights import Pass

_LOSSES = {
    *(functional.cross_entropy, functional.nll_loss, functional.mse_loss, functional.l1_loss),
    *(functional.smooth_l1_loss, functional.binary_cross_entropy_with_logits),
}


class SeparateOps(TorchFunctionMode):
    """Gives each task the randomness of its key, and a loss of its own.

    Attributes:
        splits_losses: whether a loss function is to return one number for each task.
        has_split: whether one has.
    """

    def __init__(self, during: Pass, keys: Tensor, seed: Callable[[int], object] | None) -> None:
        """`seed` is that of a `private_generator`. It is None if the model draws nothing."""
        super().__init__()
        self._during, self._segments, self._keys, self._seed = during, during.segments, keys, seed
        self.splits_losses = self.has_split = False
        if seed is not None:
            self._key_list = keys.tolist()
            self._note_draws(0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.splits_losses and func in _LOSSES:
            self.has_split = True
            pairs = zip(*map(self._segments.split, args[:2]), strict=True)
            return torch.stack([func(*pair, *args[2:], **kwargs) for pair in pairs])
        if self._seed is not None:
            if func is functional.dropout:
                return self._dropout(*args, **kwargs)
            if func is functional.scaled_dot_product_attention:
                return self._attention(*args, **kwargs)
        return func(*args, **kwargs)

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        """With the masks that the other engines give these keys."""
        if not training or p == 0:
            return input
        self._note_draws(draw := self._next_draw())
        parts = self._segments.split(input.detach())
        entries = torch.arange(max(part.numel() for part in parts), device=input.device)
        factors = dropout_factors(self._keys[:, None], draw, entries, p, input)
        if not self._segments.are_even:
            factors = torch.cat([f[: x.numel()] for f, x in zip(factors, parts, strict=True)])
        factors = factors.view(input.shape)
        return input.mul_(factors) if inplace else input * factors

    def _attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *rest: Any,
        **more: Any,
    ) -> Tensor:
        """Its dropout is within the kernel, so each task has a call and a seed of its own."""
        attend, segments = functional.scaled_dot_product_attention, self._segments
        if not dropout_p or self._seed is None:
            return attend(q, k, v, attn_mask, dropout_p, *rest, **more)
        draw, results = self._next_draw(), []
        by_sample = attn_mask is not None and attn_mask.ndim == q.ndim and len(attn_mask) == len(q)
        masks = segments.split(attn_mask) if by_sample else [attn_mask] * len(segments)
        for key, *own in zip(self._key_list, *map(segments.split, (q, k, v)), masks, strict=True):
            self._seed(_seed_of(key, draw))
            results.append(attend(*own, dropout_p, *rest, **more))  # type: ignore[call-arg]
        self._note_draws(draw)
        return torch.cat(results)

    # The draws are counted in the generator's seed. Gradient checkpointing puts that back before it
    # runs a block again, so the block gets the same masks.

    def _note_draws(self, count: int) -> None:
        assert self._seed is not None
        self._seed(_seed_of(self._key_list[0], count))

    def _next_draw(self) -> int:
        self._during.has_varied = True
        return (torch.initial_seed() >> 32) + 1


def _seed_of(key: int, draw: int) -> int:
    return draw << 32 | int(mix(torch.tensor(key, device="cpu"), draw)) & 0xFFFFFFFF
