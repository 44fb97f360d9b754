"""Tasks that come stacked, as one tensor of inputs and one of targets."""

import pytest
import torch
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.tasks.stacks import Stack

from ..helpers import mlp, random_space

MODEL = mlp()


def stacked(count=5):
    return torch.randn(count, 8, 3), torch.randn(count, 8, 1)


def tuned_again(tasks, space):
    first = sg.adapt(MODEL, space, tasks, mse_loss, 0.1, 2)
    return sg.finetune(MODEL, tasks, mse_loss, 3, start=first, validation=tasks).deltas


CALLS = {
    "in chunks": lambda t, _: sg.finetune(MODEL, t, mse_loss, 3, 0.01, 4, memory="60KB").deltas,
    "vmap": lambda t, space: sg.adapt(MODEL, space, t, mse_loss, 0.1, 3, engine="vmap").deltas,
    "weights": lambda t, _: sg.finetune(MODEL, t, mse_loss, 2, weights=torch.eye(8)[:5] + 1).deltas,
    "start and validation": tuned_again,
    "solve": lambda t, space: sg.solve(MODEL, space, t).coefficients,
    "tune": lambda t, space: sg.tune(MODEL, space, sg.make_episodes(t, 4), mse_loss).scores,
    "learn_subspace": lambda t, _: sg.learn_subspace(MODEL, t, mse_loss, 2, rank=2).basis(),
    "maml": lambda t, _: sg.maml(MODEL, t, mse_loss, iterations=2, queries=3).losses,
    "heads": lambda t, _: sg.fit_heads(MODEL[:-1], t, 0.1).heads,
}


@pytest.mark.parametrize("name", CALLS)
def test_as_a_list_of_the_same_tasks(name):
    (x, y), space = stacked(), random_space(MODEL)
    before, expected = (x.clone(), y.clone()), CALLS[name](list(zip(x, y, strict=True)), space)
    assert torch.equal(CALLS[name]((x, y), space), expected)
    assert torch.equal(CALLS[name]((x.double().numpy(), y.numpy()), space), expected)
    assert all(map(torch.equal, (x, y), before))


def test_no_step_looks_at_each_task(monkeypatch):
    looks, plain, space = [], Stack.__getitem__, random_space(MODEL)
    monkeypatch.setattr(Stack, "__getitem__", lambda *key: looks.append(key) or plain(*key))
    monkeypatch.setattr(Stack, "__iter__", lambda _: pytest.fail("it went through the tasks"))
    assert len(sg.adapt(MODEL, space, stacked(1000), mse_loss, 0.01, 1)) == 1000
    assert 0 < len(looks) < 20


def test_solve_keeps_a_copy():
    (x, y), more = stacked(), {0: (torch.randn(2, 3), torch.randn(2, 1))}
    space = random_space(MODEL)
    fleet, expected = (sg.solve(MODEL, space, tasks) for tasks in ((x, y), (x.clone(), y.clone())))
    y.zero_()
    assert torch.equal(fleet.update(more).coefficients, expected.update(more).coefficients)


def test_mistakes():
    x, y = stacked()
    for one_task in ((x[0], y[0]), (x[0, :, :1], y[0]), (x, y[:, 0, 0]), (x, y[:4])):
        with pytest.raises(sg.InputError, match="not a pair"):
            sg.finetune(MODEL, one_task, mse_loss)
    x[3, 6, 1] = torch.nan
    with pytest.raises(sg.InputError, match=r"inputs of task 3 are not finite.*row 6"):
        sg.finetune(MODEL, (x, y), mse_loss)
