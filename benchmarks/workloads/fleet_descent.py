"""Whole calls of finetune and adapt on the native engine, against plain and compiled torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..harness.race import OURS, Contender, Race, Setting, typical_row_error
from ..peers import cells
from ..peers.fleets import Gradients, Training, loop, together, vmapped_gradients
from .sinusoids import flops_of_a_step, mlp

_TOLERANCE = 1e-3


class Runoff(nn.Module):
    def __init__(self, cell: Callable[..., nn.Module] = nn.LSTM) -> None:
        super().__init__()
        self.cell, self.head = cell(4, 20, batch_first=True), nn.Linear(20, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.cell(x)[0][:, -1])


class Residual(nn.Module):
    """The last of nine inputs is one of ten kinds."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.kinds, self.first = nn.Embedding(10, 4), nn.Linear(12, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU()) for _ in range(2)
        )
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(torch.cat([x[:, :8], self.kinds(x[:, 8].long())], dim=1))
        for block in self.blocks:
            h = h + block(h)
        return self.head(h)


def adapt(setting: Setting, T: int, steps: int, r: int = 16, stacked: bool = False) -> Race:
    """The sinusoids' network, on five samples. The peers' tasks are always `stacked`."""
    model = mlp().to(setting.device)
    space = sg.Subspace.from_deltas(torch.randn(2 * r, 1761, device=setting.device), model, r)
    basis = space.basis(), space.weights.to(setting.device)
    work = Training(model, *_data(model, T, 5, 1), steps, 1.0, None, basis)
    return _race(
        setting, work, flops_of_a_step(model, 5, r), 1000 // steps, space=space, stacked=stacked
    )


def finetune(setting: Setting, T: int, steps: int, width: int = 40, engine: str = "native") -> Race:
    """A network of two hidden layers, on batches of 64."""
    model = mlp(width).to(setting.device)
    work = Training(model, *_data(model, T, 512, 1), steps, 1e-4, 64)
    return _race(setting, work, flops_of_a_step(model, 64), 1000 // steps, engine=engine)


def finetune_residual(setting: Setting, T: int, steps: int) -> Race:
    """A residual network with LayerNorm and an Embedding, on batches of 64."""
    model, inputs = Residual().to(setting.device), torch.randn(T, 512, 9, device=setting.device)
    inputs[..., 8] = torch.randint(10, (T, 512))
    work = Training(model, inputs, torch.randn_like(inputs[..., :1]) + 1, steps, 1e-4, 64)
    return _race(setting, work, 6 * 64 * (12 + 2 * 32 + 1) * 32, 1000 // steps)


def finetune_conv(setting: Setting, T: int, steps: int, length: int = 32) -> Race:
    """Two convolutions of 16 channels and a head, on batches of 32 windows of 4 channels."""
    layers = nn.Conv1d(4, 16, 3, padding=1), nn.ReLU(), nn.Conv1d(16, 16, 3, padding=1), nn.ReLU()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * length, 1)).to(setting.device)
    work = Training(model, *_data(model, T, 128, 4, length), steps, 1e-4, 32)
    return _race(setting, work, 2 * 32 * length * 16 * (2 * 12 + 3 * 48 + 3), 1000 // steps)


def finetune_euler(
    setting: Setting, T: int, steps: int, length: int = 256, method: str = "euler"
) -> Race:
    """A state-space network 3-50-2, on batches of 16 sequences."""
    model = sg.EulerStateSpace(1, 2, 50, outputs=1, method=method).to(setting.device)
    work = Training(model, *_data(model, T, 64, length, 1), steps, 1e-5, 16)
    flops = 2 * 700 * 16 * length * model.stages
    return _race(setting, work, flops, 1, partial(cells.euler_gradients, method))


def finetune_lstm(setting: Setting, T: int, steps: int, length: int = 365) -> Race:
    """An LSTM 4-20, on batches of 64 sequences."""
    model = Runoff().to(setting.device)
    work = Training(model, *_data(model, T, 128, length, 4), steps, 1e-3, 64)
    return _race(setting, work, 2 * 5440 * 64 * length, T, cells.lstm_gradients)


def finetune_gru(setting: Setting, T: int, steps: int, length: int = 365) -> Race:
    """A GRU 4-20, on batches of 64 sequences."""
    model = Runoff(nn.GRU).to(setting.device)
    work = Training(model, *_data(model, T, 128, length, 4), steps, 1e-3, 64)
    return _race(setting, work, 2 * 4080 * 64 * length, min(T, 4), cells.gru_gradients)


def _data(model: nn.Module, *shape: int) -> tuple[Tensor, Tensor]:
    device = next(model.parameters()).device
    inputs = torch.randn(shape, device=device)
    return inputs, torch.randn(len(inputs), *model(inputs[0]).shape, device=device) + 1


def _race(
    setting: Setting,
    work: Training,
    flops: int,
    looped: int,
    compile_cell: Callable[[], Gradients] | None = None,
    space: sg.Subspace | None = None,
    stacked: bool = False,
    engine: str = "native",
) -> Race:
    """`flops` counts the matrix products of one task's step. The loop runs `looped` tasks."""
    model, tasks = work.model, list(zip(work.inputs, work.targets, strict=True))
    options: dict[str, Any] = {
        "batch_size": work.batch_size,
        "engine": engine,
        "backend": setting.backend,
    }
    lr, given = float(work.lr), (work.inputs, work.targets) if stacked else tasks
    if space is None:
        ours = partial(sg.finetune, model, given, mse_loss, work.steps, lr, **options)
    else:
        ours = partial(sg.adapt, model, space, given, mse_loss, lr, work.steps, **options)
    looped, gradients = min(max(looped, 1), len(tasks)), vmapped_gradients(model)
    contenders = {
        OURS: Contender(lambda: ours().deltas, _TOLERANCE),
        "loop": Contender(partial(loop, work, looped), _TOLERANCE, scale=len(tasks) / looped),
        "vmap(grad)": Contender(partial(together, work, gradients), _TOLERANCE),
    }
    if setting.compiles:
        compiled = compile_cell() if compile_cell else cells.compile_fully(gradients)
        together(replace(work, steps=1), compiled)
        contenders["torch.compile"] = Contender(partial(together, work, compiled), _TOLERANCE)
    _ = work.minibatches  # drawn now, outside every peer's time and memory
    return Race(
        contenders, "vmap(grad)", typical_row_error, {"sgemm": flops * len(tasks) * work.steps}
    )
