"""The top r directions [n, r] of differences D [T, n], and their singular values, descending.

The randomized ones all get scikit-learn's ten spare directions, and their own default iterations.
dask has none by default, which is far off, so it gets torch's two. Each library is imported on
use, since the cases for a GPU run without them.
"""

import torch
from torch import Tensor

_SPARE = 10
_BLOCK = 4000  # columns; a power of two would make the rows collide in the caches
Directions = tuple[Tensor, Tensor]


def svd_lowrank(D: Tensor, r: int) -> Directions:
    _, values, V = torch.svd_lowrank(D, q=min(r + _SPARE, len(D)))
    return V[:, :r], values[:r]


def randomized_svd(D: Tensor, r: int) -> Directions:
    from sklearn.utils import extmath
    from threadpoolctl import threadpool_limits

    with threadpool_limits(torch.get_num_threads()):
        _, values, Vt = extmath.randomized_svd(D.numpy(), r, n_oversamples=_SPARE, random_state=0)
    return torch.from_numpy(Vt).T, torch.from_numpy(values)


def svds(D: Tensor, r: int) -> Directions:
    from scipy.sparse import linalg
    from threadpoolctl import threadpool_limits

    with threadpool_limits(torch.get_num_threads()):
        _, values, Vt = linalg.svds(
            D.numpy(), r, tol=1e-3, return_singular_vectors="vh", random_state=0
        )
    return torch.from_numpy(Vt[::-1].copy()).T, torch.from_numpy(values[::-1].copy())


def svd_compressed(D: Tensor, r: int) -> Directions:
    """Its threads each take a block of columns, on one thread of BLAS."""
    import dask.array
    from threadpoolctl import threadpool_limits

    blocks = dask.array.from_array(D.numpy(), chunks=(-1, max(len(D), 1 << 15)), name=False)
    _, values, Vt = dask.array.linalg.svd_compressed(
        blocks, r, n_power_iter=2, n_oversamples=_SPARE, seed=0
    )
    with threadpool_limits(1):
        values, Vt = dask.compute(values, Vt, num_workers=torch.get_num_threads())
    return torch.from_numpy(Vt).T, torch.from_numpy(values)


def by_gram(D: Tensor, r: int, dtype: torch.dtype) -> Directions:
    """Our own exact method, in plain torch. In float32 it loses the small singular values."""
    blocks, buffer = D.split(_BLOCK, dim=1), torch.empty(len(D), _BLOCK, dtype=dtype)

    def cast(block: Tensor) -> Tensor:
        return block if dtype == D.dtype else buffer[:, : block.shape[1]].copy_(block)

    gram = torch.zeros(len(D), len(D), dtype=dtype)
    for block in map(cast, blocks):
        gram.addmm_(block, block.T)
    squares, U = (part.flip(-1)[..., :r] for part in torch.linalg.eigh(gram))
    mixing, V = U / squares.sqrt(), torch.empty(D.shape[1], r)
    for block, rows in zip(map(cast, blocks), V.split(_BLOCK), strict=True):
        rows.copy_(block.T @ mixing)
    return V, squares.sqrt()
