"""From the evidence to a verdict in plain words."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..subspace.held_out import LEAST_TASKS, HeldOut
from ..subspace.spectrum import Growth
from .measurement import RIVALS, Measurement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Shares of what the mean difference and chance leave. docs/diagnose.md shows the families that lie
# on either side. A few directions are 16, or one for every four tasks.
_YES_WITH_FEW, _YES_WITH_ALL, _NO_WITH_FEW = 0.7, 0.9, 0.25
_FEW, _TASKS_PER_DIRECTION = 16, 4
_LEAST_TASKS_FOR_NO, _TIMES_CHANCE = 8, 5

_WEIGHTS_ALONE = (
    "Weights alone cannot show how much those directions change the model's outputs: pass "
    "episodes, which measure that."
)

_ENOUGH = 0.98  # of the best share, for the suggested rank
_FLAT_GROWTH = 1.15
_LEAST_GAIN, _ALPHA = 0.02, 0.05


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Print it for the verdict and its reasons. Shares are of held-out tasks' squared differences,
    and None where `held_out` is.

    Attributes:
        held_out: the cross-validated shares at every rank.
        ranks_by_tasks: pairs of a number of tasks and the effective rank of the first so many.
        measurement: the losses on episodes, if there were any.
    """

    tasks: int
    size: int
    effective_rank: float
    ranks_by_tasks: Growth
    held_out: HeldOut | None
    measurement: Measurement | None = None

    @property
    def verdict(self) -> str:
        """Will the subspace help: "yes", "no" or "unclear"."""
        return self._judge()[0]

    @property
    def suggested_rank(self) -> int | None:
        """The least that holds nearly all that any rank holds beyond chance."""
        if not (excess := self._excess()):
            return None
        best = max(excess.values())
        return next(r for r, share in excess.items() if share >= best - (1 - _ENOUGH) * abs(best))

    @property
    def captured(self) -> float | None:
        """By the other tasks' subspace, at the suggested rank."""
        return (
            None if self.held_out is None else dict(self.held_out.by_rank)[self.suggested_rank or 1]
        )

    @property
    def captured_by_mean(self) -> float | None:
        """By adding the other tasks' mean difference."""
        return None if self.held_out is None else max(self.held_out.by_mean, 0.0)

    @property
    def captured_by_random(self) -> float | None:
        """By as many random directions, on average."""
        return None if self.suggested_rank is None else self.suggested_rank / self.size

    @property
    def growth(self) -> float | None:
        """The factor by which twice the tasks raised the effective rank. It is 2 if unrelated."""
        tasks, rank = self.ranks_by_tasks[-1] if self.ranks_by_tasks else (0, 0)
        earlier = [(t, r) for t, r in self.ranks_by_tasks if 2 <= t <= tasks / 2 and r > 0]
        if not earlier:
            return None
        return (rank / earlier[-1][1]) ** (1 / math.log2(tasks / earlier[-1][0]))

    @property
    def flattened(self) -> bool | None:
        return None if self.growth is None else self.growth <= _FLAT_GROWTH

    @property
    def gain(self) -> float | None:
        """The share of tuned SGD's loss that tuned SubGD saves, on episodes."""
        return None if self.measurement is None else self.measurement.gain_over("SGD")

    def plot(self) -> "Figure":
        """A matplotlib figure; keep it with its `savefig`."""
        from .plots import figure_of  # matplotlib takes a while to import

        return figure_of(self)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        names = ["verdict", "suggested_rank", "captured", "captured_by_mean", "captured_by_random"]
        names += ["tasks", "effective_rank", "growth", "flattened", "gain"]
        by_rank = self.held_out and self.held_out.by_rank
        fields = {name: getattr(self, name) for name in names}
        return {**fields, "captured_by_rank": by_rank, "explanation": str(self)}

    def __str__(self) -> str:
        verdict, reason = self._judge()
        lines = [f"{verdict.capitalize()}: {reason}"]
        if self.held_out is not None:
            lines.append(
                f"At rank {self.suggested_rank} the subspace holds {self.captured:.1%} of a "
                f"held-out task's difference. The mean difference alone gives "
                f"{self.captured_by_mean:.1%}, and a random subspace {self.captured_by_random:.1%}."
            )
        if self.growth is not None:
            state = "has flattened at" if self.flattened else "has not flattened. It is"
            lines.append(
                f"The effective rank {state} {self.effective_rank:.1f}: twice the tasks multiplied "
                f"it by {self.growth:.2f}, where unrelated ones would by up to 2."
            )
        if (measured := self.measurement) is not None:
            losses = ", ".join(f"{name} {loss:.4g}" for name, loss in measured.losses.items())
            lines.append(
                f"The {measured.statistic} loss on {measured.episodes} episodes: {losses}."
            )
        return "\n".join(lines)

    __repr__ = __str__

    def _excess(self) -> dict[int, float]:
        """By rank: the share of what the mean leaves, less what random directions would hold."""
        if self.held_out is None:
            return {}
        mean = max(self.held_out.by_mean, 0)
        left = max(1 - mean, 1e-6)  # below that, the tasks are one and the same
        return {
            rank: ((share - mean) / left - rank / self.size) / max(1 - rank / self.size, 0.5)
            for rank, share in self.held_out.by_rank
            if rank <= self.size
        }

    def _judge(self) -> tuple[str, str]:
        by_differences = self._judge_differences()
        if (measured := self.measurement) is None:
            return by_differences
        gain = measured.gain_over(rival := measured.best_rival)
        if gain < _LEAST_GAIN:
            return "no", f"on the episodes, SubGD did no better than {RIVALS[rival]}."
        saved = f"on the episodes, SubGD's loss was {gain:.0%} below that of {RIVALS[rival]}"
        if measured.p_value < _ALPHA:
            return "yes", f"{saved}."
        if by_differences[0] == "unclear":
            return "unclear", f"{saved}, but that could be chance. Pass more episodes."
        return by_differences[0], f"{by_differences[1]} Also, {saved}, which could be chance."

    def _judge_differences(self) -> tuple[str, str]:
        if self.held_out is None and self.tasks < LEAST_TASKS:
            return "unclear", f"it takes at least {LEAST_TASKS} tasks to hold one out."
        if self.held_out is None:
            return "unclear", (
                "this subspace has no record of held-out tasks, which only the exact method keeps, "
                "and only of whole and distinct differences. "
                "Diagnose the differences or the checkpoints themselves, or pass episodes."
            )
        excess, few = self._excess(), max(_FEW, self.held_out.tasks // _TASKS_PER_DIRECTION)
        with_few = max(share for rank, share in excess.items() if rank <= few)
        if with_few >= _YES_WITH_FEW or max(excess.values()) >= _YES_WITH_ALL:
            return "yes", "the tasks differ in a few shared ways, so the subspace should help."
        if with_few >= _NO_WITH_FEW * min(self.tasks / _FEW, 1):  # few tasks span less
            return "unclear", (
                "the tasks share some directions, but much of each lies outside them. Measure the "
                "gain on episodes, or add tasks."
            )
        if self.tasks < _LEAST_TASKS_FOR_NO:
            return (
                "unclear",
                f"{self.tasks} tasks show no shared directions, but are too few to tell.",
            )
        if self._holds_more_than_chance():
            return "unclear", (
                "most of each difference lies outside the subspace, yet it holds far more than "
                f"chance would. {_WEIGHTS_ALONE}"
            )
        common = " Add the mean difference instead." * (self.held_out.by_mean > 0.25)
        return "no", (
            "the tasks share no subspace. It holds little more of a new task than the mean "
            f"difference and random directions do.{common} {_WEIGHTS_ALONE}"
        )

    def _holds_more_than_chance(self) -> bool:
        """Beside the mean. A few percent of a large model's difference may be all that matters."""
        assert self.held_out is not None
        (_, first), (rank, most) = self.held_out.by_rank[0], self.held_out.by_rank[-1]
        # Of tasks that share only a mean, the first direction holds more than `by_mean`, since it
        # also finds the best multiple of that mean. Later ones hold a little of it too.
        mean, tasks = max(self.held_out.by_mean, 0), self.held_out.tasks
        chance = _TIMES_CHANCE * rank / self.size
        return first - mean > chance + bool(mean) / tasks or most - first > chance + mean / tasks**2
