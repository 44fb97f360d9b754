"""The exact eigenpairs of C = DᵀD / T, uncentered, from the Gram matrix D Dᵀ in float64."""

import torch

from ..backends.reference import ReferenceBackend
from .held_out import sampled
from .sources import MatrixSource, Reader
from .spectrum import Factors, eigenpairs, growth_of, kept_rank, mixing_for


def factor(reader: Reader, rank: int | None) -> Factors:
    """One pass. LAPACK sees a square of T or n, whichever is smaller."""
    tasks, size = reader.source.tasks, reader.size
    if tasks > size:
        return _factor_tall(reader, rank)
    gram = reader.gram()
    squares, U = eigenpairs(gram, reader.ranks)
    mixing = mixing_for(squares, U, rank)
    growth = growth_of(U.mul_(squares.sqrt()), gram.diagonal(), size)
    some = gram[sampled(tasks), sampled(tasks)].clone()
    return Factors(reader, mixing, squares, float(squares.sum()), tasks, growth, gram=some)


def _factor_tall(reader: Reader, rank: int | None) -> Factors:
    source = reader.source
    D = torch.zeros(source.tasks, reader.size, dtype=torch.float64, device=source.device)
    for start, piece in reader.pieces():
        columns = D[:, reader.columns][:, start : start + piece.values.shape[1]].copy_(
            piece.dense()
        )
        reader.check_finite(columns.sum(dim=1), start, piece)
    D = reader.ranks.total(D)
    squares, V = eigenpairs(D.T @ D, reader.ranks)
    V, mean = V[:, : kept_rank(squares, rank)], D.mean(dim=0)
    V = torch.where(mean @ V < 0, -V, V)
    own = MatrixSource(V[reader.columns].T)
    directions = Reader(own, ReferenceBackend(), reader.width, share=reader.share)
    identity = torch.eye(V.shape[1]).to(V)
    growth = growth_of(D, D.norm(dim=1) ** 2, reader.size)
    some, energy, mean = D[sampled(len(D))], float(squares.sum()), mean[reader.columns]
    return Factors(directions, identity, squares, energy, len(D), growth, mean, gram=some @ some.T)
