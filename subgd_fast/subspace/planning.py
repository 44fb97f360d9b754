"""Chooses the decomposition method and the width of its blocks, from sizes alone."""

from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import torch

from ..backends.basis import (
    STORAGE_TYPES,
    encoded_bytes,
    round_rows_down,
    round_rows_up,
    storage_name,
)
from ..backends.selection import checked_device
from ..errors import InputError, check_choice, check_count, check_options, check_seed
from ..sizes import format_size, parse_size
from .contents import Contents
from .one_pass import sketch_bytes
from .randomized import KEPT_BLOCKS, USUAL_PASSES
from .share import Share
from .sources import BYTES_PER_PIECE_VALUE, PIECE_VALUES, Source
from .weights import check_weighting

METHODS = ("auto", "exact", "randomized", "sketch")
FORMS = ("auto", "dense", "factored")

_ALWAYS_EXACT_TASKS = 1024
# In float32 operations that take as long: reading a value, and LAPACK's work for each side³.
_READ_COST, _EIGENPAIR_COST = 200, 30
# A block has this many values, however large the budget, unless its reads would then be short.
_BLOCK_VALUES, _LONG_READ = 1 << 24, 1 << 17
_RESERVE_FRACTION, _MOST_RESERVE = 0.25, 128 << 20  # for the interpreter and the allocator


def storage_type(dtype: torch.dtype | str) -> torch.dtype:
    found = STORAGE_TYPES.get(storage_name(dtype))
    if found is None:
        raise InputError(f"A basis cannot be stored as {dtype}. Use one of {list(STORAGE_TYPES)}.")
    return found


