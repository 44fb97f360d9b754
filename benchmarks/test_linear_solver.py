"""Alternating least squares against Adam, at d = T = 1,000, k = 10 and 100 samples a task."""

import statistics
import warnings
from functools import partial

import pytest

from .adam_baseline import GAP, Settings, adam, loss_of, problem, solver
from .timing import median_ratio, race, seconds_per_call

SIZE = 1000

# By the correlation of neighbouring inputs: the winners of searches over the rate, the batch size,
# the betas, the heads' rate and the start, at d = T = 250. Whichever is quickest here is the rival.
FULLY_TUNED = {
    0.0: [
        Settings(0.4, 20, (0.7, 0.99), start=0.1, anneal=True),
        Settings(0.8, 50, (0.7, 0.99), anneal=True),
        Settings(0.8, 50, (0.5, 0.9), anneal=True),
    ],
    0.9: [Settings(0.4, 25, (0.9, 0.999), head_rate=2.0, start=0.1, anneal=True)],
}
RATE_ALONE = {0.0: Settings(0.4), 0.9: Settings(0.2)}


def least(suffices, most):
    """The smallest count that suffices, by bisection."""
    assert suffices(most)
    low, high = 0, most
    while high - low > max(1, high // 8):
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


@pytest.mark.parametrize("correlation", FULLY_TUNED)
def test_linear_solver(benchmark, report, correlation):
    X, Y = problem(SIZE, correlation, seed=0)
    enough = (1 + GAP) * loss_of(X, Y, solver(X, Y))
    warnings.filterwarnings("ignore", "The loss was still falling")

    # Each side is told in hindsight when to stop.
    rounds = least(lambda count: loss_of(X, Y, solver(X, Y, steps=count)) <= enough, 8)
    runs = []
    for s in FULLY_TUNED[correlation]:
        most = 96 if correlation else 24
        epochs = least(lambda count, s=s: loss_of(X, Y, adam(X, Y, s, count)[0]) <= enough, most)
        runs.append((epochs * seconds_per_call(partial(adam, X, Y, s, 2), 1), epochs, s))
    _, epochs, best = min(runs)
    weights, plain_epochs = adam(X, Y, RATE_ALONE[correlation], 500, enough)
    assert loss_of(X, Y, weights) <= enough * (1 + 1e-6)

    rivals = {
        "fully tuned Adam": partial(adam, X, Y, best, epochs),
        "Adam with only its rate tuned": partial(adam, X, Y, RATE_ALONE[correlation], plain_epochs),
    }
    ours, theirs = race(benchmark, partial(solver, X, Y, steps=rounds), rivals, 1, 2, warm=False)
    seconds, inputs = statistics.median(ours), "correlated" if correlation else "white"
    for (name, times), count, goal in zip(
        theirs.items(), (epochs, plain_epochs), (10, None), strict=True
    ):
        detail = (
            f"{seconds:.2f} s for {rounds} rounds, "
            f"against {statistics.median(times):.2f} s for {count} epochs"
        )
        report(f"speed-up over {name}, {inputs} inputs", goal, median_ratio(times, ours), detail)
    read = min(seconds_per_call(X.sum, 1) for _ in range(3))
    report(
        f"time in reads of the {inputs} inputs",
        None,
        seconds / read,
        f"one takes {read * 1e3:.0f} ms",
    )
