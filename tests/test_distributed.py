"""Real jobs on loopback. tests/on_ranks has what their ranks check."""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.cli.main import main
from subgd_fast.ranks import Ranks

from .helpers import assert_near, mlp, regression_tasks
from .processes import pytest_run, python

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} if sys.platform == "linux" else {}


def torchrun(count, *command, **environment):
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={count}"
    meeting = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return python(*launcher, *meeting, *command, **LOOPBACK, **environment)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


# Three ranks divide the work unevenly, which is the harder case. Two add FSDP's even shards.
@pytest.mark.parametrize(
    ("count", "chosen"),
    [pytest.param(2, "fsdp or compiled", marks=pytest.mark.slow), (3, "not (resuming and dtype0)")],
)
def test_on_ranks(count, chosen, tmp_path):
    output = pytest_run(
        *("-x", "--tb=short", "tests/on_ranks", "-k", chosen),
        launcher=partial(torchrun, count),
        SUBGD_SHARED_FOLDER=str(tmp_path),
    )
    assert output.count(" passed") == count


@pytest.fixture
def extract(tmp_path):
    for index in range(6):
        save_file({"w": torch.randn(333)}, tmp_path / f"{index}.safetensors")
    base, *files = map(str, sorted(tmp_path.iterdir()))
    return ["extract", "--base", base, *files, "--rank", "3", "--json", "-o", f"{tmp_path}/out"]


def test_extract_under_torchrun(extract, tmp_path):
    assert json.loads(torchrun(2, "-m", "subgd_fast", *extract))["ranks"] == 2
    expected = sg.Subspace.from_checkpoints(extract[2], extract[3:8], 3)
    assert_near(sg.Subspace.load(tmp_path / "out").basis(), expected.basis())


DYING = """
import os, signal, sys
from subgd_fast.cli.main import main
from subgd_fast.storage.safetensors_file import Writer
if os.environ["RANK"] == "0":  # which made the unfinished file
    Writer.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
sys.exit(main())
"""


def test_a_rank_that_dies_ends_the_job_and_leaves_no_file(extract, tmp_path):
    """Without torchrun, which would end the other ranks itself."""
    before, port = set(tmp_path.iterdir()), str(free_port())
    job = {**os.environ, **LOOPBACK, "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", DYING, *extract, "--distributed"],
            env={**job, "MASTER_PORT": port, "RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        messages = [rank.communicate(timeout=200)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [-9, 2, 2]
    for message in messages[1:]:
        assert "subgd: error: Another rank has died" in message
        assert "Traceback" not in message
    assert set(tmp_path.iterdir()) == before


def test_torchruns_signal_lets_a_rank_clean_up(tmp_path):
    class Patient(Ranks):  # rank 0 of two, whose partner never fails
        texts, _check_in = (lambda _, own: [own]), (lambda *_: None)

    with pytest.raises(SystemExit), Patient(0, 2).shared_file(tmp_path / "out", 9):
        signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_command_that_a_rank_runs_works_alone(extract, monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(os, "getsid", lambda _: os.getppid())
    assert main(extract) == 0
    assert json.loads(capsys.readouterr().out)["ranks"] == 1


def test_there_must_be_a_job(extract, capsys):
    assert main([*extract, "--distributed"]) == 2
    assert "needs RANK" in capsys.readouterr().err
    with pytest.raises(sg.InputError, match="needs a process group"):
        sg.finetune(mlp(), regression_tasks([4]), mse_loss, distributed=True)
