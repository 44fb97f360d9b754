"""How the effective rank grows with the number of tasks."""

import torch
from torch import Tensor, nn

import subgd_fast as sg

from .report import Report
from .study import Study

# Doubling the number of unrelated tasks raises the effective rank by a factor of up to 2.
FLAT_GROWTH = 1.15


def rank_curves(
    study: Study, report: Report, deltas: dict[str, Tensor], model: nn.Module
) -> dict[str, tuple[list[int], Tensor]]:
    """Computes the effective rank of the first t tasks for growing t, and adds it to the report.

    A curve is the values of t and the effective ranks. There is one for each of `deltas`, which
    have one shape, and one for Gaussian rows.
    """
    shape = next(iter(deltas.values())).shape
    every = {**deltas, "Gaussian": torch.randn(shape, generator=study.generator("Gaussian"))}
    counts = [shape[0] >> shift for shift in reversed(range(shape[0].bit_length()))]

    def effective_ranks(D: Tensor) -> Tensor:
        spaces = (sg.Subspace.from_deltas(D[:count], model, 1, method="exact") for count in counts)
        return torch.tensor([space.effective_rank for space in spaces])

    ranks = study.stage(
        "Effective ranks", lambda: {k: effective_ranks(D) for k, D in every.items()}
    )
    columns = {name: ranks[name].tolist() for name in every}
    report.measurements["effective rank"] = {"tasks": counts, **columns}
    return {name: (counts, ranks[name]) for name in every}


def last_growth(ranks: Tensor) -> float:
    return float(ranks[-1] / ranks[-2])