@dataclass(frozen=True)
class Options:
    """The arguments common to every way of making a subspace. See `Subspace.from_deltas`."""

    rank: int | None = None
    method: str = "auto"
    memory: str | int | None = None
    oversampling: int | None = None
    iterations: int | None = None
    seed: int = 0
    weighting: str = "eigenvalue"
    scaling: str = "sum"
    dtype: torch.dtype | str | None = None
    backend: str = "auto"
    device: torch.device | str | None = None
    form: str = "auto"
    per_tensor: bool = False
    compress: int | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        if self.rank is not None:
            check_count("rank", self.rank, 1)
        elif self.method in ("randomized", "sketch"):
            raise InputError(f"The {self.method} method cannot keep all directions. Give a rank.")
        if self.oversampling is not None:
            check_count("oversampling", self.oversampling, 0)
        if self.iterations is not None:
            check_count("iterations", self.iterations, 1)
        check_seed(self.seed)
        check_weighting(self.weighting, self.scaling)
        check_choice("form", self.form, FORMS)
        if self.compress is not None:
            check_count("compress", self.compress, 1)
            if self.form == "dense":
                raise InputError("compress is for the factored form. Leave form='dense' out.")
        if (self.per_tensor or self.asks_for_factors) and self.method not in ("auto", "exact"):
            raise InputError(
                f"A factored or per-tensor subspace is always exact. Leave method={self.method!r} "
                "out."
            )
        if self.dtype is not None:
            storage_type(self.dtype)
        if self.memory is not None:
            parse_size(self.memory)

    @classmethod
    def of(cls, rank: int | None, given: dict[str, Any], **fixed: Any) -> "Options":
        """Checks a call's `**options`. The caller sets the `fixed` ones, so the user may not."""
        taken = "rank", *fixed
        check_options(given, [option.name for option in fields(cls) if option.name not in taken])
        return cls(rank, **given, **fixed)

    @property
    def asks_for_factors(self) -> bool:
        return self.form == "factored" or self.compress is not None

    @property
    def dense_type(self) -> torch.dtype:
        return storage_type(self.dtype or torch.float32)

    @property
    def to_agree_on(self) -> "Options":
        """These options without the ones in which the processes of a job may differ."""
        return replace(self, device=None, backend="auto", memory=None)

    @property
    def target(self) -> torch.device | None:
        return None if self.device is None else checked_device(self.device)

    @property
    def directions(self) -> int:
        """The number of directions that the approximate methods keep: the rank and spare ones."""
        assert self.rank is not None
        spare = max(self.rank // 2, 16) if self.oversampling is None else self.oversampling
        return int(self.rank + spare)

    @property
    def randomized_passes(self) -> int:
        """With the last, which makes the basis. A flat or a very steep spectrum takes more."""
        return 1 + (USUAL_PASSES if self.iterations is None else self.iterations + 1)

    def check_rank(self, tasks: float, size: float) -> None:
        for limit, what in ((tasks, "tasks"), (size, "parameters")):
            if self.rank is not None and self.rank > limit:
                raise InputError(
                    f"rank={self.rank} is above the number of {what}, {limit}. Ask for at "
                    "most that."
                )


def inherited_options(contents: Contents, form: str, dtype: torch.dtype) -> dict[str, Any]:
    """The options that a subspace keeps by default when tasks are added to it."""
    options: dict[str, Any] = {"weighting": contents.weighting, "scaling": contents.scaling}
    # The float type of factors may only be that of their adapters, and no wish to round.
    if form == "dense" or dtype == torch.int8:
        options["dtype"] = dtype
    return options


@dataclass(frozen=True)
class Strategy:
    """How a decomposition will run, and what it will cost. Users see it as `Extraction.plan`."""

    method: str
    reason: str
    passes: int  # over the differences
    width: int  # columns per block
    directions: int
    memory_bytes: int  # estimated working memory of one process
    basis_bytes: int  # of the whole basis
    form: str = "dense"
    kept_blocks: int = KEPT_BLOCKS  # of the randomized method


def choose_strategy(
    source: Source,
    options: Options,
    share: Share,
    earlier_tasks: int = 0,
    held_bytes: int = 0,
) -> Strategy:
    """Takes the best method that fits in the memory allowed, with the widest blocks that fit.

    `earlier_tasks` and `held_bytes` describe the subspace that is being added to, if any.
    """
    tasks, size = source.tasks, share.size
    options.check_rank(tasks + earlier_tasks, size)
    rank = int(options.rank or min(tasks, size))
    directions = min(options.directions if options.rank else rank, tasks + earlier_tasks, size)
    basis_bytes = encoded_bytes(size, rank, options.dense_type)
    narrowest = round_rows_up(1)

    def needs(method: str, width: int, kept_blocks: int) -> int:
        read = min(directions, tasks) if method == "sketch" else tasks
        worked = 2 * directions if method == "sketch" else tasks
        piece = min(worked * width, max(PIECE_VALUES, worked * narrowest))
        own = _method_bytes(method, tasks, share, directions, kept_blocks)
        return held_bytes + own + BYTES_PER_PIECE_VALUE * piece + source.buffer_bytes(read, width)

    candidates = _candidates(options, tasks, size, directions)
    passes = {"exact": 1 + (tasks <= size), "randomized": options.randomized_passes, "sketch": 1}
    widest = min(share.widest, max(_BLOCK_VALUES // max(tasks, 32), _LONG_READ))
    for (method, reason), kept in product(candidates.items(), (KEPT_BLOCKS, 0)):
        width = round_rows_up(widest)
        while width > narrowest and not fits(needs(method, width, kept), options.memory):
            width = round_rows_down(width * 3 // 4)
        if fits(needed := needs(method, width, kept), options.memory):
            sizes = width, directions, needed, basis_bytes
            return Strategy(method, reason, passes[method], *sizes, kept_blocks=kept)

    least = min(needs(method, narrowest, 0) for method in candidates)
    raise too_little(options.memory, least, tasks, size)


def too_little(memory: str | int | None, needed: int, tasks: int, size: int) -> InputError:
    return InputError(
        f"memory={memory!r} is too small for {tasks} tasks of {size:,} parameters. Allow at least "
        f"{format_size(_with_reserve(needed))}; more makes the reads longer and faster."
    )


def _candidates(options: Options, tasks: int, size: int, directions: int) -> dict[str, str]:
    """The methods that may be used, the best first, with the reason for ending up with each."""
    if options.method != "auto":
        return {options.method: "it was asked for"}
    if options.rank is None:
        return {"exact": "all directions are wanted"}
    side = min(tasks, size)
    ratio = _cost_ratio(tasks, size, options.rank, directions, options.randomized_passes)
    # The exact method also records held-out tasks, so it is worth twice the time.
    if side > _ALWAYS_EXACT_TASKS and ratio > 2:
        reason = f"with {tasks} tasks it costs far less than the exact Gram matrix"
        return {"randomized": f"{reason}, about 1/{ratio:.0f}"}
    return {
        "exact": f"the {side} × {side} Gram matrix is cheap",
        "randomized": f"the {side} × {side} Gram matrix does not fit in the memory allowed",
    }


def _cost_ratio(tasks: int, size: int, rank: int, directions: int, passes: int) -> float:
    """The exact method's cost over the randomized one's. A float64 operation counts twice."""
    side, values = min(tasks, size), tasks * size
    exact = values * (2 * (side + 2 * rank) + 2 * _READ_COST) + _EIGENPAIR_COST * side**3
    return exact / (values * (4 * directions * (passes - 1) + 2 * rank + passes * _READ_COST))


def _method_bytes(method: str, tasks: int, share: Share, directions: int, kept_blocks: int) -> int:
    threads, size = torch.get_num_threads(), share.size

    def gram_bytes(side: int) -> int:  # each thread's sums and packed rows, or LAPACK's work space
        return 8 * (side + 24) * (max(threads + 1, 6) * (side + 24) + 96 * threads)

    if method == "exact":
        return gram_bytes(tasks) if tasks <= size else gram_bytes(size) + 16 * tasks * size
    if method == "randomized":
        columns = min((kept_blocks + 1) * directions, tasks)  # of K, Y and what is made of them
        return gram_bytes(columns) + 8 * tasks * (7 * columns + (16 + directions // 2) * threads)
    return gram_bytes(2 * directions) + sketch_bytes(share.widest, directions) + 4 * share.widest


def _with_reserve(needed: int) -> int:
    return needed + min(int(needed * _RESERVE_FRACTION), _MOST_RESERVE)


def fits(needed: int, memory: str | int | None) -> bool:
    return memory is None or _with_reserve(needed) <= parse_size(memory)
