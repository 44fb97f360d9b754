"""The Subspace class: making, storing, inspecting and converting a subspace."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.basis import STORAGE_TYPES
from ..backends.selection import checked_device
from ..checkpoints.peft_model import has_adapters
from ..errors import InputError, check_count, check_seed, warn
from ..files import PathLike
from ..ranks import Distributed
from . import subspace_file
from .bases import SubspaceBasis
from .blocks import BlockBasis, energies_of, sample_of
from .by_tensor import ByTensor
from .contents import Contents
from .decomposition import decompose
from .extraction import DEFAULT_MEMORY, Extraction
from .layout import Layout, digest, movable, trainable
from .matching import match_named, warn_if_not_base
from .planning import Options, choose_strategy, storage_type
from .share import Share
from .sources import MatrixSource, checked_deltas
from .stored import StoredSubspace
from .tiled import TiledBasis
from .transfer import streamed_to
from .weights import check_weighting


def check_subspace(space: object) -> None:
    if isinstance(space, StoredSubspace):
        raise InputError("Subspace.open is for the optimizers. Read this one with Subspace.load.")
    if not isinstance(space, Subspace):
        raise InputError(
            f"Expected a Subspace, not a {type(space).__name__}. Make one with "
            "Subspace.from_deltas, or read one with Subspace.load. A Preconditioner goes to "
            "adapt or tune, or works with any optimizer through its apply_to."
        )


def in_trainable_order(space: "Subspace", model: nn.Module) -> "Subspace":
    """For what works on all of a model's trainable parameters, and on nothing else."""
    if (ordered := space.for_model(model)).names != list(trainable(model)):
        raise InputError(
            "The subspace covers this PeftModel's base weights, and the model trains its adapter. "
            "Pass the plain model."
        )
    return ordered


