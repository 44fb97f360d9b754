"""Timing a contender and its rivals in turn, so that a busy machine slows them alike."""

import statistics
import time

import torch


def seconds_per_call(function, calls, warm=True):
    if warm:
        function()  # the caches hold whatever ran before
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def fastest(functions, calls, rounds=5):
    """The name of the quickest of `functions`."""
    times = [{k: seconds_per_call(f, calls) for k, f in functions.items()} for _ in range(rounds)]
    return min(functions, key=lambda name: statistics.median(t[name] for t in times))


def race(benchmark, contender, rivals, calls, rounds, warm=True):
    """Returns seconds per call for each round: the contender's, and each rival's by name."""
    rival_times = {name: [] for name in rivals}

    def run_rivals():
        for name, rival in rivals.items():
            rival_times[name].append(seconds_per_call(rival, calls, warm))
        if warm:
            contender()

    def burst():
        for _ in range(calls):
            contender()

    benchmark.extra_info["calls_per_round"] = calls
    benchmark.pedantic(burst, setup=run_rivals, rounds=rounds)
    return [seconds / calls for seconds in benchmark.stats.stats.data], rival_times


def median_ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def matmul_flops(dtype):
    """The best rate of a large matrix product here."""
    square = torch.randn(2000, 2000, dtype=dtype)
    return 2 * 2000**3 / min(seconds_per_call(lambda: square @ square, 1) for _ in range(4))
