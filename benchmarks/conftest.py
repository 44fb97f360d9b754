"""Prints what the benchmarks measured beside the goals. A missed goal fails nothing."""

import statistics
from collections import defaultdict

import pytest
import torch

from subgd_fast.backends import cpu

_RESULTS = defaultdict(list)


@pytest.fixture
def report(benchmark):
    """report(measure, goal, value, detail). Values of one measure get their geometric mean."""

    def record(measure, goal, value, detail, at_most=False):
        benchmark.extra_info[measure] = {"value": value, "goal": goal, "detail": detail}
        _RESULTS[measure, goal, at_most].append((value, detail))

    return record


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(
        torch=torch.__version__, threads=cpu.thread_count(), instruction_set=cpu.instruction_set()
    )


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"goals ({cpu.instruction_set()}, {cpu.thread_count()} threads)")
    for (measure, goal, at_most), results in _RESULTS.items():
        mean = statistics.geometric_mean(value for value, _ in results)
        verdict = ""
        if goal is not None:
            met = mean <= goal if at_most else mean >= goal
            verdict = f", goal {'≤' if at_most else '≥'} {goal:g}, {'met' if met else 'NOT MET'}"
        terminalreporter.line(f"{measure}: {mean:.2f}{verdict}")
        for value, detail in results:
            terminalreporter.line(f"    {value:6.2f}  {detail}")
