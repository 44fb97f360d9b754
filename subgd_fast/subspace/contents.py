"""Everything that is known about a subspace beside its basis."""

from dataclasses import dataclass

from torch import Tensor

from .layout import Layout


@dataclass(frozen=True, eq=False)
class Contents:
    layout: Layout
    base_digests: tuple[str, ...]  # of each tensor of the base model
    spectrum: Tensor  # float64, descending: all known eigenvalues of C, dropped directions too
    trace: float
    task_count: int
    weighting: str
    scaling: str
