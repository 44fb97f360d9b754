"""Going on from an earlier result, and adapters in and out of a fleet."""

import copy

import pytest
import torch
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..adapters import (
    FAMILIES,
    bert,
    every_family,
    factored_space,
    gpt2,
    looped,
    loss_of,
    peft,
    plain_sgd,
    sentences,
    text,
    with_lora,
)
from ..helpers import assert_near, flat, mlp, random_space, regression_tasks


@pytest.mark.parametrize("in_subspace", [False, True])
@pytest.mark.parametrize("engine", ["native", "loop"])
def test_two_calls_are_one(in_subspace, engine):
    model, tasks = mlp(), dict(zip("abc", regression_tasks([5, 6, 7]), strict=True))
    space = random_space(model) if in_subspace else None
    first, whole = (sg.adapt(model, space, tasks, mse_loss, 0.1, n, engine=engine) for n in (2, 5))
    later = {name: tasks[name] for name in "ca"}
    second = sg.adapt(model, space, later, mse_loss, 0.1, 3, start=first, engine=engine)
    assert (second.names, second.coefficients is None) == (["c", "a"], not in_subspace)
    assert_near(second.deltas, whole.deltas[[2, 0]])


def test_finetune_and_tune_go_on_freely_from_a_subspace_and_from_another():
    model, tasks = mlp(), regression_tasks([5, 6])
    first = sg.adapt(model, random_space(model), tasks, mse_loss, 1, 2)
    fleet = sg.finetune(model, tasks, mse_loss, 3, 0.1, start=first, optimizer="sgd")
    assert_near(
        flat(fleet.model(1)), flat(looped(first.model(1), tasks[1], mse_loss, 3, plain_sgd(0.1)))
    )
    best = sg.tune(model, None, [(t, t) for t in tasks], mse_loss, start=first, max_steps=1)
    losses = [loss_of(first.model(t), task, mse_loss).detach() for t, task in enumerate(tasks)]
    assert_near(best.scores[0, 0], sum(losses) / 2)
    other = sg.adapt(model, random_space(model), tasks, mse_loss, 0, 1, start=first)
    assert_near(other.deltas, first.deltas)


def test_the_mean_is_a_start_and_mistakes_are_named():
    model, tasks = mlp(), regression_tasks([5, 6])
    space = random_space(model, rank=7)
    fleet = sg.adapt(model, space, tasks, mse_loss, 0, 0, start="mean")
    assert_near(fleet.deltas, space.mean_delta.expand(2, -1))
    for start, message in (("mean", "this call has none"), (model, "not a Sequential")):
        with pytest.raises(sg.InputError, match=message):
            sg.finetune(model, tasks, mse_loss, 1, start=start)
    with pytest.raises(sg.InputError, match="2 tasks in `start` and 1 to train"):
        sg.finetune(model, tasks[:1], mse_loss, 1, start=fleet)
    with pytest.warns(sg.SubGDWarning, match="not those that `start` was adapted from"):
        sg.finetune(mlp(seed=1), tasks, mse_loss, 1, start=fleet)


@every_family
def test_subgd_then_a_small_lora_saved_for_peft(family, tmp_path):
    make_model, make, loss_fn, *_ = FAMILIES[family]
    model, tasks, query = make_model(), {"irish": make(), "welsh": make(3)}, make()
    form = "dense" if family == "bert" else "factored"
    space, wrapped = factored_space(model, family, tmp_path, form=form), with_lora(model, family)
    first = sg.adapt(model, space, tasks, loss_fn, 0.5, 2, start="mean")
    fleet = sg.finetune(wrapped, tasks, loss_fn, 2, 0.05, start=first, optimizer="sgd")
    assert (fleet.engine == "shared") == (form == "factored")

    by_hand = copy.deepcopy(wrapped)
    first.attach(by_hand).put("welsh")
    true = loss_of(looped(by_hand, tasks["welsh"], loss_fn, 2, plain_sgd(0.05)), query, loss_fn)
    fleet.save(tmp_path / "fleet")
    loaded = sg.TaskModels.load(tmp_path / "fleet", wrapped, space)
    outputs = loaded.predict({"welsh": query if loss_fn is None else query[0]})["welsh"]
    assert_near(
        outputs.loss if loss_fn is None else loss_fn(outputs, query[1]), true.detach(), 1e-4
    )
    assert loaded.engine == fleet.engine or form == "dense"

    assert fleet.save_adapter("welsh", tmp_path / "exact") == 0
    for own in (
        fleet.model("welsh"),
        peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "exact"),
    ):
        assert_near(loss_of(own, query, loss_fn).detach(), true.detach(), 1e-4)
    assert 0 < first.save_adapter("welsh", tmp_path / "cut", rank=1) < 1


