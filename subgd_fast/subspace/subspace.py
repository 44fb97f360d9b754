"""The public face of a subspace."""

import hashlib
import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..backends.basis import STORAGE_TYPES, TILE, Basis, count_tiles
from ..errors import InputError, check_count
from ..files import PathLike
from . import exact, file_format
from .contents import Contents
from .layout import Base, Layout, digest, digest_blocks, trainable
from .weights import check_weighting, direction_weights, effective_rank


def storage_type(dtype: torch.dtype | str) -> torch.dtype:
    found = STORAGE_TYPES.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise InputError(f"A basis cannot be stored as {dtype}. Use one of {list(STORAGE_TYPES)}.")
    return found


def check_subspace(space: object) -> None:
    if not isinstance(space, Subspace):
        raise InputError(
            f"Expected a Subspace, not a {type(space).__name__}. Make one with "
            "Subspace.from_deltas, or read one with Subspace.load."
        )


class Subspace:
    """The top r eigenpairs (V, λ) of C = DᵀD / T, where D's rows are T tasks' weight differences.

    It never changes: methods return a new subspace. Make one with `from_deltas` or `load`.
    """

    def __init__(self, contents: Contents, storage: Basis, mean_delta: Tensor) -> None:
        self.contents = contents
        self.storage = storage
        self._mean_delta = mean_delta

    @classmethod
    def from_deltas(
        cls,
        deltas: Tensor,
        model: Base,
        rank: int | None = None,
        *,
        weighting: str = "eigenvalue",
        scaling: str = "sum",
        dtype: torch.dtype | str = torch.float32,
    ) -> "Subspace":
        """Decomposes differences exactly, in float64.

        Args:
            deltas: [T, n], flattened in the order of the trainable `model.named_parameters()`.
                Leading axes are merged, so [T, K, n] increments count as T·K differences.
            model: the base model, from before fine-tuning; or its tensors by name.
            rank: how many directions to keep. None keeps all above the noise floor.
            weighting, scaling: see `reweight`.
            dtype: how the basis is stored; see `to`.
        """
        check_weighting(weighting, scaling)
        base = trainable(model)
        layout = Layout.of(base)
        D = _checked_deltas(deltas, layout.size)
        exact.check_rank(rank, *D.shape)
        basis, spectrum, mean = exact.decompose(D, rank, storage_type(dtype))
        digests = tuple(map(digest, base.values()))
        trace = float(spectrum.sum())
        return cls(
            Contents(layout, digests, spectrum, trace, len(D), weighting, scaling), basis, mean
        )

    @classmethod
    def load(cls, path: PathLike) -> "Subspace":
        return cls(*file_format.read(path))

    def save(self, path: PathLike) -> None:
        """Writes one safetensors file, atomically."""
        file_format.write(path, self.contents, self.storage, self._mean_delta)

    @property
    def rank(self) -> int:
        return self.storage.rank

    @property
    def size(self) -> int:
        """n, the number of parameters."""
        return self.storage.size

    @property
    def names(self) -> list[str]:
        return list(self.contents.layout.names)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return list(self.contents.layout.shapes)

    @property
    def eigenvalues(self) -> Tensor:
        """Those of the r kept directions, descending."""
        return self.contents.spectrum[: self.rank].float()

    @property
    def spectrum(self) -> Tensor:
        """All known eigenvalues of C, in float64: those of dropped directions too."""
        return self.contents.spectrum.clone()

    @property
    def trace(self) -> float:
        return self.contents.trace

    @property
    def task_count(self) -> int:
        return self.contents.task_count

    @property
    def effective_rank(self) -> float:
        """The exponential of the entropy of `spectrum`. Truncating does not change it."""
        return effective_rank(self.contents.spectrum)

    @property
    def captured_energy(self) -> float:
        """The share of the training differences' squared length that lies in the subspace."""
        return float(self.contents.spectrum[: self.rank].sum()) / self.trace

    @property
    def weights(self) -> Tensor:
        """w in θ ← θ − lr · V diag(w) Vᵀ g."""
        c = self.contents
        kept = c.spectrum[: self.rank]
        return direction_weights(kept, c.trace, self.size, c.weighting, c.scaling).float()

    @property
    def mean_delta(self) -> Tensor:
        return self._mean_delta.clone()

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.values.dtype

    @property
    def device(self) -> torch.device:
        return self.storage.values.device

    @property
    def nbytes(self) -> int:
        """The size of the basis in memory."""
        return self.storage.nbytes

    @property
    def base_fingerprint(self) -> str:
        """Identifies the base weights."""
        return hashlib.sha256("".join(self.contents.base_digests).encode()).hexdigest()[:16]

    @cached_property
    def identity(self) -> str:
        """Identifies this subspace: base, layout, spectrum, rank, weights and storage type.

        Saved optimizer state holds it, so its definition is part of that format.
        """
        c = self.contents
        # A sample of the basis tells signs and rotations apart without reading gigabytes.
        starts = range(0, self.size, TILE * -(-count_tiles(self.size) // 64))
        rows = (self.storage.rows(start, min(start + TILE, self.size)) for start in starts)
        parts = [c.layout.names, c.layout.shapes, c.base_digests, c.weighting, c.scaling]
        numbers = digest_blocks([c.spectrum, *(() if self.device.type == "meta" else rows)])
        text = json.dumps([*parts, self.rank, str(self.dtype), numbers])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def basis(self) -> Tensor:
        """V as a dense [n, r] float32 copy."""
        return self.storage.dense()

    def energy_by_tensor(self) -> dict[str, float]:
        """Where in the model the directions lie: each tensor's share of Σₖ λₖ ‖Vₖ‖²."""
        shares = (self.spectrum[: self.rank] / self.trace).to(self.device, torch.float32)
        energy = torch.cat(
            [self.storage.rows(*block) ** 2 @ shares for block in self.storage.blocks()]
        )
        energy /= energy.sum()
        return {name: float(e.sum()) for name, e in self.contents.layout.unflatten(energy).items()}

    def to(self, target: torch.dtype | torch.device | str) -> "Subspace":
        """Moves the basis to a device, or stores it as float32, bfloat16, float16 or int8."""
        if isinstance(target, torch.dtype) or target in STORAGE_TYPES:
            storage = self.storage.cast(storage_type(str(target)))
        else:
            try:
                device = torch.device(target)
            except (RuntimeError, TypeError) as error:
                raise InputError(
                    f"{target!r} is neither a device nor one of {list(STORAGE_TYPES)}."
                ) from error
            storage = self.storage.to(device)
        return Subspace(self.contents, storage, self._mean_delta)

    def truncate(self, rank: int) -> "Subspace":
        """Keeps the `rank` strongest directions."""
        check_count("rank", rank, 1)
        if rank > self.rank:
            raise InputError(
                f"rank={rank} is above this subspace's rank, {self.rank}. Ask for at most that, or "
                "decompose the differences again."
            )
        return Subspace(self.contents, self.storage.truncate(int(rank)), self._mean_delta)

    def reweight(self, weighting: str | None = None, scaling: str | None = None) -> "Subspace":
        """The same basis with other weights w. A learning rate holds for one choice only.

        Args:
            weighting: "eigenvalue" (λ), "singular" (√λ) or "uniform" (1).
            scaling: "sum" divides by the sum (for eigenvalues, by the whole trace of C), "max" by
                the largest; "sqrt_n" scales to Euclidean norm √n; "none" leaves them.
        """
        weighting = self.contents.weighting if weighting is None else weighting
        scaling = self.contents.scaling if scaling is None else scaling
        check_weighting(weighting, scaling)
        contents = replace(self.contents, weighting=weighting, scaling=scaling)
        return Subspace(contents, self.storage, self._mean_delta)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Subspace":
        return self

    def __repr__(self) -> str:
        return (
            f"Subspace(rank={self.rank}, size={self.size}, tasks={self.task_count}, "
            f"effective_rank={self.effective_rank:.2f}, dtype={self.dtype})"
        )


def _checked_deltas(deltas: Tensor, size: int) -> Tensor:
    if not isinstance(deltas, Tensor) or not deltas.is_floating_point() or deltas.ndim < 2:
        raise InputError(
            "The differences must be one floating-point tensor [tasks, parameters], such as "
            "finetune(...).deltas."
        )
    if deltas.shape[-1] != size:
        raise InputError(
            f"The differences have {deltas.shape[-1]} columns, but the model has {size} trainable "
            "parameters. Pass the model that was fine-tuned, with the same layers frozen."
        )
    if not deltas.numel():
        raise InputError("There are no differences. Fine-tune on at least one task.")
    return deltas.detach().flatten(0, -2)
