"""A module of each native family, with tasks for it."""

import torch
from torch import nn

import subgd_fast as sg


class Runoff(nn.Module):
    def __init__(self, every_step=False, outputs=1, **options):
        super().__init__()
        self.lstm = nn.LSTM(3, 6, batch_first=True, **options)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(6, outputs))
        self.every_step = every_step

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.head(states if self.every_step else states[:, -1])


def stack(outputs=1):
    hidden = [nn.Linear(3, 20), nn.GELU(), nn.Linear(20, 9), nn.SiLU()]
    return nn.Sequential(*hidden, nn.Linear(9, outputs))


MODULES = {
    "stack": stack,
    "euler": lambda: sg.EulerStateSpace(3, 2, 10, outputs=1, dt=0.2),
    "lstm": Runoff,
    "lstm on every step": lambda: Runoff(every_step=True, num_layers=2),
}


def family(name, lengths):
    """The module, and one task of each length. Sequences differ in their steps too."""
    model, tasks = MODULES[name](), []
    for index, length in enumerate(lengths):
        x = torch.randn((length, 3) if name == "stack" else (length, 4 + 7 * (index % 3), 3))
        tasks.append((x, torch.randn_like(model(x)) + index % 2))
    return model, tasks
