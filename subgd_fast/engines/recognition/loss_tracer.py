"""From a loss function, at one shape of outputs and targets, to a native loss."""

import math
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...reference.losses import Loss
from ..losses import LossFn
from .layer_rules import is_smooth_softplus
from .model_tracer import Trace
from .tracer import Tracer, each, geometry

_OUTPUTS, _TARGETS, _RESIDUALS = "outputs", "targets", "residuals"


@dataclass(frozen=True)
class _Terms:
    """One term for each output, whose mean is `loss`."""

    loss: Loss


@dataclass(frozen=True)
class _Variances:
    """link(the second half of the outputs) + offset"""

    link: str = "none"
    offset: float = 0.0


class LossTracer(Tracer):
    """Every tensor must hold one entry for each output, in their order, until the mean is taken.
    Only a Gaussian takes the outputs in two halves."""

    label = "loss_fn"

    def run(self, loss_fn: LossFn, trace: Trace, width: int, targets: Tensor) -> Loss:
        """`width` counts the features of the network's output."""
        # Zeros, because a loss may log what it sees.
        count = math.prod(trace.output_shape) * (trace.parts or 1)
        self._outputs = self.placeholder(count // width, width).zero_()
        parts = self._outputs.chunk(trace.parts or 1, dim=1)
        outputs = tuple(self.mark(part.view(trace.output_shape), _OUTPUTS) for part in parts)
        self._targets = self.mark(self.placeholder(*targets.shape, dtype=targets.dtype), _TARGETS)
        given = outputs if trace.parts else outputs[0], self._targets.zero_()
        if not isinstance(loss := self.meaning_of(self.trace(loss_fn, *given)), Loss):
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
        return self.mark(torch.zeros_like(input), _RESIDUALS)

    def _terms(self, input: Tensor, *, loss: Loss) -> Tensor:
        if self._whole(input) is not _RESIDUALS:
            raise self.refuse("is not a function of the residuals")
        return self.mark(torch.zeros_like(input), _Terms(loss))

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
        return self.mark(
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
        return self.mark(self.placeholder().zero_(), loss)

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
        if input.shape != self._outputs.shape:
            raise self.refuse("takes other values than the features as its classes")
        return self._scalar(Loss("cross_entropy", ignored=ignore_index))

    def _likelihood(self, input: Tensor, target: Tensor, *, loss: Loss, **options: Any) -> Tensor:
        if self._whole(input) is not _OUTPUTS:
            raise self.refuse("takes the targets for the outputs")
        return self._stock(input, target, loss=loss, **options)

    def _poisson(
        self, input: Tensor, target: Tensor, log_input: bool, eps: float, **options: Any
    ) -> Tensor:
        loss = Loss("poisson") if log_input else Loss("poisson_rate", delta=float(eps))
        return self._likelihood(input, target, loss=loss, **options)

    def _is_half(self, tensor: Any, which: int) -> bool:
        if self.meaning_of(tensor) is not _OUTPUTS or self._outputs.shape[1] % 2:
            return False
        return geometry(tensor) == geometry(self._outputs.chunk(2, dim=1)[which])

    def _variances(self, tensor: Any) -> _Variances:
        meaning = _Variances() if self._is_half(tensor, 1) else self.meaning_of(tensor)
        whole = meaning == _Variances() or tensor.is_contiguous()
        if not isinstance(meaning, _Variances) or not whole:
            raise self.refuse("is not a function of the residuals")
        return meaning

    def _link(self, input: Tensor, beta: float = 1, threshold: float = 20, *, link: str) -> Tensor:
        if not self._is_half(input, 1) or beta != 1 or not is_smooth_softplus(beta, threshold):
            raise self.refuse("is not a function of the residuals")
        return self.mark(self.placeholder(*input.shape).zero_(), _Variances(link))

    def _add(self, input: Tensor, other: Any) -> Tensor:
        if not isinstance(other, Real):
            raise self.refuse("is not a function of the residuals")
        variances = self._variances(input)
        shifted = replace(variances, offset=variances.offset + float(other))
        return self.mark(self.placeholder(*input.shape).zero_(), shifted)

    def _gaussian(
        self, input: Tensor, target: Tensor, var: Any, eps: float = 1e-6, **options: Any
    ) -> Tensor:
        self._check_plain(**options)
        if not self._is_half(input, 0) or self._whole(target) is not _TARGETS:
            raise self.refuse("has other means than the first half of the outputs")
        if not isinstance(var, Tensor) or not input.shape == target.shape == var.shape:
            raise self.refuse("has means, targets and variances of different shapes")
        return self._scalar(Loss("gaussian", delta=float(eps), **vars(self._variances(var))))


LossTracer.rules = {
    functional.mse_loss: partial(LossTracer._stock, loss=Loss("squared")),
    functional.l1_loss: partial(LossTracer._stock, loss=Loss("absolute")),
    functional.huber_loss: LossTracer._huber,
    functional.smooth_l1_loss: LossTracer._smooth_l1,
    functional.cross_entropy: LossTracer._cross_entropy,
    functional.binary_cross_entropy: partial(LossTracer._likelihood, loss=Loss("binary")),
    functional.binary_cross_entropy_with_logits: partial(
        LossTracer._likelihood, loss=Loss("logistic")
    ),
    functional.poisson_nll_loss: LossTracer._poisson,
    functional.gaussian_nll_loss: LossTracer._gaussian,
    functional.softplus: partial(LossTracer._link, link="softplus"),
    **each("exp", partial(LossTracer._link, link="exp")),
    **each("add __add__ __radd__", LossTracer._add),
    **each("sub __sub__", LossTracer._subtract),
    **each("square", partial(LossTracer._terms, loss=Loss("squared"))),
    **each("abs __abs__", partial(LossTracer._terms, loss=Loss("absolute"))),
    **each("pow __pow__", LossTracer._power),
    **each("mul __mul__ __rmul__", LossTracer._multiply),
    **each("div __truediv__", LossTracer._divide),
    **each("detach", LossTracer._detach),
    **each("mean", LossTracer._mean),
}
