"""How the effective rank grows with the number of tasks."""

import torch
from torch import Tensor, nn

import subgd_fast as sg

# Over the last doubling of the tasks, unrelated ones raise it by a factor of up to 2.
FLAT_GROWTH = 1.15


def halvings(tasks: int) -> list[int]:
    return [tasks >> shift for shift in reversed(range(tasks.bit_length()))]


def effective_ranks(deltas: Tensor, model: nn.Module) -> Tensor:
    """Of the first k differences, for each k of `halvings`."""
    spaces = (
        sg.Subspace.from_deltas(deltas[:k], model, 1, method="exact") for k in halvings(len(deltas))
    )
    return torch.tensor([space.effective_rank for space in spaces])


def last_growth(ranks: Tensor) -> float:
    return float(ranks[-1] / ranks[-2])
