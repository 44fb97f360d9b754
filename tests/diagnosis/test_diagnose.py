import json

import pytest
import torch
from matplotlib.image import imread
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.cli.main import main
from subgd_fast.subspace import held_out

from ..helpers import flat, mlp

SIZE = len(flat(mlp()))


def related(tasks=40, rank=3):
    return torch.randn(tasks, rank) @ torch.randn(rank, SIZE) + 0.1 * torch.randn(tasks, SIZE)


def test_the_shares_are_those_of_subspaces_without_the_task():
    D, model = related(9) + torch.randn(SIZE), mlp()
    found, by_rank, by_mean = sg.diagnose(D, model), torch.zeros(8), 0
    for i, d in enumerate(D):
        others = sg.Subspace.from_deltas(D[torch.arange(9) != i], model)
        by_rank += (d @ others.basis()).square().cumsum(0) / D.square().sum()
        by_mean += (d @ d - (d - others.mean_delta).square().sum()) / D.square().sum()
    assert dict(found.held_out.by_rank) == pytest.approx(dict(enumerate(by_rank.tolist(), 1)), 1e-4)
    assert found.held_out.by_mean == pytest.approx(float(by_mean), 1e-4)


def test_related_tasks():
    found = sg.diagnose(related(80))
    assert (found.verdict, found.suggested_rank, found.flattened) == ("yes", 3, True)
    assert found.captured > 0.98 > 0.1 > max(found.captured_by_mean, found.captured_by_random)
    assert str(found).startswith("Yes: ")


def fitted_to_noise():
    tasks = [(torch.randn(32, 12), torch.randn(32, 1)) for _ in range(40)]
    return sg.finetune(mlp(16, inputs=12), tasks, mse_loss, 200, 1e-2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(40, 500),
        lambda: torch.randn(200, 20),  # any 20 directions hold everything
        lambda: torch.randn(40, 500) + 5 * torch.randn(500),  # the mean is all that they share
        lambda: torch.randn(40, 1, 500).expand(-1, 5, -1),  # increments of one task are alike
        lambda: torch.randn(500).expand(20, -1),
        fitted_to_noise,
    ],
)
def test_unrelated_tasks(make):
    assert sg.diagnose(make()).verdict == "no"


@pytest.mark.parametrize("tasks", [1, 2, 4])
def test_too_few_tasks(tasks):
    found = sg.diagnose(torch.randn(tasks, 500))
    assert found.verdict == "unclear"
    json.dumps(found.as_dict(), allow_nan=False)


def test_every_source_gives_the_same(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(held_out, "MOST_TASKS", 12)  # so every second task is taken
    monkeypatch.chdir(tmp_path)
    model, D = mlp(), related(24)
    save_file(model.state_dict(), "base.safetensors")
    for i, delta in enumerate(D):
        tuned = mlp()
        nn.utils.vector_to_parameters((flat(model) + delta).float(), tuned.parameters())
        torch.save(tuned.state_dict(), f"site-{i:02}.pt")
    sg.Subspace.from_deltas(D, model, 2).save("space")
    expected = sg.diagnose(D, backend="reference")
    assert (expected.tasks, expected.held_out.tasks) == (24, 12)
    for found in (sg.diagnose("site-*.pt", model), sg.diagnose(sg.Subspace.load("space"))):
        assert found.captured == pytest.approx(expected.captured, 1e-5)

    commands = ["diagnose", "--base", "base.safetensors", "site-*.pt"], ["inspect", "space"]
    for command in commands:
        assert main([*command, "--json", "--plot", "picture.png"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report.get("diagnosis", report)["captured"] == pytest.approx(expected.captured, 1e-5)
        assert imread("picture.png").std() > 0.05
        assert main(command) == 0
        assert "Yes: the tasks differ" in capsys.readouterr().out


def test_a_sketch_says_that_it_cannot_tell():
    found = sg.diagnose(sg.Subspace.from_deltas(related(), mlp(), 3, method="sketch"))
    assert (found.verdict, found.captured) == ("unclear", None)
    assert "Diagnose the differences" in str(found)


def test_episodes_measure_the_gain():
    model, shared = nn.Linear(30, 1, bias=False), torch.randn(2, 30)
    nn.init.zeros_(model.weight)

    def episode(weights):
        x = torch.randn(25, 30)
        return (x[:5], x[:5] @ weights.T), (x[5:], x[5:] @ weights.T)

    D = torch.randn(20, 2) @ shared
    alike = [episode(torch.randn(1, 2) @ shared) for _ in range(24)]
    found = sg.diagnose(D, model, alike, mse_loss, max_steps=30)
    assert (found.verdict, found.gain > 0.8) == ("yes", True)
    assert len(found.plot().axes) == 3
    # The differences promise what the new tasks do not keep.
    foreign = [episode(torch.randn(1, 30)) for _ in range(24)]
    found = sg.diagnose(sg.Subspace.from_deltas(D, model), model, foreign, mse_loss, max_steps=30)
    assert (found.verdict, found.gain < 0) == ("no", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(5, 9),), "All differences are zero"),
        ((torch.ones(9),), "one floating-point tensor"),
        ((torch.ones(0, 9),), "no differences"),
        ((torch.ones(5, 9), mlp()), "9 columns"),
        ((torch.tensor([[1.0], [torch.nan]]),), "tasks 1 are not finite"),
        ((mlp(), torch.ones(5, 9)), "differences or the checkpoints first"),
        (("site-*.pt",), "checkpoints need"),
        ((torch.ones(5, SIZE), mlp(), [((torch.ones(1), torch.ones(1)),) * 2] * 4), "loss_fn"),
        ((torch.ones(5, SIZE), mlp(), [((torch.ones(1), torch.ones(1)),) * 2], mse_loss), "Half"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(sg.InputError, match=message):
        sg.diagnose(*arguments)


def test_a_small_shared_part_is_not_ruled_out():
    """It is 3% of each difference, and might be all that changes the outputs."""
    shared = torch.randn(24, 2) @ torch.randn(2, 50_000) / 8
    found = sg.diagnose(shared + torch.randn(24, 50_000))
    assert (found.verdict, found.captured < 0.05) == ("unclear", True)
    assert "Weights alone cannot show" in str(found)
