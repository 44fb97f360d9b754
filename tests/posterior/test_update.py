"""A solved fleet in service: tasks come, grow and go, also after a restart."""

import copy
import warnings

import pytest
import torch

import subgd_fast as sg
from subgd_fast.posterior import native_loop
from subgd_fast.posterior.gauss_newton import GaussNewton

from ..helpers import INSTRUCTION_SETS, assert_near, mlp, random_space, regression_tasks
from ..tasks.test_forms import Two
from .test_solve import Linear, coverage


def served(linear, count=30, **options):
    return linear.solve({f"cell {t}": linear.task(6, 0.3) for t in range(count)}, **options)


@pytest.mark.parametrize("engine", ["native", "vmap", "loop"])
def test_other_tasks_do_not_move_by_a_bit(engine):
    linear, x = Linear(2), torch.randn(4, 7)
    fleet = served(linear, engine=engine).calibrate(linear.episodes(20, 6, 0.3))
    others = dict.fromkeys(fleet.names[2:], x)

    def state():
        rows = [fleet.names.index(name) for name in others]
        held = fleet.coefficients, fleet.deltas, fleet.noise, fleet.steps
        return (
            [t[rows] for t in held],
            fleet.predict(others),
            fleet.predict_std(others),
            fleet.calibration,
        )

    before, held = state(), fleet.coefficients
    copied = held.clone()
    fleet.update({"cell 1": linear.task(200, 3.0), "new": linear.task(3, 0.01)}).remove(["cell 0"])
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (fleet.names[0], fleet.names[-1], len(fleet)) == ("cell 1", "new", 30)
    assert not torch.equal(fleet.coefficients[0], copied[1])
    assert torch.equal(held, copied)


def test_only_the_tasks_that_are_asked_for_are_worked_on(monkeypatch):
    linear, sizes, start = Linear(), [], GaussNewton.__init__
    fleet = served(linear)
    monkeypatch.setattr(GaussNewton, "__init__", lambda *a: sizes.append(len(a[-1])) or start(*a))
    fleet.update({"cell 3": linear.task(2)})
    for _ in range(2):
        fleet.predict_std({"cell 9": torch.randn(2, 7)})
    assert sizes == [1, 1]


def test_new_tasks_learn_their_noise_from_the_fleet():
    linear = Linear()
    fleet = linear.solve([support for support, _ in linear.episodes(200, 5, noise=0.4)])
    later = linear.episodes(200, 2, noise=0.4)
    fleet.update({f"new {t}": support for t, (support, _) in enumerate(later)}).remove(range(200))
    assert 0.32 < fleet.noise.min() <= fleet.noise.max() < 0.55
    assert 0.87 < coverage(fleet, later) < 0.93
    assert fleet.update({"loud": linear.task(400, 2.0)}).noise[-1] == pytest.approx(2, rel=0.15)


def test_a_task_is_no_evidence_for_itself():
    """Its prior is that of the others, so to extend a lone task is to solve it whole."""
    linear = Linear()
    x, y = linear.task(12, 0.3)
    weights = torch.ones(12).index_fill(0, torch.tensor(11), 1e-9)
    whole = linear.solve([(x, y)], weights=[weights], tolerance=1e-6)
    grown = linear.solve([(x[:11], y[:11])], tolerance=1e-6)
    before = grown.noise.clone()
    grown.update({0: (x[11:], y[11:])}, weights={0: weights[11:]})
    assert_near(grown.noise, whole.noise, 0.02)
    assert not torch.equal(grown.noise, before)


@pytest.mark.parametrize("noise", [None, 0.3])
def test_a_restart_changes_nothing(noise, tmp_path):
    model, file = Two(), tmp_path / "fleet"
    a, b, c, more = (
        ({"x": x[:, :2], "kind": x[:, 2:]}, y) for x, y in regression_tasks([5, 9, 4, 3])
    )
    space = random_space(model)
    fleet = sg.solve(model, space, {"a": a, "b": b}, noise=noise, weights={"b": torch.rand(9)})
    fleet.calibrate([(a, b), (b, a)], 0.5).save(file, samples=True)
    loaded = sg.SolvedModels.load(file, model, space)
    for each in (fleet, loaded):
        each.update({"b": more, "c": c}).update({"a": more}, weights={"a": [1, 0, 2]})
    torch.testing.assert_close(loaded.coefficients, fleet.coefficients, rtol=0, atol=0)
    loaded.remove("a").save(file, samples=True)
    again, inputs = sg.SolvedModels.load(file, model, space), {"c": a[0], "b": a[0]}
    torch.testing.assert_close(again.predict_std(inputs), fleet.predict_std(inputs))
    assert (again.names, again.calibration) == (["b", "c"], fleet.calibration)
    assert again.calibrate([(a, b)], 0.5).calibration == fleet.calibrate([(a, b)], 0.5).calibration


