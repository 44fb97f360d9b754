"""A parameter gets its own rows of the basis, or the optimizer refuses."""

import copy

import peft
import pytest
import torch
from torch import nn

import subgd_fast as sg
from subgd_fast.checkpoints.peft_model import base_weights
from subgd_fast.subspace.layout import Layout
from subgd_fast.subspace.matching import match_named

from ..checkpoints.peft_models import add_adapter, gpt2, gpt2_classifier, inject, with_lora
from ..helpers import backward, flat, mlp, not_the_base, random_space, train


def constant_mlp():
    model = mlp()
    for param in model.parameters():
        nn.init.constant_(param, 0.1)
    return model


ARRANGEMENTS = {
    "bare": lambda model: model.parameters(),
    "reversed": lambda model: list(model.parameters())[::-1],
    "regrouped": lambda model: [
        {"params": [p for p in model.parameters() if p.ndim == axes][::-1]} for axes in (1, 2)
    ],
    "wrapped": lambda model: [(f"module._orig_mod.{n}", p) for n, p in model.named_parameters()],
    "named in reverse": lambda model: list(model.named_parameters())[::-1],
}


@not_the_base
@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize(
    ("base", "current"),
    [
        (mlp, mlp),
        (mlp, lambda: mlp(seed=1)),
        (mlp, lambda: mlp().half()),
        (constant_mlp, constant_mlp),
    ],
    ids=["base", "adapted", "cast", "equal values"],
)
def test_any_arrangement_gives_the_same_step(arrange, base, current):
    space, model, twin = random_space(base()), current(), current()
    expected = train(twin, sg.SubGD(twin.named_parameters(), space), [0])
    assert torch.equal(train(model, sg.SubGD(arrange(model), space), [0]), expected)


def loose(model):
    return [nn.Parameter(param.detach().clone()) for param in model.parameters()]


def test_tensors_of_no_module_are_matched_by_value_or_not_at_all():
    params = loose(mlp())
    assert sg.SubGD(params[::-1], random_space(mlp()))._binding.params == params
    for base, current in ((constant_mlp(), constant_mlp()), (mlp(), mlp(seed=1))):
        with pytest.raises(sg.InputError, match=r"for certain.*named_parameters"):
            sg.SubGD(loose(current), random_space(base))


def test_other_weights_get_a_warning_that_points_at_the_caller():
    with pytest.warns(sg.SubGDWarning, match="not those that the subspace") as caught:
        sg.SubGD(mlp(seed=1).named_parameters(), random_space(mlp()))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("listing", ["parameters", "named_parameters"])
@pytest.mark.parametrize(
    "other", [lambda: mlp(9), lambda: mlp()[:5], lambda: mlp().append(nn.Linear(1, 2))]
)
def test_a_subspace_for_another_model(listing, other):
    with pytest.raises(sg.InputError, match="learned for this model"):
        sg.SubGD(getattr(other(), listing)(), random_space(mlp()))


def test_ties_must_agree():
    space, tied, aliased = random_space(mlp()), mlp(), mlp()
    tied[4].weight = tied[2].weight
    with pytest.raises(sg.InputError, match="are tied in the model"):
        sg.adapt(tied, space, [], None, lr=1, steps=1)
    aliased[4].weight.data = aliased[2].weight.data
    with pytest.raises(sg.InputError, match="share their memory"):
        sg.SubGD(aliased.named_parameters(), space)


def test_names_that_collide_without_their_wrappers():
    named = [(f"module.{name}", param) for name, param in mlp().named_parameters()]
    with pytest.raises(sg.InputError, match="Several parameters could be"):
        sg.SubGD([*named, ("0.module.bias", nn.Parameter(torch.ones(8)))], random_space(mlp()))


@pytest.mark.parametrize("listing", ["parameters", "named_parameters"])
def test_frozen_layers_need_not_be_covered_until_they_thaw(listing):
    model = mlp()
    model[2].requires_grad_(False)
    frozen, start = copy.deepcopy(model[2].weight), flat(model)
    optimizer = sg.SubGD(getattr(model, listing)(), random_space(model))
    assert not torch.equal(train(model, optimizer, [0]), start)
    assert torch.equal(model[2].weight, frozen)
    model.requires_grad_(True)
    backward(model)
    with pytest.raises(sg.InputError, match="does not cover"):
        optimizer.step()


def test_a_partial_match_allows_more_parameters_but_not_fewer():
    model = mlp()
    layout = Layout.of({"2.weight": model[2].weight})
    (found,) = match_named(layout, model.named_parameters(), partial=True)
    assert found is model[2].weight
    with pytest.raises(sg.InputError, match="does not cover"):
        match_named(layout, model.named_parameters())
    with pytest.raises(sg.InputError, match="do not include"):
        match_named(layout, model[:2].named_parameters(), partial=True)


def test_a_lone_tensor_of_the_right_shape_but_another_name():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2)))
    model[0].requires_grad_(False)
    space = random_space(model)
    with pytest.raises(sg.InputError, match="for certain"):
        sg.SubGD([model[0].weight.requires_grad_()], space)


def by_names(layout, model):
    return match_named(layout, model.named_parameters(), partial=True)


@pytest.mark.parametrize("wrap", [peft.get_peft_model, inject])
@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_plain_model_and_its_peft_model_match_alike(wrap, prefix):
    plain = gpt2_classifier()
    model = with_lora(plain, wrap=wrap, modules_to_save=["ln_f"])
    named = {
        n.removeprefix(prefix): p for n, p in plain.transformer.named_parameters("transformer")
    }
    running = {n: p for n, p in model.named_parameters() if n in base_weights(model)}
    running = {name: param for name, param in running.items() if "score" not in name}
    assert list(map(id, by_names(Layout.of(named), model))) == list(map(id, running.values()))
    assert list(map(id, by_names(Layout.of(running), plain))) == list(map(id, named.values()))


def test_the_copy_of_the_active_adapter_stands_for_a_saved_module():
    plain = gpt2_classifier()
    model = with_lora(plain, modules_to_save=["score"])
    add_adapter(model, "second", modules_to_save=["score"])
    add_adapter(model, "without")
    layout = Layout.of({"score.weight": plain.score.weight})
    copies = {**model.score.modules_to_save, "without": model.score.original_module}
    for adapter, running in copies.items():
        model.set_adapter(adapter, inference_mode=True)
        assert by_names(layout, model)[0] is running.weight


def test_tied_weights_in_a_peft_model():
    aliases = {"transformer.wte.weight": ["lm_head.weight"]}
    layout = Layout(tuple(aliases), ((20, 8),), aliases)
    model = with_lora(gpt2(), ["wte"])
    assert by_names(layout, model)[0] is model.lm_head.weight
    with pytest.raises(sg.InputError, match="ensure_weight_tying"):
        by_names(layout, with_lora(gpt2(), modules_to_save=["lm_head"]))


@not_the_base
@pytest.mark.parametrize("listing", ["parameters", "named_parameters"])
def test_an_optimizer_on_a_peft_model(listing):
    space, model = random_space(mlp()), with_lora(mlp(), ["0"], modules_to_save=["2"])
    with pytest.raises(sg.InputError, match=r"lora_A.*adapt and tune.*freeze the LoRA"):
        sg.SubGD(getattr(model, listing)(), space)
    weights = base_weights(model)
    for name, param in model.named_parameters():
        param.requires_grad_(name in weights)
    optimizer = sg.SubGD(getattr(model, listing)(), space)
    assert set(optimizer._binding.params) == {p for p in model.parameters() if p.requires_grad}
