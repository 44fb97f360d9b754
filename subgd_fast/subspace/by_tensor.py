"""Exact decompositions that go a tensor at a time: into the factored form, or for each tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..backends.basis import CPU, encoded_bytes
from ..backends.selection import select
from ..checkpoints.low_rank import matrix_shape
from ..progress import progress_bar
from ..ranks import ALONE, Ranks
from ..sizes import parse_size
from . import exact
from .adapter_source import AdapterSource
from .block_file import Arrangement
from .blocks import BlockBasis
from .compression import compressed
from .contents import Contents
from .dense_file import PendingRows
from .factored import FactoredBasis
from .file_format import Payload
from .held_out import sampled
from .layout import Layout
from .planning import Options, Strategy, choose_strategy, storage_type
from .share import Share
from .sources import Reader, Source
from .spectrum import check_moved, eigenpairs, growth_of_gram, kept_rank, mixing_for, spanned
from .terms import GRAM_TERMS, Terms

_META = torch.device("meta")
_PER_TENSOR = "each tensor is decomposed on its own"
# How many tensors' terms are in memory at once: one being written, the next being read and joined,
# and its copies.
_TERM_COPIES = 4


@dataclass(frozen=True)
class BlockDecomposition:
    """A subspace whose blocks are not made yet. Either method does that in one more pass."""

    contents: Contents
    arrangement: Arrangement
    device: torch.device
    block: Callable[[int], Any]
    payload_of: Callable[[int], Payload]

    def in_memory(self) -> BlockBasis:
        return self.arrangement.filled(self.contents.layout.sizes, self.block, self.device)

    def payload(self) -> Payload:
        return self.arrangement.payload([self.payload_of(i) for i in self.arrangement.columns])


@dataclass(frozen=True)
class ByTensor:
    """Runs the dense per-tensor decomposition or the factored one, and estimates their cost."""

    layout: Layout
    options: Options
    processes: Ranks = ALONE

    def dense_strategies(self, sources: Mapping[int, Source]) -> dict[int, Strategy]:
        options = replace(self.options, rank=None, method="exact")
        return {i: choose_strategy(s, options, self._share(i)) for i, s in sources.items()}

    def dense_strategy(self, sources: Mapping[int, Source]) -> Strategy:
        """The cost of decomposing all tensors, one after another."""
        tasks = next(iter(sources.values())).tasks
        self.options.check_rank(tasks, self.layout.size)
        rank = int(self.options.rank or tasks)
        largest = max(self.dense_strategies(sources).values(), key=lambda s: s.memory_bytes)
        dtype = self.options.dense_type
        size = sum(encoded_bytes(n, min(rank, n), dtype) for n in self.layout.sizes)
        return replace(largest, reason=_PER_TENSOR, passes=2, directions=rank, basis_bytes=size)

    def factored_strategy(self, source: AdapterSource) -> Strategy:
        o, tasks, count = self.options, source.tasks, len(self.layout.names)
        o.check_rank(tasks, self.layout.size)
        rank, sizes = int(o.rank or tasks), [source.nbytes(index) for index in range(count)]
        widest = max(sum(matrix_shape(shape)) for shape in self.layout.shapes)
        in_float64 = min(16 * GRAM_TERMS * widest, 8 * max(sizes))
        memory = _TERM_COPIES * max(sizes) + in_float64 + 8 * (count + 6) * tasks**2
        if (p := o.compress) is not None:
            memory += 8 * max(sizes) // source.dtype.itemsize + 12 * tasks * p**2
        size = sum(sizes) + 8 * tasks * rank * (count if o.per_tensor else 1)
        reason = _PER_TENSOR if o.per_tensor else "the adapters' factors give the Gram matrix"
        return Strategy("exact", reason, 2, 0, rank, memory, size, "factored")

    def dense(
        self, sources: Mapping[int, Source], digests: tuple[str, ...], progress: bool | None
    ) -> BlockDecomposition:
        """Each of the `sources` has one tensor's columns."""
        o, strategies, first = self.options, self.dense_strategies(sources), sources[min(sources)]
        o.check_rank(first.tasks, self.layout.size)
        backend = select(o.backend, first.device, first.dtype)
        pending: dict[int, PendingRows] = {}
        gram: Any = 0
        with self._bar(len(sources), progress) as bar:
            for index, source in sources.items():
                reader = Reader(source, backend, strategies[index].width, self._share(index))
                factors = exact.factor(reader, o.rank, _at_most)
                pending[index] = PendingRows(replace(factors, gram=None), o.dense_type)
                gram = gram + factors.gram
                bar.update()
        spectrum, columns = _merged({i: (p.factors.squares, p.rank) for i, p in pending.items()})
        contents = self._contents(digests, spectrum, float(spectrum.sum()), first.tasks, gram)
        arrangement = Arrangement(
            sum(map(len, columns.values())), "dense", True, o.dense_type, columns
        )
        return BlockDecomposition(
            replace(contents, rows_per_task=first.rows_per_task),
            arrangement,
            first.device,
            lambda index: pending[index].gathered(),
            lambda index: pending[index].payload(f"{index}."),
        )

    def factored(
        self,
        source: AdapterSource,
        digests: Callable[[], tuple[str, ...]],
        progress: bool | None,
        keep: bool,
    ) -> BlockDecomposition:
        """With `keep`, the terms stay in memory. Otherwise they are read again, unless they fit.
        `digests` is called last, so that another thread can work them out meanwhile."""
        o, tasks, count = self.options, source.tasks, len(self.layout.names)
        device, dtype = o.target or CPU, storage_type(o.dtype or source.dtype)
        if o.compress is not None and o.dtype is None:
            dtype = torch.float32
        strategy = self.factored_strategy(source)
        needed = strategy.memory_bytes + strategy.basis_bytes
        keep = keep or o.memory is None or 2 * needed <= parse_size(o.memory)

        backend = select(o.backend, device, torch.float32)
        grams, held = dict[int, Tensor](), dict[int, Terms]()
        whole = torch.zeros(tasks, tasks, dtype=torch.float64, device=device)
        with self._bar(count, progress) as bar:
            for index in range(count):
                if (terms := source.terms(index)) is not None:
                    terms, own = terms.to(device), self._owner(index) == self.processes.index
                    whole += (
                        gram := terms.gram(tasks, backend) if own else torch.zeros_like(whole)
                    )
                    if (smaller := self._compressed(terms)) is not terms and own:
                        gram = smaller.gram(tasks, backend)
                    grams[index] = gram
                    held[index] = smaller.cast(dtype).to(device if keep else _META)
                bar.update()
        for index, gram in grams.items():
            self.processes.spread(gram, self._owner(index))
        whole = self.processes.total(whole)
        check_moved(energy := float(whole.trace()))

        spectrum, columns, mixings = self._mixings(grams)
        some, left = sampled(tasks), min(float(spectrum.sum()) / energy, 1.0)
        contents = replace(
            self._contents(digests(), spectrum, energy, tasks, whole[some, some].clone()),
            method_reason=strategy.reason,
            compression_loss=None if o.compress is None else 1 - left,
        )
        rank = sum(map(len, columns.values())) if o.per_tensor else len(columns[min(columns)])
        arrangement = Arrangement(rank, "factored", o.per_tensor, dtype, columns)

        def basis_of(index: int, terms: Terms) -> FactoredBasis:
            M = mixings[index]
            return FactoredBasis(terms, M, (M * (grams[index] @ M)).sum(dim=0).cpu())

        def made_here(index: int) -> FactoredBasis:
            if keep or (terms := source.terms(index)) is None:
                return basis_of(index, held[index])
            return basis_of(index, self._compressed(terms.to(device)).cast(dtype))

        def block(index: int) -> FactoredBasis:
            basis = made_here(index)
            for part in basis.terms.tensors.values() if o.compress else ():
                self.processes.spread(part, self._owner(index))  # each CPU may round differently
            return basis

        def payload_of(index: int) -> Payload:
            make = partial(made_here, index) if self._owner(index) == self.processes.index else None
            return arrangement.factored_payload(index, basis_of(index, held[index]), make)

        return BlockDecomposition(contents, arrangement, device, block, payload_of)

    def gram(self, source: AdapterSource, progress: bool | None) -> Tensor:
        """D Dᵀ in float64, over all tensors."""
        device, count = self.options.target or CPU, len(self.layout.names)
        whole = torch.zeros(source.tasks, source.tasks, dtype=torch.float64, device=device)
        backend = select(self.options.backend, device, torch.float32)
        own = range(self.processes.index, count, self.processes.count)
        with self._bar(len(own), progress) as bar:
            for terms in map(source.terms, own):
                whole += 0 if terms is None else terms.to(device).gram(source.tasks, backend)
                bar.update()
        return self.processes.total(whole)

    def _mixings(
        self, grams: Mapping[int, Tensor]
    ) -> tuple[Tensor, dict[int, Tensor], dict[int, Tensor]]:
        """The squared singular values, and each tensor's columns of V and its mixing matrix."""
        rank = self.options.rank
        if not self.options.per_tensor:
            squares, U = eigenpairs(reduce(torch.add, grams.values()), self.processes)
            M = mixing_for(squares, U, kept_rank(squares, rank))
            columns = torch.arange(M.shape[1], device="cpu")
            return squares.cpu(), dict.fromkeys(grams, columns), dict.fromkeys(grams, M)
        spectra, mixings = {}, {}
        for index, gram in grams.items():
            squares, U = eigenpairs(gram, self.processes)
            spectra[index] = squares, _at_most(squares, rank)
            mixings[index] = mixing_for(squares, U, spectra[index][1])
        return *_merged(spectra), mixings

    def _contents(
        self, digests: tuple[str, ...], squares: Tensor, energy: float, tasks: int, gram: Tensor
    ) -> Contents:
        """`gram` is that of a sample of the tasks, over all tensors."""
        check_moved(energy)
        return Contents(
            layout=self.layout,
            base_digests=digests,
            spectrum=squares / tasks,
            trace=energy / tasks,
            task_count=tasks,
            weighting=self.options.weighting,
            scaling=self.options.scaling,
            method_reason=_PER_TENSOR,
            growth=growth_of_gram(gram, self.layout.size),
            gram=gram,
            per_tensor=self.options.per_tensor,
        )

    def _compressed(self, terms: Terms) -> Terms:
        return terms if self.options.compress is None else compressed(terms, self.options.compress)

    def _share(self, index: int) -> Share:
        return Share(self.layout.sizes[index], self.processes)

    def _owner(self, index: int) -> int:
        """The process that computes and writes a tensor's factored block."""
        return index % self.processes.count

    def _bar(self, count: int, progress: bool | None) -> Any:
        return progress_bar(
            "decomposing (exact)", count, " tensors", self.processes.shows(progress)
        )


def _at_most(squares: Tensor, rank: int | None) -> int:
    """A tensor often spans fewer directions than were asked for, which needs no warning."""
    return min(spanned(squares), rank or len(squares))


def _merged(spectra: Mapping[int, tuple[Tensor, int]]) -> tuple[Tensor, dict[int, Tensor]]:
    """From each tensor's σ² and how many it keeps: all σ², the kept first, and its columns of V."""
    kept, dropped = (
        torch.cat(
            [squares.cpu().tensor_split([rank])[side] for squares, rank in spectra.values()]
        ).sort(descending=True, stable=True)
        for side in (0, 1)
    )
    ranks = [rank for _, rank in spectra.values()]
    places = zip(spectra, kept.indices.argsort().split(ranks), strict=True)
    return torch.cat([kept.values, dropped.values]), {i: own for i, own in places if len(own)}
