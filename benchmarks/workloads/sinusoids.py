"""The tasks and networks that several workloads share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.validation.sinusoids import Sinusoid


def mlp(width: int = 40) -> nn.Module:
    """Builds an MLP with two hidden layers. At a width of 40, it is the paper's network."""
    hidden = nn.Linear(1, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def flops_of_a_step(model: nn.Module, samples: int, rank: int = 0) -> int:
    """Counts the operations in a step's matrix products: the forward pass, the gradients of the
    weights and of the hidden values, and two passes over the basis."""
    first, *others = (layer.weight.numel() for layer in model.modules() if type(layer) is nn.Linear)
    size = sum(param.numel() for param in model.parameters())
    return 2 * (samples * (2 * first + 3 * sum(others)) + 2 * size * rank)


def pretrained() -> nn.Module:
    """Returns an MLP that is trained on one typical sinusoid."""
    typical = Sinusoid(2.5, math.pi / 2).sample(4096, torch.default_generator)
    return sg.finetune(mlp(), [typical], mse_loss, 5000, 1e-3, 64).model(0)


Task = tuple[Tensor, Tensor]


def draw(count: int, *samples: int) -> list[list[Task]]:
    """Draws `count` sinusoids, and returns their tasks once for each number of samples."""
    generator = torch.default_generator
    waves = [Sinusoid.draw(generator) for _ in range(count)]
    return [[wave.sample(each, generator) for wave in waves] for each in samples]


def stacked(tasks: Sequence[Task]) -> tuple[Tensor, Tensor]:
    return torch.stack([x for x, _ in tasks]), torch.stack([y for _, y in tasks])
