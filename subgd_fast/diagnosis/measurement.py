"""Tuned SubGD against its plain rivals, on episodes that none of them was tuned on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..fleet.adaptation import adapt
from ..fleet.engines import one_number
from ..fleet.flat_model import FlatModel
from ..fleet.tasks import Episode, LossFn, check_episodes
from ..fleet.tuning import tune
from ..subspace.subspace import Subspace

_LEAST_EPISODES = 4
_WORST = 1e30  # stands for a loss that is not finite


@dataclass(frozen=True)
class Measurement:
    losses: dict[str, float]  # of "unadapted", "mean difference", "SGD" and "SubGD"
    statistic: str
    episodes: int
    best_rival: str
    p_value: float  # that SubGD is no better than that rival, by Wilcoxon's signed-rank test

    def gain_over(self, rival: str) -> float:
        return (self.losses[rival] - self.losses["SubGD"]) / max(abs(self.losses[rival]), 1e-30)


def checked_episodes(episodes: Iterable[Episode]) -> list[Episode]:
    checked = list(zip(*check_episodes(episodes), strict=True))
    if len(checked) < _LEAST_EPISODES:
        raise InputError(
            f"There are {len(checked)} episodes. Half tune and half test, so pass at least "
            f"{_LEAST_EPISODES}, and better 40."
        )
    return checked


def measure(
    model: nn.Module,
    space: Subspace,
    episodes: list[Episode],
    loss_fn: LossFn,
    max_steps: int,
    statistic: str,
    **options: Any,
) -> Measurement:
    from scipy.stats import wilcoxon  # takes a while to import

    tuning, test = episodes[: len(episodes) // 2], episodes[len(episodes) // 2 :]

    def scores(start: nn.Module, directions: Subspace | None, lr: float, steps: int) -> Tensor:
        fleet = adapt(start, directions, [s for s, _ in test], loss_fn, lr, steps, **options)
        outputs = fleet.predict(x for _, (x, _) in test)
        targets = (y.to(flat.device) for _, (_, y) in test)
        losses = [one_number(loss_fn(*pair)) for pair in zip(outputs, targets, strict=True)]
        return torch.stack(losses).detach().cpu().double().nan_to_num(_WORST, _WORST)

    flat = FlatModel(model, options["device"])
    shifted = flat.with_weights(flat.base + space.for_model(model).mean_delta.to(flat.base))
    found = {"unadapted": scores(model, None, 0, 0), "mean difference": scores(shifted, None, 0, 0)}
    for name, directions in (("SGD", None), ("SubGD", space)):
        best = tune(
            model, directions, tuning, loss_fn, max_steps=max_steps, statistic=statistic, **options
        )
        found[name] = scores(model, directions, best.lr, best.steps)

    losses = {
        name: float(each.mean() if statistic == "mean" else each.quantile(0.5))
        for name, each in found.items()
    }
    rival = min(("SGD", "unadapted", "mean difference"), key=losses.__getitem__)
    differences = (found["SubGD"] - found[rival]).numpy()
    p_value = wilcoxon(differences, alternative="less").pvalue if differences.any() else 1.0
    return Measurement(losses, statistic, len(test), rival, float(p_value))
