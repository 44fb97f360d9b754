"""From a source and a plan to a subspace, in memory or straight into a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends.basis import Basis, encode
from ..backends.selection import select
from ..progress import progress_bar
from ..ranks import ALONE, Ranks
from . import exact, randomized
from .contents import Contents
from .file_format import Block, gather
from .layout import Layout
from .one_pass import RowSketch
from .planning import Options, Plan, storage_type
from .share import Share
from .sources import Reader, Source
from .spectrum import Factors

Parts = tuple[Contents, Basis, Tensor]  # of a Subspace


@dataclass(frozen=True)
class Decomposition:
    """All is known but the basis, which `blocks` makes in one more pass."""

    contents: Contents
    factors: Factors
    dtype: torch.dtype

    @classmethod
    def of(
        cls,
        factors: Factors,
        layout: Layout,
        digests: tuple[str, ...],
        options: Options,
        method: str,
        reason: str,
    ) -> "Decomposition":
        contents = Contents(
            layout=layout,
            base_digests=digests,
            spectrum=(factors.squares / factors.tasks).cpu(),
            trace=factors.energy / factors.tasks,
            task_count=factors.tasks,
            weighting=options.weighting,
            scaling=options.scaling,
            method=method,
            method_reason=reason,
            growth=factors.growth,
            error_bound=factors.error_bound,
            gram=factors.gram,
            rows_per_task=factors.rows_per_task,
        )
        return cls(contents, factors, storage_type(options.dtype))

    @property
    def rank(self) -> int:
        return self.factors.mixing.shape[1]

    def blocks(self) -> Iterator[Block]:
        """This rank's."""
        for start, rows, mean in self.factors.rows():
            yield Block(start, *encode(rows, self.dtype), mean)

    def in_memory(self) -> Parts:
        share, device = self.factors.reader.share, self.factors.reader.source.device
        basis, mean = gather(self.blocks(), share.size, self.rank, self.dtype, device)
        share.complete(basis, mean)
        return self.contents, basis, mean


@contextmanager
def decompose(
    source: Source,
    layout: Layout,
    digests: tuple[str, ...],
    options: Options,
    plan: Plan,
    progress: bool | None,
    earlier: Parts | None = None,
    ranks: Ranks = ALONE,
) -> Iterator[Decomposition]:
    """A context, so that the progress bar lasts through the caller's last pass.

    `source` and `earlier` have this rank's share of the columns.
    """
    share, progress = Share(layout.size, ranks), ranks.shows(progress)
    backend = select(options.backend, source.device, source.dtype)
    total = plan.passes * source.tasks * source.size
    with progress_bar(f"decomposing ({plan.method})", total, " values", progress) as bar:
        reader = Reader(source, backend, plan.width, share, bar.update)
        if plan.method == "exact":
            factors = exact.factor(reader, options.rank)
        else:
            assert options.rank is not None
            if plan.method == "randomized":
                settings = plan.directions, options.iterations, options.seed
                factors = randomized.factor(reader, options.rank, *settings)
            else:
                sketch = RowSketch(share, plan.directions, backend, source.device, plan.width)
                if earlier is not None:
                    sketch.start_from(*earlier)
                sketch.add(reader)
                factors = sketch.factor(options.rank)
        yield Decomposition.of(factors, layout, digests, options, plan.method, plan.reason)
