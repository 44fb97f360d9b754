"""Joining the other processes that a launcher has started with the same command."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ..backends.selection import checked_device
from ..errors import InputError, RankError

_VARIABLES = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


def _started_by_torchrun() -> bool:
    # A command that a worker runs inherits the variables, but only the worker leads its session.
    elastic = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE") != "1"
    return elastic and os.getsid(0) == os.getpid()


@contextmanager
def joined_job(args: Namespace) -> Iterator[bool]:
    """Yields whether there is a job. `--device cuda` becomes this rank's own GPU."""
    if not (_started_by_torchrun() if args.distributed is None else args.distributed):
        yield False
        return
    if missing := [name for name in _VARIABLES if name not in os.environ]:
        raise InputError(f"--distributed needs {', '.join(missing)} set. Start it with torchrun.")
    on_own_gpu = args.device == "cuda"
    if on_own_gpu:
        args.device = checked_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(args.device)
    try:
        dist.init_process_group("nccl" if on_own_gpu else "gloo")
    except (RuntimeError, ValueError) as error:
        raise RankError(
            f"The ranks could not meet ({str(error).splitlines()[0]}). Check that all have "
            "started, and their MASTER_ADDR and MASTER_PORT."
        ) from error
    try:
        yield True
    finally:
        dist.destroy_process_group()
