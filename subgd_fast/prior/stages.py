"""The stages of `learn_prior`, and what each chooses on the held-out tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..tasks.task_set import TaskSet
from .baselines import Baselines
from .drawing import Drawing
from .evidence import EvidenceAscent
from .judging import Judge, Solving
from .linear_family import Family
from .second_order import MOST_OUTPUTS, JointFit, targets_per_sample

LEARNED, SVD = "learned prior", "fine-tune and SVD"
HEAD, OFFSETS = "head alone", "pooled with offsets"

_SVD_RANK = 32
_CHECKS, _PATIENCE = 6, 2
_TASKS_AT_A_TIME, _FINETUNED_TASKS, _FINISHED_TASKS = 512, 256, 128
_AS_GOOD = 1.02  # a lower rank may have so much of the lowest error

_NOISELESS = 0.03  # a variance, as a share of the error with offsets

# The finish keeps the directions that move the outputs by this share of the strongest's variance,
# and goes on while it pays.
_NEEDED = 5e-3
_FINISH_STEPS, _FINISH_CHECKS, _FINISH_GAIN = 4, 10, 0.9
_MOST_FINISHED_WEIGHTS = 1 << 15


class Candidate(NamedTuple):
    error: float
    family: Family
    method: str = "evidence bound"
    steps: int = 0  # of the finish
    straightened: bool = False


@dataclass(frozen=True)
class Stages:
    """Each takes the numbers of the tasks to learn from, in random order."""

    drawing: Drawing
    solving: Solving
    judge: Judge
    baselines: Baselines
    generator: torch.Generator

    def rivals(
        self, tasks: list[int], lr: float | None, rank: int | None
    ) -> tuple[dict[str, float], float]:
        """Their errors, and the rate."""
        base = None
        if lr is None:
            lr, base = self.baselines.fastest_sound_rate(
                self._pooled(tasks), self.judge.error_with_offsets
            )
        family = self.svd_route(tasks, lr, rank, base)
        heads = self.baselines.differences(
            family.base, self._some(tasks, _FINETUNED_TASKS, 16), lr, only_head=True
        )
        return {
            SVD: self.judge.error(family),
            HEAD: self.judge.error(Family.of_deltas(family.base, heads, _SVD_RANK)),
            OFFSETS: self.judge.error_with_offsets(family.base),
        }, lr

    def svd_route(
        self, tasks: list[int], lr: float, rank: int | None, base: Tensor | None = None
    ) -> Family:
        base = self.baselines.pooled(self._pooled(tasks), lr) if base is None else base
        deltas = self.baselines.differences(base, self._some(tasks, _FINETUNED_TASKS, 16), lr)
        return Family.of_deltas(base, deltas, rank or _SVD_RANK)

    def ascend(
        self, ascent: EvidenceAscent, tasks: list[int], report: Callable[[int], object]
    ) -> Candidate:
        """Leaves the ascent where its error was lowest."""
        best, kept, misses, queue = None, ascent.state, 0, cycle(tasks)
        for check in range(_CHECKS):
            if not check or len(tasks) > _TASKS_AT_A_TIME:
                self._take_on(ascent, list(islice(queue, min(len(tasks), _TASKS_AT_A_TIME))))
            ascent.run(-(-self.baselines.steps // _CHECKS), report)
            found = self._judged(ascent.state.family())
            if best is None or found.error < best.error:
                best, kept, misses = found, ascent.state.copy(), 0
            elif (misses := misses + 1) == _PATIENCE:
                break
        ascent.state = kept
        assert best is not None
        return best

    def with_lowest_rank(self, found: Candidate, tasks: list[int]) -> Candidate:
        best, lowest, gram = found, found.error, self._gram(found.family, tasks)
        for rank in (12, 8, 6, 4, 3, 2, 1):
            cut = self._judged(found.family.strongest(rank, gram))
            if not cut.error <= _AS_GOOD * (lowest := min(lowest, cut.error)):
                break
            best = cut
        return best

    def is_noiseless(self, found: Candidate, tasks: list[int], error_with_offsets: float) -> bool:
        if not found.family.is_finite():
            return False
        variance = self.solving.noise_variance(found.family, self._some(tasks, 32, 2))
        return min(variance, found.error) < _NOISELESS * error_with_offsets

    def finish(self, found: Candidate, tasks: list[int]) -> Candidate:
        """Neither start is always the better. The second is spared if the first finds noise."""
        best = found
        for straightened in (False, True):
            if (fit := self._joint_fit(found.family, tasks, straightened)) is None:
                break
            first_loss, own = fit.loss, self._while_it_pays(fit)
            best = own._replace(straightened=straightened) if own.error < best.error else best
            if fit.loss > first_loss / 2:
                break
        return best

    def _while_it_pays(self, fit: JointFit) -> Candidate:
        found: list[Candidate] = []
        for check in range(1, _FINISH_CHECKS + 1):
            before, goes_on = fit.loss, all(fit.step() for _ in range(_FINISH_STEPS))
            judged = self._judged(fit.family())
            found.append(judged._replace(method="second order", steps=check * _FINISH_STEPS))
            best = min(found, key=lambda candidate: candidate.error)
            is_stale = check - best.steps // _FINISH_STEPS > _PATIENCE
            if not goes_on or is_stale or fit.loss > _FINISH_GAIN * before:
                break
        return best

    def on_all_tasks(self, ascent: EvidenceAscent, best: Candidate, tasks: list[int]) -> Family:
        """The chosen method again, with the held-out tasks among the others."""
        if best.steps and len(tasks) > _FINISHED_TASKS:  # it has had as many as it takes
            return best.family
        self._take_on(ascent, self.drawing.shuffled(tasks[:_TASKS_AT_A_TIME]))
        ascent.run(-(-self.baselines.steps // _CHECKS), int)
        family = ascent.state.family()
        family = family.strongest(best.family.rank, self._gram(family, tasks))
        if best.steps:  # from here, since going on from the last finish would overfit
            if (fit := self._joint_fit(family, tasks, best.straightened)) is None:
                return best.family
            all(fit.step() for _ in range(best.steps))
            family = fit.family()
        return family if family.is_finite() else best.family

    def _joint_fit(self, family: Family, tasks: list[int], straightened: bool) -> JointFit | None:
        """None where a step would be too large."""
        gram, each = self._gram(family, tasks), targets_per_sample(self.drawing.tasks)
        variances = torch.linalg.eigvalsh(gram)
        rank = max(1, int((variances > _NEEDED * variances[-1]).sum()))
        count = min(_FINISHED_TASKS, MOST_OUTPUTS // max(each, 4 * rank))
        if count <= rank or len(family.base) > _MOST_FINISHED_WEIGHTS:
            return None
        # A short task would leave all the others as few samples as it has.
        lengths = self.drawing.tasks.lengths
        least = sorted(lengths[task] for task in tasks)[len(tasks) // 4]
        some = self._some([task for task in tasks if lengths[task] >= least], count, 32)
        return JointFit(
            self.solving, family.strongest(rank, gram), some, self.generator, straightened
        )

    def _take_on(self, ascent: EvidenceAscent, tasks: list[int]) -> None:
        def solved(family: Family) -> Tensor:
            return self.solving.fit(family, self._some(tasks, len(tasks), 2)).z

        ascent.take_on(self.drawing.tasks.subset(tasks), solved)

    def _judged(self, family: Family) -> Candidate:
        return Candidate(self.judge.error(family) if family.is_finite() else torch.inf, family)

    def _gram(self, family: Family, tasks: list[int]) -> Tensor:
        return self.solving.gram(family, self._some(tasks, 32, 1))

    def _some(self, tasks: list[int], count: int, batches: int) -> TaskSet:
        return self.drawing.rows_of(tasks[:count], batches * self.baselines.batch_size)

    def _pooled(self, tasks: list[int]) -> TaskSet:
        return self.drawing.pooled(tasks[:_TASKS_AT_A_TIME], 2048 * self.baselines.batch_size)
