"""`subgd validate representation --quick`. With a random representation, it must fail."""

import json
from argparse import Namespace

import pytest
import torch
from matplotlib.image import imread

import subgd_fast as sg
from subgd_fast.cli import validate
from subgd_fast.validation.report import Report
from subgd_fast.validation.study import Study
from subgd_fast.validation.transfer import common, comparison

pytestmark = pytest.mark.usefixtures("one_thread")

# The claims that do not rest on the learned body.
INDIFFERENT = ("Without it", "On the sinusoids, SubGD beats")


def run(out, data=None):
    options = {"quick": True, "seed": 0, "out": str(out), "data": data}
    return validate.run(Namespace(suite="representation", **options))


def test_the_suite(tmp_path):
    report = run(tmp_path)
    assert report["passed"], [check for check in report["checks"] if not check["passed"]]
    assert (len(report["rows"]), len(report["pictures"]), len(report["checks"])) == (29, 5, 16)
    assert all(imread(picture).std() > 0.03 for picture in report["pictures"])
    assert json.loads((tmp_path / "representation-quick.json").read_text()) == report
    assert "WITHOUT the rivers" in validate.render(report)


@pytest.mark.slow
def test_the_suite_fails_with_a_random_representation(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(validate, "save_picture", lambda *_: None)
    assert run(tmp_path)["passed"]

    # As after an interruption, only the stages that are gone run again.
    for file in (tmp_path / "stages").iterdir():
        header = file.read_bytes()[:400]
        if not any(word in header for word in (b"scratch", b"pre-training", b"usual", b": SGD")):
            file.unlink()

    def untrained(body, tasks, **options):
        return sg.learn_representation(body, tasks, **{**options, "optimizer": "sgd", "steps": 0})

    monkeypatch.setattr(common, "learn", untrained)
    again = run(tmp_path)
    assert not again["passed"]
    held = [check["claim"] for check in again["checks"] if check["passed"]]
    assert [claim for claim in held if not claim.startswith(INDIFFERENT)] == []
    assert "SGD from 5 samples: finished earlier" in capsys.readouterr().err


def test_the_rivers_part_on_made_up_basins(tmp_path):
    basins = [(x, (x[:, :1] * torch.randn(())).tanh()) for x in torch.randn(36, 520, 4)]
    basins, report = [(x, y + 0.15 * torch.randn_like(y)) for x, y in basins], Report("", "MSE")
    comparison.on_rivers(Study(tmp_path, 0, True, [], lambda _: None), report, basins)
    assert [len(row.scores) for row in report.rows] == [12] * 8
    assert report.row("Head only", 5, "rivers").mean < report.row("SGD", 5, "rivers").mean / 2


def test_two_folders_of_data_are_refused(tmp_path):
    with pytest.raises(sg.InputError, match="--data once"):
        run(tmp_path / "out", [tmp_path] * 2)
