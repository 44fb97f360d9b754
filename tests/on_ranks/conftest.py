"""Tests that every rank of a job runs in step. tests/test_distributed.py starts the jobs."""

import datetime
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

collect_ignore_glob = [] if "SUBGD_SHARED_FOLDER" in os.environ else ["test_*"]


@pytest.fixture(scope="session", autouse=True)
def _job():
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    yield
    dist.destroy_process_group()


@pytest.fixture
def shared(request):
    """A folder of this test's that all ranks see."""
    folder = Path(os.environ["SUBGD_SHARED_FOLDER"]) / request.node.name
    folder.mkdir(exist_ok=True)
    return folder
