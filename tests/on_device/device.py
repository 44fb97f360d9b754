"""The device under test, and how often the host waits for it."""

import warnings
from collections import Counter
from contextlib import contextmanager

import torch

from ..helpers import GPU
from .conftest import SIMULATING

if SIMULATING:
    from . import simulated

DEVICE, HOST = simulated.install() if SIMULATING else GPU, torch.device("cpu")


@contextmanager
def counting():
    """Yields counts that are filled in afterwards. "stalls" are waits and blocking copies."""
    counts = Counter()
    if SIMULATING:
        simulated.events.clear()
        yield counts
        counts.update(simulated.events)
        counts["stalls"] = counts["wait"] + counts["copy"]
        return
    replay = torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (counts.update(["replay"]), replay(graph))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield counts
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.CUDAGraph.replay = replay
    counts["stalls"] = sum("synchronizing" in str(each.message) for each in caught)


@contextmanager
def allowing_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
