"""A weight's change as a matrix [m, k]: dense, or as factors with which it is leftᵀ right."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError


class Factors(NamedTuple):
    left: Tensor  # [terms, m]
    right: Tensor  # [terms, k]

    def padded_to(self, terms: int) -> "Factors":
        return Factors(*(torch.nn.functional.pad(f, (0, 0, 0, terms - len(f))) for f in self))


Matrix = Tensor | Factors


def working_copy(tensor: Tensor, like: Tensor) -> Tensor:
    """On the CPU, in the type of `like` but at least float32."""
    return tensor.detach().to("cpu", torch.promote_types(like.dtype, torch.float32), copy=True)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A convolution's weight counts as [outputs, the rest]."""
    return math.prod(shape[:1]), math.prod(shape[1:])


def checked_matrix(name: str, change: object, param: Tensor) -> Matrix:
    m, k = matrix_shape(param.shape)
    matrix: Matrix
    match change:
        case Tensor() if change.shape == param.shape:
            matrix = working_copy(change, param).reshape(m, k)
        case (Tensor() as left, Tensor() as right) if left.shape[1:] == (m,) and right.shape == (
            len(left),
            k,
        ):
            matrix = Factors(working_copy(left, param), working_copy(right, param))
        case _:
            raise InputError(
                f"The change of {name!r} does not fit it. Give a tensor of shape "
                f"{list(param.shape)}, or a pair of factors of shapes [R, {m}] and [R, {k}]."
            )
    if not all(t.isfinite().all() for t in (matrix if isinstance(matrix, Factors) else [matrix])):
        raise InputError(
            f"The change of {name!r} is not finite (NaN or infinity). Adapt again with a lower "
            "learning rate."
        )
    return matrix


def dense(matrix: Matrix) -> Tensor:
    return matrix.left.T @ matrix.right if isinstance(matrix, Factors) else matrix


def summed(parts: Sequence[Matrix]) -> Matrix:
    """Stays factored if all parts are, unless that takes more terms than the matrix has rank."""
    factored = [part for part in parts if isinstance(part, Factors)]
    if len(factored) < len(parts):
        return sum(map(dense, parts[1:]), dense(parts[0]))
    joined = Factors(*map(torch.cat, zip(*factored, strict=True)))
    return dense(joined) if len(joined.left) > min(f.shape[1] for f in joined) else joined


def squared_norm(matrix: Matrix) -> float:
    if not isinstance(matrix, Factors):
        return float(torch.linalg.vector_norm(matrix, dtype=torch.float64)) ** 2
    left, right = matrix.left.double(), matrix.right.double()
    return max(0.0, float(((left @ left.T) * (right @ right.T)).sum()))


def factors_of(matrix: Matrix, rank: int | None) -> tuple[Factors, float]:
    """The best factors with at most `rank` terms, and the squared norm of what they leave out."""
    if isinstance(matrix, Factors):
        if rank is None or rank >= len(matrix.left):
            return matrix, 0.0
        on_left, on_right = (torch.linalg.qr(factor.T) for factor in matrix)
        core, lost = _truncated(on_left.R @ on_right.R.T, rank)
        return Factors(core.left @ on_left.Q.T, core.right @ on_right.Q.T), lost
    m, k = matrix.shape
    if rank is not None and rank < min(m, k):
        return _truncated(matrix, rank)
    # This adds no rounding, as an SVD would.
    identity = torch.eye(min(m, k), dtype=matrix.dtype, device=matrix.device)
    return Factors(identity, matrix) if m <= k else Factors(matrix.T, identity), 0.0


def _truncated(matrix: Tensor, rank: int) -> tuple[Factors, float]:
    U, sigma, Vh = torch.linalg.svd(matrix, full_matrices=False)
    root = sigma[:rank, None].sqrt()
    return Factors(root * U.T[:rank], root * Vh[:rank]), squared_norm(sigma[rank:])
