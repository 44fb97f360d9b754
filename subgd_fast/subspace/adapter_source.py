"""The differences of LoRA adapters as their factors, one tensor at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.basis import allocate
from ..checkpoints.alignment import Alignment
from ..checkpoints.entries import Entry
from ..checkpoints.lora import LowRankDifference
from .block_file import BlockReader
from .checkpoint_source import not_finite
from .subspace_file import SubspaceFile
from .terms import Terms, joined, widest

_TERM_BYTES = 8  # an owner and a scale


class AdapterSource:
    """The tasks of an `earlier` subspace come first. Its tensors are the first of `aligned`."""

    def __init__(self, aligned: Alignment, earlier: SubspaceFile | None = None) -> None:
        self._aligned = aligned
        self._earlier = (
            earlier.reader if earlier and isinstance(earlier.reader, BlockReader) else None
        )
        self._first = earlier.contents.task_count if earlier else 0
        self.tasks = self._first + len(aligned.tasks)
        # For each tensor, the entries of the tasks that change it.
        self._changed = [
            {task: entry for task, own in enumerate(aligned.tasks) if (entry := own[index])}
            for index in range(len(aligned.names))
        ]
        dtypes = [
            factor.dtype
            for entries in self._changed
            for entry in entries.values()
            if isinstance(entry, LowRankDifference)
            for factor in (entry.a, entry.b)
        ]
        dtypes += [self._earlier.dtype] if self._earlier else []
        self.has_factors = bool(dtypes)
        self.dtype = widest(list(filter(None, set(dtypes))) or [torch.float32])

    def nbytes(self, index: int) -> int:
        """The memory that this tensor's terms take."""
        entries = list(self._changed[index].values())
        earlier = self._earlier.nbytes(index) if self._earlier else 0
        if not (pairs := _if_all_low_rank(entries)):
            return earlier + 4 * sum(entry.size for entry in entries)
        return earlier + sum(
            (e.a.size + e.b.size) * self.dtype.itemsize + _TERM_BYTES * e.a.shape[0] for e in pairs
        )

    def terms(self, index: int) -> Terms | None:
        """None if no task changes this tensor."""
        parts = []
        if self._earlier and index in self._earlier.arrangement.columns:
            parts.append(self._earlier.read(index).terms)
        if self._changed[index]:
            parts.append(self._read(index))
        return (joined(parts) if parts[1:] else parts[0]).cast(self.dtype) if parts else None

    def _read(self, index: int) -> Terms:
        tasks, entries = list(self._changed[index]), list(self._changed[index].values())
        owners = torch.tensor(tasks, dtype=torch.int32, device="cpu") + self._first
        if pairs := _if_all_low_rank(entries):
            terms = self._factors(owners, pairs)
        else:
            terms = Terms(owners, _differences(entries, self._aligned.base[index]))
        for part in terms.tensors.values():
            if not (sound := part.reshape(len(part), -1).sum(dim=1).isfinite()).all():
                sound = part.reshape(len(part), -1).isfinite().all(dim=1)  # a sum may overflow
            if not sound.all():
                label = self._aligned.labels[int(terms.owners[~sound][0]) - self._first]
                raise not_finite(label, self._aligned.names[index])
        return terms

    def _factors(self, owners: Tensor, pairs: Sequence[LowRankDifference]) -> Terms:
        ranks, shape = [pair.a.shape[0] for pair in pairs], pairs[0].shape
        left, right = (
            allocate((sum(ranks), width), self.dtype)
            for width in (shape[0], pairs[0].size // shape[0])
        )
        for pair, own_left, own_right in zip(
            pairs, left.split(ranks), right.split(ranks), strict=True
        ):
            A, Bt = (own_left, own_right) if pair.transposed else (own_right, own_left)
            pair.a.read_into(0, A.view(-1))
            pair.b.read_into(0, B := Bt.new_empty(Bt.numel()))
            Bt.copy_(B.view(Bt.T.shape).T)
        # repeat_interleave would wake all threads for these few numbers.
        pair_of = [place for place, rank in enumerate(ranks) for _ in range(rank)]
        scales = torch.tensor([pair.scale for pair in pairs], dtype=torch.float32, device="cpu")
        return Terms(owners[pair_of], scales[pair_of], left, right)


def _if_all_low_rank(entries: Sequence[Entry]) -> list[LowRankDifference]:
    pairs = [entry for entry in entries if isinstance(entry, LowRankDifference)]
    return pairs if len(pairs) == len(entries) else []


def _differences(entries: Sequence[Entry], base: Entry) -> Tensor:
    D = torch.empty((len(entries), base.size), dtype=torch.float32, device="cpu")
    wide = any(entry.dtype == torch.float64 for entry in (base, *entries))
    origin, weights = D.new_empty((2, base.size), dtype=torch.float64 if wide else torch.float32)
    base.read_into(0, origin)
    for entry, row in zip(entries, D, strict=True):
        entry.read_into(0, weights)
        row.copy_(weights if entry.is_difference else weights.sub_(origin))
    return D
