"""The switches that torch and Python share between threads, and that engines must set for a while.

Whatever sets one holds `PROCESS_STATE` meanwhile, so no other call of the library can disturb it.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..forks import ForkableLock

PROCESS_STATE = ForkableLock()


@contextmanager
def differentiable_twice() -> Iterator[None]:
    """Switches off the fused recurrent and attention kernels, which have no second derivative."""
    libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    with PROCESS_STATE:
        enabled = [library.enabled for library in libraries]
        try:
            for library in libraries:
                library.enabled = False
            with sdpa_kernel(SDPBackend.MATH):
                yield
        finally:
            for library, before in zip(libraries, enabled, strict=True):
                library.enabled = before


@contextmanager
def _ignoring_warnings(start: str) -> Iterator[None]:
    with PROCESS_STATE, warnings.catch_warnings():
        warnings.filterwarnings("ignore", start)
        yield


def quiet_vmap() -> Any:
    """vmap loops over an op that it cannot batch. The result is right, and nobody can act on it."""
    return _ignoring_warnings("There is a performance drop")


def quiet_trial() -> Any:
    """Only what torch says about a trial's shapes: other threads' warnings must get through."""
    return _ignoring_warnings(r"Using a target size|.*degrees of freedom|Converting a tensor with")
