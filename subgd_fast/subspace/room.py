"""Refusing a dense result that the machine cannot hold, before it is filled."""

import math
import os

import torch
from torch import Tensor

from ..errors import InputError
from ..sizes import format_size

_MOST_OF_HOST = 0.8


def empty_basis(size: int, rank: int, device: torch.device) -> Tensor:
    like = torch.empty(0, dtype=torch.float32, device=device)
    remedy = "The optimizers, adapt and tune do without it. Otherwise truncate the subspace"
    return empty_if_it_fits((size, rank), like, f"The dense basis [{size}, {rank}]", remedy)


def empty_if_it_fits(shape: tuple[int, ...], like: Tensor, what: str, remedy: str) -> Tensor:
    """Compares with the installed memory first: Linux grants more than it has, and then kills the
    process that uses it."""
    size = math.prod(shape) * like.itemsize
    problem = f"{what} would take {format_size(size)}, which does not fit in memory. {remedy}."
    if like.is_cpu and hasattr(os, "sysconf"):
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if size > _MOST_OF_HOST * installed:
            raise InputError(problem)
    try:
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    except RuntimeError as error:
        raise InputError(problem) from error
