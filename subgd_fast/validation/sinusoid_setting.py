"""The starts, differences and episodes that the two suites on sinusoids share."""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from .comparison import QUICK_PRIOR, Method, Trial, learned_prior
from .sinusoids import Sinusoid, network
from .study import Study
from .tasks import Episode, Task


def tasks(study: Study, purpose: str, count: int, samples: int) -> list[Task]:
    """Draws sinusoid tasks. One `purpose` gives the same waves for any number of samples."""
    waves, points = study.generator(f"{purpose} waves"), study.generator(f"{purpose} {samples}")
    return [Sinusoid.draw(waves).sample(samples, points) for _ in range(count)]


def meta_learned(
    study: Study, name: str, learn: Any, **options: Any
) -> tuple[nn.Module, sg.Preconditioner | None]:
    pool = tasks(study, "meta-learning", 256 if study.quick else 8192, 64)
    start = network(study.seed_for("network"))
    return study.meta_learned(
        f"{name}: meta-learning", partial(learn, start, pool, mse_loss, seed=study.seed, **options)
    )


def plain_starts(study: Study) -> dict[str, nn.Module]:
    """An untrained network, and one trained on a single sinusoid."""
    start = network(study.seed_for("network"))
    typical = Sinusoid(2.5, math.pi / 2).sample(4096, study.generator("typical"))

    def train() -> nn.Module:
        return sg.finetune(start, [typical], mse_loss, 5000, 1e-3, 64, seed=study.seed).model(0)

    return {"Random": start, "Supervised": study.trained("Supervised: pre-training", start, train)}


def differences(study: Study, name: str, model: nn.Module, count: int, steps: int) -> Tensor:
    def finetune() -> sg.TaskModels:
        training = tasks(study, "training", count, 4096)
        return sg.finetune(model, training, mse_loss, steps, 1e-3, 64, seed=study.seed)

    return study.differences(f"{name}: fine-tuning on {count} tasks", finetune)


def prior(study: Study, count: int) -> Method:
    """From the untrained network. The full form tunes nothing."""
    start, training = (
        network(study.seed_for("network")),
        partial(tasks, study, "training", count, 4096),
    )
    return learned_prior(study, "sinusoids", start, training, **QUICK_PRIOR if study.quick else {})


def trial(
    study: Study, shots: int, tuning: int, test: int, table: str = "main", **options: Any
) -> Trial:
    def episodes(purpose: str, count: int) -> list[Episode]:
        supports, queries = (tasks(study, purpose, count, samples) for samples in (shots, 100))
        return list(zip(supports, queries, strict=True))

    parts = episodes("tuning", tuning), episodes("test", test)
    return Trial(shots, *parts, mse_loss, mse_loss, options, table)
