"""A basis with a block for each tensor, in a subspace file of version 2."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.basis import STORAGE_TYPES, storage_name
from ..checkpoints.low_rank import matrix_shape
from ..storage.container import StreamChecksum, StreamedFile
from .blocks import Block, BlockBasis
from .dense_file import DenseReader, dense_payload
from .factored import FactoredBasis
from .file_format import Payload, Piece, finite_rows, is_list_of, require
from .layout import Layout
from .terms import Terms

_PARTS = "owners", "values", "left", "right", "squared_lengths", "mixing"


class Arrangement(NamedTuple):
    """What a `BlockBasis` is, apart from the values in its blocks."""

    rank: int
    form: str
    per_tensor: bool
    dtype: torch.dtype
    columns: Mapping[int, Tensor]  # by the index of each tensor that has a block

    @classmethod
    def of(cls, V: BlockBasis) -> "Arrangement":
        columns = {index: block.columns for index, block in enumerate(V.blocks) if block}
        return cls(V.rank, V.form, V.per_tensor, V.dtype, columns)

    def filled(
        self, sizes: Sequence[int], block: Callable[[int], Any], device: torch.device
    ) -> BlockBasis:
        blocks = tuple(
            Block(block(index), self.columns[index].to(device)) if index in self.columns else None
            for index in range(len(sizes))
        )
        kind = self.rank, self.form, self.per_tensor, self.dtype
        return BlockBasis(tuple(sizes), blocks, *kind, device)

    def payload(self, parts: Sequence[Payload]) -> Payload:
        """Joins the payloads of the blocks."""
        storage = storage_name(self.dtype)
        fields = {"form": self.form, "rank": self.rank, "storage": storage, **parts[0].fields}
        if self.per_tensor:
            tensors = torch.full((self.rank,), -1, device="cpu")
            for index, columns in self.columns.items():
                tensors[columns.cpu()] = index
            fields["direction_tensors"] = tensors.tolist()
        specs = {name: spec for part in parts for name, spec in part.specs.items()}
        return Payload(fields, specs, chain.from_iterable(part.pieces for part in parts))

    def factored_payload(
        self, index: int, like: FactoredBasis, make: Callable[[], FactoredBasis] | None
    ) -> Payload:
        """`like` gives the shapes. `make` is None if another process writes this block."""

        def tensors(basis: FactoredBasis) -> dict[str, Tensor]:
            own = {**basis.terms.tensors, "squared_lengths": basis.squared_lengths}
            named = {f"{index}.{name}": part for name, part in own.items()}
            if self.per_tensor:
                return {**named, f"{index}.mixing": basis.mixing}
            return {**named, "mixing": basis.mixing} if index == min(self.columns) else named

        def pieces() -> Iterator[Piece]:
            if make is not None:
                yield {name: (0, part) for name, part in tensors(make()).items()}

        specs = {name: (part.dtype, tuple(part.shape)) for name, part in tensors(like).items()}
        return Payload({}, specs, pieces())


def block_payload(V: BlockBasis) -> Payload:
    arrangement = Arrangement.of(V)

    def of_one(index: int, basis: Any) -> Payload:
        if V.form == "dense":
            return dense_payload(f"{index}.", basis)
        return arrangement.factored_payload(index, basis, lambda: basis)

    return arrangement.payload([of_one(index, V.block(index)) for index in arrangement.columns])


class BlockReader:
    """Making one checks the header, and raises a ValueError if that is wrong."""

    def __init__(self, file: StreamedFile, layout: Layout) -> None:
        fields, self._file, self._names = file.fields, file, set(file.names)
        form, rank, self._tasks = fields["form"], fields["rank"], fields["task_count"]
        require(form in ("dense", "factored"), "form")
        require(type(rank) is int and 0 < rank <= file.spec("spectrum")[1][0], "rank")
        if per_tensor := "direction_tensors" in fields:
            tensors = fields["direction_tensors"]
            require(is_list_of(int, tensors) and len(tensors) == rank, "directions")
            require(-1 <= min(tensors) <= max(tensors) < len(layout.names), "directions")
            of_direction = torch.tensor(tensors, device="cpu")
            columns = {i: (of_direction == i).nonzero()[:, 0] for i in sorted({*tensors} - {-1})}
        else:
            present = (i for i in range(len(layout.names)) if f"{i}.values" in self._names)
            columns = dict.fromkeys(present, torch.arange(rank, device="cpu"))
        require(columns and (per_tensor or form == "factored"), "form")
        dtype = STORAGE_TYPES[fields["storage"]]
        self.arrangement = Arrangement(rank, form, per_tensor, dtype, columns)
        self.rank, self.dtype, self._dense = rank, dtype, dict[int, DenseReader]()
        for index, own in columns.items():
            if form == "dense":
                dense = self._dense[index] = DenseReader(file, f"{index}.", layout.sizes[index])
                require((dense.rank, dense.dtype) == (len(own), dtype), "basis")
            else:
                self._check_factored(index, layout.shapes[index], len(own))
        self._mixing = None if per_tensor else finite_rows(file, "mixing", slice(None))

    def read(self, index: int, checksum: StreamChecksum | None = None) -> Any:
        """One tensor's basis."""
        if index in self._dense:
            return self._dense[index].load(checksum)
        parts = {
            part: finite_rows(self._file, f"{index}.{part}", slice(None), checksum)
            for part in _PARTS
            if f"{index}.{part}" in self._names
        }
        if self._mixing is not None and checksum and index == min(self.arrangement.columns):
            checksum.add(0, self._mixing)
        mixing, lengths = parts.pop("mixing", self._mixing), parts.pop("squared_lengths")
        owners = parts["owners"]
        if owners[0] < 0 or owners[-1] >= self._tasks or (owners.diff() < 0).any():
            raise self._file.damaged(f"invalid values in {index}.owners")
        assert mixing is not None
        return FactoredBasis(Terms(**parts), mixing, lengths)

    def nbytes(self, index: int) -> int:
        """The size of one tensor's factored block in the file."""
        names = {f"{index}.{part}" for part in _PARTS} & self._names
        return sum(map(self._file.nbytes, names))

    def _check_factored(self, index: int, shape: tuple[int, ...], rank: int) -> None:
        _, (count, *core) = self._file.spec(f"{index}.values")
        (m, k), own = matrix_shape(shape), f"{index}."
        mixing = f"{own}mixing" if self.arrangement.per_tensor else "mixing"
        expected: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
            f"{own}owners": (torch.int32, (count,)),
            f"{own}values": (torch.float32, (count, *core)),
            f"{own}squared_lengths": (torch.float64, (rank,)),
            mixing: (torch.float64, (self._tasks, rank)),
        }
        if len(core) == 1:
            require(core == [m * k] and {f"{own}left", f"{own}right"}.isdisjoint(self._names), own)
        else:
            p, q = core or (count, count)
            expected |= {f"{own}left": (self.dtype, (p, m)), f"{own}right": (self.dtype, (q, k))}
        for name, spec in expected.items():
            require(self._file.spec(name) == spec and all(spec[1]), name)
