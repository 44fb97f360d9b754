"""A live PeftModel as a base and as an adapter."""

import copy
import json

import peft
import pytest
import torch

import subgd_fast as sg
from subgd_fast.checkpoints.alignment import align
from subgd_fast.checkpoints.opening import open_checkpoint, open_module
from subgd_fast.checkpoints.peft_model import base_weights, has_adapters, live_adapter
from subgd_fast.checkpoints.selection import Selection

from .peft_models import TOKENS, Attending, add_adapter, gpt2, gpt2_classifier, inject, with_lora


def test_base_weights_are_those_that_run():
    plain = gpt2_classifier()
    assert not has_adapters(plain)
    assert base_weights(plain) == set()
    model = with_lora(plain, modules_to_save=["score"])
    add_adapter(model, "other")
    for adapter, running in [("default", "modules_to_save.default"), ("other", "original_module")]:
        model.set_adapter(adapter)
        names = base_weights(model)
        assert len(names) == len(list(plain.parameters()))
        assert [n for n in names if "score" in n] == [f"base_model.model.score.{running}.weight"]


@pytest.mark.parametrize("wrap", [peft.get_peft_model, inject])
def test_a_peft_model_opens_as_its_plain_model(wrap):
    plain = gpt2_classifier()
    base, selection = open_module(
        with_lora(plain, wrap=wrap, modules_to_save=["score"]), Selection()
    )
    assert list(base.entries) == list(plain.state_dict())
    assert all(torch.equal(base.entries[n].tensor, t) for n, t in plain.state_dict().items())
    assert not selection.frozen


def test_whole_state_dicts_of_a_peft_model_give_a_subspace_of_its_factors(tmp_path):
    model = with_lora(gpt2())
    factors = {name: param for name, param in model.named_parameters() if param.requires_grad}
    for task in range(2):
        moved = {name: param + torch.randn_like(param) for name, param in factors.items()}
        torch.save(model.state_dict() | moved, tmp_path / f"{task}.pt")
    assert sg.Subspace.from_checkpoints(model, tmp_path).names == list(factors)


@pytest.mark.parametrize(
    ("build", "targets", "options"),
    [
        (gpt2, ["c_attn", "c_proj", "wpe"], {"use_rslora": True, "bias": "lora_only"}),
        (gpt2_classifier, ["c_proj"], {"modules_to_save": ["score"], "wrap": inject}),
        (Attending, ["attention", "head"], {"rank_pattern": {"head": 3}, "bias": "all"}),
    ],
)
def test_a_live_adapter_is_what_peft_merges(build, targets, options):
    plain = build()
    model = with_lora(plain, targets, **options)
    layers = [m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]
    layers[-1].scale_layer(0.5)
    twin = copy.deepcopy(model)
    model(TOKENS)  # after which PEFT's attention has unregistered its weights
    values = {n: torch.randn_like(p) for n, p in twin.named_parameters() if p.requires_grad}
    adapter = live_adapter(model, values, "task")
    aligned = align(open_module(model, Selection())[0], [adapter], Selection())

    found = plain.state_dict()
    for name, base, entry in zip(aligned.names, aligned.base, aligned.tasks[0], strict=True):
        found[name] = (entry.read() + base.read() * entry.is_difference).view(entry.shape)
    rebuilt = copy.deepcopy(plain)
    rebuilt.load_state_dict(found)
    twin.load_state_dict(values, strict=False)
    expected, output = twin(TOKENS)[0], rebuilt(TOKENS)[0]
    assert (output - expected).norm() < 1e-4 * expected.norm()
    held = [getattr(entry, "a", entry).tensor.data_ptr() for entry in adapter.entries.values()]
    assert set(held) <= {value.data_ptr() for value in values.values()}


@pytest.mark.filterwarnings("ignore:Adapter 'default' was saved with PEFT")
@pytest.mark.parametrize("version", ["0.17.1", "0.21.1", "0.21.1.dev0@abc", "0.22.0"])
def test_an_attention_adapter_of_an_earlier_peft_is_read_as_peft_loads_it(tmp_path, version):
    plain, config = Attending(), tmp_path / "adapter_config.json"
    with_lora(plain, ["attention"]).save_pretrained(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_version": version}))
    merged = peft.PeftModel.from_pretrained(copy.deepcopy(plain), tmp_path).merge_and_unload()
    base = open_module(plain, Selection())[0]
    entries = open_checkpoint(tmp_path / "adapter_model.safetensors", base).entries
    assert len(entries) == 2
    for name, entry in entries.items():
        difference = merged.state_dict()[name] - plain.state_dict()[name]
        torch.testing.assert_close(entry.read(), difference.flatten())


def test_a_base_on_the_meta_device_keeps_its_ties_and_gains_none():
    model = with_lora(gpt2())
    with torch.device("meta"):
        base = open_module(gpt2(), Selection())[0]
    kept = Selection(kept=frozenset(["lm_head.weight"]))
    aligned = align(base, [live_adapter(model, {}, "task")], kept)
    assert len(aligned.names) == 3
    assert aligned.aliases == {"transformer.wte.weight": ["lm_head.weight"]}


def both_active(model):
    add_adapter(model, "other")
    model.base_model.set_adapter(["default", "other"])


@pytest.mark.parametrize(
    ("message", "options", "change"),
    [
        ("Dora.*not scale · B A", {"use_dora": True}, id),
        ("'pissa', which changes the base", {"init_lora_weights": "pissa"}, id),
        ("several active adapters.*set_adapter", {}, both_active),
        ("disabled.*enable_adapter_layers", {}, lambda model: model.disable_adapter_layers()),
        ("merged.*unmerge_adapter", {}, lambda model: model.merge_adapter()),
    ],
)
def test_adapters_that_are_no_plain_product(message, options, change):
    model = with_lora(gpt2(), **options)
    change(model)
    with pytest.raises(sg.InputError, match=message):
        live_adapter(model, {}, "task")


def test_other_refusals():
    ia3 = peft.IA3Config(target_modules=["head"], feedforward_modules=[])
    model = with_lora(gpt2_classifier(), modules_to_save=["score"])
    original = {"base_model.model.score.original_module.weight": torch.ones(2, 8)}
    for message, given, values in [
        ("type IA3", peft.get_peft_model(Attending(), ia3), {}),
        ("no active LoRA adapter", Attending(), {}),
        ("no such parameter", model, {"score.weight": torch.ones(2, 8)}),
        ("does not use", model, original),
    ]:
        with pytest.raises(sg.InputError, match=message):
            live_adapter(given, values, "task")
    model.merge_adapter()
    with pytest.raises(sg.InputError, match="unmerge_adapter"):
        open_module(model, Selection())
