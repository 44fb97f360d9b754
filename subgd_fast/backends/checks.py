"""Tensor checks for the back ends that are written in Python."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import InputError
from .basis import STORAGE_TYPES
from .interface import HALF_TYPES, Slot, Tensors
from .strides import may_overlap_itself


def check_dense(tensor: Tensor, label: str) -> None:
    if tensor.layout != torch.strided:
        raise InputError(
            f"{label} is sparse, and a subspace step is dense. Build the layer with sparse=False, "
            "or convert with to_dense()."
        )


def check_sources(slots: Sequence[Slot], tensors: Tensors, device: torch.device, role: str) -> None:
    for slot, tensor in zip(slots, tensors, strict=True):
        if tensor is None:
            continue
        label = f"{role} {slot.name!r}"
        check_dense(tensor, label)
        if tensor.shape != slot.shape:
            raise InputError(
                f"{label} has shape {list(tensor.shape)} where {list(slot.shape)} is expected. "
                "Use a subspace learned for this model."
            )
        if tensor.device != device or not tensor.is_floating_point():
            raise InputError(f"{label} must be a floating-point tensor on {device}.")


def check_targets(
    slots: Sequence[Slot], params: Tensors, residuals: Tensors, device: torch.device
) -> None:
    check_sources(slots, params, device, "Parameter")
    for slot, param, residual in zip(slots, params, residuals, strict=True):
        if param is None or not param.numel():
            continue
        if may_overlap_itself(param):
            raise InputError(
                f"Parameter {slot.name!r} has entries that share memory, as after expand(). "
                "Replace it with a clone()."
            )
        if param.dtype in HALF_TYPES and residual is None:
            raise InputError(f"Parameter {slot.name!r} needs a rounding residual.")


def check_addressable(tensor: Tensor, label: str) -> None:
    """Raises unless a kernel finds the tensor's values at its address."""
    plain = type(tensor) in (Tensor, nn.Parameter)
    if not plain and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise InputError(
            f"{label} is a {type(tensor).__name__}, which the kernels cannot read. Use plain "
            "tensors, or backend='reference'."
        )
    if tensor.is_neg():
        raise InputError(f"{label} is a lazily negated view. Call resolve_neg() on it.")
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.itemsize
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed:
        raise InputError(f"{label} has had its memory freed. Gather or reallocate it first.")


def check_exactly(
    tensor: Tensor,
    shape: Sequence[int],
    device: torch.device,
    label: str,
    dtype: torch.dtype = torch.float32,
) -> None:
    fits = tensor.shape == tuple(shape) and (tensor.dtype, tensor.device) == (dtype, device)
    if not fits or tensor.layout != torch.strided or not tensor.is_contiguous():
        raise InputError(f"{label} must be a contiguous {dtype} tensor {list(shape)} on {device}.")
    if math.prod(shape):
        check_addressable(tensor, label)


def check_factored_source(left: Tensor, right: Tensor, matrix: Tensor) -> None:
    """Raises unless the factors are terms of a matrix of this shape, on its device."""
    check_dense(matrix, "The matrix")
    if matrix.ndim != 2 or matrix.dtype not in (torch.float32, torch.float64, *HALF_TYPES):
        raise InputError(
            "The matrix must have two axes and be float32, bfloat16, float16 or float64, not "
            f"{matrix.dtype} {list(matrix.shape)}."
        )
    if left.ndim != 2 or left.dtype not in STORAGE_TYPES.values():
        raise InputError(f"The factors must be matrices of one of {', '.join(STORAGE_TYPES)}.")
    terms, (rows, columns) = left.shape[0], matrix.shape
    check_exactly(left, (terms, rows), matrix.device, "The left factor", left.dtype)
    check_exactly(right, (terms, columns), matrix.device, "The right factor", left.dtype)


def check_factored_target(
    left: Tensor, right: Tensor, amounts: Tensor, matrix: Tensor, residual: Tensor | None
) -> None:
    check_factored_source(left, right, matrix)
    check_exactly(amounts, left.shape[:1], matrix.device, "The amounts")
    if matrix.numel() and may_overlap_itself(matrix):
        raise InputError("The matrix has entries that share memory. Replace it with a clone().")
    if matrix.dtype in HALF_TYPES:
        if residual is None:
            raise InputError(f"A {matrix.dtype} matrix needs a rounding residual.")
        check_exactly(residual, (matrix.numel(),), matrix.device, "The rounding residual")
