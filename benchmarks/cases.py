"""Which workloads run at which sizes, and the goals that they are held against."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .harness.case import Case, Goal, share, speed_up
from .harness.limits import BARE_TRANSFER
from .harness.machine import core_count
from .harness.race import OURS, Setting

M = 10**6
ADAPT, FINETUNE = "fleet_descent.adapt", "fleet_descent.finetune"
EULER, LSTM = "fleet_descent.finetune_euler", "fleet_descent.finetune_lstm"
RESIDUAL, CONV, GRU = (f"fleet_descent.finetune_{name}" for name in ("residual", "conv", "gru"))
# At least sixteen, so that the curves also show what too many threads cost.
THREADS = [2**i for i in range(max(16, core_count()).bit_length())]


def case(
    workload: str, *goals: Goal, compiles: bool = False, backend: str = "cpu", **sizes: Any
) -> Case:
    return Case(workload, sizes, goals, backend=backend, compiles=compiles)


def curve(workload: str, axis: str, points: Iterable[int], **sizes: Any) -> list[Case]:
    if axis == "threads":
        return [Case(workload, sizes, curve=axis, threads=point) for point in points]
    return [Case(workload, {axis: point, **sizes}, curve=axis) for point in points]


def step_goal(storage: str) -> Goal:
    target = {"float32": 2, "bfloat16": 4, "float16": 4, "int8": 8}[storage]
    return speed_up(f"step, {storage} basis, against eager", target, "eager")


def descent_goal(name: str, target: float) -> Goal:
    return speed_up(f"{name}, against a loop or vmap", target, "loop", "vmap(grad)")


def graph_goals(name: str, target: float, over_vmap: float | None = None) -> list[Goal]:
    peers = "loop", "vmap(grad)", "torch.compile"
    goals = [speed_up(f"{name}, against the fastest peer", target, *peers)]
    return goals + ([speed_up(f"{name}, against vmap", over_vmap, peers[1])] if over_vmap else [])


def pipeline_goals(name: str) -> tuple[Goal, Goal]:
    return (
        speed_up(f"{name}, against a loop", 100, "loop"),
        speed_up(f"{name}, against vmap", 4, "vmap"),
    )


def lowrank_goal(method: str, tasks: int) -> Goal:
    name = f"{method}, {tasks} tasks, against torch.svd_lowrank"
    return speed_up(name, {"randomized": 2, "sketch": 1.5}[method], "torch.svd_lowrank")


def solve_goal(shots: int) -> Goal:
    return speed_up(f"solve, {shots} shots, against tune + adapt", 10, "tune + adapt")


def serving_goals(name: str) -> list[Goal]:
    return [
        at_most(f"{name} of one task: milliseconds", 5, 1e-3),
        speed_up(f"{name} of one task, against the same among 100 tasks", 0.9, "among 100 tasks"),
    ]


def within_budget(name: str, gigabytes: int) -> Goal:
    return Goal(
        f"{name}: peak memory over its budget of {gigabytes}GB",
        1,
        lambda row: (row["contenders"][OURS]["peak bytes"] or torch.nan) / (gigabytes * 10**9),
        at_most=True,
    )


def at_most(name: str, target: float, unit: float = 1) -> Goal:
    return Goal(name, target, lambda row: row["contenders"][OURS]["seconds"] / unit, at_most=True)


def ranks_goal(name: str) -> Goal:
    return speed_up(f"two ranks, {name}, against one", 1.7, "one rank")


STORAGES = "float32", "bfloat16", "float16", "int8"
FACTORED_OPS = "ops.factored_project", "ops.factored_back_project"
SMALL_STEP = speed_up("step at n = 1,761, against eager", 3, "eager")
WITHIN_BUDGET = within_budget("extraction", 1)
PEFT_FINETUNE, ADAPTER_EXTRACTION = "adapters.peft_finetune", "adapters.adapter_extraction"
SMALL_FILE = Goal(
    "adapters: the file over their size",
    1.1,
    lambda row: row["figures"]["file over adapters"],
    at_most=True,
)


def peft_goal(model: str, adapted: str, target: float) -> Goal:
    return speed_up(f"finetune, {model}, adapters on {adapted}, against PEFT", target, "PEFT loop")


QUICK = [
    *(
        case("subgd_step", n=M, r=16, storage=s, compiles=s in ("float32", "int8"))
        for s in ("float32", "bfloat16", "int8")
    ),
    case("subgd_step", SMALL_STEP, n=1761, r=16),
    case(ADAPT, descent_goal("adapt", 4), T=1024, steps=200, compiles=True),
    case(FINETUNE, descent_goal("finetune", 4), T=256, steps=300),
    case(EULER, T=128, steps=2),
    case(LSTM, T=8, steps=2),
    case(RESIDUAL, T=64, steps=50),
    case(CONV, T=32, steps=20),
    case("maml", T=25, iterations=200),
    case("decomposition", T=256, n=100_000, r=32),
    case("decomposition", T=2048, n=20_000, r=32, method="randomized"),
    case("extraction", T=32, n=M),
    case(ADAPTER_EXTRACTION, SMALL_FILE, shape="distilgpt2", T=32, r=16),
    case(PEFT_FINETUNE, model="bert-base", adapted="last third", T=8, steps=8),
    case("solve", solve_goal(5), T=200, shots=5),
    case("serving.update", *serving_goals("update"), T=2000),
    case("serving.error_bar", *serving_goals("error bar"), T=2000),
    case("learn_prior", T=60, rows=100, steps=400),
    case("tables.fit", T=60, rows=50),
    case("tables.update_and_predict", T=300, rows=20),
    case("fit_heads", T=2000, features=10, fewest=20, most=20),
    case("pipeline", *pipeline_goals("pipeline"), T=256, steps=300, r=16, episodes=100, new=1000),
    *curve("subgd_step", "n", (10**4, 10**5, M), r=16),
    *curve("subgd_step", "r", (4, 16, 64), n=M // 4),
    *curve("subgd_step", "threads", THREADS[::2], n=M, r=16),
    *curve(ADAPT, "T", (16, 128, 1024), steps=50),
    *curve(FINETUNE, "threads", THREADS[::2], T=64, steps=50),
    *curve("decomposition", "T", (32, 100, 320), n=M // 10, r=16),
    *curve("decomposition", "n", (10**4, 10**5, M), T=32, r=16),
]

FULL = [
    *(
        case("subgd_step", step_goal(s), n=M, r=r, storage=s, compiles=True)
        for r in (16, 64)
        for s in STORAGES
    ),
    *(
        case(
            "subgd_step",
            step_goal(s),
            share(f"step, {s} basis: share of bandwidth", 0.85, "bandwidth"),
            n=11 * M,
            r=32,
            storage=s,
            compiles=True,
        )
        for s in STORAGES
    ),
    case("subgd_step", SMALL_STEP, n=1761, r=16, compiles=True),
    case(ADAPT, *graph_goals("adapt", 2.5, 5), T=1024, steps=200, compiles=True),
    case(RESIDUAL, *graph_goals("finetune, residual", 2, 4), T=128, steps=200, compiles=True),
    case(CONV, *graph_goals("finetune, Conv1d", 2, 4), T=64, steps=50, compiles=True),
    case(GRU, *graph_goals("finetune, GRU", 10), T=32, steps=6, compiles=True),
    case(EULER, *graph_goals("finetune, RK4", 10), T=128, steps=5, method="rk4", compiles=True),
    case(FINETUNE, descent_goal("finetune", 4), T=256, steps=300, compiles=True),
    case(EULER, descent_goal("finetune, Euler", 25), T=128, steps=20, compiles=True),
    case(LSTM, descent_goal("finetune, LSTM", 10), T=32, steps=6, compiles=True),
    case(
        "maml",
        speed_up(
            "MAML, against the fastest peer", 3, "torch.func", "TorchOpt", "higher", "torch.compile"
        ),
        T=25,
        iterations=500,
        compiles=True,
    ),
    case(
        "decomposition",
        speed_up("decomposition, against torch.svd_lowrank", 4, "torch.svd_lowrank"),
        speed_up("decomposition, against scikit-learn", 4, "scikit-learn"),
        T=256,
        n=M,
        r=32,
    ),
    *(
        case("decomposition", lowrank_goal(method, T), T=T, n=50_000, r=32, method=method)
        for method in ("randomized", "sketch")
        for T in (2048, 4096)
    ),
    *(
        case(
            "decomposition",
            speed_up(f"exact, {T} tasks of {n:,}, against a Gram matrix", 1, "Gram, float64"),
            T=T,
            n=n,
            r=min(T // 2, 16),
        )
        for T, n in ((16, M), (32, M // 10), (64, M))
    ),
    case("extraction", T=32, n=8_200_000),
    case("extraction", T=320, n=8_200_000),
    case(
        "extraction",
        Goal(
            "extraction: time over one read and one write",
            1.3,
            lambda row: row["contenders"][OURS]["seconds"] / row["figures"][BARE_TRANSFER],
            at_most=True,
        ),
        WITHIN_BUDGET,
        T=32,
        n=82 * M,
    ),
    case(
        ADAPTER_EXTRACTION,
        SMALL_FILE,
        speed_up("adapters: extraction, against the dense form", 10, "the dense form"),
        shape="distilgpt2",
        T=48,
        r=48,
    ),
    case(ADAPTER_EXTRACTION, SMALL_FILE, within_budget("adapters, 7B", 2), shape="7B", T=200, r=16),
    *(
        case(
            PEFT_FINETUNE,
            peft_goal(model, adapted, target),
            model=model,
            adapted=adapted,
            T=8,
            steps=16,
        )
        for model in ("distilgpt2", "bert-base")
        for adapted, target in (("all", 1.5), ("last third", 3))
    ),
    *(
        case(
            PEFT_FINETUNE,
            peft_goal(name, "all", 1),
            model="bert-base",
            adapted="all",
            steps=8,
            **sizes,
        )
        for name, sizes in list[tuple[str, Any]](
            [("one task", {"T": 1}), ("512 tokens", {"T": 2, "tokens": 512})]
        )
    ),
    *(
        case(
            "adapters.factored_adapt",
            speed_up(f"adapt, {model}, against the dense basis", 5, "the dense basis"),
            model=model,
            known=48,
            r=48,
            T=4,
            steps=8,
        )
        for model in ("distilgpt2", "bert-base")
    ),
    *(
        case(
            "solve",
            solve_goal(shots),
            speed_up(f"solve, {shots} shots, against torch.func", 3, "torch.func"),
            T=200,
            shots=shots,
        )
        for shots in (5, 10, 20)
    ),
    case(
        "solve.solve_lstm", speed_up("solve, LSTM, against tune + adapt", 5, "tune + adapt"), T=50
    ),
    case(
        "learn_prior",
        speed_up("learn_prior, against eager torch", 5, "eager"),
        at_most("learn_prior: seconds", 3),
        T=150,
        rows=200,
    ),
    case("tables.fit", at_most("fit on 50,000 rows: seconds", 20), T=250, rows=200),
    case(
        "tables.update_and_predict",
        at_most("update and predict for one group: milliseconds", 20, 1e-3),
        T=10_000,
        rows=20,
    ),
    *(case("serving.update", *serving_goals("update"), T=10_000, r=r) for r in (16, 64)),
    *(case("serving.error_bar", *serving_goals("error bar"), T=10_000, r=r) for r in (16, 64)),
    *(
        case(
            "fit_heads",
            speed_up(f"fit_heads, {name}, against scikit-learn", 20, "scikit-learn"),
            T=10_000,
            features=features,
            fewest=fewest,
            most=most,
        )
        for name, features, fewest, most in (
            ("more samples than features", 10, 20, 20),
            ("fewer samples than features", 64, 10, 10),
            ("mixed lengths", 32, 5, 50),
        )
    ),
    *(
        case(
            "linear_solver",
            speed_up(f"linear solver, {name} inputs, against Adam", 10, "Adam, fully tuned"),
            T=1000,
            correlation=correlation,
        )
        for name, correlation in (("white", 0.0), ("correlated", 0.9))
    ),
    case(
        "pipeline",
        *pipeline_goals("pipeline"),
        T=256,
        steps=300,
        r=16,
        episodes=100,
        new=1000,
        compiles=True,
    ),
    case(
        "pipeline",
        *pipeline_goals("pipeline of 1,200 steps and rank 64"),
        T=256,
        steps=1200,
        r=64,
        episodes=100,
        new=1000,
    ),
    case("ranks", ranks_goal("extraction of 64"), job="extraction", T=64, n=4 * M),
    case("ranks", ranks_goal("extraction of 256"), job="extraction", T=256, n=2 * M),
    case("ranks", ranks_goal("finetune"), job="finetune", T=512, steps=300),
    case("ranks", job="extraction", T=64, n=4 * M, method="sketch"),
    case("ranks", job="fsdp2_steps", layers=32, steps=10),
    *(
        case("ops.fleet_subgd_step", T=T, n=n, r=r)
        for T, n, r in ((1024, 1761, 16), (32, M // 10, 32))
    ),
    case("ops.fleet_adam_step", T=1024, n=1761),
    *(case(op, m=2048, k=2048, R=256, dtype=d) for op in FACTORED_OPS for d in STORAGES[:2]),
    case("ops.gram", T=256, n=1 << 15),
    case("ops.combine", T=256, n=1 << 15, r=32),
    case("ops.sketch", T=2048, n=20_000, r=48),
    case("ops.fold", T=48, n=50_000),
    *(
        case("engine_choice", model=model, width=width, length=length, samples=samples)
        for model, shapes in {
            "normalized": [(48, 8), (384, 8), (768, 8)],
            "convolutional": [(6, 12), (24, 20), (48, 28)],
            "attentive": [(16, 12), (48, 48)],
        }.items()
        for width, length in shapes
        for samples in (4, 48)
    ),
    *curve("subgd_step", "n", (10**3, 10**4, 10**5, M, 10 * M), r=16),
    *curve("subgd_step", "r", (1, 4, 16, 64, 256), n=M // 2),
    *curve("subgd_step", "threads", THREADS, n=M, r=16),
    *curve(ADAPT, "T", (1, 16, 256, 4096), steps=50),
    *curve(ADAPT, "r", (4, 16, 64, 256), T=256, steps=50),
    *curve(FINETUNE, "T", (1, 16, 256, 1024), steps=50),
    *curve(FINETUNE, "width", (16, 40, 160, 512), T=16, steps=50),
    *curve(FINETUNE, "threads", THREADS, T=128, steps=50),
    *curve("decomposition", "T", (32, 128, 512), n=M // 10, r=16),
    *curve("decomposition", "n", (10**4, 10**5, M), T=64, r=16),
    *curve("decomposition", "r", (4, 16, 64), T=128, n=M // 10),
    *(
        each
        for method in ("randomized", "sketch")
        for each in (
            *curve("decomposition", "T", (400, 4000), n=20_000, r=32, method=method),
            *curve("decomposition", "n", (20_000, 200_000), T=512, r=32, method=method),
        )
    ),
    *curve("solve", "T", (20, 200, 2000), shots=5),
]

# One toy case of each workload. Its times mean nothing.
TINY = [
    case("subgd_step", step_goal("int8"), n=1000, r=4, storage="int8"),
    case(ADAPT, T=4, steps=3),
    case(FINETUNE, T=4, steps=3),
    case(EULER, T=2, steps=2, length=8),
    *(case(recurrent, T=2, steps=2, length=8) for recurrent in (LSTM, GRU)),
    *(case(graph, T=2, steps=2) for graph in (RESIDUAL, CONV)),
    case("maml", T=3, iterations=3),
    case("decomposition", T=16, n=1000, r=4),
    case("extraction", WITHIN_BUDGET, T=6, n=10**5, r=2),
    case(ADAPTER_EXTRACTION, SMALL_FILE, shape="toy", T=4, r=2),
    case(PEFT_FINETUNE, model="toy", adapted="last third", T=2, steps=2),
    case("adapters.factored_adapt", model="toy", known=3, r=2, T=2, steps=1),
    case("solve", T=20, shots=10, r=8, known=24),
    case("solve.solve_lstm", T=8, length=60, r=12, known=24),
    *(case(f"serving.{name}", T=110, r=8, known=24) for name in ("update", "error_bar")),
    case("learn_prior", T=12, rows=60, steps=90),
    *(case(f"tables.{name}", T=5, rows=100) for name in ("fit", "update_and_predict")),
    case("fit_heads", T=20, features=4, fewest=2, most=8),
    case("linear_solver", T=100, correlation=0.0),
    case("pipeline", T=8, steps=10, r=4, episodes=2, new=4),
    case("ranks", job="finetune", T=4, steps=3),
    case("ops.fleet_subgd_step", T=4, n=100, r=4),
    case("ops.fleet_adam_step", T=4, n=100),
    case("ops.fleet_svd", T=4, m=5, k=3),
    case("factored_step", layers=2, m=20, R=32),
    *(case(op, m=12, k=20, R=4) for op in FACTORED_OPS),
    *(case(f"ops.{op}", T=4, n=100) for op in ("gram", "fold")),
    *(case(f"ops.{op}", T=4, n=100, r=2) for op in ("combine", "sketch")),
    case("engine_choice", model="normalized", width=4, length=4, samples=4),
    *curve("subgd_step", "threads", (1, 2), n=1000, r=4),
]


@dataclass(frozen=True)
class Form:
    cases: Sequence[Case]
    seconds: float  # for the rounds of one case
    least_rounds: int
    probe_bytes: int  # on which the limits are measured

    def setting_for(self, case: Case, folder: Path) -> Setting:
        device = torch.device("cpu" if case.backend == "cpu" else "cuda")
        on_a_curve = case.curve is not None
        seconds = self.seconds / 4 if on_a_curve else self.seconds
        return Setting(
            folder, device, case.backend, case.compiles, on_a_curve, seconds, self.least_rounds
        )


FORMS = {
    "tiny": Form(TINY, 0, 1, 1 << 20),
    "quick": Form(QUICK, 3, 1, 1 << 30),
    "full": Form(FULL, 4, 3, 1 << 30),
}
