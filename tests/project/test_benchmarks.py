"""The benchmark suite runs, refuses wrong answers, and reports what it measured."""

import inspect
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import cases
from benchmarks.gpu_cases import ON_A_GPU
from benchmarks.harness import results, tables
from benchmarks.harness.case import Case, share, speed_up
from benchmarks.harness.race import (
    OURS,
    Contender,
    Lane,
    Measured,
    Race,
    Setting,
    WrongAnswerError,
    run_race,
)

from ..processes import python

EVERY_CASE = [*cases.TINY, *cases.QUICK, *cases.FULL, *ON_A_GPU]


def test_every_workload_runs_at_a_toy_size(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # or pytest-benchmark times nothing
    command = "-m", "pytest", "benchmarks", "--tiny", f"--out={tmp_path}"
    printed = python(*command, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    found = json.loads((tmp_path / "results.json").read_text())
    measured = {row["work"] for row in found["rows"]} | {
        k.split("-")[0] for k in found["not measured"]
    }
    assert measured == {case.name for case in EVERY_CASE}
    assert found["not measured"].keys() <= {"ranks-job=finetune-T=4-steps=3"}  # needs two cores
    assert found["versions"]["torch"] == torch.__version__
    assert min(found["limits"]["cpu"].values()) > 0
    peers = {name for row in found["rows"] for name in row["contenders"]}
    assert peers >= {
        "eager",
        "torch.func",
        "TorchOpt",
        "higher",
        "scikit-learn",
        "SciPy svds",
        "dask",
    }
    assert all(name in printed and name in (tmp_path / "table.md").read_text() for name in peers)
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["curves.png", "ratios.png"]


def test_the_gpu_cases_fit_their_workloads():
    for case in ON_A_GPU:
        inspect.signature(case.function).bind(None, **case.sizes)


@pytest.mark.parametrize("form", [cases.QUICK, cases.FULL], ids=["quick", "full"])
def test_curves_cover_each_size_tenfold(form):
    curves = {}
    for case in (case for case in form if case.curve):
        place = case.threads or case.sizes[case.curve]
        curves.setdefault((case.name, case.curve), []).append(place)
    assert {axis for _, axis in curves} >= {"n", "r", "T", "threads"}
    assert all(places[-1] >= 10 * places[0] for places in curves.values())


def test_curves_of_two_methods_stay_apart():
    common = {"work": "decomposition", "curve": "T", "backend": "cpu"}
    rows = [{**common, "sizes": {"T": T, "method": m}} for m in "ab" for T in (1, 10)]
    assert list(results.curves(rows).values()) == [rows[:2], rows[2:]]


def race_of(**runs):
    contenders = {name: Contender(each, 0.1) for name, each in runs.items()}
    return Race(contenders, 1.0, lambda answer, truth: abs(answer - truth), {})


@pytest.mark.parametrize("wrong", [OURS, "peer"])
@pytest.mark.parametrize("answer", [1.2, torch.nan])
def test_a_wrong_answer_is_never_timed(wrong, answer, tmp_path):
    runs = {OURS: lambda: 1.0, "peer": lambda: 1.0, wrong: lambda: answer}
    with pytest.raises(WrongAnswerError, match=wrong):
        run_race(race_of(**runs), Setting(tmp_path), timer=pytest.fail)


def test_contenders_take_turns(tmp_path):
    turns = []

    def contender(name):
        return Contender(lambda: turns.append(name) or 1.0, 0.1, before=lambda: None)

    race = Race({name: contender(name) for name in (OURS, "peer")}, "peer", lambda *_: 0.0, {})
    lanes = run_race(race, Setting(tmp_path, least_rounds=3)).lanes
    assert turns == [OURS, "peer", *["peer", OURS] * 3]
    assert [(len(lane.seconds), lane.error) for lane in lanes.values()] == [(3, 0.0), (3, None)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_each_contenders_own(tmp_path):
    runs = {OURS: lambda: float(torch.ones(10**7)[0]), "peer": lambda: 1.0}
    lanes = run_race(race_of(**runs), Setting(tmp_path)).lanes
    assert lanes[OURS].peak_bytes == pytest.approx(4 * 10**7, rel=0.15)
    assert lanes["peer"].peak_bytes < 10**6


def test_a_lost_case_and_a_missed_goal_are_reported():
    goals = speed_up("speed", 2, "slow", "quick"), share("share", 0.2, "sgemm", "bandwidth")
    lanes = {
        OURS: Lane([2, 4, 2], 0, 1),
        "slow": Lane([8, 16, 9], 0, 1),
        "quick": Lane([1, 2, 3], 0, 1),
    }
    rates = {"sgemm": 100, "bandwidth": 10}
    row = Case("work", {"n": 1}, goals).row_of(
        Measured(lanes, {"sgemm": 50, "bandwidth": 1}, {}), rates
    )
    assert [entry["ratio"] for entry in row["contenders"].values()] == [1, 4, 0.5]
    assert row["shares"] == {"sgemm": 0.25, "bandwidth": 0.05}

    found = results.collect("toy", {"cpu": SimpleNamespace(rates=rates)}, [row], {})
    assert [(goal["value"], goal["met"]) for goal in found["goals"]] == [(0.5, False), (0.25, True)]
    assert "we lose: 0.50" in tables.render(found, every_point=True)
