"""Refining from fitted heads must be what an optimizer does to each task's own model."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import subgd_fast as sg

from .test_fit_heads import Recurrent, close, partly_frozen, tasks_of


@pytest.mark.parametrize(
    ("rank", "outputs", "options"),
    [
        (None, (2,), {}),
        (None, (), {"optimizer": "adam", "engine": "loop"}),
        (5, (2,), {"engine": "vmap"}),
        (5, (), {}),
        (5, (2,), {"engine": "native"}),
    ],
)
def test_refining_is_a_training_loop_from_each_head(rank, outputs, options):
    tasks = tasks_of([5, 9, 5, 7], 3, outputs)
    heads = sg.fit_heads(partly_frozen(), tasks_of([4] * 4, 3, outputs), 0.5)
    space = rank and sg.Subspace.random(heads.base, rank)
    fleet = sg.refine(heads, space, tasks, mse_loss, 0.05, 4, **options)
    assert isinstance(fleet, sg.TaskModels)
    predictions = fleet.predict(x for x, _ in tasks)
    for t, (x, y) in enumerate(tasks):
        model = heads.model(t)
        params = [p for p in model.parameters() if p.requires_grad]
        plain = torch.optim.Adam if "optimizer" in options else torch.optim.SGD
        flat = nn.utils.parameters_to_vector
        start, optimizer = flat(params).detach(), plain(params, lr=0.05)
        for _ in range(4):
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            if space:
                V, g = space.basis(), flat(p.grad for p in params)
                nn.utils.vector_to_parameters(
                    V @ (space.weights * (V.T @ g)), [p.grad for p in params]
                )
            optimizer.step()
        close(fleet.deltas[t], heads.deltas[t] + flat(params).detach() - start)
        close(predictions[t], model(x).detach())
        close(predictions[t], fleet.model(t)(x).detach())
        assert not torch.allclose(fleet.deltas[t], heads.deltas[t])
    if space:
        close(fleet.deltas - heads.deltas, fleet.coefficients @ space.basis().T)


def test_tuning_scores_what_refining_gives():
    tasks = [(x, (3 * x[..., 0]).tanh() * t) for t, x in enumerate(torch.randn(3, 12, 4, 3))]
    supports, queries = (
        [(x[part], y[part]) for x, y in tasks] for part in (slice(8), slice(8, 12))
    )
    heads = sg.fit_heads(Recurrent(), supports, 0.1)
    episodes = zip(supports, queries, strict=True)
    best = sg.tune_refinement(
        heads, None, episodes, mse_loss, rates=[0.03], widen=False, max_steps=5
    )
    assert best.steps > 0
    refined = sg.refine(heads, None, supports, mse_loss, best.lr, best.steps)
    for fleet, expected in ((heads, best.scores[0, 0]), (refined, best.loss)):
        outputs = torch.stack(fleet.predict(x for x, _ in queries))
        close(mse_loss(outputs, torch.stack([y for _, y in queries])), expected)


def test_a_subspace_of_a_trained_model_serves_with_labels():
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2))
    tasks = [(x, (x[:, t] > 0).long()) for t, x in enumerate(torch.randn(3, 20, 3))]
    space = sg.Subspace.from_deltas(sg.finetune(model, tasks, cross_entropy, 20).deltas, model)
    one_hot = [(x, nn.functional.one_hot(y).float()) for x, y in tasks]
    heads = sg.fit_heads(sg.Representation.from_model(model), one_hot, 1.0, prior="mean")
    fleet = sg.refine(heads, space, tasks, cross_entropy, 0.5, 10, validation=tasks)
    for t, (x, y) in enumerate(tasks):
        assert cross_entropy(fleet.model(t)(x), y) < cross_entropy(heads.model(t)(x), y)
    model.load_state_dict(fleet.model(0).state_dict())


def test_a_task_that_diverges_keeps_its_head():
    tasks = tasks_of([6, 6], 3)
    heads = sg.fit_heads(nn.Linear(3, 2), tasks)
    with pytest.warns(sg.SubGDWarning, match="1 of 2 tasks diverged"):
        fleet = sg.refine(
            heads, None, [tasks[0], (1e3 * tasks[1][0], tasks[1][1])], mse_loss, 0.01, 20
        )
    assert fleet.diverged == [1]
    assert torch.equal(fleet.deltas[1], heads.deltas[1])


def test_bad_input_is_refused():
    tasks = tasks_of([6, 6], 3)
    heads = sg.fit_heads(nn.Linear(3, 2), tasks)
    for start, space, supports, message in (
        (heads, None, tasks[:1], "2 heads and 1 support sets"),
        (heads.base, None, tasks, "result of fit_heads"),
        (heads, None, [(x, y / 0) for x, y in tasks], "not finite"),
        (heads, sg.Subspace.random(nn.Linear(3, 2), 1), tasks, "subspace"),
    ):
        with pytest.raises(sg.InputError, match=message):
            sg.refine(start, space, supports, mse_loss, 0.1, 1)
    with pytest.raises(sg.InputError, match=r"ends in an nn\.Linear"):
        sg.Representation.from_model(nn.Sequential(nn.Tanh()))


def test_hooks_that_a_head_would_bypass_are_refused():
    normed, scaled = (nn.Sequential(nn.Tanh(), nn.Linear(3, 2)) for _ in range(2))
    nn.utils.spectral_norm(normed[1])
    scaled.register_forward_pre_hook(lambda _, inputs: 3 * inputs[0])
    for model in (normed, scaled):
        with pytest.raises(sg.InputError, match="has hooks"):
            sg.Representation.from_model(model)


@pytest.mark.parametrize("names", ["h", "ah", "abh", "012"])
def test_a_model_that_was_split_comes_back_from_its_file(names, tmp_path):
    model, x = nn.Sequential(OrderedDict((n, nn.Linear(3, 3)) for n in names)), torch.randn(4, 3)
    learned = sg.Representation.from_model(model)
    learned.save(file := tmp_path / "r")
    for body in (model[:-1], learned.body):
        loaded = sg.Representation.load(file, body)
        torch.testing.assert_close(loaded.model().state_dict(), model.state_dict())
        close(loaded.source_models.predict([x])[0], model(x).detach())
        assert not loaded.body.training


def test_some_heads_by_name_in_a_subspace_of_the_body_alone():
    tasks = dict(zip("abc", tasks_of([6, 7, 8], 3), strict=True))
    heads = sg.fit_heads(nn.Linear(3, 2), tasks, 0.5)
    body_only = heads.model(0)
    body_only.load_state_dict(heads.base.state_dict())
    body_only.head.requires_grad_(False)
    space = sg.Subspace.random(body_only, 3)
    fleet = sg.refine(heads, space, {"c": tasks["c"], "a": tasks["a"]}, mse_loss, 0.1, 3)
    assert fleet.names == ["c", "a"]
    for name in fleet.names:
        start = heads.model(name)
        start.head.requires_grad_(False)
        alone = sg.adapt(start, space, [tasks[name]], mse_loss, 0.1, 3)
        torch.testing.assert_close(fleet.state_dict(name), alone.state_dict(0))
