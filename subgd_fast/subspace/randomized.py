"""Randomized block Krylov iteration (Musco and Musco, 2015), streamed.

It works on the tasks' side, with G = D Dᵀ, so it holds a few T × k matrices and nothing of size n.
Each pass extends an orthonormal K by a block, and Y = G K with it. The basis is the best one in
the span of DᵀK.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Differences
from ..ranks import Ranks
from .sources import Reader
from .spectrum import Factors, eigenpairs, growth_of, kept_rank, mixing_for, oriented

USUAL_PASSES, MOST_PASSES = 2, 12  # before the one that makes the basis
# The blocks of K that are kept from one pass to the next. With none it is subspace iteration, in a
# third of the memory.
KEPT_BLOCKS = 2

# It stops when it misses less than this share of the best energy, and of that energy without the
# first direction, which may dwarf all others.
_MISSED, _MISSED_OF_REST = 8e-4, 3e-3
# Float32 passes resolve eigenvalues of G down to this share of the largest, and give directions
# that are orthonormal to 10⁻⁵ down to the second.
_RESOLVED, _PRECISE = 1e-6, 1e-4


class _Ritz(NamedTuple):
    """The best directions V = Dᵀ · mixing that K allows."""

    mixing: Tensor
    coordinates: Tensor  # D V
    squares: Tensor  # ‖D v‖², descending
    estimates: Tensor  # the eigenvalues of KᵀG K, which are half a pass behind
    rotation: Tensor  # its eigenvectors

    @classmethod
    def of(cls, K: Tensor, Y: Tensor, processes: Ranks) -> "_Ritz":
        H = K.T @ Y
        estimates, rotation = eigenpairs((H + H.T) / 2, processes)
        sound = int((estimates > _RESOLVED * estimates[0]).sum())
        whitening = mixing_for(estimates, rotation, sound)
        F = Y @ whitening
        squares, W = eigenpairs(F.T @ F, processes)
        return cls(K @ (whitening @ W), F @ W, squares, estimates, rotation)


def factor(
    reader: Reader,
    rank: int,
    directions: int,
    kept_blocks: int,
    iterations: int | None,
    seed: int,
    expect_passes: Callable[[int], object],
) -> Factors:
    """Takes `iterations` + 1 passes, or as many as it needs, with blocks of k = `directions`.

    A steep spectrum takes one more, in float64. `expect_passes` hears how many there will be.
    """
    source, processes = reader.source, reader.share.processes
    generator = torch.Generator().manual_seed(seed)
    block = torch.randn(source.tasks, directions, generator=generator, device="cpu")
    block = block.to(source.device, torch.float64)
    K = Y = block[:, :0]
    captured = [0.0]  # by the top `rank` directions, after every half of a pass
    most = MOST_PASSES if iterations is None else iterations + 1

    for passes in range(1, 1 + most):
        if passes > USUAL_PASSES and iterations is None:
            expect_passes(passes)
        Q = processes.spread(_extension(K, block).to(source.dtype).contiguous())
        product, energies = _pass(reader, Q)
        K, Y = torch.cat([K, Q.double()], dim=1), torch.cat([Y, product], dim=1)
        ritz = _Ritz.of(K, Y, processes)
        captured += [float(ritz.estimates[:rank].sum()), float(ritz.squares[:rank].sum())]
        converged = iterations is None and _has_converged(captured, ritz.squares[1:rank])
        if converged or K.shape[1] == source.tasks or passes == most:
            break
        kept = ritz.rotation[:, : kept_blocks * directions]
        K, Y, block = K @ kept, Y @ kept, Y @ ritz.rotation[:, :directions]

    mixing, coordinates, squares = ritz.mixing, ritz.coordinates, ritz.squares
    if len(squares) >= rank and squares[rank - 1] >= _PRECISE * squares[0]:
        mixing = oriented(mixing, coordinates)[:, :rank]
        mixing = processes.spread(mixing.to(source.dtype).contiguous())
    else:
        expect_passes(passes + 1)
        mixing, coordinates, squares = _in_float64(reader, Y, rank)
    known = min(directions, len(squares))
    coordinates, squares = coordinates[:, :known], squares[:known]
    return Factors(
        reader=reader,
        mixing=mixing,
        squares=squares,
        energy=max(float(energies.sum()), float(squares.sum())),
        tasks=source.tasks,
        rows_per_task=source.rows_per_task,
        growth=growth_of(coordinates, energies, reader.share.size),
    )


def _extension(K: Tensor, block: Tensor) -> Tensor:
    """Orthonormal columns that complete K to the span of both, even if the block adds less."""
    return torch.linalg.qr(torch.cat([K, block], dim=1)).Q[:, K.shape[1] :]


def _pass(reader: Reader, Q: Tensor) -> tuple[Tensor, Tensor]:
    """G Q and the diagonal of G, in float64."""
    product = torch.zeros_like(Q, dtype=torch.float64)
    energies = product.new_zeros(len(Q))
    for start, piece in reader.pieces(made=Q.shape[1]):
        part, squared_lengths = reader.backend.sketch(piece, Q)
        product += part
        energies += squared_lengths
        reader.check_piece(energies, start, piece)
    reader.check_pass(energies)
    return reader.share.processes.total(product), reader.share.processes.total(energies)


def _has_converged(captured: list[float], rest: Tensor) -> bool:
    """Whether the gains to come are small.

    They are taken as a geometric series with the ratio of the last two. On flat spectra that falls
    short, by a factor that grows about as half the square of the passes.
    """
    if (passes := len(captured) // 2) < USUAL_PASSES:
        return False
    before, last = captured[-2] - captured[-3], captured[-1] - captured[-2]
    allowed = _MISSED * captured[-1]
    if len(rest):
        allowed = min(allowed, _MISSED_OF_REST * float(rest.sum()))
    return last <= allowed / 100 or passes**2 / 2 * last**2 <= allowed * (before - last)


def _in_float64(reader: Reader, Y: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """The exact decomposition of QᵀD with Q = orth(Y), which is orthonormal whatever Y is."""
    processes = reader.share.processes
    Q = processes.spread(torch.linalg.qr(Y).Q.contiguous())
    gram = Q.new_zeros(Q.shape[1], Q.shape[1])
    for _, piece in reader.pieces():
        reader.backend.gram(Differences(reader.backend.combine(piece, Q)[0].T), gram)
    squares, W = eigenpairs(processes.total(gram), processes)
    U = Q @ W
    U = oriented(U, U)
    return mixing_for(squares, U, kept_rank(squares, rank)), U * squares.sqrt(), squares
