"""Eigenpairs, the rank to keep, effective ranks, and the factors from which V is computed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, warn
from ..ranks import ALONE, Ranks
from .sources import Reader

# Directions with σ/σ₁ below this are rounding noise of float32 differences, and the Gram matrix,
# which holds σ², could no longer make them orthogonal.
NOISE_FLOOR = 1e-6

Growth = tuple[tuple[int, float], ...]  # the effective rank of the first so many tasks


@dataclass(frozen=True)
class Factors:
    """V = Bᵀ · mixing, where B is the reader's source: the differences, or a stand-in for them."""

    reader: Reader
    mixing: Tensor  # [rows of B, r], in the precision that the last pass needs
    squares: Tensor  # the known σ² of D, descending
    energy: float  # ‖D‖²
    tasks: int
    rows_per_task: int
    growth: Growth
    mean: Tensor | None = None  # of this process's columns of D, if B is a stand-in
    error_bound: float | None = None
    gram: Tensor | None = None  # D Dᵀ of a sample of the tasks, if the method has it

    def rows(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Makes the last pass. Yields a first row, and from there rows of V and of the mean."""
        reader, mixing = self.reader, self.mixing.contiguous()
        made = mixing.shape[1] if mixing.dtype == reader.source.dtype else None  # or a wider copy
        for start, piece in reader.pieces(made=made):
            rows, mean = reader.backend.combine(piece, mixing)
            if self.mean is not None:
                mean = self.mean[start : start + len(rows)].float()
            yield reader.share.columns.start + start, rows, mean


def eigenpairs(gram: Tensor, processes: Ranks = ALONE) -> tuple[Tensor, Tensor]:
    """Eigenvalues, descending, and eigenvectors whose signs make their sums non-negative."""
    # Processors may turn the vectors of close eigenvalues differently, so all take the first's.
    squares, vectors = map(processes.spread, torch.linalg.eigh(gram))
    squares, vectors = squares.flip(0).clamp_min(0), vectors.flip(1)
    return squares, oriented(vectors, vectors)


def oriented(vectors: Tensor, coordinates: Tensor) -> Tensor:
    """Turns each column around whose tasks' `coordinates` have a negative sum."""
    return torch.where(coordinates.sum(dim=0) < 0, -vectors, vectors)


def check_moved(energy: float) -> None:
    if energy == 0:
        raise InputError(
            "All differences are zero, so they span no subspace. Check that fine-tuning moved the "
            "weights: its steps, its learning rate, and that the base is the model from before."
        )


def spanned(squares: Tensor) -> int:
    """How many directions lie above the noise floor."""
    return int((squares > squares[0] * NOISE_FLOOR**2).sum())


def kept_rank(squares: Tensor, rank: int | None) -> int:
    check_moved(float(squares[0]))
    available = spanned(squares)
    if rank is not None and rank > available:
        warn(f"The differences span only {available} directions, so the rank is that, not {rank}.")
    return min(available, rank or available)


def mixing_for(squares: Tensor, vectors: Tensor, rank: int) -> Tensor:
    """The matrix U Σ⁻¹ that mixes the differences into the basis: V = Dᵀ U Σ⁻¹."""
    return vectors[:, :rank] / squares[:rank].sqrt()


def effective_rank(known: Tensor, total: float, directions: int) -> float:
    """exp(−Σ pᵢ log pᵢ) with p = λ / Σλ (Roy and Vetterli, 2007).

    What the `known` eigenvalues leave of the `total` is spread evenly over the other directions,
    which errs on the high side.
    """
    if total == 0:
        return 0.0
    fractions = known.cpu().numpy() / total
    fractions = fractions[fractions > 0]
    entropy, rest = -float(fractions @ np.log(fractions)), 1 - float(fractions.sum())
    if rest > 0 and directions > len(known):
        entropy -= rest * math.log(rest / (directions - len(known)))
    return math.exp(entropy)


def growth_of_gram(gram: Tensor, size: int) -> Growth:
    squares, U = eigenpairs(gram)
    return growth_of(U * squares.sqrt(), gram.diagonal(), size)


def growth_of(coordinates: Tensor, energies: Tensor, size: int) -> Growth:
    """The effective rank of the first 1, 2, 3, ... tasks, in steps of about a factor of 1.5.

    It takes each task's coordinates along the known directions, and its squared length.
    """
    tasks = len(coordinates)
    counts = sorted({math.ceil(tasks / 1.5**i) for i in range(int(math.log(tasks, 1.5)) + 2)})
    growth, on_host, totals = [], coordinates.cpu(), energies.cumsum(0).tolist()
    for count in counts:
        first = on_host[:count]
        gram = first @ first.T if count < first.shape[1] else first.T @ first
        known = torch.linalg.eigvalsh(gram)  # NumPy's would leave its threads spinning beside ours
        growth.append((count, effective_rank(known, totals[count - 1], min(count, size))))
    return tuple(growth)
