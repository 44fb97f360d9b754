"""Ranks divide the tasks, and get what one process does."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.fleet.training import Training

from ..helpers import assert_near, least_memory, mlp, random_space, regression_tasks
from .ranks import is_last, only_the_last_is_at_fault


@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize("engine", ["native", "vmap"])
def test_finetune(engine, count):
    model, tasks = mlp().insert(2, nn.Dropout(0.2)), regression_tasks(range(5, 5 + count))
    options = {"record_every": 2, "validation": tasks[::-1], "validate_every": 1, "patience": 1}
    run = partial(sg.finetune, model, tasks, mse_loss, 5, 0.05, 4, engine=engine, **options)
    tuned, expected = run(distributed=True), run()
    assert_near(tuned.deltas, expected.deltas, 0 if engine == "native" else 1e-4)
    assert_near(tuned.increments, expected.increments, 0 if engine == "native" else 1e-4)
    assert torch.equal(tuned.steps, expected.steps)


def test_adapt_trains_each_task_once_and_reports_any_that_diverges(monkeypatch):
    model, tasks = mlp(), regression_tasks([4] * 19)
    tasks[17] = tasks[17][0], 1e30 * tasks[17][1]
    run = partial(sg.adapt, model, random_space(model), tasks, mse_loss, 0.5, 3)
    trained, train = torch.zeros(19), Training._train
    with pytest.warns(sg.SubGDWarning, match=r"diverged \(17\)"):
        expected = run()

    def counting(training, ids, bar):
        trained[ids.start : ids.stop] += 1
        return train(training, ids, bar)

    monkeypatch.setattr(Training, "_train", counting)
    with pytest.warns(sg.SubGDWarning, match=r"diverged \(17\)"):
        fleet = run(distributed=True)
    assert abs(trained.sum() - 19 / dist.get_world_size()) < 1
    dist.all_reduce(trained)
    assert (trained == 1).all()
    assert fleet.diverged == [17]
    assert torch.equal(fleet.deltas, expected.deltas)


@pytest.mark.parametrize("width", [2, 8], ids=["one tile", "three tiles"])
def test_learn_subspace_in_many_rounds(width):
    tasks = regression_tasks([9] * 23)
    run = partial(sg.learn_subspace, mlp(width), tasks, mse_loss, 5, 0.01, rank=3, oversampling=2)
    least = least_memory(lambda memory: run(memory=memory, distributed=True))
    space, expected = run(memory=None if is_last() else least, distributed=True), run()
    assert space.error_bound == pytest.approx(expected.error_bound)
    assert space.error_bound > 0
    assert_near(space.basis(), expected.basis())
    assert_near(space.mean_delta, expected.mean_delta)


def test_a_rank_holds_its_share_of_a_sketch():
    whole, share = (sg.Sketch(mlp(100), 4, distributed=divided) for divided in (False, True))
    assert share._rows._rows.nbytes < 1.01 * whole._rows._rows.nbytes / dist.get_world_size()


def test_a_subgroup():
    group = dist.new_group(range(1, dist.get_world_size()))
    run = partial(sg.finetune, mlp(), regression_tasks([4] * 5), mse_loss, 2)
    if dist.get_rank():
        assert torch.equal(run(distributed=group).deltas, run().deltas)
    else:
        with pytest.raises(sg.InputError, match="a process group that has this rank"):
            run(distributed=group)


def test_different_work_is_refused():
    tasks, others, odd = regression_tasks([4] * 3), regression_tasks([4] * 3), int(is_last())
    spaces = random_space(mlp()), random_space(mlp())
    for what, model, space, some, steps in (
        ("the model", mlp(seed=odd), None, tasks, 1),
        ("the subspace", mlp(), spaces[odd], tasks, 1),
        ("the tasks", mlp(), None, (tasks, others)[odd], 1),
        ("the tasks", mlp(), None, tasks[odd:], 1),
        ("the settings", mlp(), None, tasks, 1 + odd),
    ):
        with pytest.raises(sg.InputError, match=f"and rank 0 differ in {what}"):
            sg.adapt(model, space, some, mse_loss, 0.1, steps, distributed=True)
    with pytest.raises(sg.InputError, match="differ in the options"):
        sg.learn_subspace(mlp(), tasks, mse_loss, 1, rank=1 + odd, distributed=True)
    with pytest.raises(sg.InputError, match="differ in the differences"):
        sg.Sketch(nn.Linear(9, 9), 2, distributed=True).update(torch.randn(3, 90) + odd)
    with only_the_last_is_at_fault("There is no task"):
        sg.finetune(mlp(), [] if odd else tasks, mse_loss, distributed=True)
