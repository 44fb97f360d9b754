"""From a model's probabilities back to the logits on which the likelihoods of labels work."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST = 1e-30  # below it, float32 no longer holds a probability's derivative
_BELOW_ONE = 1 - 2.0**-24


class Link(NamedTuple):
    logits: Callable[[Tensor], Tensor]  # of the probabilities
    slope: Callable[[Tensor], Tensor]  # d logit / d probability, as a function of the logit


def _wide(p: Tensor) -> Tensor:
    return p.to(torch.promote_types(p.dtype, torch.float32))


FROM_SOFTMAX = Link(lambda p: _wide(p).clamp_min(_LEAST).log(), lambda f: (-f).exp())
FROM_SIGMOID = Link(
    lambda p: _wide(p).clamp(_LEAST, _BELOW_ONE).logit(), lambda f: 2 + 2 * f.cosh()
)
