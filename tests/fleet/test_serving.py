"""Every kind of result answers to names, for any subset, from a file and from many threads."""

import copy
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..helpers import assert_near, flat, mlp, random_space, regression_tasks
from .test_fleet import Noisy, Recurrent


def results(kind):
    """A fleet of the tasks a, b and c, its base, and its subspace."""
    model, tasks = mlp(), dict(zip("abc", regression_tasks([5, 6, 7]), strict=True))
    if kind in ("heads", "refined", "refined in a subspace"):
        heads = sg.fit_heads(model[:-1], tasks, 0.1)
        base = copy.deepcopy(heads.base)
        space = random_space(base) if "subspace" in kind else None
        refined = sg.refine(heads, space, list(tasks.values()), mse_loss, 0.1, 3)
        return heads if kind == "heads" else refined, base, space
    space = random_space(model)
    return {
        "tuned": lambda: (sg.finetune(model, tasks, mse_loss, 4, 0.1, record_every=2), model, None),
        "adapted": lambda: (sg.adapt(model, space, tasks, mse_loss, 0.5, 3), model, space),
        "solved": lambda: (sg.solve(model, space, tasks), model, space),
        "linearized": lambda: (sg.jacobian_regression(model, tasks), model, None),
    }[kind]()


KINDS = ["tuned", "adapted", "solved", "heads", "refined", "refined in a subspace", "linearized"]
X = torch.linspace(-1, 1, 12).view(4, 3)


@pytest.mark.parametrize("kind", KINDS)
def test_names_subsets_files_and_removal(kind, tmp_path):
    (fleet, base, space), file = results(kind), tmp_path / "fleet"
    assert fleet.names == ["a", "b", "c"]
    a, b, c = fleet.predict([X] * 3)
    assert not torch.allclose(a, c)
    torch.testing.assert_close(fleet.predict({"c": X, 0: X.numpy()}), {"c": c, 0: a})
    assert fleet.predict({}) == {}
    for unknown in ("d", 3, 1.0):
        with pytest.raises(sg.InputError, match=r"no task|not by"):
            fleet.predict({unknown: X})

    fleet.save(file, **({"error_bars": True} if kind == "solved" else {}))
    loaded = type(fleet).load(file, base, space)
    for same in (loaded, copy.deepcopy(fleet), pickle.loads(pickle.dumps(fleet))):
        assert (type(same), same.names) == (type(fleet), fleet.names)
        assert torch.equal(same.deltas, fleet.deltas)
        torch.testing.assert_close(same.predict({"b": X})["b"], b)
    if kind == "tuned":
        assert torch.equal(loaded.increments, fleet.increments)

    deltas = fleet.deltas
    with pytest.raises(KeyError, match="no task 'd'"):
        fleet.remove(["a", "d"])
    assert fleet.remove("b").names == ["a", "c"]
    assert torch.equal(fleet.deltas, deltas[::2])
    torch.testing.assert_close(fleet.predict([X, X]), [a, c])
    fleet.remove(fleet.names).save(file, **({"samples": True} if kind == "solved" else {}))
    assert len(type(fleet).load(file, base, space)) == 0


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_task_as_a_module_and_in_a_live_model(kind, tmp_path):
    fleet, base, space = results(kind)
    fleet.save(tmp_path / "fleet")
    before, expected = flat(base), fleet.predict({"b": X})["b"]
    for same in (fleet, sg.TaskModels.load(tmp_path / "fleet", base, space)):
        assert_near(same.model("b")(X), expected)
        with same.attach(base) as live:
            assert_near(live.put("b")(X), expected)
            assert live.task == "b"
        assert torch.equal(flat(base), before)


def test_heads_load_with_their_body_or_their_representation(tmp_path):
    tasks = dict(zip("ab", regression_tasks([8, 9]), strict=True))
    learned = sg.learn_representation(mlp()[:-1], tasks, steps=5)
    learned.save(tmp_path / "body")
    learned = sg.Representation.load(tmp_path / "body", mlp()[:-1])
    assert learned.source_models.names == ["a", "b"]
    heads = sg.fit_heads(learned, tasks, 0.1)
    for fleet in (heads, sg.refine(heads, None, tasks, mse_loss, 0.1, 2)):
        fleet.save(tmp_path / "fleet")
        for base in (learned, learned.body):
            loaded = sg.HeadModels.load(tmp_path / "fleet", base)
            torch.testing.assert_close(
                loaded.state_dict("b"), fleet.state_dict("b"), rtol=0, atol=0
            )


def test_tasks_without_names_go_by_their_present_position():
    fleet = sg.finetune(mlp(), regression_tasks([4] * 3), mse_loss, 2)
    last = fleet.deltas[2]
    assert fleet.remove([0]).names == [0, 1]
    assert torch.equal(fleet.deltas[1], last)


