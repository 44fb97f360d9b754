"""Stand-ins for the ops through which the tasks of one batch would affect each other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...backends.networks import Unsupported
from ...reference.randomness import dropout_factors, mix
from ...tasks.form import IGNORED
from .weights import Pass, TaskWeight
from .wide import CrossEntropies, FrozenLinear, Scratch, is_wide

_LOSSES = {
    *(functional.cross_entropy, functional.nll_loss, functional.mse_loss, functional.l1_loss),
    *(functional.smooth_l1_loss, functional.binary_cross_entropy_with_logits),
}
_SELECTING = {"nonzero", "argwhere", "masked_select", "unique"}
_ORDERING = {"gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__"}
_REDUCING = {"any", "all", "sum", "__invert__", "__and__", "__or__"}
_READING = {"__bool__", "__float__", "__int__", "item", "tolist"}


class SeparateOps(TorchFunctionMode):
    """Gives each task the randomness of its key, and a loss of its own.

    Attributes:
        has_split: whether a loss function has returned one number for each of several tasks.
    """

    def __init__(
        self,
        during: Pass,
        keys: Tensor,
        seed: Callable[[int], object] | None,
        scratch: Scratch | None,
    ) -> None:
        """`seed` is that of a `borrowed_generator`. It is None if the model draws nothing."""
        super().__init__()
        self._during, self._segments, self._keys, self._seed = during, during.segments, keys, seed
        self._scratch, self.has_split = scratch, False
        if seed is not None:
            self._key_list = keys.tolist()
            self._note_draws(0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _LOSSES:
            return self._losses(func, *args, **kwargs)
        if (
            self._scratch
            and func is functional.linear
            and len(args) == 3
            and _is_frozen_head(*args)
        ):
            return FrozenLinear.apply(self._scratch, *args)
        if self._seed is not None:
            if func is functional.dropout:
                return self._dropout(*args, **kwargs)
            if func is functional.scaled_dot_product_attention:
                return self._attention(*args, **kwargs)
        result = func(*args, **kwargs)
        if len(self._segments) > 1:
            _refuse_branching_on_values(func, args, result)
        if _selects_by_value(func, args):
            parts = result if isinstance(result, tuple) else [result]
            self._segments.selected.update(len(part) for part in parts if part.ndim)
        return result

    def _losses(
        self, func: Callable[..., Tensor], input: Tensor, target: Tensor, *rest: Any, **more: Any
    ) -> Tensor:
        segments, ignored = self._segments, more.get("ignore_index", IGNORED)
        if (
            self._scratch
            and func is functional.cross_entropy
            and _is_plain(input, target, rest, more)
        ):
            labels = segments.split(target)
            losses = CrossEntropies.apply(self._scratch, input, labels, ignored)
        elif len(segments) == 1:
            return func(input, target, *rest, **more)
        else:
            pairs = zip(segments.split(input), segments.split(target), strict=True)
            losses = torch.stack([func(*pair, *rest, **more) for pair in pairs])
        self.has_split = len(segments) > 1
        return losses if self.has_split else losses[0]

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


def _refuse_branching_on_values(func: Callable[..., Any], args: Any, result: Any) -> None:
    """One branch would serve all tasks. Masks are compared for equality, and that is harmless."""
    name = getattr(func, "__name__", "")
    if not args or not isinstance(x := args[0], Tensor):
        return
    if name in _ORDERING or name in _REDUCING or name in _READING:
        of_values = x.is_floating_point() or hasattr(x, "comes_from_values")
        if of_values and name in _READING:
            raise Unsupported("the model reads a value of the whole batch, as to branch on it")
        if of_values and isinstance(result, Tensor):
            result.comes_from_values = True  # type: ignore[attr-defined]


def _selects_by_value(func: Callable[..., Any], args: Any) -> bool:
    if func is Tensor.__getitem__:
        first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        return isinstance(first, Tensor) and first.dtype == torch.bool
    return getattr(func, "__name__", "") in _SELECTING or (func is torch.where and len(args) == 1)


def _is_plain(logits: Tensor, labels: Tensor, rest: Any, more: dict[str, Any]) -> bool:
    """Whether a cross-entropy is the mean over wide rows, with no weights and no smoothing."""
    given = [value for name, value in more.items() if name != "ignore_index"]
    usual = all(isinstance(v, str | float | None) and v in (None, 0, "mean") for v in given)
    by_row = logits.ndim == 2 and labels.dtype == torch.int64 and labels.shape == logits.shape[:1]
    return (
        usual and not rest and by_row and logits.itemsize >= 4 and is_wide(logits, logits.shape[1])
    )


def _is_frozen_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    params = [weight] if bias is None else [weight, bias]
    frozen = not any(isinstance(param, TaskWeight) or param.requires_grad for param in params)
    return frozen and type(weight) is nn.Parameter and is_wide(x, len(weight))


def _seed_of(key: int, draw: int) -> int:
    return draw << 32 | int(mix(torch.tensor(key, device="cpu"), draw)) & 0xFFFFFFFF
