"""The top r directions [n, r] of differences D [T, n], and their singular values, descending.

The randomized ones all get scikit-learn's ten spare directions, and their own default iterations.
dask has none by default, which is far off, so it gets torch's two.
"""

import dask
import dask.array
import torch
from scipy.sparse import linalg
from sklearn.utils import extmath
from threadpoolctl import threadpool_limits
from torch import Tensor

_SPARE = 10
Directions = tuple[Tensor, Tensor]


def svd_lowrank(D: Tensor, r: int) -> Directions:
    _, values, V = torch.svd_lowrank(D, q=min(r + _SPARE, len(D)))
    return V[:, :r], values[:r]


def randomized_svd(D: Tensor, r: int) -> Directions:
    with threadpool_limits(torch.get_num_threads()):
        _, values, Vt = extmath.randomized_svd(D.numpy(), r, n_oversamples=_SPARE, random_state=0)
    return torch.from_numpy(Vt).T, torch.from_numpy(values)


def svds(D: Tensor, r: int) -> Directions:
    with threadpool_limits(torch.get_num_threads()):
        _, values, Vt = linalg.svds(
            D.numpy(), r, tol=1e-3, return_singular_vectors="vh", random_state=0
        )
    return torch.from_numpy(Vt[::-1].copy()).T, torch.from_numpy(values[::-1].copy())


def svd_compressed(D: Tensor, r: int) -> Directions:
    """Its threads each take a block of columns, on one thread of BLAS."""
    blocks = dask.array.from_array(D.numpy(), chunks=(-1, max(len(D), 1 << 15)), name=False)
    _, values, Vt = dask.array.linalg.svd_compressed(
        blocks, r, n_power_iter=2, n_oversamples=_SPARE, seed=0
    )
    with threadpool_limits(1):
        values, Vt = dask.compute(values, Vt, num_workers=torch.get_num_threads())
    return torch.from_numpy(Vt).T, torch.from_numpy(values)


def by_gram(D: Tensor, r: int, dtype: torch.dtype) -> Directions:
    """Our own exact method, in plain torch. In float32 it loses the small singular values."""
    blocks = D.split(4096, dim=1)
    gram = torch.zeros(len(D), len(D), dtype=dtype)
    for block in blocks:
        wide = block.to(dtype)
        gram.addmm_(wide, wide.T)
    squares, U = (part.flip(-1)[..., :r] for part in torch.linalg.eigh(gram))
    mixing, V = U / squares.sqrt(), torch.empty(D.shape[1], r)
    for block, rows in zip(blocks, V.split(4096), strict=True):
        rows.copy_(block.to(dtype).T @ mixing)
    return V, squares.sqrt()
