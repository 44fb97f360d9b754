"""From checkpoints on disk to a subspace, in bounded memory."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..backends.basis import CPU
from ..backends.selection import select
from ..checkpoints.alignment import Alignment, align
from ..checkpoints.entries import StoredTensor
from ..checkpoints.finding import check_one_per_task, find_base, find_checkpoints
from ..checkpoints.names import plain_name
from ..checkpoints.opening import open_checkpoint, open_module
from ..checkpoints.selection import Selection
from ..errors import InputError, some_of
from ..files import PathLike, check_destination
from ..progress import progress_bar
from ..ranks import Distributed, Ranks
from ..sizes import format_size
from . import file_format
from .checkpoint_source import CheckpointSource
from .contents import Contents
from .decomposition import Decomposition, Parts, decompose
from .planning import Options, choose_strategy, inherited_options
from .sources import Reader
from .transfer import streamed_to

DEFAULT_MEMORY = "2GB"


def _patterns(patterns: str | Sequence[str] | None) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns or ())


class Extraction:
    """Checks every checkpoint's header and chooses a method. `save` then does the long work.

    The arguments are those of `Subspace.from_checkpoints`, and:

    Args:
        out: the file that `save` writes.
        update: a subspace file of the same base, to whose tasks these are added by a sketch.

    Attributes:
        files: one for each task.
        plan: `method`, `reason`, `passes` and `memory_bytes`.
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
        distributed: Distributed = False,
        **options: Any,
    ) -> None:
        self._out, self._processes = out, Ranks.of(distributed)
        with self._processes.together():
            self._earlier = None if update is None else file_format.SubspaceFile(update)
            self._options = self._options_of(rank, {"memory": memory, **options})
            selection = Selection(_patterns(include), _patterns(exclude), buffers)
            self.source = CheckpointSource(
                self._align(base, checkpoints, selection), self._processes
            )
            self._choose_strategy()

    def _options_of(self, rank: int | None, given: dict[str, Any]) -> Options:
        """An update takes the options that are not given from the subspace that it adds to."""
        if (earlier := self._earlier) is None:
            return Options.of(rank, given)
        if given.get("method", "auto") not in ("auto", "sketch"):
            raise InputError("Only the sketch can add tasks to a subspace. Leave method as 'auto'.")
        given = {**inherited_options(earlier.contents, earlier.dtype), **given, "method": "sketch"}
        return Options.of(earlier.rank if rank is None else rank, given)

    def _align(
        self,
        base: PathLike | nn.Module,
        checkpoints: PathLike | Iterable[PathLike],
        selection: Selection,
    ) -> Alignment:
        earlier, out = self._earlier, self._out
        if isinstance(base, nn.Module):
            base_files, (opened, selection) = [], open_module(base, selection)
        else:
            base_files = [find_base(base)]
            opened = open_checkpoint(base_files[0])
        # A wildcard easily catches the base, or a subspace file.
        files = [f for f in find_checkpoints(checkpoints) if not any(map(f.samefile, base_files))]
        found = [(file, open_checkpoint(file, opened)) for file in files]
        tasks = [(file, task) for file, task in found if task.format != file_format.FORMAT.tag]
        self.files = [file for file, _ in tasks]
        check_one_per_task(self.files)
        if earlier is not None:
            kept = frozenset(map(plain_name, earlier.contents.layout.names))
            selection = replace(selection, kept=kept)
        aligned = align(opened, [task for _, task in tasks], selection)
        if out is not None:
            _check_not_an_input(out, [*base_files, *self.files], aligned)
        return aligned if earlier is None else _in_order_of(earlier.contents, aligned)

    def _choose_strategy(self) -> None:
        earlier, share, layout = self._earlier, self.source.share, self.source.layout
        self._streamed = streamed_to(self.source, self._options.target)
        if earlier is None:
            self.plan = choose_strategy(self._streamed, self._options, share)
        else:
            held = (earlier.basis_bytes + 4 * share.size) * share.widest // share.size
            known = earlier.contents.task_count
            strategy = choose_strategy(self._streamed, self._options, share, known, held)
            self.plan = replace(strategy, reason="tasks are added to a saved subspace")
        header_bytes = 6144 + sum(len(name) + 80 for name in layout.names)
        self.disk_bytes = (
            self.plan.basis_bytes + 4 * share.size + 8 * len(self.files) + header_bytes
        )
        if self._processes.count > 1:
            self._check_processes_agree()

    def _check_processes_agree(self) -> None:
        earlier, layout = self._earlier, self.source.layout
        self._processes.check_same(
            {
                "the base": self.source.sample_of_base(),
                "the checkpoints": self.files,
                "the tensors": (layout.names, layout.shapes),
                "the options": self._options.to_agree_on,
                "the method that their memory allows": self.plan.method,
                "the subspace to update": earlier and earlier.contents.trace,
            }
        )

    def save(self, progress: bool | None = None) -> None:
        """Writes the file atomically and block by block, so the basis need not fit in memory."""
        with self._processes.together():
            out = self._checked_out()
            with self._decompose(progress) as result:
                parts = result.contents, result.rank, result.dtype, result.blocks()
                file_format.write(out, *parts, self._processes)

    def in_memory(self, progress: bool | None = None) -> Parts:
        """The parts from which `Subspace.from_checkpoints` builds its result."""
        with self._processes.together(), self._decompose(progress) as result:
            return result.in_memory()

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

    def gram(self, progress: bool | None = None) -> Tensor:
        """Computes D Dᵀ in float64. It takes one pass, and makes no basis."""
        source, total = self._streamed, self.source.tasks * self.source.size
        backend = select(self._options.backend, source.device, source.dtype)
        bar = progress_bar("reading", total, " values", self._processes.shows(progress))
        with self._processes.together(), bar:
            return Reader(source, backend, self.plan.width, self.source.share, bar.update).gram()

    def _decompose(self, progress: bool | None) -> AbstractContextManager[Decomposition]:
        source, digests, parts = self.source, self.source.base_digests(), None
        if (earlier := self._earlier) is not None:
            if digests != earlier.contents.base_digests:
                raise InputError(
                    "The subspace to update was made from other base weights. Name that base."
                )
            stored = file_format.gather(
                earlier.blocks(source.share.columns), source.size, earlier.rank, earlier.dtype, CPU
            )
            parts = (earlier.contents, *stored)
        return decompose(
            self._streamed,
            source.layout,
            digests,
            self._options,
            self.plan,
            progress,
            parts,
            self._processes,
        )