def test_what_a_subspace_leaves_out_is_left_alone(tmp_path):
    model, part, tasks = mlp(), mlp(), regression_tasks([5, 6])
    part[:4].requires_grad_(False)
    space, episodes = random_space(part), [tuple(tasks)]
    scores = (sg.tune(m, space, episodes, mse_loss, max_steps=3).scores for m in (model, part))
    assert torch.equal(*scores)
    for fit in (
        lambda m: sg.adapt(m, space, tasks, mse_loss, 1, 3),
        lambda m: sg.solve(m, space, tasks),
    ):
        fleet = fit(model)
        assert fleet.engine == "native"
        assert torch.equal(fleet.deltas, fit(part).deltas)
        assert all(param.requires_grad for m in (model, fleet.model(0)) for param in m.parameters())
        assert torch.equal(fleet.model(0)[0].weight, model[0].weight)
        fleet.save(tmp_path / "fleet")
        with sg.TaskModels.load(tmp_path / "fleet", model, space).attach(model) as live:
            assert_near(live.put(1)(X), fleet.predict({1: X})[1])


@pytest.fixture
def in_threads():
    """Runs calls at once, with the threads taking turns far more often than usual."""

    def run(calls):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda call: call(), calls))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(interval)


THREADED = {
    "loop": lambda: (Recurrent(nn.RNN), torch.randn(6, 3, 2)),
    "vmap": lambda: (
        nn.Sequential(nn.Linear(2, 8), nn.Mish(), nn.Dropout(), nn.Linear(8, 1)),
        torch.randn(6, 2),
    ),
    "native": lambda: (mlp(inputs=2), torch.randn(6, 2)),
}


@pytest.mark.parametrize("engine", THREADED)
def test_threads_predict_from_one_result(engine, in_threads, tmp_path):
    model, x = THREADED[engine]()
    tasks, space = [(x, torch.full((6, 1), float(t))) for t in range(4)], random_space(model)
    tuned, solved = sg.finetune(model, tasks, mse_loss, 5, 0.1), sg.solve(model, space, tasks)
    assert tuned.engine == solved.engine == engine
    solved.save(tmp_path / "fleet", samples=True)
    loaded = sg.SolvedModels.load(tmp_path / "fleet", model, space)  # it has no engine yet
    ours = [tuned.predict, loaded.predict, loaded.predict_std] * 12
    found = in_threads([lambda call=call: call([x] * 4) for call in ours])
    expected = [call([x] * 4) for call in (tuned.predict, solved.predict, solved.predict_std)]
    torch.testing.assert_close(found, expected * 12)


@pytest.mark.filterwarnings("ignore:The model changes the buffers")
def test_threads_make_independent_calls(in_threads):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), Noisy(), nn.Linear(4, 1))
    tasks, mish = regression_tasks([5, 6, 7]), mlp().append(nn.Mish())
    calls = [
        *(lambda s=s: sg.finetune(model, tasks, mse_loss, 10, seed=s).deltas for s in range(3)),
        lambda: sg.finetune(mish, tasks, mse_loss, 10).deltas,
        lambda: sg.maml(mish, tasks, mse_loss, iterations=5, shots=2, queries=2).losses,
        lambda: sg.fit_heads(model, tasks, 0.1).heads,
    ]
    expected = [call() for call in calls]
    state, filters = torch.get_rng_state(), list(warnings.filters)
    assert all(map(torch.equal, in_threads(calls * 2), expected * 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert (warnings.filters, torch.backends.mkldnn.enabled) == (filters, True)


def test_threads_predict_while_others_update(in_threads):
    fleet, _, _ = results("solved")
    expected, (task,) = fleet.predict_std({"c": X})["c"], regression_tasks([3])
    changes = [lambda n=n: fleet.update({f"new {n}": task, "b": task}) for n in range(8)]
    changes[3] = lambda: fleet.remove("a")
    reads = [lambda: fleet.predict_std({"c": X})["c"]] * 8
    found = in_threads([call for pair in zip(reads, changes, strict=True) for call in pair])
    assert all(torch.equal(each, expected) for each in found[::2])
    assert len(fleet) == 9


def test_a_mask_is_no_list_of_tasks():
    fleet = results("adapted")[0]
    with pytest.raises(sg.InputError, match="not by False"):
        fleet.remove(torch.arange(3) > 1)
    assert fleet.remove(torch.tensor(1)).remove(torch.tensor([1])).names == ["a"]


def test_an_odd_first_request_does_not_choose_the_engine(tmp_path):
    (fleet, *arguments), file = results("solved"), tmp_path / "fleet"
    fleet.save(file, samples=True)
    loaded = sg.SolvedModels.load(file, *arguments)
    assert_near(loaded.predict({"a": X[0]})["a"], fleet.predict({"a": X})["a"][0])
    assert loaded.predict_std({"a": X[:0]})["a"].shape == (0, 1)
    with torch.autocast("cpu"):
        loaded.predict({"a": X})
    assert loaded.engine_reason == "the model is made of native layers"
    assert torch.equal(loaded.predict_std({"a": X})["a"], fleet.predict_std({"a": X})["a"])