def test_without_samples_a_fleet_still_takes_new_tasks(tmp_path):
    linear, file = Linear(), tmp_path / "fleet"
    fleet, task = served(linear), linear.task(5)
    fleet.save(file, error_bars=True)
    loaded = sg.SolvedModels.load(file, linear.model, linear.space).update({"new": task})
    assert torch.equal(loaded.coefficients, fleet.update({"new": task}).coefficients)
    for call in (lambda: loaded.update({"cell 1": task}), lambda: loaded.save(file, samples=True)):
        with pytest.raises(sg.InputError, match="holds no samples"):
            call()


def test_noise_that_was_given():
    linear = Linear()
    task = linear.task(5)
    assert served(linear, noise=0.3).update({"new": task}).noise[-1] == 0.3
    fleet = served(linear, 2, noise=torch.tensor([[0.25], [0.5]]))
    with pytest.raises(sg.InputError, match="Pass noise= for new ones"):
        fleet.update({"new": task})
    fleet.update({"new": task}, noise=2).update({"cell 1": task})
    assert fleet.noise.flatten().tolist() == [0.25, 0.5, 2]
    assert_near(fleet.deltas[2], linear.solve([task], noise=2).deltas[0])
    with pytest.raises(sg.InputError, match="estimates the noise"):
        served(linear).update({"new": task}, noise=2)


def test_a_refused_update_changes_nothing():
    model, ((x, y), other) = mlp(), regression_tasks([4, 4])
    fleet = sg.solve(model, random_space(model), {"a": other})
    before = fleet.coefficients.clone()
    for bad, message in [
        (
            {"new": other, "a": (x, y.index_fill(0, torch.tensor(2), torch.nan))},
            "task 'a' .* row 2",
        ),
        ({"a": other, "new": (x[:, :2], y)}, "data of task 'new'"),
        ({"new": (x[:0], y[:0])}, "task 'new' is empty"),
        ({"a": other, 0: other}, "one task twice"),
        ({"a": ({"input": x}, y)}, "and the fleet has inputs, targets"),
    ]:
        with pytest.raises(sg.InputError, match=message):
            fleet.update(bad)
    assert fleet.names == ["a"]
    assert torch.equal(fleet.coefficients, before)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize(("outputs", "noise"), [(1, None), (2, None), (2, 0.2)])
def test_fleet_gauss_newton_takes_the_steps_of_torch(isa, outputs, noise, monkeypatch):
    monkeypatch.setenv("SUBGD_ISA", isa)
    model = mlp()[:-1].append(torch.nn.Linear(8, outputs))
    tasks = [(x, y.repeat(1, outputs)) for x, y in regression_tasks([1, 3, 4, 9, 30, 130, 5])]
    x, y = tasks[5]  # whose residuals come in runs
    tasks[5] = x, y + torch.randn(10, 1).repeat_interleave(13, dim=0)
    tasks[6] = tasks[6][0], 1e30 * tasks[6][1]
    weights = {4: torch.rand(30, outputs).round(), "new 3": torch.rand(9)}
    later = {**dict(enumerate(tasks[:6])), **{f"new {t}": task for t, task in enumerate(tasks)}}
    first = [(x, y.repeat(1, outputs)) for x, y in regression_tasks([4] * 6)]
    ours = sg.solve(model, random_space(model, 6), first, noise=noise, max_steps=6)
    theirs, calls = copy.deepcopy(ours), []
    monkeypatch.setattr(GaussNewton, "run", lambda *a, run=GaussNewton.run: calls.append(run(*a)))
    for fleet in (ours, theirs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sg.SubGDWarning)  # about the last task
            fleet.update(later, weights=weights)
        assert len(calls) == (fleet is theirs)
        monkeypatch.setattr(native_loop, "ran_natively", lambda *_: False)
    for name in ("diverged", "unconverged", "unexplained"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert torch.equal(ours.steps, theirs.steps)
    assert_near(ours.coefficients, theirs.coefficients, 1e-3)
    inputs = dict.fromkeys(ours.names[:-1], x[:3])
    torch.testing.assert_close(
        ours.predict_std(inputs), theirs.predict_std(inputs), rtol=1e-3, atol=0
    )
    if noise is None:
        assert ours.diverged == [12]
        assert ours._table.column("correlation_lengths")[11] > 2


def test_a_list_of_weights_follows_the_mapping_of_samples():
    linear, w = Linear(), torch.rand(2, 5)
    first = served(linear, 2)
    second, samples = copy.deepcopy(first), {"cell 1": linear.task(5), "cell 0": linear.task(5)}
    first.update(samples, weights=list(w))
    second.update(samples, weights={"cell 0": w[1], "cell 1": w[0]})
    assert torch.equal(first.coefficients, second.coefficients)
