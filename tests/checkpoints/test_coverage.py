"""No tensor that differs is dropped in silence, and valid checkpoints are not refused."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import subgd_fast as sg
from subgd_fast.cli.main import main

from ..checkpoint_files import as_safetensors, assert_decomposes, family, network, renamed
from ..helpers import assert_near
from .test_lora import factors, write_adapter


def saved(folder, base, states):
    files = [as_safetensors(state, folder / f"f{i}") for i, state in enumerate([base, *states])]
    return files[0], files[1:]


@pytest.mark.parametrize("weights", ["the base's", "merged", "others"])
def test_an_adapter_beside_a_model(weights, tmp_path):
    base, (pair, product) = {"q.weight": torch.randn(6, 8)}, factors("q", 4, 6, 8)
    folder = write_adapter(tmp_path / "run", pair)
    added = {"the base's": 0, "merged": 2 * product, "others": 0.01 * torch.randn(6, 8)}[weights]
    as_safetensors({"q.weight": base["q.weight"] + added}, folder / "model")
    arguments = as_safetensors(base, tmp_path / "base"), folder
    if weights == "others":
        with pytest.raises(sg.InputError, match="adapter beside it that is not merged"):
            sg.Subspace.from_checkpoints(*arguments)
    else:
        assert_near(sg.Subspace.from_checkpoints(*arguments).mean_delta, 2 * product.flatten())


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.uint32])
def test_packed_weights_are_named_however_they_are_called(dtype, tmp_path):
    def state(packed, scales):
        return {"a.W_q": packed.to(dtype), scales: torch.randn(4), "norm.weight": torch.randn(4)}

    codes = torch.full((4, 2), 2**30 + 2) % (256 if dtype == torch.uint8 else 2**31)
    files = saved(tmp_path, state(codes, "a.scales"), [state(codes + 1, "a.scales")])
    with pytest.raises(sg.InputError, match=r"'a.W_q' .* quantized"):
        sg.Subspace.from_checkpoints(*files)
    assert sg.Subspace.from_checkpoints(*files, exclude="a").names == ["norm.weight"]
    files = saved(tmp_path, state(codes, "a.s"), [state(codes + 1, "a.s")])
    with pytest.warns(sg.SubGDWarning, match=r"'a.W_q' differs .* packed weights"):
        sg.Subspace.from_checkpoints(*files)
    sg.Subspace.from_checkpoints(*saved(tmp_path, state(codes, "a.s"), [state(codes, "a.s")]))


def test_the_report_counts_what_is_left_out_and_names_can_be_changed(tmp_path, capsys):
    base, files = saved(tmp_path, *family(network()))
    flags = "--base", str(base), "--exclude", "first", "--rename", r"^0\.", "first.", "--dry-run"
    assert main(["extract", *flags, *map(str, files)]) == 0
    assert "2 excluded, 3 buffers" in capsys.readouterr().out
    with pytest.raises(sg.InputError, match="rename makes 'x' of both"):
        sg.Extraction(base, files, rename={".+": "x"})


@pytest.mark.parametrize("old", ["base", "all"])
def test_gamma_and_beta(old, tmp_path):
    def aged(state):
        return renamed(state, lambda n: n.replace("weight", "gamma").replace("bias", "beta"))

    base, states = family(model := nn.ModuleDict({"LayerNorm": nn.LayerNorm(5)}))
    files = saved(tmp_path, aged(base), map(aged, states) if old == "all" else states)
    space = sg.Subspace.from_checkpoints(*files).for_model(model)
    assert_decomposes(space, base, states, list(base))


def test_a_variants_shards_and_a_checkpointed_layer(tmp_path):
    base, states = family(model := nn.Sequential(nn.Linear(4, 3)))
    for number, state in enumerate(states):
        (folder := tmp_path / str(number)).mkdir()
        shards = {n: f"model.fp16-0000{i}-of-00002.safetensors" for i, n in enumerate(state, 1)}
        for name, shard in shards.items():
            as_safetensors({name: state[name]}, folder / shard)
        (folder / "model.safetensors.index.fp16.json").write_text(
            json.dumps({"weight_map": shards})
        )
    space = sg.Subspace.from_checkpoints(model, tmp_path)
    assert_decomposes(space, base, states, list(base))
    wrapped = nn.Sequential(checkpoint_wrapper(model[0]))
    assert sg.SubGD(wrapped.named_parameters(), space).subspace is space


@pytest.mark.parametrize("start", ["mica", "nora", "tied"])
def test_adapters_mean_what_peft_computes(start, tmp_path):
    from ..adapters import peft, text, transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 13}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    tied = {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}
    lora = peft.LoraConfig(r=2, **tied if start == "tied" else {"init_lora_weights": start})
    model, batch = transformers.LlamaForCausalLM(config).eval(), text()
    wrapped = peft.get_peft_model(copy.deepcopy(model), lora).eval()
    for param in (param for param in wrapped.parameters() if param.requires_grad):
        param.data.normal_(std=0.1)
    wrapped.save_pretrained(tmp_path)
    space = sg.Subspace.from_checkpoints(model, tmp_path)
    ours = sg.adapt(model, space, [batch], None, 0, 0, start="mean").predict([batch])[0]
    assert_near(ours.logits, wrapped(**batch).logits.detach(), 1e-4)
