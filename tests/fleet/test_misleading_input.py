"""Input with which solve, diagnose or a fleet could be wrong without a word."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import subgd_fast as sg

from ..helpers import assert_near, flat, mlp, random_space, regression_tasks


def test_increments_are_no_prior_and_no_held_out_tasks(tmp_path):
    model, tasks = mlp(), regression_tasks([6] * 8)
    unrelated = torch.randn(8, 1, len(flat(model))) + 0.01 * torch.randn(8, 20, len(flat(model)))
    sg.Subspace.from_deltas(unrelated, model, 8).save(tmp_path / "space")
    loaded = sg.Subspace.load(tmp_path / "space")
    assert sg.diagnose(loaded).verdict == "unclear"
    for space in (
        loaded,
        sg.Sketch.from_subspace(loaded, model).subspace(),
        sg.learn_subspace(model, tasks, mse_loss, 20, rank=3, record_every=1),
    ):
        with pytest.raises(sg.InputError, match="20 increments to a task"):
            sg.solve(model, space, tasks)
    assert len(sg.solve(model, loaded, tasks, prior_scale=1)) == 8


def test_copies_and_adapted_tasks_do_not_make_a_yes():
    assert sg.diagnose(torch.randn(32, 1000).repeat(2, 1)).verdict == "no"
    fleet = sg.adapt(mlp(), random_space(mlp()), regression_tasks([4] * 9), mse_loss, 0.1, 1)
    with pytest.raises(sg.InputError, match="adapted within a subspace"):
        sg.diagnose(fleet)


def test_a_basis_that_differs_only_in_its_last_rows(tmp_path):
    model = mlp(90)
    heads = torch.zeros(2, 3, len(flat(model)))
    heads[..., -20:].normal_()
    first, second = (sg.Subspace.from_deltas(deltas, model) for deltas in heads)
    sg.adapt(model, first, regression_tasks([4]), mse_loss, 0.1, 1).save(tmp_path / "fleet")
    with pytest.raises(sg.InputError, match="its directions differ"):
        sg.TaskModels.load(tmp_path / "fleet", model, second)


def test_another_frozen_layer(tmp_path):
    model = mlp()
    model[0].requires_grad_(False)
    space = random_space(model)
    fleet = sg.adapt(model, space, regression_tasks([4]), mse_loss, 0.1, 1)
    fleet.save(tmp_path / "fleet")
    model[0].reset_parameters()
    for use in (fleet.attach, lambda other: sg.TaskModels.load(tmp_path / "fleet", other, space)):
        with pytest.warns(sg.SubGDWarning, match="weights are not those"):
            use(model)


def test_a_live_model_under_autocast_and_with_new_parameters():
    model, x = mlp(), torch.randn(5, 3)
    fleet = sg.finetune(model, regression_tasks([6] * 3), mse_loss, 20, 0.05)
    live, expected = fleet.attach(model), [*fleet.predict([x] * 3), model(x).detach()]
    with torch.autocast("cpu"):
        outputs = [*(live.put(index)(x) for index in range(3)), live.remove()(x)]
    assert_near(torch.stack(outputs), torch.stack(expected), 0.03)
    model.load_state_dict(mlp().state_dict(), assign=True)
    with pytest.raises(sg.InputError, match="have been replaced"):
        live.put(0)


def test_classes_that_could_lie_on_either_axis():
    model, tasks = nn.Linear(2, 3), [(torch.randn(4, 3, 2), torch.randint(3, (4, 3)))]
    space = random_space(model)
    with pytest.raises(sg.InputError, match="classes from axis 1"):
        sg.solve(model, space, tasks, cross_entropy)
    fleet = sg.solve(model, space, tasks, "cross_entropy")
    with pytest.raises(sg.InputError, match="level must be above 0"):
        fleet.calibrate([tasks * 2], level=0)
