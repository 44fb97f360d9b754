"""The whole of `learn_prior` on a generated table, against itself on plain torch."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..harness.race import OURS, Contender, Race, Setting
from .sinusoids import flops_of_a_step, stacked

_FEATURES, _NOISE = 10, 0.3


def learn_prior(setting: Setting, T: int, rows: int, steps: int = 2400) -> Race:
    """T groups, each with its own offset and two gains. The error is that of `solve` on new groups,
    from five rows. To pass, it is below that of the true mean function with no adapting."""
    shared = torch.randn(_FEATURES, 3) / _FEATURES**0.5

    def group(count: int) -> tuple[Tensor, Tensor]:
        x, (offset, *gains) = torch.randn(count, _FEATURES), 0.5 * torch.randn(3)
        y = (x @ shared).tanh() @ (1 + torch.tensor([*gains, 0])) + offset
        return x, (y + _NOISE * torch.randn(count))[:, None]

    layers = nn.Linear(_FEATURES, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)
    model, tasks = nn.Sequential(*layers), [group(rows) for _ in range(T)]
    supports, queries = zip(*sg.make_episodes([group(55) for _ in range(100)], 5), strict=True)
    inputs, targets = stacked(queries)
    bar = float(mse_loss((inputs @ shared).tanh().sum(dim=2, keepdim=True), targets))

    def predicted(prior: sg.LearnedPrior) -> Tensor:
        return torch.stack(sg.solve(prior.model, prior.space, supports).predict(inputs))

    run = partial(sg.learn_prior, model, tasks, steps=steps)
    contenders = {
        OURS: Contender(run, bar, predicted),
        "eager": Contender(partial(run, engine="vmap", backend="reference"), bar, predicted),
    }
    needs = {"sgemm": steps * 32 * flops_of_a_step(model, 32)}  # of the evidence bound alone
    return Race(contenders, targets, lambda found, true: float(mse_loss(found, true)), needs)
