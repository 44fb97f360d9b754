"""Subspace.from_deltas, against the truncated SVDs of four libraries and a Gram matrix in torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import subgd_fast as sg
from subgd_fast.reference import ops

from ..harness.race import OURS, Contender, Race, Setting
from ..peers import svds

_TOLERANCES = {"exact": 1e-6, "randomized": 0.001, "sketch": 0.02}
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
    """Singular values fall as 1/k. For the exact method, the error is the largest by which any
    ‖D v‖ misses its singular value. For the others it is the missed share of the best energy."""
    with setting.device:
        rotation = torch.linalg.qr(torch.randn(T, T)).Q
        D = rotation / torch.arange(1, T + 1) @ torch.randn(T, n)
    blocks, model = D.split(4096, dim=1), nn.ParameterList([torch.zeros(n)])
    # Float32 gives the energy to six digits, in half the time.
    precise = torch.float64 if method == "exact" else torch.float32
    gram = sum(ops.gram(block.to(precise)).double() for block in blocks)

    def lengths(V: Tensor) -> Tensor:
        pairs = zip(V.split(4096), blocks, strict=True)
        return torch.linalg.vector_norm(
            sum(ops.project(v.double(), d.double()) for v, d in pairs), dim=0
        )

    ours = partial(sg.Subspace.from_deltas, D, model, r, method=method, backend=setting.backend)
    contenders = {OURS: Contender(ours, _TOLERANCES[method], lambda space: lengths(space.basis()))}
    peers = _IN_TORCH if setting.on_a_curve else _IN_TORCH | _ELSEWHERE
    if method != "exact":  # at their sizes, each of the others takes several times as long
        peers = {"torch.svd_lowrank": svds.svd_lowrank}
    for name, peer in peers.items():
        contenders[name] = Contender(
            partial(peer, D, r), _PEER_TOLERANCE, lambda found: lengths(found[0])
        )
    true = torch.linalg.eigvalsh(gram).flip(0)[:r].sqrt()
    needs: dict[str, float] = {"bandwidth": D.nbytes + 4 * n * r}
    if method == "exact":  # half of D Dᵀ, and the basis
        return Race(contenders, true, _worst_value, needs | {"dgemm": n * T * (T + 2 * r)})
    # Any method takes one product with D, and the basis.
    return Race(contenders, true, _missed_energy, needs | {"sgemm": 4 * n * T * r})


def _worst_value(found: Tensor, true: Tensor) -> float:
    return float((found / true - 1).abs().max())


def _missed_energy(found: Tensor, true: Tensor) -> float:
    """More than the best would mean that the directions are not orthonormal."""
    return abs(float(1 - found.square().sum() / true.square().sum()))
