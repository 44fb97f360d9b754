"""From a loss function, at one shape of outputs and targets, to a native loss."""

import math
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...reference.networks import Loss
from ..losses import LossFn
from .tracer import Function, Tracer, spellings

_OUTPUTS, _TARGETS, _RESIDUALS = "outputs", "targets", "residuals"


@dataclass(frozen=True)
class _Terms:
    """Their mean is `loss`."""

    loss: Loss


class LossTracer(Tracer):
    """Every tensor must hold one entry for each output, in their order, until the mean is taken."""

    label = "loss_fn"

    def run(self, loss_fn: LossFn, output_shape: tuple[int, ...], targets: Tensor) -> Loss:
        # Zeros, because a loss may log what it sees.
        self._outputs = self.mean(self.placeholder(*output_shape).zero_(), _OUTPUTS)
        self._targets = self.mean(self.placeholder(*targets.shape, dtype=targets.dtype), _TARGETS)
        self.classes: int | None = None
        loss = self.meaning_of(self.trace(loss_fn, self._outputs, self._targets.zero_()))
        if not isinstance(loss, Loss):
            raise self.refuse("does not end in a mean")
        return loss

    def _whole(self, tensor: Any) -> Any:
        meaning = self.meaning_of(tensor)
        count = (self._targets if meaning is _TARGETS else self._outputs).numel()
        if meaning is None or tensor.numel() != count or not tensor.is_contiguous():
            raise self.refuse("picks or reorders values, or brings in others")
        return meaning

    def _subtract(self, input: Tensor, other: Tensor) -> Tensor:
        if {self._whole(input), self._whole(other)} != {_OUTPUTS, _TARGETS}:
            raise self.refuse("subtracts other values than outputs and targets")
        if input.shape != other.shape or input.dtype != other.dtype:
            raise self.refuse("compares outputs and targets of different shapes or dtypes")
        return self.mean(torch.zeros_like(input), _RESIDUALS)

    def _terms(self, input: Tensor, *, loss: Loss) -> Tensor:
        if self._whole(input) is not _RESIDUALS:
            raise self.refuse("is not a function of the residuals")
        return self.mean(torch.zeros_like(input), _Terms(loss))

    def _power(self, input: Tensor, exponent: Any) -> Tensor:
        if isinstance(exponent, Tensor) or exponent != 2:
            raise self.refuse("takes another power than 2")
        return self._terms(input, loss=Loss("squared"))

    def _multiply(self, input: Any, other: Any) -> Tensor:
        if input is other:
            return self._terms(input, loss=Loss("squared"))
        meaning = self.meaning_of(input)
        if not isinstance(meaning, Loss | _Terms) or not isinstance(other, Real):
            raise self.refuse("weights its terms")
        if isinstance(meaning, Loss):
            return self._scalar(replace(meaning, scale=meaning.scale * float(other)))
        loss = self._whole(input).loss
        return self.mean(
            torch.zeros_like(input), _Terms(replace(loss, scale=loss.scale * float(other)))
        )

    def _divide(self, input: Tensor, other: Any) -> Tensor:
        return self._multiply(input, 1 / other if isinstance(other, Real) else None)

    def _detach(self, input: Tensor) -> Tensor:
        if self.meaning_of(input) is not _TARGETS:
            raise self.refuse("changes which values get gradients")
        return input

    def _mean(self, input: Tensor) -> Tensor:
        if not isinstance(terms := self._whole(input), _Terms):
            raise self.refuse("is not a function of the residuals")
        return self._scalar(terms.loss)

    def _scalar(self, loss: Loss) -> Tensor:
        if not 1e-12 < abs(loss.scale) < 1e12 or not 1e-12 < loss.delta < math.inf:
            raise self.refuse("has an extreme scale")
        return self.mean(self.placeholder().zero_(), loss)

    def _check_plain(self, reduction: str = "mean", **options: Any) -> None:
        unset = (v is None or (not isinstance(v, Tensor) and v == 0) for v in options.values())
        legacy = options.get("size_average"), options.get("reduce")
        if reduction != "mean" or not all(unset) or legacy != (None, None):
            raise self.refuse("has weights, smoothing or another reduction than the mean")

    def _stock(self, input: Tensor, target: Tensor, *, loss: Loss, **options: Any) -> Tensor:
        terms = self._terms(self._subtract(input, target), loss=loss)
        unreduced = options.get("reduction") == "none"
        self._check_plain(**{**options, **({"reduction": "mean"} if unreduced else {})})
        return terms if unreduced else self._mean(terms)

    def _huber(self, input: Tensor, target: Tensor, delta: float = 1.0, **options: Any) -> Tensor:
        return self._stock(input, target, loss=Loss("huber", delta=float(delta)), **options)

    def _smooth_l1(
        self, input: Tensor, target: Tensor, beta: float = 1.0, **options: Any
    ) -> Tensor:
        loss = Loss("huber", 1 / beta, float(beta)) if beta else Loss("absolute")
        return self._stock(input, target, loss=loss, **options)

    def _cross_entropy(
        self, input: Tensor, target: Tensor, ignore_index: int = -100, **options: Any
    ) -> Tensor:
        self._check_plain(**options)
        roles = self._whole(input), self._whole(target), target.dtype
        labels_fit = input.ndim == 2 and target.shape == input.shape[:1]
        if roles != (_OUTPUTS, _TARGETS, torch.int64) or not labels_fit:
            raise self.refuse("has other targets than one int64 label for each row of logits")
        self.classes = input.shape[1]
        return self._scalar(Loss("cross_entropy", ignored=ignore_index))


def _each(names: str, rule: Function) -> dict[Function, Function]:
    return dict.fromkeys(spellings(*names.split()), rule)


LossTracer.rules = {
    functional.mse_loss: partial(LossTracer._stock, loss=Loss("squared")),
    functional.l1_loss: partial(LossTracer._stock, loss=Loss("absolute")),
    functional.huber_loss: LossTracer._huber,
    functional.smooth_l1_loss: LossTracer._smooth_l1,
    functional.cross_entropy: LossTracer._cross_entropy,
    **_each("sub __sub__", LossTracer._subtract),
    **_each("square", partial(LossTracer._terms, loss=Loss("squared"))),
    **_each("abs __abs__", partial(LossTracer._terms, loss=Loss("absolute"))),
    **_each("pow __pow__", LossTracer._power),
    **_each("mul __mul__ __rmul__", LossTracer._multiply),
    **_each("div __truediv__", LossTracer._divide),
    **_each("detach", LossTracer._detach),
    **_each("mean", LossTracer._mean),
}
