"""Whether engine="auto" takes the faster of vmap and the loop, for models that are not native."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..harness.race import OURS, Contender, Race, Setting, relative_error

_Made = tuple[nn.Module, tuple[int, ...]]  # a model, and the shape of a sample


def _normalized(width: int, length: int) -> _Made:
    first = nn.Linear(length, width), nn.LayerNorm(width), nn.Mish()
    return nn.Sequential(*first, nn.Linear(width, width), nn.Mish(), nn.Linear(width, 1)), (length,)


def _convolutional(width: int, length: int) -> _Made:
    first = nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(width, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(width, 1)), (3, length, length)


def _attentive(width: int, length: int) -> _Made:
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)
    head = nn.Flatten(), nn.Linear(width * length, 1)
    return nn.Sequential(nn.Linear(4, width), layer, *head), (length, 4)


_MODELS = {"normalized": _normalized, "convolutional": _convolutional, "attentive": _attentive}


def engine_choice(setting: Setting, model: str, width: int, length: int, samples: int) -> Race:
    module, shape = _MODELS[model](width, length)
    tasks = [(torch.randn(samples, *shape), torch.randn(samples, 1)) for _ in range(24)]

    def run(engine: str) -> sg.TaskModels:
        return sg.finetune(module, tasks, mse_loss, 4, 1e-3, optimizer="sgd", engine=engine)

    def deltas(fleet: sg.TaskModels) -> Tensor:
        return fleet.deltas

    other = "loop" if run("auto").engine == "vmap" else "vmap"
    contenders = {
        OURS: Contender(lambda: run("auto"), 1e-2, deltas),
        f"our {other} engine": Contender(lambda: run(other), 1e-2, deltas),
    }
    # Each step reads and writes every task's weights, and writes and reads its gradient.
    moved = 4 * 4 * len(tasks) * sum(param.nbytes for param in module.parameters())
    return Race(contenders, f"our {other} engine", relative_error, {"bandwidth": moved})
