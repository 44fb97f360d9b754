"""Randomized SVD (Halko, Martinsson and Tropp, 2011), streamed.

It iterates on the tasks' side, so it holds T × k numbers and nothing of size n.
"""

import torch

from ..backends.interface import Differences
from .sources import Reader
from .spectrum import Factors, eigenpairs, growth_of, kept_rank, mixing_for


def factor(reader: Reader, rank: int, directions: int, iterations: int, seed: int) -> Factors:
    """Takes `iterations` + 1 passes over the differences, with k = `directions`."""
    source, processes = reader.source, reader.share.processes
    generator = torch.Generator().manual_seed(seed)
    Q = torch.randn(source.tasks, directions, dtype=torch.float64, generator=generator)
    Q = Q.to(source.device)
    energies = Q.new_zeros(source.tasks)

    for iteration in range(iterations):  # Q ← orth(D Dᵀ Q)
        product, narrow = torch.zeros_like(Q), Q.to(source.dtype)
        for start, piece in reader.pieces():
            part, squared_lengths = reader.backend.sketch(piece, narrow)
            product += part
            if iteration == 0:
                energies += squared_lengths
                reader.check_finite(energies, start, piece)
        Q = processes.spread(torch.linalg.qr(processes.total(product)).Q)
    energies = processes.total(energies)

    # The exact decomposition of QᵀD, in float64, so that the basis is orthonormal whatever Q is.
    gram = Q.new_zeros(directions, directions)
    for _, piece in reader.pieces():
        reader.backend.gram(Differences(reader.backend.combine(piece, Q)[0].T), gram)
    squares, W = eigenpairs(processes.total(gram), processes)
    U = Q @ W
    U = torch.where(U.sum(dim=0) < 0, -U, U)
    return Factors(
        reader=reader,
        mixing=mixing_for(squares, U, kept_rank(squares, rank)),
        squares=squares,
        energy=max(float(energies.sum()), float(squares.sum())),
        tasks=source.tasks,
        rows_per_task=source.rows_per_task,
        growth=growth_of(U * squares.sqrt(), energies, reader.share.size),
    )
