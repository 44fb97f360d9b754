"""Exported adapters, as PEFT itself and our own reader load them."""

import copy
import json
import warnings
from collections import OrderedDict, UserDict

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import subgd_fast as sg
from subgd_fast.checkpoints.adapter_export import write_adapter
from subgd_fast.checkpoints.alignment import align
from subgd_fast.checkpoints.opening import open_checkpoint, open_module
from subgd_fast.checkpoints.selection import Selection
from subgd_fast.storage.safetensors_file import Writer

from .peft_models import TOKENS, Attending, gpt2, gpt2_classifier, inject, with_lora

ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 12}
IMAGES, VECTORS = torch.linspace(-9, 9, 384).sin().view(2, 3, 8, 8), torch.eye(3, 6)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **ENCODER))


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, **ENCODER)
    return transformers.ViTForImageClassification(config)


def layers(**named):
    return nn.Sequential(OrderedDict(named))


def mlp():
    """Each name is also the end of a longer one."""
    block = layers(fc=nn.Linear(9, 5), norm=nn.LayerNorm(5), act=nn.Tanh())
    return layers(fc=nn.Linear(6, 9), norm=nn.LayerNorm(9), block=block)


def tied_mlp():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    model[2].weight = model[0].weight
    return model


def conv_net():
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, groups=2)),
        *(nn.Conv2d(4, 5, 1), nn.Flatten(2), nn.Conv1d(5, 3, 2), nn.Flatten(), nn.Linear(9, 2)),
    )
    model(IMAGES)  # so that BatchNorm has statistics
    return model


def encoder():
    return nn.Sequential(
        nn.Embedding(20, 8), nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    )


MODELS = {
    **dict.fromkeys([gpt2, gpt2_classifier, bert, Attending, encoder], TOKENS),
    **{vit: IMAGES, conv_net: IMAGES, mlp: VECTORS, tied_mlp: VECTORS},
}


def factored(param, terms=2):
    left, right = torch.randn(terms, len(param)), torch.randn(terms, param[0].numel())
    return (0.2 * left).to(param.dtype), (0.2 * right).to(param.dtype)


def changes_of(model, wanted=lambda name: True):
    """Dense and factored ones by turns."""
    named = [(name, param) for name, param in model.named_parameters() if wanted(name)]
    return {
        name: factored(param) if index % 3 else 0.1 * torch.randn_like(param)
        for index, (name, param) in enumerate(named)
    }


def as_dense(change):
    return change[0].T @ change[1] if isinstance(change, tuple) else change


@torch.no_grad()
def changed(model, changes):
    model = copy.deepcopy(model)
    for name, param in model.named_parameters():
        if name in changes:
            param.add_(as_dense(changes[name]).view(param.shape))
    return model


@torch.no_grad()
def output(model, x):
    result = model.eval()(x)
    return getattr(result, "logits", result)


def assert_loads_as(plain, folder, expected, x):
    """Returns the merged model."""
    wanted = output(expected, x)
    assert not torch.allclose(output(plain, x), wanted, atol=1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(plain), folder)
        torch.testing.assert_close(output(loaded, x), wanted)
        merged = loaded.merge_and_unload()
        torch.testing.assert_close(output(merged, x), wanted)

    base, selection = open_module(plain, Selection())
    aligned = align(base, [open_checkpoint(folder / "adapter_model.safetensors", base)], selection)
    read = copy.deepcopy(plain)
    for name, before, entry in zip(aligned.names, aligned.base, aligned.tasks[0], strict=True):
        value = entry.read() + before.read() * entry.is_difference
        read.get_parameter(name).data.copy_(value.view(entry.shape))
    torch.testing.assert_close(output(read, x), wanted)
    return merged


def config_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize("build", MODELS)
def test_every_parameter_changed(tmp_path, build):
    model, folder = build(), tmp_path / "new/adapter"
    before, changes = copy.deepcopy(model.state_dict()), changes_of(model)
    assert write_adapter(model, changes, folder) == 0.0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    expected = changed(model, changes)
    merged = assert_loads_as(model, folder, expected, MODELS[build])
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("build", "names", "config"),
    [
        (mlp, ["fc.weight", "fc.bias"], {"target_modules": "fc", "bias": "lora_only"}),
        (mlp, ["norm.weight"], {"modules_to_save": ["block.norm", "norm"], "bias": "none"}),
        (mlp, ["fc.weight", "block.fc.weight"], {"rank_pattern": {r"^block\.fc": 2}, "r": 6}),
        (gpt2, ["transformer.ln_f.bias"], {"modules_to_save": None, "bias": "all"}),
        (Attending, ["attention.out_proj.weight", "attention.out_proj.bias"], {"r": 8}),
    ],
)
def test_a_few_parameters_changed(tmp_path, build, names, config):
    model = build()
    changes = changes_of(model, names.__contains__)
    write_adapter(model, changes, tmp_path)
    assert config.items() <= config_in(tmp_path).items()
    assert_loads_as(model, tmp_path, changed(model, changes), MODELS[build])


