"""Subspace.from_deltas, against the truncated SVDs of four libraries and a Gram matrix in torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import subgd_fast as sg
from subgd_fast.reference import ops

from ..harness.race import OURS, Contender, Race, Setting
from ..peers import svds

_TOLERANCES = {"exact": 1e-6, "randomized": 0.05, "sketch": 0.05}
_PEER_TOLERANCE = 0.1

_IN_TORCH: dict[str, Callable[[Tensor, int], svds.Directions]] = {
    "torch.svd_lowrank": svds.svd_lowrank,
    "Gram, float64": partial(svds.by_gram, dtype=torch.float64),
    "Gram, float32": partial(svds.by_gram, dtype=torch.float32),
}
_ELSEWHERE = {
    "scikit-learn": svds.randomized_svd,
    "SciPy svds": svds.svds,
    "dask": svds.svd_compressed,
}


def decomposition(setting: Setting, T: int, n: int, r: int, method: str = "exact") -> Race:
    """Singular values fall as 1/k. The error is the largest, over the directions v, by which ‖D v‖
    misses its singular value."""
    rotation = torch.linalg.qr(torch.randn(T, T)).Q
    D = rotation / torch.arange(1, T + 1) @ torch.randn(T, n)
    blocks, model = D.split(4096, dim=1), nn.ParameterList([torch.zeros(n)])
    gram = sum(ops.gram(block.double()) for block in blocks)

    def lengths(V: Tensor) -> Tensor:
        pairs = zip(V.split(4096), blocks, strict=True)
        return torch.linalg.vector_norm(
            sum(ops.project(v.double(), d.double()) for v, d in pairs), dim=0
        )

    ours = partial(sg.Subspace.from_deltas, D, model, r, method=method)
    contenders = {OURS: Contender(ours, _TOLERANCES[method], lambda space: lengths(space.basis()))}
    for name, peer in (_IN_TORCH if setting.on_a_curve else _IN_TORCH | _ELSEWHERE).items():
        contenders[name] = Contender(
            partial(peer, D, r), _PEER_TOLERANCE, lambda found: lengths(found[0])
        )
    # Half of D Dᵀ and the basis; or, for any method, one product with D and the basis.
    flops = n * T * (T + 2 * r if method == "exact" else 4 * r)
    return Race(
        contenders,
        torch.linalg.eigvalsh(gram).flip(0)[:r].sqrt(),
        lambda found, true: float((found / true - 1).abs().max()),
        {"dgemm": flops, "bandwidth": D.nbytes + 4 * n * r},
    )
