"""Checking contenders, then timing them in turn, so that a busy machine slows them alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subgd_fast.validation.memory import watch_peak

from .timing import CPU, repeat, seconds_per_call

OURS = "subgd_fast"

_BURST_SECONDS = 0.02  # a shorter call is repeated until it takes this long
_MOST_ROUNDS = 51


class WrongAnswerError(AssertionError):
    """A contender's answer is outside its tolerance, so nothing more is timed."""


class NotHereError(Exception):
    """This machine lacks what the workload needs."""


@dataclass(frozen=True)
class Setting:
    """Where and how a workload runs."""

    folder: Path  # for its files
    device: torch.device = CPU
    backend: str = "cpu"
    compiles: bool = False  # whether torch.compile is among the peers
    on_a_curve: bool = False  # if so, the slowest peers are left out
    seconds: float = 0.0  # to spend on the rounds
    least_rounds: int = 1


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    tolerance: float  # the largest error that passes
    answer: Callable[[Any], Any] = lambda result: result  # applied to the first run's result
    before: Callable[[], object] | None = None  # ahead of each run, untimed
    held_bytes: int = 0  # memory allocated beforehand for this contender alone
    scale: float = 1.0  # the whole work over the part that it does


@dataclass(frozen=True)
class Race:
    contenders: Mapping[str, Contender]  # OURS and its peers
    truth: Any  # the right answer, or the name of the contender that gives it
    error: Callable[[Any, Any], float]  # of an answer against the truth
    needs: Mapping[str, float]  # the least that the work takes of each of the machine's limits
    figures: Mapping[str, Callable[[], float]] = field(default_factory=dict)  # taken at the end


class Lane(NamedTuple):
    """One contender's measurements."""

    seconds: list[float]  # in each round
    error: float | None  # None for the one that gives the truth
    peak_bytes: int | None
    scale: float = 1.0


class Measured(NamedTuple):
    lanes: Mapping[str, Lane]
    needs: Mapping[str, float]
    figures: Mapping[str, float]


# A timer takes our call, what to do before each round, and the number of rounds. It returns the
# seconds that our call took in each round.
Timer = Callable[[Callable[[], None], Callable[[], None], int], list[float]]


def plain_timer(ours: Callable[[], None], before: Callable[[], None], rounds: int) -> list[float]:
    seconds = []
    for _ in range(rounds):
        before()
        seconds.append(seconds_per_call(ours))
    return seconds


def relative_error(answer: Tensor, truth: Tensor) -> float:
    return float((answer.to(truth) - truth).norm() / truth.norm())


def typical_row_error(answer: Tensor, truth: Tensor) -> float:
    """Returns the median relative error of the rows that `answer` has. The median ignores the few
    tasks that drift apart because rounding flips a ReLU."""
    truth = truth[: len(answer)]
    return float(((answer - truth).norm(dim=1) / truth.norm(dim=1)).median())


def run_race(race: Race, setting: Setting, timer: Timer = plain_timer) -> Measured:
    device, contenders = setting.device, race.contenders
    firsts = {name: _first_run(contender, device) for name, contender in contenders.items()}
    errors = _checked_errors(race, {name: first.answer for name, first in firsts.items()})

    calls = {
        name: _calls_in_a_burst(c, firsts[name].seconds, device) for name, c in contenders.items()
    }
    one_round = sum(max(first.seconds, _BURST_SECONDS) for first in firsts.values())
    rounds = max(setting.least_rounds, min(int(setting.seconds / one_round), _MOST_ROUNDS))
    times: dict[str, list[float]] = {name: [] for name in contenders}

    def prepare(name: str) -> None:
        if before := contenders[name].before:
            before()
        elif firsts[name].seconds < 10 * _BURST_SECONDS:  # the caches hold another's data
            repeat(contenders[name].run, 1, device)

    def time_the_peers() -> None:
        for name, peer in contenders.items():
            if name != OURS:
                prepare(name)
                times[name].append(peer.scale * seconds_per_call(peer.run, calls[name], device))
        prepare(OURS)

    bursts = timer(
        partial(repeat, contenders[OURS].run, calls[OURS], device), time_the_peers, rounds
    )
    times[OURS] = [contenders[OURS].scale * seconds / calls[OURS] for seconds in bursts]
    lanes = {
        name: Lane(times[name], errors[name], firsts[name].peak_bytes, contender.scale)
        for name, contender in contenders.items()
    }
    return Measured(lanes, race.needs, {name: take() for name, take in race.figures.items()})


class _FirstRun(NamedTuple):
    answer: Any
    seconds: float
    peak_bytes: int | None


def _first_run(contender: Contender, device: torch.device) -> _FirstRun:
    if contender.before:
        contender.before()
    results, peak = list[Any](), watch_peak(device)
    seconds = seconds_per_call(lambda: results.append(contender.run()), 1, device)
    peak_bytes = None if (rise := peak()) is None else rise + contender.held_bytes
    return _FirstRun(contender.answer(results.pop()), seconds, peak_bytes)


def _checked_errors(race: Race, answers: Mapping[str, Any]) -> dict[str, float | None]:
    reference = race.truth if isinstance(race.truth, str) else None
    truth = race.truth if reference is None else answers[reference]
    errors: dict[str, float | None] = dict.fromkeys(answers)
    for name in answers.keys() - {reference}:
        errors[name] = error = race.error(answers[name], truth)
        if not error <= (tolerance := race.contenders[name].tolerance):
            raise WrongAnswerError(f"{name} has an error of {error:.3g}, above {tolerance:.3g}.")
    return errors


def _calls_in_a_burst(contender: Contender, first_seconds: float, device: torch.device) -> int:
    if contender.before or first_seconds > 10 * _BURST_SECONDS:
        return 1
    seconds = min(seconds_per_call(contender.run, 1, device) for _ in range(2))
    return max(1, int(_BURST_SECONDS / seconds))
