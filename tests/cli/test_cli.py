import json

import pytest
import torch
from matplotlib.image import imread

import subgd_fast as sg
from subgd_fast.cli import demo
from subgd_fast.cli.main import main

from ..helpers import mlp, random_space


def test_demo(tmp_path, capsys):
    picture, file = tmp_path / "fits.png", tmp_path / "space"
    assert main(["demo", "--json", "--out", str(picture), "--save-subspace", str(file)]) == 0
    report = json.loads(capsys.readouterr().out)
    for shots in (5, 10):
        error = {row["method"]: row["mean"] for row in report["rows"] if row["shots"] == shots}
        assert 3 * error["SubGD"] < error["SGD"] < error["unadapted"]
        assert error["solve"] < error["SubGD"]
    assert all(0.8 < interval["coverage"] < 0.97 for interval in report["intervals"])
    assert report["backend"] == "cpu"
    assert imread(picture).std() > 0.05
    assert sg.Subspace.load(file).rank == report["rank"]
    assert f"{error['SubGD']:.3f}" in demo.render(report)


def test_inspect(tmp_path, capsys):
    space = random_space(mlp()).to("int8")
    space.save(tmp_path / "space")
    assert main(["inspect", str(tmp_path / "space"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["rank"], report["dtype"], report["task_count"]) == (4, "int8", 7)
    assert report["eigenvalues"] == pytest.approx(space.eigenvalues.tolist())
    assert [tensor["name"] for tensor in report["tensors"]] == space.names
    assert sum(tensor["energy"] for tensor in report["tensors"]) == pytest.approx(1)
    assert main(["inspect", str(tmp_path / "space")]) == 0
    assert f"effective rank    {space.effective_rank:.2f}" in capsys.readouterr().out


def test_info(capsys, monkeypatch):
    monkeypatch.setenv("SUBGD_ISA", "portable")
    assert main(["--json", "info"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backends"]["cpu"] == {"available": True, "reason": None}
    assert (report["instruction_set"], report["threads"]) == ("portable", torch.get_num_threads())
    assert main(["info"]) == 0
    cuda = report["backends"]["cuda"]
    assert cuda["available"] <= torch.cuda.is_available()
    assert cuda["available"] or f"unavailable: {cuda['reason']}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing"], "There is no file"),
        (["inspect", __file__, "--json"], "not a subspace file"),
        (["demo", "--out", "missing/fits.png"], "folder does not exist"),
        (["demo", "--out", "fits"], "picture format"),
        (["demo", "--seed", "-1"], "seed must be"),
    ],
)
def test_bad_input_exits_2_with_one_message(capsys, arguments, message):
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n"), message in printed.err) == ("", 1, True)