def test_learn_subspace_gives_the_subspace_of_the_adapters(tmp_path):
    model, tasks = gpt2(), [text() for _ in range(4)]
    wrapped = with_lora(model, "gpt2, last block")
    space = sg.learn_subspace(wrapped, tasks, None, 3, 0.01, rank=3, form="factored")
    fleet = sg.finetune(wrapped, tasks, None, 3, 0.01)
    for task in range(4):
        fleet.model(task).save_pretrained(tmp_path / str(task))
    from_files = sg.Subspace.from_checkpoints(wrapped, tmp_path, 3, form="factored")
    assert (space.form, space.engine, space.names) == ("factored", "shared", from_files.names)
    assert_near(space.basis(), from_files.basis(), 1e-4)
    assert sg.learn_subspace(wrapped, tasks, None, 1, rank=2).size == len(flat(wrapped))


def test_tune_diagnose_and_solve_in_a_factored_subspace(tmp_path):
    model = gpt2()
    space, episodes = factored_space(model, "gpt2, last block", tmp_path), [(t := text(), t)] * 4
    ours, true = (
        sg.tune(
            model, space, episodes[:2], None, max_steps=2, rates=[0.1, 1], widen=False, engine=e
        )
        for e in ("auto", "loop")
    )
    assert ours.engine == "shared"
    assert_near(ours.scores, true.scores, 1e-4)

    wrapped = with_lora(model, "gpt2, last block")
    losses = sg.diagnose(space, wrapped, episodes, None, max_steps=1).measurement.losses
    shifted = sg.adapt(model, space, [t], None, 0, 0, start="mean").model(0)
    assert losses["mean difference"] == pytest.approx(shifted(**t).loss.item(), rel=1e-4)
    assert max(losses["SGD"], losses["Adam"], losses["SubGD"]) < losses["unadapted"]
    with pytest.raises(sg.InputError, match="solve does not run in a factored subspace"):
        sg.solve(model, space, [t])


def test_solve_takes_a_small_factored_subspace(tmp_path):
    make_model, make, *_ = FAMILIES["convolutions"]
    model, tasks = make_model(), [make(3)]
    space = factored_space(model, "convolutions", tmp_path)
    dense = sg.Subspace.from_checkpoints(model, tmp_path / "adapter*", form="dense")
    ours, true = (sg.solve(model, own, tasks, noise=0.5) for own in (space, dense))
    assert_near(ours.coefficients, true.coefficients, 1e-3)
    ours.save(tmp_path / "fleet", error_bars=True)
    assert torch.equal(sg.SolvedModels.load(tmp_path / "fleet", model, space).deltas, ours.deltas)


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_tune_starts_from_rates_that_suit_the_loss(scale):
    model, episodes = mlp(), [(task, task) for task in regression_tasks([9, 9])]
    space = random_space(model)
    usual = sg.tune(model, space, episodes, mse_loss, max_steps=5)
    best = sg.tune(
        model, space, episodes, lambda f, y: scale * mse_loss(f, y), max_steps=5, widen=False
    )
    assert best.lr * scale == pytest.approx(usual.lr)


def test_another_adapter_under_the_start_is_noticed(tmp_path):
    model, tasks = gpt2(), [text()]
    space, fresh = factored_space(model, "gpt2", tmp_path), with_lora(model, "gpt2")
    trained = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "adapter1")
    first = sg.adapt(trained, space, tasks, None, 0.1, 1)
    with pytest.warns(sg.SubGDWarning, match="weights or adapters are not those"):
        sg.finetune(fresh, tasks, None, 0, start=first)
    with pytest.raises(sg.InputError, match="Pass the plain model"):
        sg.Blend(space, fresh, 0.1)


def test_lora_on_an_embedding_is_shared():
    model, tasks = with_lora(bert(), "bert", target_modules=["word_embeddings"]), [sentences()] * 2
    fleet = sg.finetune(model, tasks, None, 2, 0.1, optimizer="sgd")
    assert fleet.engine_reason == "the tasks share one copy of the frozen weights"
    assert_near(flat(fleet.model(1)), flat(looped(model, tasks[1], None, 2, plain_sgd(0.1))))
