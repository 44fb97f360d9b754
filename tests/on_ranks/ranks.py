from contextlib import contextmanager

import pytest
import torch.distributed as dist

import subgd_fast as sg


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def once(action):
    """On rank 0, while the others wait."""
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


@contextmanager
def only_the_last_is_at_fault(message):
    kind = sg.InputError if is_last() else sg.RankError
    blamed = "" if is_last() else f"Rank {dist.get_world_size() - 1} failed with InputError: "
    with pytest.raises(kind, match=f"^{blamed}.*{message}"):
        yield
