"""LoRA adapters, in the files that PEFT writes."""

import json

import pytest
import torch

import subgd_fast as sg
from subgd_fast.checkpoints.alignment import align
from subgd_fast.checkpoints.opening import open_checkpoint
from subgd_fast.checkpoints.selection import Selection
from subgd_fast.storage.safetensors_file import File

from ..checkpoint_files import as_safetensors, assert_decomposes
from ..helpers import least_memory

SHAPES = {
    "layer.q.weight": (30, 20),
    "layer.v.weight": (30, 20),
    "conv.weight": (5, 4, 3, 3),
    "embed.weight": (11, 6),
    "head.weight": (2, 30),
    "untouched.weight": (3, 3),
}


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    as_safetensors(
        {f"base_model.model.{n}": t for n, t in tensors.items()}, folder / "adapter_model"
    )
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, **config}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def factors(module, rank, rows, columns):
    A, B = torch.randn(rank, columns), torch.randn(rows, rank)
    return {f"{module}.lora_A.weight": A, f"{module}.lora_B.weight": B}, B @ A


def plain():
    tensors, product = factors("layer.q", 4, 30, 20)
    return tensors, {}, {"layer.q.weight": 2 * product}


def rank_stabilized():
    tensors, product = factors("layer.q", 4, 30, 20)
    return tensors, {"use_rslora": True}, {"layer.q.weight": 4 * product}


def patterns():
    (q, Bq_Aq), (v, Bv_Av) = factors("layer.q", 4, 30, 20), factors("layer.v", 2, 30, 20)
    config = {"rank_pattern": {"v": 2}, "alpha_pattern": {"layer.q": 12, "er.v": 99}}
    return q | v, config, {"layer.q.weight": 3 * Bq_Aq, "layer.v.weight": 4 * Bv_Av}


def transposed():
    tensors, product = factors("layer.q", 4, 20, 30)
    return tensors, {"fan_in_fan_out": True}, {"layer.q.weight": 2 * product.T}


def convolution_and_embedding():
    A, B, a, b = (
        torch.randn(4, 4, 3, 3),
        torch.randn(5, 4, 1, 1),
        torch.randn(4, 11),
        torch.randn(6, 4),
    )
    tensors = {"conv.lora_A.weight": A, "conv.lora_B.weight": B}
    tensors |= {"embed.lora_embedding_A": a, "embed.lora_embedding_B": b}
    kernel = torch.einsum("or,rihw->oihw", B[:, :, 0, 0], A)
    return tensors, {}, {"conv.weight": 2 * kernel, "embed.weight": 2 * (b @ a).T}


@pytest.fixture
def base():
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


@pytest.mark.parametrize(
    "kind", [plain, rank_stabilized, patterns, transposed, convolution_and_embedding]
)
def test_the_difference_is_the_scaled_product(tmp_path, base, kind):
    states = []
    for index in range(3):
        tensors, config, changes = kind()
        head = torch.randn(2, 30)
        write_adapter(tmp_path / f"site-{index}", tensors | {"head.weight": head}, **config)
        states.append(
            {"head.weight": head} | {n: base[n] + change for n, change in changes.items()}
        )
    base_file = as_safetensors(base, tmp_path / "base")

    def run(memory):
        return sg.Subspace.from_checkpoints(base_file, tmp_path / "site-*", memory=memory)

    assert_decomposes(run(least_memory(run)), base, states, states[0])


def test_adapters_beside_a_whole_checkpoint(tmp_path, base):
    tensors, _, changes = plain()
    own = base["layer.q.weight"] + 1
    whole = {name: tensor + torch.randn_like(tensor) for name, tensor in base.items()}
    files = [
        write_adapter(tmp_path / "a", tensors),
        write_adapter(tmp_path / "b", tensors | {"layer.q.base_layer.weight": own}),
        as_safetensors(whole, tmp_path / "c"),
    ]
    adapted = [base | {"layer.q.weight": w + changes["layer.q.weight"]} for w in (own - 1, own)]
    space = sg.Subspace.from_checkpoints(as_safetensors(base, tmp_path / "base"), files)
    assert_decomposes(space, base, [*adapted, whole], base)


