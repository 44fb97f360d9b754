import errno
import json
import os
import signal

import pytest
import torch
from matplotlib.image import imread

import subgd_fast as sg
from subgd_fast.cli.main import main
from subgd_fast.subspace import extraction

from ..checkpoint_files import NAMES, as_safetensors, assert_decomposes, family, network


@pytest.fixture
def states(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, states = family(network())
    as_safetensors(base, tmp_path / "base")
    for index, state in enumerate(states):
        as_safetensors(state, tmp_path / f"site-{index}")
    return base, states


def extract(*arguments):
    return main(["extract", "--base", "base.safetensors", *arguments])


def test_extract_then_inspect(states, capsys):
    assert extract("site-*", "--rank", "4", "--memory", "1MB", "-o", "space", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["rank"], report["method"], report["passes"]) == (4, "exact", 2)
    assert_decomposes(sg.Subspace.load("space"), *states, NAMES)
    assert main(["inspect", "space", "--plot"]) == 0
    assert "space.png" in capsys.readouterr().out
    assert imread("space.png").std() > 0.05


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_the_streamed_file_is_the_one_made_in_memory(states, dtype):
    assert (
        extract("site-*", "--rank", "3", "--dtype", dtype, "--memory", "400KB", "-o", "space") == 0
    )
    expected = sg.Subspace.from_checkpoints("base.safetensors", "site-*", 3, memory="400KB").to(
        dtype
    )
    assert torch.equal(sg.Subspace.load("space").basis(), expected.basis())


def test_a_dry_run_plans_and_writes_nothing(states, capsys):
    before = sorted(os.listdir())
    assert extract("site-*", "--rank", "3", "-o", "space", "--dry-run") == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("memory", "disk", "passes", "exact, because"))
    assert sorted(os.listdir()) == before
    extract("site-*", "--rank", "3", "--dry-run", "--json")
    planned = json.loads(capsys.readouterr().out)["disk_bytes"]
    extract("site-*", "--rank", "3", "-o", "space")
    assert 0.7 * planned < os.path.getsize("space") <= planned


def test_update_adds_tasks_in_place(states, capsys):
    assert extract("site-[01]*", "-o", "space", "--scaling", "max") == 0
    assert extract("site-[23]*", "--update", "space", "--rank", "4", "-o", "space") == 0
    space = sg.Subspace.load("space")
    assert_decomposes(space, *states, NAMES)
    assert (space.task_count, space.contents.scaling) == (4, "max")
    assert extract("site-3*", "--update", "space", "-o", "space", "--exclude", "0") == 2
    assert (
        main(["extract", "--base", "site-0*", "site-3*", "--update", "space", "-o", "space"]) == 2
    )
    assert "other base weights" in capsys.readouterr().err


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (disk_full, 2, "No space left on device: 'space'"),
        (lambda: os.kill(os.getpid(), signal.SIGINT), 130, "interrupted"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), 130, "interrupted"),
    ],
)
def test_a_fault_halfway_leaves_no_trace(states, monkeypatch, capsys, fault, status, message):
    with open("space", "w") as file:
        file.write("old")
    before, writes, pwrite = sorted(os.listdir()), [], os.pwrite

    def failing(*arguments):
        writes.append(None)
        if len(writes) == 4:
            fault()
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", failing)
    # A shell leaves SIGINT ignored in a background job.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert extract("site-*", "--memory", "400KB", "-o", "space") == status
    finally:
        signal.signal(signal.SIGINT, previous)
    assert message in capsys.readouterr().err
    with open("space") as file:
        assert (sorted(os.listdir()), file.read()) == (before, "old")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["site-*"], "Name the subspace file"),
        (["site-*", "-o", "base.safetensors"], "is one of the checkpoints"),
        (["site-*", "-o", "site-1.safetensors"], "is one of the checkpoints"),
        (["site-*", "-o", "space", "--memory", "1KB"], "Allow at least"),
        (["site-*", "-o", "space", "--dtype", "int4"], "cannot be stored"),
        (["nothing-*", "-o", "space"], "There is no checkpoint"),
    ],
)
def test_bad_input(states, capsys, arguments, message):
    assert extract(*arguments) == 2
    assert message in capsys.readouterr().err


def test_a_disk_that_is_too_small_is_refused_first(states, monkeypatch, capsys):
    usage = extraction.shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(extraction.shutil, "disk_usage", lambda _: usage)
    assert extract("site-*", "-o", "space") == 2
    assert "its disk has 100B free" in capsys.readouterr().err
