"""Tensor names, as wrappers change them and as users choose them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TypeVar

from ..errors import InputError

_Value = TypeVar("_Value")

# Added by DistributedDataParallel, torch.compile and checkpoint_wrapper.
_WRAPPER_SEGMENTS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
_OLD_NORM_NAMES = re.compile(r"(?<=LayerNorm\.)(gamma|beta)$")

_PEFT_PREFIX = re.compile(r"(?<![^.])base_model\.model\.")
_PEFT_SEGMENTS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_SAVED_COPY = re.compile(r"(?<![^.])modules_to_save\.([^.]+)\.")
_LORA_FACTOR = re.compile(r"(?<![^.])lora_(?:embedding_)?[AB]\.([^.]+)")

# A state dict does not say what is a buffer. These are the floating-point ones of common layers.
_BUFFERS = ("running_mean", "running_var", "inv_freq", "masked_bias")
_MASKS = ("attn.bias", "attention.bias")  # unless it is a vector: then it is a layer's bias

# Hugging Face's Conv1D, a linear layer that stores its weight transposed, goes by these names.
CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")

# For where two sides each have names that the other lacks.
IF_RENAMED = (
    " Transformers 5 saves some models under other names than they have in memory: save such "
    "checkpoints again with save_pretrained(..., save_original_format=False), or extract with "
    "--rename (rename= in Python)."
)


# Hundreds of checkpoints have the same names.
_remembered = lru_cache(maxsize=4096)


@_remembered
def plain_name(name: str) -> str:
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPER_SEGMENTS), leaf])


@_remembered
def unwrapped_name(name: str) -> str:
    """The plain model's name for a tensor of a PeftModel. A saved module's copies share one."""
    return plain_name(without_peft_segments(_PEFT_PREFIX.sub("", name, count=1)))


def modern_name(name: str) -> str:
    """The first BERT checkpoints call a norm's weight and bias gamma and beta."""
    return _OLD_NORM_NAMES.sub(lambda match: "weight" if match[1] == "gamma" else "bias", name)


def renamed(
    label: str, named: Mapping[str, _Value], rules: Mapping[str, str]
) -> Mapping[str, _Value]:
    """Each rule replaces a regular expression, as `re.sub` does, in the order of the rules."""
    originals: dict[str, str] = {}
    for name in named if rules else ():
        new = name
        for pattern, replacement in rules.items():
            try:
                new = re.sub(pattern, replacement, new)
            except (re.error, TypeError, IndexError) as error:
                raise InputError(
                    f"Cannot rename {pattern!r} to {replacement!r} ({error}). Give a regular "
                    "expression and its replacement."
                ) from error
        if (other := originals.setdefault(new, name)) != name:
            raise InputError(
                f"rename makes {new!r} of both {other!r} and {name!r} in {label}. Narrow its rules."
            )
    return {new: named[name] for new, name in originals.items()} if rules else named


def without_peft_segments(name: str) -> str:
    return _PEFT_SEGMENTS.sub("", name)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def plain_path(path: str) -> str:
    """`unwrapped_name` for a module."""
    return unwrapped_name(f"{path}.").removesuffix(".")


def saved_copy_of(name: str) -> str | None:
    """The adapter whose copy of one of PEFT's modules_to_save holds this tensor."""
    return match[1] if (match := _SAVED_COPY.search(name)) else None


def lora_factor_of(name: str) -> str | None:
    """The adapter that has this parameter of a live model as a LoRA factor."""
    return match[1] if (match := _LORA_FACTOR.search(name)) else None


def with_plain_names(label: str, named: Mapping[str, _Value]) -> dict[str, _Value]:
    originals: dict[str, str] = {}
    for name in named:
        if (other := originals.setdefault(plain_name(name), name)) != name:
            raise InputError(
                f"{label} holds both {other!r} and {name!r}, which are one name without the "
                "segments 'module' and '_orig_mod'. Save it again with only one of them."
            )
    return {plain: named[name] for plain, name in originals.items()}


def is_buffer(name: str, shape: tuple[int, ...]) -> bool:
    return name.rpartition(".")[2] in _BUFFERS or (name.endswith(_MASKS) and len(shape) > 1)


def is_embedding(name: str) -> bool:
    """Whether this names the embedding of the input tokens in a Hugging Face model."""
    return name.endswith(
        ("wte.weight", "embed_tokens.weight", "word_embeddings.weight", "shared.weight")
    )


def added_prefix(names: Collection[str], bare: Collection[str]) -> str | None:
    """The one prefix, such as a wrapper's `model.`, that turns the most of `bare` into `names`."""
    counts = Counter(
        name[: cut + 1]
        for name in names
        for cut, letter in enumerate(name)
        if letter == "." and name[cut + 1 :] in bare
    ).most_common(2)
    return counts[0][0] if counts and (len(counts) == 1 or counts[0][1] > counts[1][1]) else None


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a shell wildcard for a tensor, or for a module above it."""
    return any(name == p or fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


@_remembered
def natural_order(name: str) -> tuple[str | int, ...]:
    """Puts l.2 before l.10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return tuple(int(part) if place % 2 else part for place, part in enumerate(parts))
