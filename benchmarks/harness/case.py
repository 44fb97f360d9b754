"""A workload at one size, and its row in the results."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import torch

from subgd_fast.backends.selection import why_unavailable

from .limits import Limits
from .race import OURS, Measured, NotHereError, Race, Setting, Timer, plain_timer, run_race

Row = dict[str, Any]  # docs/benchmarks.md lists its fields

_MOST_PROBES = 4


class Goal(NamedTuple):
    """Cases that share a goal are judged by their geometric mean."""

    name: str
    target: float
    value: Callable[[Row], float]
    at_most: bool = False


def speed_up(name: str, target: float, *peers: str) -> Goal:
    """Makes a goal for our speed-up over the fastest of these peers."""
    return Goal(name, target, lambda row: min(row["contenders"][peer]["ratio"] for peer in peers))


def share(name: str, target: float, *limits: str) -> Goal:
    """Makes a goal for the share that we reach of the tightest of these machine limits."""
    return Goal(name, target, lambda row: max(row["shares"][limit] for limit in limits))


@dataclass(frozen=True)
class Case:
    workload: str  # a function in workloads/, as "file.function", or "file" if both have one name
    sizes: Mapping[str, Any] = field(default_factory=dict)  # its keyword arguments
    goals: Sequence[Goal] = ()
    curve: str | None = None  # the size that varies among this case and its neighbours
    threads: int | None = None
    backend: str = "cpu"
    compiles: bool = False

    @property
    def name(self) -> str:
        return self.workload.rpartition(".")[2]

    @property
    def function(self) -> Callable[..., Any]:
        """The workload's function. It is imported late, so that only the peers of the cases that
        run must be installed."""
        file = self.workload.partition(".")[0]
        return getattr(import_module(f"..workloads.{file}", __package__), self.name)

    @property
    def label(self) -> str:
        parts = [self.name, *(f"{key}={value}" for key, value in self.sizes.items())]
        if self.threads:
            parts.append(f"threads={self.threads}")
        if self.backend != "cpu":
            parts.append(self.backend)
        return "-".join([*parts, f"curve_{self.curve}"] if self.curve else parts)

    def measure(self, setting: Setting, limits: Limits, timer: Timer = plain_timer) -> Row:
        """A workload gives a Race, or a function that measures in other processes."""
        if reason := why_unavailable(self.backend, setting.device, torch.float32):
            raise NotHereError(f"The {self.backend} back end cannot run: {reason}.")
        usual = torch.get_num_threads()
        torch.set_num_threads(self.threads or usual)
        try:
            torch.manual_seed(0)
            if setting.compiles:
                torch.compiler.reset()  # earlier cases may have used up the recompilation limit
            prepared = self.function(setting, **self.sizes)
            if not isinstance(prepared, Race):
                return self.row_of(prepared(timer), limits.rates)
            if self.threads:  # the limits are those of all threads
                return self.row_of(run_race(prepared, setting, timer), limits.rates)
            return self.row_of(*_beside_the_limits(prepared, setting, limits, timer))
        finally:
            torch.set_num_threads(usual)

    def row_of(self, measured: Measured, rates: Mapping[str, float]) -> Row:
        least = {limit: amount / rates[limit] for limit, amount in measured.needs.items()}
        ours, contenders = measured.lanes[OURS].seconds, {}
        for name, lane in measured.lanes.items():
            seconds = statistics.median(lane.seconds)
            ratios = [theirs / own for theirs, own in zip(lane.seconds, ours, strict=True)]
            contenders[name] = {
                "seconds": seconds,
                "ratio": statistics.median(ratios),
                "share of limit": max(least.values()) / seconds if least else None,
                "error": lane.error,
                "peak bytes": lane.peak_bytes,
                "scaled by": lane.scale,
                "rounds": lane.seconds,
            }
        row: Row = {
            "work": self.name,
            "sizes": dict(self.sizes),
            "threads": torch.get_num_threads(),
            "backend": self.backend,
            "curve": self.curve,
            "contenders": contenders,
            "shares": {limit: each / statistics.median(ours) for limit, each in least.items()},
            "figures": dict(measured.figures),
        }
        row["goals"] = [{**goal._asdict(), "value": goal.value(row)} for goal in self.goals]
        return row


def _beside_the_limits(
    race: Race, setting: Setting, limits: Limits, timer: Timer
) -> tuple[Measured, dict[str, float]]:
    """Measures the limits again between the rounds, and gives their medians."""
    probed: list[dict[str, float]] = []

    def probing(ours: Callable[[], None], before: Callable[[], None], rounds: int) -> list[float]:
        def probe_first() -> None:
            if len(probed) < _MOST_PROBES:
                probed.append(limits.now(list(race.needs)))
            before()

        return timer(ours, probe_first, rounds)

    measured = run_race(race, setting, probing)
    probed.append(limits.now(list(race.needs)))
    return measured, {name: statistics.median(each[name] for each in probed) for name in race.needs}
