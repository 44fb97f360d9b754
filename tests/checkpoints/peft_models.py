"""Tiny models of real classes, and their PeftModels."""

import copy
import warnings

import peft
import torch
import transformers
from torch import nn

TOKENS = torch.arange(1, 13).view(2, 6)


def gpt2(kind=transformers.GPT2LMHeadModel):
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    return kind(config).eval()


def gpt2_classifier():
    return gpt2(transformers.GPT2ForSequenceClassification)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.attention(x, x, x)[0])


def with_lora(plain, targets=("c_attn",), wrap=peft.get_peft_model, **options):
    """A wrapped copy, whose adapter is not zero."""
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(targets), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|Model has `tie_word")
        model = wrap(copy.deepcopy(plain), config).eval()
    with torch.no_grad():
        for name, param in model.named_parameters():
            if "lora_" in name or "modules_to_save" in name:
                param.add_(0.1 * torch.randn_like(param))
    return model


def inject(model, config):
    return peft.inject_adapter_in_model(config, model)


def add_adapter(model, name, **options):
    config = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True, **options)
    model.add_adapter(name, config)
