"""Random layers draw from torch's global generator, which belongs to the caller and its threads.

A trial gets a generator of its own. Training borrows the global one, and only if a trial has shown
that the model draws: routing every op is slow, and gradient checkpointing replays only that one.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .process_state import PROCESS_STATE

Seed = Callable[[int], object]


@contextmanager
def borrowed_generator(device: torch.device) -> Iterator[Seed]:
    """Yields a function that seeds torch's generator, and puts the caller's state back after."""
    on_cpu = device.type == "cpu"
    kind = "cuda" if on_cpu else device.type
    with PROCESS_STATE, torch.random.fork_rng([] if on_cpu else None, device_type=kind):
        yield torch.default_generator.manual_seed if on_cpu else torch.manual_seed


def generator_state(device: torch.device) -> Tensor:
    """Of the host's generator and the device's. It changes whenever either draws."""
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *own])


class _Rerouted(TorchDispatchMode):
    """Hands this thread's random ops their own generator for each device."""

    def __init__(self) -> None:
        super().__init__()
        self.has_drawn = False
        self.seed(0)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import it, which takes seconds

    def seed(self, seed: int) -> None:
        self._seed, self._generators = seed, dict[torch.device, torch.Generator]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not may_draw(func, args, kwargs):
            return func(*args, **kwargs)
        like = next((x.device for x in args if isinstance(x, Tensor)), "cpu")
        device = torch.device(kwargs.get("device") or like)
        if (own := self._generators.get(device)) is None:
            own = self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        before, packet = own.get_state(), func.overloadpacket
        schemas = (getattr(packet, name)._schema for name in packet.overloads())
        if any(argument.name == "generator" for schema in schemas for argument in schema.arguments):
            result = packet(*args, **{**kwargs, "generator": own})
        else:  # a fused kernel, which takes none
            with borrowed_generator(device) as seed:
                seed(int(torch.empty((), dtype=torch.int64, device=device).random_(generator=own)))
                result = func(*args, **kwargs)
        self.has_drawn |= not torch.equal(before, own.get_state())
        return result


def may_draw(func: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    arguments = func._schema.arguments
    given = {a.name: a.default_value for a in arguments} | kwargs
    given |= {a.name: value for a, value in zip(arguments, args, strict=False)}
    is_off = any(given.get(name, 1) == 0 for name in ("dropout_p", "dropout", "train", "training"))
    return given.get("generator") is None and not is_off


class TrialGenerator:
    """Within it, random ops leave the caller's generator alone."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._mode = device, None if is_alone() else _Rerouted()
        self._block: AbstractContextManager[Any] = self._mode or borrowed_generator(device)

    def __enter__(self) -> "TrialGenerator":
        seed = self._block.__enter__()
        self.seed: Seed = self._mode.seed if self._mode else seed
        self._start = None if self._mode else generator_state(self._device)
        return self

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    @property
    def has_drawn(self) -> bool:
        """Read it within the block."""
        if self._mode:
            return self._mode.has_drawn
        return self._start is not None and not torch.equal(
            self._start, generator_state(self._device)
        )


def is_alone() -> bool:
    """Whether no other thread could notice that the generator is borrowed."""
    return threading.active_count() == 1


@contextmanager
def seeding(device: torch.device, draws: bool | None) -> Iterator[Seed]:
    """Yields a function that seeds what is drawn in the block. `draws` is None until a trial."""
    if draws is None:
        with TrialGenerator(device) as trial:
            yield trial.seed
    else:
        with borrowed_generator(device) if draws else nullcontext(lambda _: None) as seed:
            yield seed


class Stream:
    """Random numbers that go on from one block to the next, with the lock free in between."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._seed = device, seed
        self._state: Tensor | None = None

    @contextmanager
    def drawing(self) -> Iterator[None]:
        on_cpu = self._device.type == "cpu"
        runtime: Any = torch if on_cpu else torch.get_device_module(self._device)
        where = () if on_cpu else (self._device,)
        with borrowed_generator(self._device) as seed:
            seed(self._seed) if self._state is None else runtime.set_rng_state(self._state, *where)
            yield
            self._state = runtime.get_rng_state(*where)
