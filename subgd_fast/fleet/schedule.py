"""The caller's settings of a training loop, checked."""

from dataclasses import dataclass

from ..backends.networks import LoopSettings
from ..errors import check_count, check_number, check_seed
from .updates import ADAM_SETTINGS

# A task has diverged when its loss is not finite, or above this times (1 + |its first loss|).
DIVERGENCE_FACTOR = 1e6


@dataclass(frozen=True)
class Schedule:
    steps: int
    lr: float
    batch_size: int | None
    patience: int
    validate_every: int
    seed: int
    record_every: int | None = None

    def __post_init__(self) -> None:
        check_number("lr", self.lr)
        check_seed(self.seed)
        for name, least in (("steps", 0), ("patience", 1), ("validate_every", 1)):
            check_count(name, getattr(self, name), least)
        for name in ("batch_size", "record_every"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1)

    @property
    def recorded_steps(self) -> list[int]:
        if not self.record_every or not self.steps:
            return []
        return [*range(self.record_every, self.steps, self.record_every), self.steps]

    def settings(self, validating: bool) -> LoopSettings:
        stopping = (self.validate_every, self.patience) if validating else (0, 0)
        return loop_settings(self.steps, self.batch_size, *stopping, self.record_every)


def loop_settings(
    steps: int, batch_size: int | None, validate_every: int, patience: int, record_every: int | None
) -> LoopSettings:
    given = steps, batch_size, validate_every, patience, record_every
    counts = (min(int(count or 0), 2**62) for count in given)  # the kernels count in 64 bits
    return LoopSettings._make((*counts, DIVERGENCE_FACTOR, *ADAM_SETTINGS))
