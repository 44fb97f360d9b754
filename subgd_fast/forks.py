"""Leaves a forked child able to work. Importing this module registers what that takes."""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

_SOFT_PAUSE = 1  # omp_pause_soft

_locks: "weakref.WeakSet[ForkableLock]" = weakref.WeakSet()


class ForkableLock:
    """A reentrant lock. A child inherits none that a thread of the parent was holding."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _free_in_child(self) -> None:
        if self._lock.acquire(blocking=False):  # it is free, or the forking thread's own
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _pauses() -> Iterator[Any]:
    """OpenMP's `omp_pause_resource_all` as torch and our kernels link it. None if it is too old."""
    for module in (torch._C, sys.modules.get("subgd_fast._cpu")):
        with suppress(AttributeError, OSError):
            library = ctypes.CDLL(module.__file__)  # type: ignore[union-attr]
            if hasattr(library, "GOMP_parallel"):
                yield getattr(library, "omp_pause_resource_all", None)


def _before() -> None:
    """GNU OpenMP would wait forever for threads that only the parent has. Both start new ones."""
    for pause in filter(None, _pauses()):
        pause(_SOFT_PAUSE)


def _in_child() -> None:
    for lock in list(_locks):
        lock._free_in_child()
    if not all(_pauses()):
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
