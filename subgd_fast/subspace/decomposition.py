"""Runs the chosen method on a source, and gives its basis in memory or block by block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..backends.selection import select
from ..progress import progress_bar
from ..ranks import ALONE, Ranks
from . import exact, randomized
from .contents import Contents
from .dense_file import PendingRows
from .file_format import Payload
from .layout import Layout
from .one_pass import RowSketch
from .planning import Options, Strategy
from .share import Share
from .sources import Reader, Source
from .spectrum import Factors
from .tiled import TiledBasis


@dataclass(frozen=True)
class Decomposition:
    """A subspace whose basis is not computed yet. Either method does that in one more pass."""

    contents: Contents
    rows: PendingRows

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
        return cls(contents, PendingRows(factors, options.dense_type))

    def in_memory(self) -> TiledBasis:
        return self.rows.gathered()

    def payload(self) -> Payload:
        return self.rows.payload("")


@contextmanager
def decompose(
    source: Source,
    layout: Layout,
    digests: Callable[[], tuple[str, ...]],
    options: Options,
    strategy: Strategy,
    progress: bool | None,
    earlier: tuple[Contents, TiledBasis] | None = None,
    processes: Ranks = ALONE,
) -> Iterator[Decomposition]:
    """Decomposes the source, adding to the `earlier` subspace if there is one.

    Both hold only this process's share of the columns. This is a context manager so that the
    progress bar lasts through the caller's last pass. `digests` is called after the others.
    """
    share, progress = Share(layout.size, processes), processes.shows(progress)
    backend = select(options.backend, source.device, source.dtype)
    per_pass = source.tasks * source.size
    total = strategy.passes * per_pass
    with progress_bar(f"decomposing ({strategy.method})", total, " values", progress) as bar:

        def expect_passes(before_the_last: int) -> None:
            bar.total = (before_the_last + 1) * per_pass

        reader = Reader(source, backend, strategy.width, share, bar.update)
        if strategy.method == "exact":
            factors = exact.factor(reader, options.rank)
        else:
            assert options.rank is not None
            if strategy.method == "randomized":
                start = options.iterations, options.seed
                blocks = strategy.directions, strategy.kept_blocks
                factors = randomized.factor(reader, options.rank, *blocks, *start, expect_passes)
            else:
                sketch = RowSketch(
                    share, strategy.directions, backend, source.device, strategy.width
                )
                if earlier is not None:
                    sketch.start_from(*earlier)
                sketch.add(reader)
                factors = sketch.factor(options.rank)
        yield Decomposition.of(
            factors, layout, digests(), options, strategy.method, strategy.reason
        )
