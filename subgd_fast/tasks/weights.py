"""The weights of a task's samples, or of the single entries of its targets."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .form import Fields, Form, as_tensor


def read_weights(given: Any, label: str) -> Tensor:
    weights = as_tensor(given, torch.float64, f"weights of {label}").double()
    if not weights.ndim:
        raise InputError(f"The weights of {label} are one number. Pass one for each sample.")
    if (wrong := ~((weights >= 0) & (weights < torch.inf))).any():
        raise InputError(
            f"The weights of {label} must be finite and at least 0, and in row "
            f"{int(wrong.nonzero()[0, 0])} one is {float(weights[wrong][0]):g}."
        )
    return weights


def check_shape(weights: Tensor, form: Form, fields: Fields, label: str) -> None:
    for shape in [y.shape for y in fields[form.input_count :]] or [fields[0].shape[:1]]:
        if weights.shape != shape[: weights.ndim]:
            raise InputError(
                f"The weights of {label} are {list(weights.shape)}. They must have the shape "
                f"{list(shape)} of its targets, or the first axes of that."
            )


def along(weights: Tensor, values: Tensor) -> Tensor:
    """With the axes to broadcast over `values`, whose first axes are those of the weights."""
    return weights[(..., *[None] * (values.ndim - weights.ndim))].to(values.device)


def counting_rows(weights: Tensor) -> Tensor:
    """[samples]: whether any weight of the sample is above 0."""
    return (weights > 0).flatten(1).any(dim=1) if weights.ndim > 1 else weights > 0


def cleaned(form: Form, fields: Fields) -> Fields:
    """Zeros replace the targets of weight 0, and what is not finite in a sample of weight 0."""
    if len(fields) == len(form.paths) or (weights := fields[-1]).all():
        return fields
    rows, count = counting_rows(weights), form.input_count
    inputs = (x.masked_fill(~(along(rows, x) | x.isfinite()), 0) for x in fields[:count])
    targets = (y.masked_fill(along(weights == 0, y), 0) for y in fields[count:-1])
    return *inputs, *targets, weights
