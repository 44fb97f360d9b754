"""The whole method on sinusoids, sized for a minute on two cores."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from .sinusoids import X_RANGE, Sinusoid, network
from .tasks import Task, squared_errors

SHOTS = (5, 10)
TRAINING_TASKS, TUNING_TASKS, TEST_TASKS, PICTURED_TASKS = 256, 48, 200, 3
RANK = 32
LEVEL = 0.9


@dataclass(frozen=True)
class Row:
    """A method's mean squared error over the test tasks."""

    method: str
    shots: int
    mean: float
    median: float
    lr: float | None
    steps: int
    diverged: int


@dataclass(frozen=True)
class Fit:
    """One test task: its samples, and curves over `x` by name."""

    support: Task
    x: Tensor
    curves: dict[str, Tensor]
    interval: tuple[Tensor, Tensor]  # the bounds of `solve`'s interval at LEVEL


@dataclass(frozen=True)
class Demo:
    rows: list[Row]
    fits: list[Fit]
    space: sg.Subspace
    backend: str
    seconds: float
    coverage: dict[int, float]  # of solve's intervals on the test tasks, by support size


def run(seed: int, announce: Callable[[str], None]) -> Demo:
    start = time.perf_counter()
    generator = torch.Generator().manual_seed(seed)

    def draw(count: int) -> list[Sinusoid]:
        return [Sinusoid.draw(generator) for _ in range(count)]

    announce("Training a base model on one sinusoid")
    typical = Sinusoid(2.5, math.pi / 2).sample(2048, generator)
    base = sg.finetune(network(seed), [typical], mse_loss, steps=1500, batch_size=128).model(0)

    announce(f"Fine-tuning it on {TRAINING_TASKS} others, and decomposing the differences")
    tasks = [wave.sample(512, generator) for wave in draw(TRAINING_TASKS)]
    tuned = sg.finetune(base, tasks, mse_loss, steps=600, lr=2e-3, batch_size=64, seed=seed)
    space = sg.Subspace.from_deltas(tuned.deltas, base, rank=RANK)

    tuning_waves, test_waves = draw(TUNING_TASKS), draw(TEST_TASKS)
    queries = [wave.sample(100, generator) for wave in test_waves]
    supports = {shots: [wave.sample(shots, generator) for wave in test_waves] for shots in SHOTS}
    rows, coverage, solved = [], {}, {}
    for shots in SHOTS:
        episodes = [(w.sample(shots, generator), w.sample(32, generator)) for w in tuning_waves]
        rows.append(_test("unadapted", base, None, supports[shots], queries, None, 0))
        for method, directions in (("SGD", None), ("SubGD", space)):
            announce(
                f"{method} from {shots} samples: tuning, then adapting to {TEST_TASKS} new tasks"
            )
            best = sg.tune(base, directions, episodes, mse_loss)
            rows.append(
                _test(method, base, directions, supports[shots], queries, best.lr, best.steps)
            )
        announce(f"solve from {shots} samples: nothing to tune; calibrating its error bars")
        solved[shots] = fleet = sg.solve(base, space, supports[shots]).calibrate(episodes, LEVEL)
        rows.append(_row("solve", shots, fleet, queries, None, int(fleet.steps.max())))
        low, high = _intervals(fleet, [x for x, _ in queries])
        truth = torch.stack([y for _, y in queries])
        coverage[shots] = float(((low <= truth) & (truth <= high)).float().mean())

    settings = [row for row in rows if row.shots == SHOTS[0] and row.method != "solve"]
    x = torch.linspace(*X_RANGE, 200)[:, None]
    fits, (lows, highs) = [], _intervals(solved[SHOTS[0]], [x] * TEST_TASKS)
    for task, support in enumerate(supports[SHOTS[0]][:PICTURED_TASKS]):
        curves = {"truth": test_waves[task](x), **_curves(base, space, support, x, settings)}
        curves["solve"] = solved[SHOTS[0]].model(task)(x).detach()
        fits.append(Fit(support, x, curves, (lows[task], highs[task])))
    backend = sg.SubGD(base.named_parameters(), space).backend
    return Demo(rows, fits, space, backend, time.perf_counter() - start, coverage)


def _test(
    method: str,
    base: nn.Module,
    space: sg.Subspace | None,
    supports: list[Task],
    queries: list[Task],
    lr: float | None,
    steps: int,
) -> Row:
    # The guard would count against SGD, whose loss here spikes and recovers.
    fleet = sg.adapt(base, space, supports, mse_loss, lr=lr or 0, steps=steps, guard=False)
    return _row(method, len(supports[0][0]), fleet, queries, lr, steps)


def _row(
    method: str,
    shots: int,
    fleet: sg.TaskModels,
    queries: list[Task],
    lr: float | None,
    steps: int,
) -> Row:
    errors = squared_errors(fleet, queries)
    mean, median = float(errors.mean()), float(errors.quantile(0.5))
    return Row(method, shots, mean, median, lr, steps, len(fleet.diverged))


def _intervals(fleet: sg.SolvedModels, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    mean, std = torch.stack(fleet.predict(inputs)), torch.stack(fleet.predict_std(inputs))
    half = NormalDist().inv_cdf((1 + LEVEL) / 2) * std
    return mean - half, mean + half


def _curves(
    base: nn.Module, space: sg.Subspace, support: Task, x: Tensor, settings: list[Row]
) -> dict[str, Tensor]:
    """Adapts one model as a user's own loop would."""
    curves = {}
    for row in settings:
        model, lr = copy.deepcopy(base), row.lr or 0
        optimizer = (
            sg.SubGD(model.named_parameters(), space, lr=lr)
            if row.method == "SubGD"
            else torch.optim.SGD(model.parameters(), lr=lr)
        )
        for _ in range(row.steps):
            optimizer.zero_grad()
            mse_loss(model(support[0]), support[1]).backward()
            optimizer.step()
        curves[row.method] = model(x).detach()
    return curves
