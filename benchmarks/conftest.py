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

    def record(measure, goal, value, detail):
        benchmark.extra_info[measure] = {"value": value, "goal": goal, "detail": detail}
        _RESULTS[measure, goal].append((value, detail))

    return record


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(
        torch=torch.__version__, threads=cpu.thread_count(), instruction_set=cpu.instruction_set()
    )


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"goals ({cpu.instruction_set()}, {cpu.thread_count()} threads)")
    for (measure, goal), results in _RESULTS.items():
        mean = statistics.geometric_mean(value for value, _ in results)
        verdict = "met" if mean >= goal else "NOT MET"
        terminalreporter.line(f"{measure}: {mean:.2f}, goal {goal:g}, {verdict}")
        for value, detail in results:
            terminalreporter.line(f"    {value:6.2f}  {detail}")