@pytest.mark.parametrize(
    ("message", "config", "extra"),
    [
        ("use_dora.*merge_and_unload", {"use_dora": True}, {}),
        ("'pissa', which changes the base", {"init_lora_weights": "pissa"}, {}),
        ("peft_type='IA3'", {"peft_type": "IA3"}, {}),
        ("use_rslora='false'", {"use_rslora": "false"}, {}),
        ("no usable lora_alpha", {"alpha_pattern": {"(": 1}}, {}),
        (r"in shape \[7, 20\]", {}, factors("layer.v", 4, 7, 20)[0]),
        ("not a plain LoRA factor", {}, {"layer.q.lora_magnitude_vector": torch.ones(30)}),
        ("lacks a fitting A and B", {}, {"layer.v.lora_A.weight": torch.ones(4, 20)}),
        ("'other.weight', which the base.*save_original_format", {}, factors("other", 2, 3, 3)[0]),
    ],
)
def test_refusals(tmp_path, base, message, config, extra):
    adapter = write_adapter(tmp_path / "a", plain()[0] | extra, **config)
    with pytest.raises(sg.InputError, match=message):
        sg.Subspace.from_checkpoints(as_safetensors(base, tmp_path / "base"), adapter)


@pytest.mark.parametrize("saved_flag", [False, True])
def test_conv1d_and_linear_layers_in_one_adapter(tmp_path, saved_flag):
    shapes = {
        "c_attn.weight": (6, 18),
        "c_attn.bias": (18,),
        "c_proj.weight": (6, 6),
        "score.weight": (6, 6),
        "mha.in_proj_weight": (18, 6),
    }
    base = {name: torch.randn(shape) for name, shape in shapes.items()}
    tensors, state = {"score.original_module.bias": torch.ones(6)}, {}
    for name in shapes.keys() - {"c_attn.bias"}:
        conv1d = name.startswith("c_")
        pair, product = factors(name.split(".")[0], 4, *shapes[name][:: -1 if conv1d else 1])
        tensors, state[name] = tensors | pair, base[name] + 2 * (product.T if conv1d else product)
    adapter = write_adapter(tmp_path / "a", tensors, fan_in_fan_out=saved_flag)
    space = sg.Subspace.from_checkpoints(as_safetensors(base, tmp_path / "base"), adapter)
    assert_decomposes(space, base, [state], state)


def test_one_side_of_a_tied_weight_gets_a_warning(tmp_path):
    as_safetensors({"wte.weight": torch.randn(5, 3)}, tmp_path / "model")
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true}')
    tuned = torch.randn(5, 3)
    with pytest.warns(sg.SubGDWarning, match="one side of the tied weight 'wte.weight'"):
        sg.Subspace.from_checkpoints(tmp_path, write_adapter(tmp_path / "a", {"wte.weight": tuned}))
    both = write_adapter(tmp_path / "b", {"wte.weight": tuned, "lm_head.weight": tuned})
    assert sg.Subspace.from_checkpoints(tmp_path, both).names == ["wte.weight"]


def test_update_with_an_adapter_of_fewer_layers(tmp_path, base):
    base_file, out, states = as_safetensors(base, tmp_path / "base"), tmp_path / "space", []
    for index, (tensors, config, changes) in enumerate([patterns(), plain()]):
        adapter = write_adapter(tmp_path / str(index), tensors, **config)
        sg.Extraction(base_file, adapter, index + 1, out=out, update=out if index else None).save()
        states.append(base | {name: base[name] + change for name, change in changes.items()})
    assert_decomposes(sg.Subspace.load(out), base, states, ["layer.q.weight", "layer.v.weight"])
    with pytest.raises(sg.InputError, match="one of the checkpoints"):
        sg.Extraction(base_file, adapter, out=adapter / "adapter_config.json")


def test_adapters_are_aligned_without_reading_the_base(tmp_path, base, monkeypatch):
    state = {name: torch.zeros_like(tensor) for name, tensor in base.items()}
    torch.save(state | {"twin.weight": state["head.weight"]}, tmp_path / "base.pt")
    folder = write_adapter(tmp_path / "a", plain()[0])
    opened = open_checkpoint(tmp_path / "base.pt")
    monkeypatch.setattr(File, "read_into", lambda *_: pytest.fail("a value was read"))
    adapter = open_checkpoint(folder / "adapter_model.safetensors", opened)
    aligned = align(opened, [adapter], Selection(kept=frozenset(["head.weight"])))
    assert aligned.names == ["layer.q.weight", "twin.weight"]
    assert aligned.aliases == {"twin.weight": ["head.weight"]}
