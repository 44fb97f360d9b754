"""A family of fine-tuned state dicts, and the ways in which people store them."""

import json

import torch
from safetensors.torch import save_file
from torch import nn

from .helpers import assert_near


def network():
    layers = [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), *(nn.Linear(9, 9) for _ in range(10))]
    return nn.Sequential(*layers)


NAMES = [name for name, _ in network().named_parameters()]


def family(model, count=4):
    """The base's state dict and those of `count` tasks, with buffers changed too."""
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def tuned(t):
        return t + 0.1 * torch.randn_like(t) if t.is_floating_point() else t + 1

    return base, [{name: tuned(tensor) for name, tensor in base.items()} for _ in range(count)]


def assert_decomposes(space, base, states, names):
    """`space` has full rank, so it must hold the whole of C."""
    assert sorted(space.names) == sorted(names)
    rows = [[(s[n].double() - base[n].double()).flatten() for n in space.names] for s in states]
    D, V = torch.stack([torch.cat(row) for row in rows]), space.basis().double()
    assert_near((V * space.eigenvalues) @ V.T, D.T @ D / len(D))
    assert_near(space.mean_delta, D.mean(0))


def as_safetensors(state, path):
    save_file(
        {name: t.contiguous().clone() for name, t in state.items()},
        path.with_suffix(".safetensors"),
    )
    return path.with_suffix(".safetensors")


def as_torch(saved, path, **options):
    torch.save(saved, path.with_suffix(".pt"), **options)
    return path.with_suffix(".pt")


def as_shards(state, folder, save=as_safetensors, index="model.safetensors.index.json"):
    """Divided differently each time."""
    folder.mkdir(parents=True)
    shard_of, places = {}, torch.randint(3, (len(state),)).tolist()
    for shard in set(places):
        part = {name: state[name] for name, p in zip(state, places, strict=True) if p == shard}
        shard_of |= dict.fromkeys(part, save(part, folder / f"model-0000{shard}-of-00003").name)
    (folder / index).write_text(json.dumps({"weight_map": shard_of}))
    torch.save({"state": {}}, folder / "optimizer.pt")
    return folder


def renamed(state, rename):
    return {rename(name): tensor for name, tensor in state.items()}


def as_views(state, path):
    """Transposed and channels-last slices of larger storages."""

    def view(t):
        if t.ndim == 4:
            return t.contiguous(memory_format=torch.channels_last)
        return t.T.contiguous().T if t.ndim == 2 else torch.stack([-t, t])[1]

    return as_torch({name: view(tensor) for name, tensor in state.items()}, path)


FORMATS = {
    "safetensors": as_safetensors,
    "torch": as_torch,
    "old torch": lambda state, path: as_torch(state, path, _use_new_zipfile_serialization=False),
    "strided": as_views,
    "shards": as_shards,
    "torch shards": lambda s, path: as_shards(s, path, as_torch, "pytorch_model.bin.index.json"),
    "nested": lambda s, path: as_torch(
        {"epoch": 3, "model": s, "optimizer": {"m": torch.ones(2)}}, path
    ),
    "wrapped": lambda s, path: as_torch(
        renamed(s, lambda n: "module." + n.replace(".", "._orig_mod.")), path
    ),
}
