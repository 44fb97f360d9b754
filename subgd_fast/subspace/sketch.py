"""A subspace from differences that are seen only once."""

import math
from typing import Any

import torch
from torch import Tensor

from ..backends.selection import select
from ..errors import InputError
from ..ranks import Distributed, Ranks
from .decomposition import Decomposition
from .layout import Layout, common_device, digest, trainable
from .one_pass import RowSketch, sketch_bytes
from .planning import Options, inherited_options
from .share import Share
from .sources import PIECE_VALUES, MatrixSource, Reader, checked_deltas
from .subspace import Subspace, check_subspace, in_trainable_order
from .tiled import TiledBasis

_FIXED: dict[str, Any] = {"memory": None, "form": "dense", "per_tensor": False, "compress": None}


class Sketch:
    """Takes differences as they come, in memory that does not grow with their number.

    It holds 2 · (rank + oversampling) vectors of n floats, and is exact up to that many tasks.

    Args:
        model: the base model.
        oversampling: spare directions, for accuracy. By default rank / 2, and at least 16.
        distributed: True or a process group. Its processes make the same calls with the same
            differences, and each holds its share of the columns.
        options: `weighting`, `scaling`, `dtype`, `backend` and `device`, as in
            `Subspace.from_deltas`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        rank: int,
        *,
        oversampling: int | None = None,
        distributed: Distributed = False,
        **options: Any,
    ) -> None:
        processes = Ranks.of(distributed)
        with processes.together():
            options["oversampling"] = oversampling
            self._options = Options.of(rank, options, method="sketch", **_FIXED)
            base = trainable(model)
            self._layout, self._digests = Layout.of(base), tuple(map(digest, base.values()))
            self._options.check_rank(math.inf, self._layout.size)
            self._device = self._options.target or common_device(base.values())
            self._backend = select(self._options.backend, self._device)
            self._directions = min(self._options.directions, self._layout.size)
            share = Share(self._layout.size, processes)
            self._rows = RowSketch(share, self._directions, self._backend, self._device)
            self._rank = rank
            processes.check_same(
                {"the model": self._digests, "the options": self._options.to_agree_on}
            )

    @classmethod
    def from_subspace(
        cls, space: Subspace, model: torch.nn.Module, rank: int | None = None, **options: Any
    ) -> "Sketch":
        """Goes on from a saved subspace of `model`. What it had dropped counts toward the error."""
        check_subspace(space)
        if space.per_tensor:
            raise InputError("A per-tensor subspace cannot be sketched. Decompose all tasks anew.")
        ordered, c = in_trainable_order(space, model), space.contents
        if ordered.size != space.size:
            raise InputError("The subspace covers layers that are frozen now. Unfreeze them first.")
        options = {**inherited_options(c, space.form, space.dtype), **options}
        sketch = cls(model, space.rank if rank is None else rank, **options)
        own = sketch._rows.share.columns
        sketch._rows.share.processes.check_same({"the subspace": space.identity})
        V = ordered.operator.tiled()
        sketch._rows.start_from(c, TiledBasis(V.tiles.part(own), V.mean_delta[own]))
        return sketch

    @property
    def task_count(self) -> int:
        return self._rows.tasks

    @property
    def nbytes(self) -> int:
        return sketch_bytes(self._rows.share.widest, self._directions)

    @property
    def error_bound(self) -> float:
        """At most this fraction of the energy in the best subspace of this rank is missed."""
        return self._rows.error_bound(self._rank)

    def update(self, deltas: Tensor) -> None:
        """Adds differences [..., n], laid out as `finetune` gives them.

        If any is refused, none is added.
        """
        rows = deltas[None] if isinstance(deltas, Tensor) and deltas.ndim == 1 else deltas
        share = self._rows.share
        with share.processes.together():
            D = checked_deltas(rows, share.size)
            if share.processes.count > 1:
                sample = D[..., :: -(-share.size // 64)]
                share.processes.check_same({"the differences": digest(sample)})
            if not D.numel():
                return
            source = MatrixSource(D[..., share.columns].to(self._device))
            reader = Reader(source, self._backend, PIECE_VALUES, share)
            with share.processes.together():
                sums = D.new_zeros(source.tasks, dtype=torch.float32, device=self._device)
                for _, piece in reader.pieces():
                    sums += piece.dense().float().sum(dim=1)
                reader.check_pass(sums)
            self._rows.add(reader)

    def subspace(self) -> Subspace:
        """The subspace of the differences so far. More may be added afterwards."""
        self._options.check_rank(self.task_count, self._layout.size)
        origin = "sketch", "the differences were seen only once"
        with self._rows.share.processes.together():
            factors = self._rows.factor(self._rank)
            result = Decomposition.of(factors, self._layout, self._digests, self._options, *origin)
            return Subspace(result.contents, result.in_memory())
