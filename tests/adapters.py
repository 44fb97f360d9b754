"""Tiny models of real classes, their LoRA adapters, and the plain PEFT loop."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

_ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "initializer_range": 0.2,
}


def gpt2(**config):
    sizes = {"vocab_size": 13, "n_positions": 12, "n_embd": 16, "n_layer": 3, "n_head": 2}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ends, **config)).eval()


def bert():
    config = transformers.BertConfig(vocab_size=13, max_position_embeddings=12, **_ENCODER)
    return transformers.BertForSequenceClassification(config).eval()


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, **_ENCODER)
    return transformers.ViTForImageClassification(config).eval()


def convolutions():
    layers = nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(True), nn.Conv2d(6, 8, 3, 2)
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(72, 2)).eval()


def text(samples=2, length=6):
    ids = torch.randint(1, 13, (samples, length))
    mask = torch.arange(length) < torch.randint(length - 2, length + 1, (samples, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def sentences(samples=2, length=6):
    return text(samples, length) | {"labels": torch.randint(2, (samples,))}


def pictures(samples=2, length=None):
    return {"pixel_values": torch.randn(samples, 3, 8, 8), "labels": torch.randint(2, (samples,))}


def pairs(samples=2, length=None):
    return torch.randn(samples, 3, 8, 8), torch.randn(samples, 2)


def _linears(*endings):
    def targets(model):
        kinds = nn.Linear, nn.Conv2d, transformers.Conv1D
        layers = (name for name, part in model.named_modules() if isinstance(part, kinds))
        return [name for name in layers if any(ending in name for ending in endings)]

    return targets


# The model, a task, the loss, the layers to adapt, and the modules to save.
FAMILIES = {
    "gpt2": (gpt2, text, None, _linears("h."), None),
    "gpt2, last block": (gpt2, text, None, _linears("h.2"), ["ln_f"]),
    "bert": (bert, sentences, None, _linears("layer.1", "layer.2"), ["classifier"]),
    "vit": (vit, pictures, None, _linears("projection", "attention"), ["classifier"]),
    "convolutions": (convolutions, pairs, mse_loss, _linears("0", "3", "6"), None),
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def with_lora(model, family, **config):
    targets, saved = FAMILIES[family][3:]
    settings = {"r": 2, "lora_alpha": 6, "target_modules": targets(model), "modules_to_save": saved}
    settings["fan_in_fan_out"] = family.startswith("gpt2")
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings | config))
    return wrapped.train(model.training)


def loss_of(model, task, loss_fn):
    return model(**task).loss if loss_fn is None else loss_fn(model(task[0]), task[1])


def looped(model, task, loss_fn, steps, optimizer_for):
    own = copy.deepcopy(model)
    optimizer = optimizer_for(own)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(own, task, loss_fn).backward()
        optimizer.step()
    return own


def plain_sgd(lr):
    return lambda own: torch.optim.SGD([p for p in own.parameters() if p.requires_grad], lr)


def saved_adapters(model, family, folder, count=4):
    """Of ranks 1 and 2 in turn, with all trainable parameters drawn at random."""
    for index in range(count):
        wrapped = with_lora(model, family, r=1 + index % 2)
        with torch.no_grad():
            for param in wrapped.parameters():
                param += 0.05 * torch.randn_like(param) * param.requires_grad
        wrapped.save_pretrained(folder / f"adapter{index}")
    return folder / "adapter*"


def factored_space(model, family, folder, **options):
    adapters = saved_adapters(model, family, folder)
    return sg.Subspace.from_checkpoints(model, adapters, **{"form": "factored", **options})
