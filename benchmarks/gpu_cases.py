"""The cases for a GPU, with the goals for an H100. The first of each goal comes before all others,
since a run may be cut short."""

from dataclasses import replace

from .cases import ADAPT, EULER, FACTORED_OPS, FINETUNE, PEFT_FINETUNE, STORAGES, case, peft_goal
from .harness.case import Case, Goal, share, speed_up
from .harness.race import OURS

PLAIN_STEP = "seconds of a plain SGD step"
_TORCH = "eager", "torch.compile"


def _large_step(backend: str, storage: str) -> Case:
    name = f"GPU step, {backend}, {storage} basis"
    goals = [share(f"{name}: share of bandwidth", 0.85, "bandwidth")]
    if storage == "int8":  # the compiled peer reads our int8 tiles, and the eager one float32
        goals.append(speed_up(f"{name}, against float32 torch", 3.5, "eager"))
    sizes = {"n": 1 << 23, "r": 32, "storage": storage}
    return replace(case("subgd_step", *goals, compiles=True, backend=backend), sizes=sizes)


def _small_step(backend: str) -> Case:
    goal = speed_up(f"GPU step at n = 1,761, {backend}", 5, *_TORCH)
    return case("subgd_step", goal, compiles=True, backend=backend, n=1761, r=16)


def _factored_step(dtype: str) -> Case:
    goal = Goal(
        f"GPU step, factored, {dtype} weights: time over a plain SGD step",
        3,
        lambda row: row["contenders"][OURS]["seconds"] / row["figures"][PLAIN_STEP],
        at_most=True,
    )
    sizes = {"layers": 64, "m": 4096, "R": 256, "dtype": dtype}
    return replace(case("factored_step", goal, backend="triton"), sizes=sizes)


def _randomized(tasks: int) -> Case:
    name = f"GPU randomized, {tasks} tasks, against torch.svd_lowrank"
    goal = speed_up(name, 2, "torch.svd_lowrank")
    return case(
        "decomposition", goal, backend="triton", T=tasks, n=500_000, r=32, method="randomized"
    )


ON_A_GPU = [
    _large_step("cuda", "int8"),
    _small_step("cuda"),
    case(
        ADAPT,
        speed_up("GPU adapt, against vmap or torch.compile", 10, "vmap(grad)", "torch.compile"),
        compiles=True,
        backend="cuda",
        T=10_000,
        steps=200,
        stacked=True,
    ),
    _randomized(2048),
    _factored_step("float32"),
    *(_large_step("cuda", storage) for storage in STORAGES[:3]),
    _factored_step("bfloat16"),
    _randomized(4096),
    *(_large_step("triton", storage) for storage in STORAGES),
    _small_step("triton"),
    case(
        PEFT_FINETUNE,
        peft_goal("64 tasks on a GPU", "all", 10),
        model="distilgpt2",
        adapted="all",
        T=64,
        steps=16,
        backend="triton",
    ),
    case(ADAPT, T=10_000, steps=200, backend="cuda"),
    case(FINETUNE, T=2048, steps=200, backend="cuda"),
    case(FINETUNE, T=2048, steps=200, engine="vmap", backend="triton"),
    case(EULER, T=512, steps=3, backend="cuda"),
    *(
        each
        for T, n, r in ((10_000, 1761, 16), (256, 1 << 19, 32))
        for each in (
            case("ops.fleet_subgd_step", T=T, n=n, r=r, backend="triton"),
            case("ops.fleet_adam_step", T=T, n=n, backend="triton"),
        )
    ),
    case("ops.fleet_svd", T=1000, m=64, k=64, backend="triton"),
    *(
        each
        for T, n, r in ((32, 1 << 23, 16), (2048, 1 << 17, 48))
        for each in (
            case("ops.gram", T=T, n=n, backend="triton"),
            case("ops.combine", T=T, n=n, r=r, backend="triton"),
            case("ops.sketch", T=T, n=n, r=r, backend="triton"),
        )
    ),
    *(
        case(op, m=4096, k=4096, R=256, dtype=dtype, backend="triton")
        for op in FACTORED_OPS
        for dtype in STORAGES[:2]
    ),
]

_TOY = {"T": 4, "n": 130, "r": 2, "m": 6, "k": 4, "R": 32, "layers": 2, "steps": 2, "model": "toy"}


def shrunk(case: Case) -> Case:
    """At a size that the emulators run in seconds."""
    sizes = {key: _TOY.get(key, size) for key, size in case.sizes.items()}
    return replace(case, sizes=sizes | ({"length": 3} if case.workload == EULER else {}))
