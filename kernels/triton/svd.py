"""fleet_svd by one-sided Jacobi rotations (Hestenes, 1958), with a program to each matrix.

The rows of [A | I] are rotated in pairs until those of A are orthogonal. It is then [Σ Vᵀ | Uᵀ].
"""

import torch
from torch import Tensor

import triton
import triton.language as tl

from .shapes import SHAPES

_MOST_SWEEPS = tl.constexpr(40)  # it converges quadratically, in about ten
_EPSILON = tl.constexpr(2.0**-52)


@triton.jit
def _rotate(
    p: tl.tensor,
    q: tl.tensor,
    wanted: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Makes the rows at p orthogonal to those at q. Returns how many pairs were not."""
    j = tl.arange(0, COLUMNS)[None, :]
    pp = tl.zeros((p.shape[0], COLUMNS), tl.float64)
    qq, pq = tl.zeros_like(pp), tl.zeros_like(pp)
    for first in range(0, length, COLUMNS):
        a, b = tl.load(p + first + j, wanted, 0), tl.load(q + first + j, wanted, 0)
        pp, qq, pq = pp + a * a, qq + b * b, pq + a * b
    alpha, beta, gamma = tl.sum(pp, 1)[:, None], tl.sum(qq, 1)[:, None], tl.sum(pq, 1)[:, None]

    # A's largest entry is 1, so a row shorter than ε is rounding, which has no direction.
    askew = gamma * gamma > alpha * beta * length * (_EPSILON * _EPSILON)
    askew &= tl.minimum(alpha, beta) > _EPSILON * _EPSILON
    zeta = (beta - alpha) / tl.where(askew, 2 * gamma, 1)
    tangent = tl.where(zeta < 0, -1, 1) / (tl.abs(zeta) + tl.sqrt(1 + zeta * zeta))
    cosine = 1 / tl.sqrt(1 + tangent * tangent)
    sine = cosine * tangent
    tl.debug_barrier()
    for first in range(0, width, COLUMNS):
        a, b = tl.load(p + first + j, askew, 0), tl.load(q + first + j, askew, 0)
        tl.store(p + first + j, cosine * a - sine * b, askew)
        tl.store(q + first + j, sine * a + cosine * b, askew)
    return tl.sum(askew.to(tl.int32))


@triton.jit(do_not_specialize=["rows"])
def fleet_svd_kernel(
    matrices: tl.tensor,
    rows: tl.int32,
    length: tl.int32,
    width: tl.int32,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each matrix is [rows, width], with A in the first `length` columns. COLUMNS divides both."""
    own, pairs = matrices + tl.program_id(0).to(tl.int64) * rows * width, (rows + 1) // 2
    last = 2 * pairs - 1
    sweeps, rotated = tl.zeros((), tl.int32), tl.full((), 1, tl.int32)
    while (rotated > 0) & (sweeps < _MOST_SWEEPS):
        rotated = tl.zeros((), tl.int32)
        for turn in range(last):  # as in a tournament: the last row stays, and the others circle
            for first in range(0, pairs, PAIRS):
                i = first + tl.arange(0, PAIRS)[:, None]
                p, q = (turn + i) % last, tl.where(i == 0, last, (turn + last - i) % last)
                p_at, q_at = own + p.to(tl.int64) * width, own + q.to(tl.int64) * width
                rotated += _rotate(p_at, q_at, (i < pairs) & (q < rows), length, width, COLUMNS)
            tl.debug_barrier()
        sweeps += 1


def fleet_svd(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    is_wide, shape = A.shape[1] < A.shape[2], SHAPES["fleet_svd"]
    wide = A if is_wide else A.mT
    tasks, k, m = wide.shape
    length, rest = (triton.cdiv(n, shape.tile[1]) * shape.tile[1] for n in (m, k))
    scales = A.abs().amax(dim=(1, 2), keepdim=True).clamp_min(torch.finfo(A.dtype).tiny)
    joined = A.new_zeros((tasks, k, length + rest))
    joined[..., :m] = wide / scales
    joined[..., length:].diagonal(dim1=1, dim2=2).fill_(1)
    fleet_svd_kernel[(tasks,)](joined, k, length, length + rest, *shape.tile, **shape.options)

    sigma, order = joined[..., :m].norm(dim=2, keepdim=True).sort(dim=1, descending=True)
    joined = joined.take_along_dim(order, dim=1)
    long, short = joined[..., :m] / sigma.where(sigma > 0, 1), joined[..., length : length + k]
    sigma = (sigma * scales)[..., 0]
    return (short.mT, sigma, long) if is_wide else (long.mT, sigma, short)
