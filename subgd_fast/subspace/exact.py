"""The exact eigenpairs of C = DᵀD / T, uncentered, from the Gram matrix D Dᵀ in float64."""

from collections.abc import Callable

import torch

from ..backends.reference import ReferenceBackend
from .held_out import sampled
from .sources import MatrixSource, Reader
from .spectrum import Factors, eigenpairs, growth_of, kept_rank, mixing_for

_Kept = Callable[[torch.Tensor, int | None], int]


def factor(reader: Reader, rank: int | None, kept: _Kept = kept_rank) -> Factors:
    """Takes one pass, and decomposes a T × T or an n × n matrix, whichever is smaller.

    `kept` turns the squared singular values and `rank` into the number of directions to keep.
    """
    source, share = reader.source, reader.share
    if source.tasks > share.size:
        return _factor_tall(reader, rank, kept)
    gram, some = reader.gram(), sampled(source.tasks)
    squares, U = eigenpairs(gram, share.processes)
    mixing = mixing_for(squares, U, kept(squares, rank))
    return Factors(
        reader=reader,
        mixing=mixing,
        squares=squares,
        energy=float(squares.sum()),
        tasks=source.tasks,
        rows_per_task=source.rows_per_task,
        growth=growth_of(U.mul_(squares.sqrt()), gram.diagonal(), share.size),
        gram=gram[some, some].clone(),
    )


def _factor_tall(reader: Reader, rank: int | None, kept: _Kept) -> Factors:
    source, share = reader.source, reader.share
    D = torch.zeros(source.tasks, share.size, dtype=torch.float64, device=source.device)
    own = D[:, share.columns]
    for start, piece in reader.pieces():
        own[:, start : start + piece.values.shape[1]] = piece.dense()
    reader.check_pass(own.sum(dim=1))
    D = share.processes.total(D)
    squares, V = eigenpairs(D.T @ D, share.processes)
    V, mean, some = V[:, : kept(squares, rank)], D.mean(dim=0), D[sampled(len(D))]
    V = torch.where(mean @ V < 0, -V, V)
    return Factors(
        reader=Reader(MatrixSource(V[share.columns].T), ReferenceBackend(), reader.width, share),
        mixing=torch.eye(V.shape[1], dtype=V.dtype, device=V.device),
        squares=squares,
        energy=float(squares.sum()),
        tasks=source.tasks,
        rows_per_task=source.rows_per_task,
        growth=growth_of(D, D.norm(dim=1) ** 2, share.size),
        mean=mean[share.columns],
        gram=some @ some.T,
    )
