"""Tuned SubGD against its plain rivals, on episodes that none of them was tuned on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.admission import trainable_on
from ..engines.loop import LoopEngine
from ..engines.losses import LossFn
from ..errors import InputError
from ..fleet.adaptation import adapt
from ..fleet.coverage import covered_by
from ..fleet.objective import Objective
from ..fleet.tuning import tune
from ..subspace.subspace import Subspace
from ..tasks.form import Tasks
from ..tasks.names import named
from ..tasks.reading import dtype_for, read_episodes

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


def checked_episodes(episodes: Tasks, model: object, loss_fn: LossFn | None) -> dict[str, Any]:
    names, pairs = named(episodes, "episode")
    checked = dict(zip(map(str, names), pairs, strict=True))
    read_episodes(checked, dtype_for(model), own_loss=loss_fn is None)
    if len(checked) < _LEAST_EPISODES:
        raise InputError(
            f"There are {len(checked)} episodes. Half tune and half test, so pass at least "
            f"{_LEAST_EPISODES}, and better 40."
        )
    return checked


def measure(
    model: nn.Module,
    space: Subspace,
    episodes: dict[str, Any],
    loss_fn: LossFn | None,
    max_steps: int,
    statistic: str,
    **options: Any,
) -> Measurement:
    from scipy.stats import wilcoxon  # takes a while to import

    named_episodes, half = list(episodes.items()), len(episodes) // 2
    tuning, test = dict(named_episodes[:half]), dict(named_episodes[half:])
    supports = {name: support for name, (support, _) in test.items()}
    # The rivals too move only what the subspace covers.
    flat = covered_by(space, model, options["device"])[0]
    queries = read_episodes(test, dtype_for(model), own_loss=loss_fn is None)[1]
    queries = trainable_on(flat, loss_fn, queries, None)

    def scores(delta_of: Callable[[int], Tensor]) -> Tensor:
        def score(task: int) -> Tensor:
            own = Objective(
                LoopEngine(flat, loss_fn), queries.subset([task]), [task], 0, None, False
            )
            return own.losses((flat.base + delta_of(task))[None])

        return torch.cat([*map(score, range(len(test)))]).cpu().double().nan_to_num(_WORST, _WORST)

    mean = space.for_model(flat.module).mean_delta.to(flat.base)
    found = {"unadapted": scores(lambda _: 0 * mean), "mean difference": scores(lambda _: mean)}
    for name, directions in (("SGD", None), ("SubGD", space)):
        settings = {"max_steps": max_steps, "statistic": statistic, **options}
        best = tune(flat.module, directions, tuning, loss_fn, **settings)
        fleet = adapt(flat.module, directions, supports, loss_fn, best.lr, best.steps, **options)
        found[name] = scores(fleet.deltas.__getitem__)

    losses = {
        name: float(each.mean() if statistic == "mean" else each.quantile(0.5))
        for name, each in found.items()
    }
    rival = min(("SGD", "unadapted", "mean difference"), key=losses.__getitem__)
    differences = (found["SubGD"] - found[rival]).numpy()
    p_value = wilcoxon(differences, alternative="less").pvalue if differences.any() else 1.0
    return Measurement(losses, statistic, len(test), rival, float(p_value))
