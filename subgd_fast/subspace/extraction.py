"""From checkpoints on disk to a subspace, in bounded memory."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from ..backends.basis import encoded_bytes
from ..backends.selection import select
from ..checkpoints.alignment import Alignment, align
from ..checkpoints.entries import StoredTensor
from ..checkpoints.finding import check_one_per_task, find_base, find_checkpoints
from ..checkpoints.names import plain_name
from ..checkpoints.opening import open_checkpoint, open_module, open_task
from ..checkpoints.selection import Selection
from ..errors import InputError
from ..files import PathLike, check_destination
from ..precision import full_precision
from ..progress import progress_bar
from ..ranks import Distributed, Ranks
from ..sizes import format_size
from . import file_format
from .adapter_source import AdapterSource
from .bases import SubspaceBasis
from .by_tensor import BlockDecomposition, ByTensor
from .checkpoint_source import CheckpointSource
from .contents import Contents
from .decomposition import Decomposition, decompose
from .planning import Options, Strategy, choose_strategy, fits, too_little
from .sources import Reader, Source
from .subspace_file import SubspaceFile
from .tiled import TiledBasis
from .transfer import streamed_to
from .updating import in_order_of, options_after

DEFAULT_MEMORY = "2GB"
# The dense form needs less working memory. Up to this size, "auto" takes it for that reason.
_MOST_UNASKED_BYTES = 1 << 32


def _patterns(patterns: str | Sequence[str] | None) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns or ())


class Extraction:
    """Checks every checkpoint's header and chooses a method. `save` then does the long work.

    The arguments are those of `Subspace.from_checkpoints`, and:

    Args:
        out: the file that `save` writes.
        update: a subspace file of the same base, to whose tasks these are added: exactly if it is
            factored, and by a sketch if it is dense.

    Attributes:
        files: one for each task.
        left_out: the names of the base's tensors that are not covered, by the reason.
        plan: `form`, `method`, `reason`, `passes` and `memory_bytes`.
        disk_bytes: the size of the output, at most.
    """

    def __init__(
        self,
        base: PathLike | nn.Module,
        checkpoints: PathLike | Iterable[PathLike],
        rank: int | None = None,
        *,
        out: PathLike | None = None,
        update: PathLike | None = None,
        memory: str | int | None = DEFAULT_MEMORY,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        buffers: bool = False,
        rename: Mapping[str, str] | None = None,
        distributed: Distributed = False,
        **options: Any,
    ) -> None:
        self._out, self._processes = out, Ranks.of(distributed)
        with self._processes.together():
            self._earlier = None if update is None else SubspaceFile(update)
            given, earlier = {"memory": memory, **options}, self._earlier
            self._options = (
                options_after(earlier, rank, given) if earlier else Options.of(rank, given)
            )
            selection = Selection(_patterns(include), _patterns(exclude), buffers)
            aligned = self._align(base, checkpoints, selection, rename or {})
            self.left_out = aligned.left_out
            self.source = CheckpointSource(aligned, self._processes)
            self._adapters = AdapterSource(aligned, self._earlier)
            self._by_tensor = ByTensor(self.source.layout, self._options, self._processes)
            self._choose_strategy()

    def _align(
        self,
        base: PathLike | nn.Module,
        checkpoints: PathLike | Iterable[PathLike],
        selection: Selection,
        rename: Mapping[str, str],
    ) -> Alignment:
        if not isinstance(rename, Mapping):
            raise InputError("rename must be a mapping {regular expression: its replacement}.")
        earlier, out = self._earlier, self._out
        if isinstance(base, nn.Module):
            base_files, (opened, selection) = [], open_module(base, selection)
        else:
            base_files = [find_base(base)]
            opened = open_checkpoint(base_files[0], None, rename)
        # A wildcard easily catches the base, or a subspace file.
        files = [f for f in find_checkpoints(checkpoints) if not any(map(f.samefile, base_files))]
        found = [(file, open_task(file, opened, rename)) for file in files]
        tasks = [(file, task) for file, task in found if task.format != file_format.FORMAT.tag]
        self.files = [file for file, _ in tasks]
        check_one_per_task(self.files)
        if earlier is not None:
            kept = frozenset(map(plain_name, earlier.contents.layout.names))
            selection = replace(selection, kept=kept)
        aligned = align(opened, [task for _, task in tasks], selection)
        if out is not None:
            _check_not_an_input(out, [*base_files, *self.files], aligned)
        if earlier is None:
            return aligned
        return in_order_of(earlier.contents, aligned, may_grow=earlier.form == "factored")

    def _choose_strategy(self) -> None:
        layout, tasks = self.source.layout, self._adapters.tasks
        self._streamed = streamed_to(self.source, self._options.target)
        self.plan = self._factored_strategy() or self._dense_strategy()
        factored = self.plan.form == "factored"
        blocks = factored or self._options.per_tensor
        # A block has up to six tensors in the header, and a value for each task in the spectrum.
        each = 80 + blocks * (640 + 24 * tasks)
        header_bytes = 6144 + sum(len(name) + each for name in layout.names)
        mean_bytes = 0 if factored else 4 * layout.size
        self.bytes_per_pass = self.plan.basis_bytes if factored else self.source.bytes_per_pass
        self.disk_bytes = self.plan.basis_bytes + mean_bytes + 8 * tasks + header_bytes
        if self._processes.count > 1:
            self._check_processes_agree()

    def _factored_strategy(self) -> Strategy | None:
        """None if the form is to be dense."""
        o, size, tasks = self._options, self.source.layout.size, self._adapters.tasks
        if o.asks_for_factors and not self._adapters.has_factors:
            raise InputError(
                "The factored form is made of LoRA's factors, and the checkpoints have none. Leave "
                "form and compress out, or name adapters."
            )
        if o.form == "dense" or not self._adapters.has_factors or o.method not in ("auto", "exact"):
            return None
        strategy = self._by_tensor.factored_strategy(self._adapters)
        if not o.asks_for_factors:
            dense_bytes = encoded_bytes(size, strategy.directions, o.dense_type) + 4 * size
            if dense_bytes <= strategy.basis_bytes:
                return None
        if not fits(strategy.memory_bytes, o.memory):
            if o.asks_for_factors or dense_bytes > _MOST_UNASKED_BYTES:
                raise too_little(o.memory, strategy.memory_bytes, tasks, size)
            return None
        return strategy

    def _dense_strategy(self) -> Strategy:
        earlier, share = self._earlier, self.source.share
        if self._options.per_tensor:
            return self._by_tensor.dense_strategy(self._tensor_sources())
        if earlier is None:
            return choose_strategy(self._streamed, self._options, share)
        held = (earlier.basis_bytes + 4 * share.size) * share.widest // share.size
        known = earlier.contents.task_count
        strategy = choose_strategy(self._streamed, self._options, share, known, held)
        return replace(strategy, reason="tasks are added to a saved subspace")

    def _tensor_sources(self) -> dict[int, Source]:
        sources = self.source.by_tensor().items()
        return {index: streamed_to(source, self._options.target) for index, source in sources}

    def _check_processes_agree(self) -> None:
        earlier, layout = self._earlier, self.source.layout
        self._processes.check_same(
            {
                "the base": self.source.sample_of_base(),
                "the checkpoints": self.files,
                "the tensors": (layout.names, layout.shapes),
                "the options": self._options.to_agree_on,
                "the method that their memory allows": (self.plan.form, self.plan.method),
                "the subspace to update": earlier and earlier.contents.trace,
            }
        )

    @full_precision()
    def save(self, progress: bool | None = None) -> None:
        """Writes the file atomically and block by block, so the basis need not fit in memory."""
        with self._processes.together():
            out = self._checked_out()
            with self._decompose(progress, keep=False) as result:
                file_format.write(out, result.contents, result.payload(), self._processes)

    @full_precision()
    def in_memory(self, progress: bool | None = None) -> tuple[Contents, SubspaceBasis]:
        """The parts from which `Subspace.from_checkpoints` builds its result."""
        with self._processes.together(), self._decompose(progress, keep=True) as result:
            return result.contents, result.in_memory()

    def _checked_out(self) -> PathLike:
        if self._out is None:
            raise InputError("There is no file to save to. Give one as -o (out= in Python).")
        free = shutil.disk_usage(check_destination(self._out).parent).free
        if free < self.disk_bytes:
            raise InputError(
                f"{self._out} needs {format_size(self.disk_bytes)}, and its disk has "
                f"{format_size(free)} free. Make room, lower the rank, or store the basis in a "
                "smaller dtype."
            )
        return self._out

    @full_precision()
    def gram(self, progress: bool | None = None) -> Tensor:
        """Computes D Dᵀ in float64. It takes one pass, and makes no basis."""
        if self.plan.form == "factored":
            with self._processes.together():
                return self._by_tensor.gram(self._adapters, progress)
        source, total = self._streamed, self.source.tasks * self.source.size
        backend = select(self._options.backend, source.device, source.dtype)
        bar = progress_bar("reading", total, " values", self._processes.shows(progress))
        with self._processes.together(), bar:
            return Reader(source, backend, self.plan.width, self.source.share, bar.update).gram()

    @contextmanager
    def _decompose(
        self, progress: bool | None, keep: bool
    ) -> Iterator[Decomposition | BlockDecomposition]:
        source, earlier = self.source, self._earlier
        with source.base_digests_meanwhile() as digests:
            if earlier is not None:
                digests, known = cache(digests), earlier.contents.base_digests
                if digests()[: len(known)] != known:
                    raise InputError(
                        "The subspace to update was made from other base weights. Name that base."
                    )
            if self.plan.form == "factored":
                if earlier is not None:
                    earlier.verify()
                yield self._by_tensor.factored(self._adapters, digests, progress, keep)
            elif self._options.per_tensor:
                yield self._by_tensor.dense(self._tensor_sources(), digests(), progress)
            else:
                parts = None
                if earlier is not None:
                    parts = earlier.contents, cast(TiledBasis, earlier.load(source.share.columns))
                settings = self._options, self.plan, progress, parts, self._processes
                with decompose(self._streamed, source.layout, digests, *settings) as result:
                    yield result


def _check_not_an_input(out: PathLike, files: list[Path], aligned: Alignment) -> None:
    entries = (entry for task in aligned.tasks for entry in task)
    shards = {
        entry.file.path for entry in (*aligned.base, *entries) if isinstance(entry, StoredTensor)
    }
    folders = {file.parent for file in files}
    configs = {config for folder in folders for config in folder.glob("*config.json")}
    if check_destination(out) in {path.resolve() for path in (*files, *shards, *configs)}:
        raise InputError(f"The output {out} is one of the checkpoints. Name another file.")