def _check_not_an_input(out: PathLike, files: list[Path], aligned: Alignment) -> None:
    entries = (entry for task in aligned.tasks for entry in task)
    shards = {
        entry.file.path for entry in (*aligned.base, *entries) if isinstance(entry, StoredTensor)
    }
    folders = {file.parent for file in files}
    configs = {config for folder in folders for config in folder.glob("*config.json")}
    if check_destination(out) in {path.resolve() for path in (*files, *shards, *configs)}:
        raise InputError(f"The output {out} is one of the checkpoints. Name another file.")


def _in_order_of(contents: Contents, aligned: Alignment) -> Alignment:
    layout = contents.layout
    place = {
        alias: i
        for i, name in enumerate(aligned.names)
        for alias in (name, *aligned.aliases.get(name, ()))
    }
    order = [place.get(plain_name(name), -1) for name in layout.names]
    missing = [
        n
        for n, s, i in zip(layout.names, layout.shapes, order, strict=True)
        if i < 0 or aligned.base[i].shape != s
    ]
    placed = set(order)
    if odd := missing + [name for i, name in enumerate(aligned.names) if i not in placed]:
        raise InputError(
            f"The subspace to update and the checkpoints disagree about {some_of(odd)}. Use the "
            "base, --include and --exclude that it was made with."
        )
    tasks = [[entries[i] for i in order] for entries in aligned.tasks]
    return replace(
        aligned,
        names=list(layout.names),
        aliases=layout.aliases,
        base=[aligned.base[i] for i in order],
        tasks=tasks,
    )
