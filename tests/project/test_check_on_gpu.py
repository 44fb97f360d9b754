"""The check for a GPU, and the sweep of its launch shapes, survive what a first run may bring."""

import json
import os
import runpy
import sys
import time

import pytest
from subgd_fast.triton.shapes import SHAPES, Shape

from ..helpers import ROOT
from ..processes import attempt, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Triton and Linux's signals")
SCRIPT = ROOT / "kernels" / "check_on_gpu.py"
CHECK = runpy.run_path(str(SCRIPT))

FAILING = """
import os, pytest
from tests.conftest import pytest_addoption, pytest_runtest_makereport

@pytest.mark.parametrize("word", ["first", "second"])
def test_wrong(word):
    raise ValueError(f"{word} {'long ' * 3000} end")

def test_crash():
    os.abort()
"""


def test_a_crash_a_hang_and_a_missing_program(tmp_path):
    for name in ("conftest", "test_failing"):
        (tmp_path / f"{name}.py").write_text(FAILING)
    tests = [word for word in CHECK["_pytest"]() if word not in ("-k", "")]
    stages = [
        CHECK["Stage"]("crash", [*tests, str(tmp_path)]),
        CHECK["Stage"]("hang", ["sh", "-c", "echo stuck; sleep 600 & sleep 600"]),
        CHECK["Stage"]("missing", ["no-such-program"]),
        CHECK["Stage"]("fine", ["echo", '{"figure": 1}']),
    ]
    out, environment = (
        tmp_path / "report.json",
        {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    runner = CHECK["Runner"](stages, out, ROOT, environment)
    for done, stage in enumerate(stages):
        ends = [row["ended"] != "no" for row in json.loads(out.read_text())["stages"]]
        assert ends == [place < done for place in range(4)]
        runner.run(stage, time.monotonic() + (1 if stage.name == "hang" else 200))

    crash, hang, missing, fine = json.loads(out.read_text())["stages"]
    assert (crash["ended"], len(crash["failed"])) == ("exit code -6", 2)
    assert f"first {'long ' * 3000} end" in crash["first failure"]
    assert (hang["ended"], hang["first failure"]) == ("out of time", "stuck\n")
    assert "Put it on the PATH" in missing["ended"]
    assert (fine["passed"], fine["rows"], runner.passed) == (True, [{"figure": 1}], False)


def test_the_stages_name_files_that_exist_and_every_test_for_a_gpu():
    named = {w for stage in CHECK["checks"](False) for w in stage.command if w.endswith(".py")}
    assert all((ROOT / name).is_file() for name in named)
    wanted = {
        *ROOT.glob("tests/on_device/test_*.py"),
        *ROOT.glob("tests/backends/test_gpu_[ds]*.py"),
    }
    assert {str(file.relative_to(ROOT)) for file in wanted} <= named
    assert "Choose from steps" in attempt(sys.executable, SCRIPT, "stpes").stderr


def swept(*words):
    printed = python(
        "-m", "benchmarks.sweep", "--rehearse", *words, TRITON_INTERPRET="1", timeout=3000
    )
    exec(printed, names := {"Shape": Shape})
    assert names["SHAPES"].keys() == SHAPES.keys()


def test_the_sweep_prints_the_table():
    swept("fleet_adam")


@pytest.mark.slow
def test_the_whole_sweep():
    swept()


@pytest.mark.slow
def test_the_whole_rehearsal(tmp_path):
    python(SCRIPT, "--rehearse", "--out", tmp_path / "report.json", timeout=3700)
    stages = {
        row["stage"]: row for row in json.loads((tmp_path / "report.json").read_text())["stages"]
    }
    assert len(stages["benchmarks"]["rows"][-1]["goals"]) > 10