class Subspace:
    """The top r eigenpairs (V, λ) of C = DᵀD / T, where D's rows are T tasks' weight differences.

    It never changes: methods return a new subspace. Make one with `from_deltas`,
    `from_checkpoints` or `load`.
    """

    # Set on the result of `learn_subspace`, and not saved.
    engine: str | None = None
    engine_reason: str | None = None

    def __init__(self, contents: Contents, operator: SubspaceBasis) -> None:
        self.contents, self.operator = contents, operator

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An optimizer that an earlier release pickled has the two parts of a dense basis."""
        if "storage" in state:
            state["operator"] = TiledBasis(state.pop("storage"), state.pop("_mean_delta"))
        vars(self).update(state)

    @property
    def storage(self) -> Any:
        """The dense basis as tiles, for programs of the first release. See `operator`."""
        return self.operator.tiled().tiles

    @classmethod
    def from_deltas(
        cls,
        deltas: Tensor,
        model: nn.Module,
        rank: int | None = None,
        *,
        progress: bool | None = None,
        **options: Any,
    ) -> "Subspace":
        """Decomposes differences that are in memory.

        Args:
            deltas: [T, n], flattened in the order of the trainable `model.named_parameters()`.
                Leading axes are merged, so [T, K, n] increments count as T·K differences.
            model: the base model, from before fine-tuning.
            rank: how many directions to keep. None keeps all above the noise floor.
            progress: whether to show a bar. None shows one on a terminal.

        Options:
            method: "exact", "randomized", "sketch", or "auto", the default, which is exact up to
                1,024 tasks. The result's `method` and `method_reason` say what ran and why.
            memory: a limit on the working memory, such as "2GB". The result comes on top.
            oversampling: spare directions of the two approximate methods. By default rank / 2,
                and at least 16.
            iterations, seed: the randomized method's iterations after its first pass, and its
                start (0). By default it goes on until it has about 99.9% of the best energy.
            weighting, scaling: see `reweight`. By default w = λ / trace(C).
            per_tensor: decompose each tensor on its own, exactly, and keep up to `rank` directions
                in each. The tensors then move independently of each other.
            dtype: how the basis is stored; see `to`. By default float32.
            backend: "auto", or a back end that must then run.
            device: where to compute, and to keep the basis. By default where the differences are.
                Those on the CPU are streamed to a GPU in blocks.
        """
        settings, base = Options.of(rank, options), trainable(model)
        layout = Layout.of(base)
        if settings.asks_for_factors:
            raise InputError(
                "The factored form is made of LoRA's factors, and these differences are dense. Use "
                "from_checkpoints on adapters, or learn_subspace on a PeftModel."
            )
        D = checked_deltas(deltas, layout.size)
        if not D.numel():
            raise InputError("There are no differences. Fine-tune on at least one task.")
        digests = tuple(map(digest, base.values()))
        if settings.per_tensor:
            sources = {
                index: streamed_to(MatrixSource(part), settings.target)
                for index, part in enumerate(D.split(layout.sizes, dim=-1))
                if part.numel()
            }
            blocks = ByTensor(layout, settings).dense(sources, digests, progress)
            return cls(blocks.contents, blocks.in_memory())
        source = streamed_to(MatrixSource(D), settings.target)
        strategy = choose_strategy(source, settings, Share(layout.size))
        with decompose(source, layout, lambda: digests, settings, strategy, progress) as result:
            return cls(result.contents, result.in_memory())

    @classmethod
    def from_checkpoints(
        cls,
        base: PathLike | nn.Module,
        checkpoints: PathLike | Iterable[PathLike],
        rank: int | None = None,
        *,
        memory: str | int | None = DEFAULT_MEMORY,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        buffers: bool = False,
        rename: Mapping[str, str] | None = None,
        distributed: Distributed = False,
        progress: bool | None = None,
        **options: Any,
    ) -> "Subspace":
        """Decomposes fine-tuned checkpoints, a block of columns at a time.

        Args:
            base: the checkpoint from before fine-tuning, its name on the Hugging Face hub, or that
                model itself, which may be a PeftModel.
            checkpoints: files, folders or wildcards. docs/large-models.md lists the formats.
            memory: a limit on the working memory. The result comes on top; for a basis that does
                not fit either, use `Extraction(..., out=path).save()`.
            include, exclude: shell wildcards for the names of tensors or modules.
            buffers: also take floating-point buffers, such as BatchNorm's statistics.
            rename: regular expressions and their replacements, for the names in all files.
            distributed: True or a process group, whose processes all make this call and divide
                the parameters. `memory` then applies to each, and each gets the whole result.
            options: those of `from_deltas`, and two for LoRA adapters.

        Options:
            form: "factored" keeps V as the adapters' own factors, in their own type, and a small
                mixing matrix. It is exact. "dense" stores V itself. "auto" takes the smaller.
            compress: first puts each tensor's differences onto this many left and right factors
                that all tasks share, which makes steps cheaper. See `compression_loss`.
        """
        if options.pop("out", None) is not None:
            warn(
                "from_checkpoints writes no file. Call save(path) on its result, or use "
                "Extraction(..., out=path).save()."
            )
        extraction = Extraction(
            base,
            checkpoints,
            rank,
            memory=memory,
            include=include,
            exclude=exclude,
            buffers=buffers,
            rename=rename,
            distributed=distributed,
            **options,
        )
        return cls(*extraction.in_memory(progress))

    @classmethod
    def random(cls, model: nn.Module, rank: int, *, seed: int = 0, **options: Any) -> "Subspace":
        """Uniformly random directions of equal weight: what a learned subspace has to beat."""
        check_count("rank", rank, 1)
        check_seed(seed)
        size, generator = Layout.of(trainable(model)).size, torch.Generator().manual_seed(seed)
        # Spare rows keep a rank close to n clear of the noise floor.
        rows = torch.randn(rank + (2 * rank > size) * 16, size, generator=generator, device="cpu")
        options = {"method": "exact", "weighting": "uniform", **options}
        return cls.from_deltas(rows, model, rank, **options)

    @classmethod
    def load(cls, path: PathLike) -> "Subspace":
        """Reads a file that `save` or `subgd extract` wrote, onto the CPU."""
        file = subspace_file.SubspaceFile(path)
        return cls(file.contents, file.load())

    @staticmethod
    def open(path: PathLike) -> StoredSubspace:
        """Reads only the header. An optimizer takes the result in place of a subspace, and reads
        the rows that it needs straight to its device: under FSDP2, only this process's."""
        return StoredSubspace(path)

    def save(self, path: PathLike) -> None:
        """Writes one safetensors file, atomically."""
        subspace_file.save(path, self.contents, self.operator)

    @property
    def form(self) -> str:
        """How V is kept: "dense" or "factored"."""
        return self.operator.form

    @property
    def per_tensor(self) -> bool:
        """Whether each direction lies within one tensor."""
        return self.contents.per_tensor

    @property
    def compression_loss(self) -> float | None:
        """The fraction of the differences' squared length that `compress` has dropped."""
        return self.contents.compression_loss

    @property
    def method(self) -> str:
        """The decomposition that made it."""
        return self.contents.method

    @property
    def method_reason(self) -> str:
        return self.contents.method_reason

    @property
    def error_bound(self) -> float | None:
        """For a sketch, at most this fraction of the best subspace's energy was missed."""
        return self.contents.error_bound

    @property
    def rank(self) -> int:
        """r, the number of directions. With `per_tensor`, those of all tensors together."""
        return self.operator.rank

    @property
    def size(self) -> int:
        """n, the number of parameters."""
        return self.operator.size

    @property
    def names(self) -> list[str]:
        return list(self.contents.layout.names)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return list(self.contents.layout.shapes)

    @property
    def eigenvalues(self) -> Tensor:
        """The eigenvalues of the r kept directions, descending."""
        return self.contents.spectrum[: self.rank].float()

    @property
    def spectrum(self) -> Tensor:
        """All known eigenvalues of C, in float64: the kept ones, and then those dropped."""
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
        return self.contents.effective_rank

    @property
    def captured_energy(self) -> float:
        """The fraction of the training differences' squared length that lies in the subspace."""
        return self.contents.captured_energy(self.rank)

    @property
    def weights(self) -> Tensor:
        """w in θ ← θ − lr · V diag(w) Vᵀ g."""
        return self.contents.weights(self.rank)

    @property
    def mean_delta(self) -> Tensor:
        return self.operator.mean()

    @property
    def dtype(self) -> torch.dtype:
        return self.operator.dtype

    @property
    def device(self) -> torch.device:
        return self.operator.device

    @property
    def nbytes(self) -> int:
        """The size of the basis in memory."""
        return self.operator.nbytes

    @property
    def base_fingerprint(self) -> str:
        """Identifies the base weights."""
        return self.contents.base_fingerprint

    @cached_property
    def identity(self) -> str:
        """Identifies this subspace: base, layout, spectrum, rank, weights and storage type."""
        V, c = self.operator, self.contents
        if isinstance(V, BlockBasis):
            sample = sample_of(V.blocks)
        else:
            sample = (V.tiles.rows(*rows) for rows in c.sampled_rows())
        return c.identity(self.rank, self.dtype, () if self.device.type == "meta" else sample)

    def basis(self) -> Tensor:
        """V as a dense [n, r] float32 copy. It is refused if it cannot fit in memory."""
        return self.operator.dense()

    def energy_by_tensor(self) -> dict[str, float]:
        """Where in the model the directions lie: each tensor's fraction of Σₖ λₖ ‖Vₖ‖²."""
        if isinstance(V := self.operator, BlockBasis):
            return self.contents.fractions(energies_of(V.blocks, self.contents.spectrum))
        return self.contents.energy_by_tensor(V.contents())

    def for_model(self, model: nn.Module) -> "Subspace":
        """This subspace with the order and the names of the model's trainable parameters.

        That is the order of `deltas`. A subspace from checkpoints has that of its base's file.
        """
        c, params = self.contents, movable(model)
        named = list(model.named_parameters(remove_duplicate=False))
        covered = match_named(c.layout, named, partial=has_adapters(model))
        warn_if_not_base(c.base_digests, covered)
        place = {param: index for index, param in enumerate(covered)}
        params = {name: param for name, param in params.items() if param in place}
        order = [place[param] for param in params.values()]
        contents = replace(
            c, layout=Layout.of(params), base_digests=tuple(c.base_digests[i] for i in order)
        )
        return Subspace(
            contents, self.operator.arranged(c.layout.sizes, order, contents.layout.sizes)
        )

    def to(self, target: torch.dtype | torch.device | str) -> "Subspace":
        """Moves the basis to a device, or stores it as float32, bfloat16, float16 or int8."""
        if isinstance(target, torch.dtype) or target in STORAGE_TYPES:
            return Subspace(self.contents, self.operator.cast(storage_type(str(target))))
        try:
            device = torch.device(target)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"{target!r} is neither a device nor one of {list(STORAGE_TYPES)}."
            ) from error
        return Subspace(self.contents, self.operator.to(checked_device(device)))

    def truncate(self, rank: int) -> "Subspace":
        """Keeps the `rank` strongest directions; with `per_tensor`, those of each tensor."""
        check_count("rank", rank, 1)
        if rank > self.rank:
            raise InputError(
                f"rank={rank} is above this subspace's rank, {self.rank}. Ask for at most that, or "
                "decompose the differences again."
            )
        if isinstance(V := self.operator, BlockBasis):
            contents = self.contents.keeping(V.kept_by(int(rank)).cpu())
        else:
            contents = self.contents.truncated(self.rank, int(rank))
        return Subspace(contents, V.truncate(int(rank)))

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
        return Subspace(contents, self.operator)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Subspace":
        return self

    def __repr__(self) -> str:
        kind = ", form='factored'" if self.form == "factored" else ""
        kind += ", per_tensor=True" if self.per_tensor else ""
        return (
            f"Subspace(rank={self.rank}, size={self.size}, tasks={self.task_count}, "
            f"effective_rank={self.effective_rank:.2f}, dtype={self.dtype}{kind})"
        )
