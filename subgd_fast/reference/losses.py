"""The losses that native engines run, as descriptions that also evaluate themselves."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .networks import ACTIVATIONS


@dataclass(frozen=True)
class Loss:
    """`scale` times the mean of one term for each target."""

    kind: str  # see `_terms`
    scale: float = 1.0
    delta: float = 1.0  # Huber's; or what keeps a rate or a variance above 0
    ignored: int = -100  # a label that cross-entropy leaves out
    weighted: bool = False  # the targets are then floats, and are followed by a factor for each
    # A Gaussian's variances are link(the second half of the outputs) + offset.
    link: str = "none"  # or "exp" or "softplus"
    offset: float = 0.0

    @property
    def takes_labels(self) -> bool:
        """Whether the targets are int64 [samples, steps, 1]."""
        return self.kind == "cross_entropy" and not self.weighted

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """If all labels are ignored, the loss is 0."""
        if self.weighted:
            targets, factors = targets.chunk(2, dim=-1)
            terms = self._terms(outputs, targets).where(factors != 0, 0)
            return self.scale * (factors * terms).mean()
        terms = self._terms(outputs, targets)
        if self.takes_labels:
            return self.scale * terms.sum() / (targets != self.ignored).sum().clamp_min(1)
        return self.scale * terms.mean()

    def _terms(self, y: Tensor, t: Tensor) -> Tensor:
        match self.kind:
            case "squared":
                return (y - t) ** 2
            case "absolute":
                return (y - t).abs()
            case "huber":
                r = (y - t).abs()
                return torch.where(r < self.delta, r**2 / 2, self.delta * (r - self.delta / 2))
            case "cross_entropy":
                logits, labels = y.flatten(0, 1), t.flatten().long()
                return functional.cross_entropy(
                    logits, labels, ignore_index=self.ignored, reduction="none"
                ).view(t.shape)
            case "logistic":
                return -t * functional.logsigmoid(y) - (1 - t) * functional.logsigmoid(-y)
            case "binary":
                return functional.binary_cross_entropy(y, t, reduction="none")
            case "poisson":
                return y.exp() - t * y
            case "poisson_rate":
                return y - t * (y + self.delta).log()
        assert self.kind == "gaussian"
        means, raw = y.chunk(2, dim=-1)
        variances = (raw if self.link == "none" else ACTIVATIONS[self.link](raw, 1)) + self.offset
        # As in torch, the gradient passes the bound.
        variances = variances + (variances.clamp_min(self.delta) - variances).detach()
        return (variances.log() + (means - t) ** 2 / variances) / 2