@pytest.mark.parametrize(
    ("build", "targets", "options", "wanted"),
    [
        (gpt2, ["c_attn", "wpe"], {"use_rslora": True}, ""),
        (gpt2, ["c_proj"], {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, "lora"),
        (gpt2_classifier, ["c_attn"], {"task_type": "SEQ_CLS"}, "c_proj"),
        (gpt2_classifier, ["c_attn", "score"], {"wrap": inject}, "lora_A"),
        (Attending, ["attention"], {"modules_to_save": ["head"]}, "weight"),
        (conv_net, ["0"], {"modules_to_save": ["1"], "bias": "all"}, "lora_B"),
    ],
)
def test_the_folder_of_a_peft_model_holds_the_total(tmp_path, build, targets, options, wanted):
    plain = build()
    model = with_lora(plain, targets, **options)
    if options.get("bias"):
        model.get_submodule("base_model.model.7").bias.data += 1
    changes = changes_of(model, lambda name: wanted in name and "original_module" not in name)
    assert write_adapter(model, changes, tmp_path) == 0.0
    assert_loads_as(plain, tmp_path, changed(model, changes), MODELS[build])
    assert config_in(tmp_path)["task_type"] == options.get("task_type")


@pytest.mark.parametrize("rank", [1, 3, 6])
def test_a_rank_gives_the_best_approximation_and_its_error(tmp_path, rank):
    model = mlp()
    changes = {"fc.weight": factored(model.fc.weight, 4), "block.fc.weight": torch.randn(5, 9)}
    best, lost = {"norm.weight": torch.randn(9)}, 0.0
    for name, change in changes.items():
        U, sigma, Vh = torch.linalg.svd(as_dense(change), full_matrices=False)
        best[name], lost = (
            U[:, :rank] * sigma[:rank] @ Vh[:rank],
            lost + sigma[rank:].square().sum(),
        )
    changes["norm.weight"] = best["norm.weight"]
    total = sum(as_dense(change).square().sum() for change in changes.values())
    error = write_adapter(model, changes, tmp_path, rank)
    assert error == pytest.approx(float(lost / total) ** 0.5, abs=1e-6)
    assert (error == 0.0) == (rank == 6)
    assert_loads_as(model, tmp_path, changed(model, best), VECTORS)


@pytest.mark.parametrize(("terms", "stored"), [(0, 1), (3, 3), (40, 6)])
def test_factors_get_no_more_terms_than_the_matrix_has_rank(tmp_path, terms, stored):
    model = mlp().bfloat16()
    left, right = factored(model.fc.weight, terms)
    write_adapter(model, {"fc.weight": (left, right)}, tmp_path)
    file = load_file(tmp_path / "adapter_model.safetensors")
    A, B = (file[f"base_model.model.fc.lora_{factor}.weight"] for factor in "AB")
    assert A.shape == (stored, 6)
    torch.testing.assert_close(B @ A, left.float().T @ right.float())


@pytest.mark.parametrize("rank", [None, 1])
def test_a_low_rank_change_is_fetched_once_and_never_made_dense(tmp_path, rank):
    model, fetched = layers(fc=nn.Linear(200_000, 200_000, False, "meta")), []
    model.name_or_path = "org/huge"

    class Lazy(UserDict):
        def __getitem__(self, name):
            fetched.append(name)
            return factored(model.fc.weight)

    write_adapter(model, Lazy({"fc.weight": None}), tmp_path, rank)
    assert fetched == ["fc.weight"]
    assert {"r": rank or 2, "base_model_name_or_path": "org/huge"}.items() <= config_in(
        tmp_path
    ).items()


def test_refusals(tmp_path):
    square, nine = torch.ones(6, 6), torch.ones(9)
    namesake = layers(norm=nn.LayerNorm(9), block=layers(norm=nn.ModuleList()))
    shared = layers(a=(block := layers(norm=nn.LayerNorm(9))), b=block)
    saving = with_lora(mlp(), ["fc"], modules_to_save=["norm"])
    for message, model, changes in [
        ("no parameter 'other'", mlp(), {"other": nine}),
        (r"\[9, 6\], or.*\[R, 9\] and \[R, 6\]", mlp(), {"fc.weight": square}),
        ("does not fit", mlp(), {"fc.weight": (square, square)}),
        ("not finite", mlp(), {"fc.bias": nine / 0}),
        ("No parameter is changed", mlp(), {}),
        ("one tied weight", tied_mlp(), {"0.weight": square, "2.weight": square}),
        ("the model itself.*whole model", nn.Linear(6, 6), {"weight": square}),
        ("would take 'block.norm'", namesake, {"norm.weight": nine}),
        ("several names", shared, {"a.norm.weight": nine}),
        ("does not use", saving, {"base_model.model.norm.original_module.weight": nine}),
        ("not scale · B A", with_lora(mlp(), ["fc"], use_dora=True), {}),
    ]:
        with pytest.raises(sg.InputError, match=message):
            write_adapter(model, changes, tmp_path / "adapter")
    assert not list(tmp_path.iterdir())
    with pytest.raises(sg.InputError, match="rank must be"):
        write_adapter(mlp(), {"fc.bias": nine}, tmp_path, rank=0)
    (tmp_path / "file").touch()
    with pytest.raises(sg.InputError, match="Name a folder"):
        write_adapter(mlp(), {"fc.bias": nine}, tmp_path / "file")


def test_a_failed_write_leaves_the_earlier_adapter(tmp_path, monkeypatch):
    model = mlp()
    write_adapter(model, {"fc.bias": torch.ones(9)}, tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def full_disk(*_):
        raise OSError("No space left")

    monkeypatch.setattr(Writer, "write", full_disk)
    with pytest.raises(OSError, match="No space left"):
        write_adapter(model, changes_of(model), tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
