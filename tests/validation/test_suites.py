"""`subgd validate`, in its quick form. With a random subspace, each suite must fail."""

import json
from importlib import import_module

import numpy as np
import pytest
from matplotlib.image import imread

import subgd_fast as sg
from subgd_fast.cli import validate
from subgd_fast.cli.main import main
from subgd_fast.validation import comparison, systems

pytestmark = pytest.mark.usefixtures("one_thread")

# The rows, the pictures, and a claim that a random subspace must not bear out.
SUITES = {
    "sinusoid": (10 + 6 + 3, 1, "SubGD is significantly the best"),
    "ablations": (2 + 4 * 4 + 2, 4, "Weighted SubGD beats SGD"),
    "rlc": (9 + 2, 2, "From the supervised start, significantly"),
    "hydrology": (8 + 2, 2, "From the supervised start, solve"),
    "images": (4, 1, "The subspace holds over five times"),
}
SLOW = "ablations", "rlc", "hydrology", "images"


def run(suite, out, capsys):
    code = main(["validate", suite, "--quick", "--json", "--out", str(out)])
    printed = capsys.readouterr()
    return code, json.loads(printed.out), printed.err


@pytest.mark.parametrize(
    "suite", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in SUITES]
)
def test_suite(suite, tmp_path, capsys, monkeypatch):
    rows, pictures, telling = SUITES[suite]
    code, report, _ = run(suite, tmp_path, capsys)
    assert code == 0, [check for check in report["checks"] if not check["passed"]]
    assert (len(report["rows"]), len(report["pictures"])) == (rows, pictures)
    assert all(
        row["mean_interval"][0] < row["mean"] < row["mean_interval"][1] for row in report["rows"]
    )
    assert all(imread(picture).std() > 0.03 for picture in report["pictures"])
    assert json.loads((tmp_path / f"{suite}-quick.json").read_text()) == report
    assert f"{report['rows'][0]['median']:.3g}" in validate.render(report)
    assert ("GENERATED" in report["title"]) == (suite in ("hydrology", "images"))

    # As after an interruption, only the stages that are gone run again.
    for file in (tmp_path / "stages").iterdir():
        if any(
            word in file.read_bytes()[:400]
            for word in (b"SubGD from", b"solve from", b" weighted, rank")
        ):
            file.unlink()

    def random_subspace(deltas, model, rank=None, **options):
        return sg.Subspace.random(model, rank or len(deltas), **options)

    monkeypatch.setattr(
        import_module(f"subgd_fast.validation.suites.{suite}"), "learned_subspace", random_subspace
    )
    code, again, progress = run(suite, tmp_path, capsys)
    assert code == 1
    assert {check["passed"] for check in again["checks"] if check["claim"].startswith(telling)} == {
        False
    }
    assert again["rows"][0]["mean"] == report["rows"][0]["mean"]
    assert "finished earlier" in progress


@pytest.mark.slow
def test_dynamics(tmp_path, capsys, monkeypatch):
    code, report, _ = run("dynamics", tmp_path, capsys)
    assert (code, len(report["rows"]), len(report["pictures"])) == (0, 2, 1)
    monkeypatch.setattr(
        comparison, "learned_subspace", lambda deltas, model: sg.Subspace.random(model, len(deltas))
    )
    assert run("dynamics", tmp_path / "random", capsys)[0] == 1


def test_the_dynamical_systems():
    """Lotka and Volterra's has a conserved quantity."""
    random = np.random.default_rng(0)
    x, y = systems.LOTKA_VOLTERRA.trajectories((0.75, 1.0), 3, random).double().unbind(-1)
    conserved = x - 0.5 * x.log() + 0.75 * y - 0.5 * y.log()
    assert x.std(dim=1).min() > 0.1 > 1e-6 > conserved.std(dim=1).max()
    states = systems.GLYCOLYSIS.trajectories((100.0, 0.5), 3, random)
    assert states.shape == (3, 20, 7)
    assert 0 < states.min() < states[..., 5].max() < 4  # ATP, of which there are 4 with ADP


def test_languages(tmp_path, capsys):
    code, report, _ = run("languages", tmp_path, capsys)
    assert code == 0, [check for check in report["checks"] if not check["passed"]]
    assert (len(report["rows"]), {row["tasks"] for row in report["rows"]}) == (16, {16})
    ((exact, cut),) = (
        columns["error of the weights"] for columns in report["measurements"].values()
    )
    assert exact == 0 < cut < 1
    assert imread(report["pictures"][0]).std() > 0.03


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ("sinusoid", "Leave --data out"),
        ("dynamics", "Leave --data out"),
        ("rlc", "There is no RLC_data_train_nl.csv"),
        ("hydrology", "basin 01031500"),
        ("images", "holds train, val and test"),
        ("representation", "0 usable basins"),
        ("languages", "holds latin.json.gz"),
    ],
)
def test_data_that_does_not_fit_is_refused(suite, message, tmp_path, capsys):
    for data, expected in ((tmp_path, message), (tmp_path / "nowhere", "is not a folder")):
        assert main(["validate", suite, "--data", str(data), "--out", str(tmp_path / "out")]) == 2
        assert expected in capsys.readouterr().err


@pytest.mark.slow
def test_the_tables_suite_fails_an_estimator_that_does_not_adapt(tmp_path, capsys, monkeypatch):
    code, report, _ = run("tables", tmp_path / "first", capsys)
    assert (code, len(report["rows"])) == (0, 10)
    monkeypatch.setattr(sg.FewShotRegressor, "update", lambda self, *_: self)
    code, report, _ = run("tables", tmp_path / "second", capsys)
    assert (code, [check["passed"] for check in report["checks"]]) == (1, [False] * 3)
