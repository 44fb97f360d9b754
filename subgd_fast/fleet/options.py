"""The settings that `finetune`, `adapt`, `tune`, `learn_subspace` and `refine` share."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from ..backends.networks import LoopSettings
from ..errors import check_choice, check_count, check_number, check_seed
from ..ranks import Distributed

ADAM_SETTINGS = (0.9, 0.999, 1e-8)  # β₁, β₂ and eps, as in torch.optim.Adam

# A task has diverged when its loss is not finite, or above this times (1 + |its first loss|).
DIVERGENCE_FACTOR = 1e6


@dataclass(frozen=True)
class Options:
    """`finetune` and `adapt` document them."""

    steps: int
    lr: float = 0.0
    batch_size: int | None = None
    optimizer: str = "sgd"
    patience: int = 10
    validate_every: int = 10
    record_every: int | None = None
    seed: int = 0
    memory: str | int | None = None
    engine: str = "auto"
    backend: str = "auto"
    device: torch.device | str | None = None
    distributed: Distributed = False
    progress: bool | None = None
    guard: bool = False

    def __post_init__(self) -> None:
        check_number("lr", self.lr)
        check_seed(self.seed)
        check_choice("optimizer", self.optimizer, ("adam", "sgd"))
        for name, least in (("steps", 0), ("patience", 1), ("validate_every", 1)):
            check_count(name, getattr(self, name), least)
        for name in ("batch_size", "record_every"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """Picks them out of a call's arguments."""
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    @property
    def recorded_steps(self) -> list[int]:
        if not self.record_every or not self.steps:
            return []
        return [*range(self.record_every, self.steps, self.record_every), self.steps]

    def loop_settings(self, held_out: bool, stopping: bool) -> LoopSettings:
        """Held-out tasks either stop the runs early, or are only scored."""
        validating = self.validate_every * held_out, self.patience * (held_out and stopping)
        given = self.steps, self.batch_size, *validating, self.record_every
        counts = (min(int(count or 0), 2**62) for count in given)  # the kernels count in 64 bits
        return LoopSettings._make((*counts, DIVERGENCE_FACTOR, *ADAM_SETTINGS))
