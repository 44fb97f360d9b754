"""Tuned SubGD against its plain rivals, on episodes that none of them was tuned on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..checkpoints.peft_model import has_adapters
from ..engines.losses import LossFn
from ..errors import InputError
from ..fleet.adaptation import adapt
from ..fleet.coverage import covered_by
from ..fleet.fleet import Start
from ..fleet.options import Options
from ..fleet.setup import Setup
from ..fleet.training import Training
from ..fleet.tuning import tune
from ..fleet.updates import Update
from ..subspace.subspace import Subspace
from ..tasks.form import Tasks
from ..tasks.names import named
from ..tasks.reading import dtype_for, read_episodes

_LEAST_EPISODES = 4
_WORST = 1e30  # stands for a loss that is not finite

RIVALS = {
    "SGD": "tuned SGD",
    "Adam": "tuned Adam",
    "unadapted": "the unadapted model",
    "mean difference": "just adding the mean difference",
}


@dataclass(frozen=True)
class Measurement:
    losses: dict[str, float]  # of "SubGD" and its RIVALS; of "Adam" only for adapters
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
    flat, V = covered_by(space, model, options["device"])
    queries = read_episodes(test, dtype_for(model), own_loss=loss_fn is None)[1]
    settings = Options(0, **options)
    update = Update(select(settings.backend, flat.device, flat.dtype, FleetSteps()), "sgd")

    def scores(start: Start) -> Tensor:
        parts = start.model, start.basis, slice(None), start.coefficients, update
        training = Training(Setup(model, None, settings, *parts), queries, None, loss_fn)
        return training.losses_at_start().cpu().double().nan_to_num(_WORST, _WORST)

    mean, one = V.of_mean(), torch.ones(1, 1, dtype=flat.dtype, device=flat.device)
    found = {
        "unadapted": scores(Start(flat, mean, 0 * one)),
        "mean difference": scores(Start(flat, mean, one)),
    }
    # Plain fine-tuning trains a PeftModel's adapter, and otherwise what the subspace covers.
    has_adapter = has_adapters(model) and any(p.requires_grad for p in model.parameters())
    plain = model if has_adapter else flat.module
    methods: dict[str, Any] = {"SGD": (plain, None, "sgd"), "SubGD": (model, space, "sgd")}
    if has_adapter or space.form == "factored":  # as adapters are usually trained
        methods["Adam"] = plain, None, "adam"
    for name, (own, directions, optimizer) in methods.items():
        given = {"optimizer": optimizer, **options}
        best = tune(
            own, directions, tuning, loss_fn, max_steps=max_steps, statistic=statistic, **given
        )
        fleet = adapt(own, directions, supports, loss_fn, best.lr, best.steps, **given)
        found[name] = scores(fleet._start(None))

    losses = {
        name: float(each.mean() if statistic == "mean" else each.quantile(0.5))
        for name, each in found.items()
    }
    rival = min((n for n in RIVALS if n in losses), key=losses.__getitem__)
    differences = (found["SubGD"] - found[rival]).numpy()
    p_value = wilcoxon(differences, alternative="less").pvalue if differences.any() else 1.0
    return Measurement(losses, statistic, len(test), rival, float(p_value))
