"""Timing on the host's clock, so that on a GPU launching counts too."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

CPU = torch.device("cpu")


def repeat(function: Callable[[], object], calls: int, device: torch.device) -> None:
    for _ in range(calls):
        function()
    torch.get_device_module(device).synchronize()


def seconds_per_call(
    function: Callable[[], object], calls: int = 1, device: torch.device = CPU
) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    repeat(function, calls, device)
    return (time.perf_counter() - start) / calls


def fastest(
    functions: Mapping[str, Callable[[], object]], calls: int, device: torch.device = CPU
) -> str:
    """Returns the name of the quickest variant, for a peer that can be written in several ways."""
    rounds = [
        {name: seconds_per_call(function, calls, device) for name, function in functions.items()}
        for _ in range(5)
    ]
    return min(functions, key=lambda name: statistics.median(each[name] for each in rounds))


def seconds_in_a_graph(function: Callable[[], object], device: torch.device) -> float:
    """Times a call by replaying it in a CUDA graph, which leaves the host's work out."""
    graph, calls = torch.cuda.CUDAGraph(), 10
    with torch.cuda.graph(graph):
        for _ in range(calls):
            function()
    return statistics.median(seconds_per_call(graph.replay, 2, device) for _ in range(5)) / calls
