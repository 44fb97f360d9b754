"""Tuning each method with the same effort, and testing it on other tasks."""

import copy
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import subgd_fast as sg

from .report import Row
from .study import Study, Tensors
from .tasks import Episode, Task

# Scores are cut off here, so that means and JSON stay finite.
_EXTREME = 1e12

PRIOR = "Learned prior"
QUICK_PRIOR: dict[str, Any] = {"steps": 48, "lr": 4e-3}


class Method(NamedTuple):
    name: str
    model: nn.Module
    space: sg.Subspace | sg.Preconditioner | None = None
    optimizer: str = "sgd"
    trained_lr: float | None = None  # if given, the grid of rates includes it
    seconds: float | None = None  # of the processor, that learning it took

    def fixed_grid(self, top: float, count: int) -> dict[str, Any]:
        """Options of `tune`: `count` rates, two to a decade, so that all methods cost the same.

        At the highest rate, a step is at most `top` times the gradient.
        """
        if isinstance(self.space, sg.Subspace):
            top /= float(self.space.weights.max())
        elif self.space is not None:
            top /= self.space.gain()
        return {"rates": [top * 10 ** (-i / 2) for i in range(count)], "widen": False}


@dataclass(frozen=True)
class Trial:
    """The episodes and settings on which methods are compared at one support size.

    `score` maps a query's outputs and targets to a number.
    """

    shots: int
    tuning: Sequence[Episode]
    test: Sequence[Episode]
    loss_fn: Callable[[Tensor, Tensor], Tensor]
    score: Callable[[Tensor, Tensor], Tensor]
    options: dict[str, Any] = field(default_factory=dict)  # passed to `tune`
    table: str = "main"
    higher_is_better: bool = False
    # From a support to the same samples in the form that suits gradient steps.
    for_steps: Callable[[Task], Task] | None = None

    def scores_of(
        self, fleet: sg.TaskModels | sg.LinearizedModels, episodes: Sequence[Episode]
    ) -> Tensor:
        outputs = fleet.predict(x for _, (x, _) in episodes)
        scores = [self.score(out, y) for out, (_, (_, y)) in zip(outputs, episodes, strict=True)]
        worst = -_EXTREME if self.higher_is_better else _EXTREME
        return torch.stack(scores).nan_to_num(worst).clamp(-_EXTREME, _EXTREME)

    def tune_and_adapt(self, method: Method) -> tuple[sg.Tuning, sg.TaskModels]:
        """As in the paper: the rate with the lowest loss, and every task as that leaves it."""
        start, rule, options = (method.model, method.space), method.optimizer, dict(self.options)
        if method.trained_lr:
            options["rates"] = [method.trained_lr * 10 ** (i / 3) for i in range(-3, 5)]
        arranged = self.for_steps or (lambda support: support)
        tuning = [(arranged(support), query) for support, query in self.tuning]
        best = sg.tune(*start, tuning, self.loss_fn, optimizer=rule, margin=1, **options)
        supports = [arranged(support) for support, _ in self.test]
        return best, sg.adapt(
            *start, supports, self.loss_fn, best.lr, best.steps, optimizer=rule, guard=False
        )

    def run(self, study: Study, method: Method) -> Row:
        def compute() -> Tensors:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", sg.SubGDWarning)
                warnings.filterwarnings("ignore", ".* tasks diverged")  # the row counts them
                best, fleet = self.tune_and_adapt(method)
            for warning in caught:  # shown with the name of the method that caused it
                study.announce(f"{method.name}: {warning.message}")
            settings = torch.tensor([best.lr, best.steps, len(fleet.diverged)], dtype=torch.float64)
            scores = self.scores_of(fleet, self.test)
            return {"scores": scores, "settings": settings, "tuning": torch.tensor(best.loss)}

        result = study.stage(f"{self.table}: {method.name} from {self.shots} samples", compute)
        lr, steps, diverged = result["settings"].tolist()
        return Row(
            method.name,
            self.shots,
            result["scores"],
            lr,
            int(steps),
            int(diverged),
            table=self.table,
            tuning_loss=float(result["tuning"]),
        )


def learned_prior(
    study: Study, name: str, model: nn.Module, tasks: Callable[[], Any], **options: Any
) -> Method:
    """`learn_prior` as a stage. The method's name is "Learned prior"."""

    def compute() -> Tensors:
        given, start = tasks(), time.process_time()
        prior = sg.learn_prior(model, given, seed=study.seed, **options)
        seconds = torch.tensor(time.process_time() - start)
        study.announce(
            f"{name}: {prior.method} at rank {prior.space.rank}; held out, {prior.errors}"
        )
        directions = prior.space.basis() * prior.space.eigenvalues.sqrt()
        return {**prior.model.state_dict(), "the prior": directions.T.float(), "seconds": seconds}

    found, base = study.stage(f"{name}: learning a prior", compute), copy.deepcopy(model).eval()
    directions, seconds = found.pop("the prior"), float(found.pop("seconds"))
    base.load_state_dict(found)
    space = learned_subspace(len(directions) ** 0.5 * directions, base)
    return Method(PRIOR, base, space, seconds=seconds)


def learned_subspace(
    deltas: Tensor, model: nn.Module, rank: int | None = None, **options: Any
) -> sg.Subspace:
    """Every suite's SubGD gets its subspace here."""
    return sg.Subspace.from_deltas(deltas, model, rank, method="exact", **options)
