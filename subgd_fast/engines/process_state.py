"""The switches that torch and Python share between threads, and that engines must set for a while.

Whatever sets one holds `PROCESS_STATE` meanwhile, so no other call of the library can disturb it.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

PROCESS_STATE = threading.RLock()


@contextmanager
def private_generator(device: torch.device) -> Iterator[Callable[[int], object]]:
    """Yields a function that seeds torch's generator, and puts the caller's state back after."""
    on_cpu = device.type == "cpu"
    with (
        PROCESS_STATE,
        torch.random.fork_rng(
            [] if on_cpu else None, device_type="cuda" if on_cpu else device.type
        ),
    ):
        yield torch.default_generator.manual_seed if on_cpu else torch.manual_seed


def generator_state(device: torch.device) -> torch.Tensor:
    """Of the host's generator and the device's. It changes whenever either draws."""
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *own])


class Stream:
    """Random numbers that go on from one block to the next, with the lock free in between."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._seed = device, seed
        self._state: torch.Tensor | None = None

    @contextmanager
    def drawing(self) -> Iterator[None]:
        on_cpu = self._device.type == "cpu"
        runtime: Any = torch if on_cpu else torch.get_device_module(self._device)
        where = () if on_cpu else (self._device,)
        with private_generator(self._device) as seed:
            seed(self._seed) if self._state is None else runtime.set_rng_state(self._state, *where)
            yield
            self._state = runtime.get_rng_state(*where)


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
