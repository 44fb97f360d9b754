"""The result of `solve`: one model per task, and how sure each is."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, check_number, some_of, warn
from ..files import PathLike
from ..fleet.fleet_file import FleetFile
from ..fleet.task_models import TaskModels
from ..fleet.tasks import Episode, Task, blaming, check_episodes
from . import calibration
from .fit_checks import unexplained
from .gauss_newton import GaussNewton
from .likelihoods import NAMES
from .noise import EstimatedNoise
from .observations import Weights, check_weights, observe
from .samples import Samples
from .solver import Solver, report_trouble
from .subspace_model import SubspaceModel, exactly


def _indices(chosen: Tensor) -> list[int]:
    return chosen.nonzero().flatten().tolist()


class SolvedModels(TaskModels):
    """`TaskModels` with a Laplace posterior for each task.

    Attributes:
        noise: [T, outputs], the targets' standard deviations, given or estimated. None for labels.
        unexplained: the indices of the tasks whose data the subspace cannot explain.
        unconverged: the indices of those that still moved after `max_steps`.
        calibration: the factor that `calibrate` found; at first 1.
    """

    _solver: Solver | None = None  # a loaded fleet has none, and no samples

    def __init__(self, solver: Solver, tasks: Sequence[Task], weights: Weights) -> None:
        self._solver, self._model, self._kind = solver, solver.model, solver.likelihood.name
        self._run_on(solver.model.budget)
        self._basis, self._scales, self.increments = solver.model.basis, solver.model.scales, None
        self.calibration = 1.0
        self._typical_noise: Tensor | None = None
        self._adopt(Samples.of(tasks, weights), solver.fit(tasks, weights))

    def predict(self, inputs: Iterable[Tensor]) -> list[Any]:
        outputs = super().predict(inputs)
        _report_divergence("predictions", outputs)
        return outputs

    def predict_std(self, inputs: Iterable[Tensor], *, noise: bool = True) -> list[Tensor]:
        """The standard deviation of a new target at each of `predict`'s outputs.

        With `noise=False`, that of the function alone. For labels, that of the logits.
        """
        deviations: dict[int, Tensor] = {}
        for rows, _, variances in self._moments(inputs, centered=False):
            if self._kind == "squared":
                by_output = self._predictive[rows].to(variances) ** 2 * noise
                if variances.ndim < 3 or by_output.shape[1] != variances.shape[-1]:
                    by_output = by_output.mean(dim=1, keepdim=True)
                by_output = by_output.view(len(rows), *[1] * (variances.ndim - 2), -1)
                variances = self.calibration**2 * (variances + by_output)
            deviations.update(zip(rows, variances.sqrt(), strict=True))
        ordered = [deviations[row] for row in range(len(self))]
        _report_divergence("error bars", ordered, self.diverged)
        return ordered

    def predict_proba(self, inputs: Iterable[Tensor]) -> list[Tensor]:
        """The classes' probabilities, averaged over the posterior."""
        if self._kind == "squared":
            raise InputError("predict_proba is for labels. Use predict and predict_std.")
        found: dict[int, Tensor] = {}
        several = self._kind == "cross_entropy"
        for rows, logits, variances in self._moments(inputs, centered=several):
            logits = calibration.averaged_logits(logits, variances) / self.calibration
            found.update(
                zip(rows, logits.softmax(-1) if several else logits.sigmoid(), strict=True)
            )
        ordered = [found[row] for row in range(len(self))]
        _report_divergence("probabilities", ordered)
        return ordered

    def update(
        self,
        samples: Iterable[Task | None] | Mapping[int, Task],
        *,
        weights: Iterable[Tensor | None] | Mapping[int, Tensor] | None = None,
    ) -> "SolvedModels":
        """Adds samples, and solves again from where the tasks are. Returns this fleet.

        Args:
            samples: for each task its new (inputs, targets) or None; or a dict of those by index.
            weights: as in `solve`, in the same form as `samples`.
        """
        solver = self._checked_solver("update")
        with exactly(self._scales.device):
            joined = self._samples.plus(samples, weights)
            self._adopt(joined, solver.fit(joined.tasks, joined.weights, self._fit.z))
        return self

    def calibrate(
        self,
        episodes: Iterable[Episode],
        level: float = 0.9,
        *,
        weights: Iterable[tuple[Tensor, Tensor]] | None = None,
    ) -> "SolvedModels":
        """Scales `predict_std`, so that Gaussian intervals of this level cover that share of the
        episodes' queries. For labels it finds a temperature for `predict_proba`.

        Use supports of the fleet's size, from tasks that the subspace was not learned on. Their
        noise also becomes the yardstick of `unexplained`. No weights change. Returns this fleet.

        Args:
            episodes: pairs (support, query), as for `tune`.
            weights: as in `solve`, in a pair (support's, query's) for each episode.
        """
        solver = self._checked_solver("calibrate")
        check_number("level", level, below=1)
        if not level:
            raise InputError("level must be above 0: it is the share that the intervals cover.")
        supports, queries = check_episodes(episodes)
        pairs = None if weights is None else list(weights)
        if pairs and not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise InputError("weights must hold a pair (support's, query's) for each episode.")
        support_weights, query_weights = (
            check_weights(None if pairs is None else [pair[i] for pair in pairs], tasks)
            for i, tasks in enumerate((supports, queries))
        )
        with exactly(self._scales.device):
            # They are given the fleet's belief about the noise, so that their errors are like its.
            ours = self._fit.noise
            fit = solver.fit(supports, support_weights, noise=ours.for_others(len(supports)))
            batches = observe(solver.model, solver.likelihood, queries, query_weights)
            self.calibration = calibration.factor(fit, batches, level)
            if isinstance(ours, EstimatedNoise):
                alone = solver.fit(supports, support_weights, fit.z).noise
                self._typical_noise = alone.deviations.median(dim=0).values
                self.unexplained = _indices(unexplained(self._fit, self._typical_noise))
        return self

    def save(self, path: PathLike, *, error_bars: bool = False) -> None:
        """Writes r numbers a task, for `TaskModels.load`.

        With `error_bars`, up to r² more, for `SolvedModels.load`. No samples are saved.
        """
        if not error_bars:
            return self._save(path, {})
        flags = torch.zeros((2, len(self)), dtype=torch.bool, device="cpu")
        flags[0, self.unexplained], flags[1, self.unconverged] = True, True
        posterior = {
            "contractions": self._contractions,
            "prior_deviations": self._scales,
            "noise": self._predictive.clone() if self.noise is None else self.noise,
            "predictive_noise": self._predictive,
            "calibration": torch.tensor(self.calibration, dtype=torch.float64),
            "likelihood": torch.tensor(NAMES.index(self._kind)),
            "unexplained": flags[0].clone(),
            "unconverged": flags[1].clone(),
        }
        return self._save(path, posterior)

    def _restore(self, file: FleetFile) -> None:
        if "contractions" not in file.tensors:
            raise InputError(
                f"{file.path} holds no error bars. Open it with TaskModels.load, or save it with "
                "error_bars=True."
            )
        super()._restore(file)
        count, rank = self._rows.shape
        self._contractions = file.tensor("contractions", count, None, rank).to(self._rows)
        self._scales = file.tensor("prior_deviations", rank).to(self._rows)
        self._predictive = file.tensor("predictive_noise", count, None).to(self._rows.device)
        self._kind = file.choice("likelihood", NAMES)
        noise = file.tensor("noise", *self._predictive.shape).to(self._predictive)
        self.noise = noise if self._kind == "squared" else None
        self.calibration = float(file.tensor("calibration"))
        self.unexplained = _indices(file.tensor("unexplained", count, dtype=torch.bool))
        self.unconverged = _indices(file.tensor("unconverged", count, dtype=torch.bool))

    def _adopt(self, samples: Samples, fit: GaussNewton) -> None:
        report_trouble(fit)
        self._samples, self._fit, self._predictive = samples, fit, fit.noise.predictive
        self.coefficients = self._rows = (fit.z * self._scales).to(self._scales)
        self.noise = fit.noise.deviations if self._kind == "squared" else None
        self.steps, self.diverged = fit.steps.cpu(), _indices(fit.diverged)
        self.unexplained = _indices(unexplained(fit, self._typical_noise))
        self.unconverged = _indices(fit.moving)
        for stale in ("deltas", "_contractions"):
            vars(self).pop(stale, None)

    def _checked_solver(self, method: str) -> Solver:
        if self._solver is None:
            raise InputError(f"A fleet file holds no samples, which {method} needs. Solve again.")
        return self._solver

    @cached_property
    def _contractions(self) -> Tensor:
        with exactly(self._scales.device):
            return self._fit.contractions()

    @cached_property
    def _model(self) -> SubspaceModel:
        assert self._basis is not None
        return SubspaceModel(self._engine, self._basis, self._scales, self._budget.memory)

    def _moments(
        self, inputs: Iterable[Tensor], centered: bool
    ) -> list[tuple[list[int], Tensor, Tensor]]:
        """Batches of tasks, with their outputs and those outputs' posterior variances."""
        xs, moments = self._checked(inputs), []
        contractions, z = self._contractions, self._rows / self._scales
        with exactly(z.device):
            for rows, stacked in self._batches(xs, self._budget.tasks_in_prediction(xs)):
                with blaming(*rows):
                    f, variances = self._model.moments(
                        z[rows], contractions[rows], stacked, centered
                    )
                variances[[row in self.diverged for row in rows]] = torch.inf
                moments.append((rows, f, variances))
        return moments

    def __repr__(self) -> str:
        return (
            f"SolvedModels(tasks={len(self)}, engine={self.engine!r}, "
            f"unexplained={len(self.unexplained)}, diverged={len(self.diverged)})"
        )


def _report_divergence(what: str, results: Sequence[Tensor], known: Sequence[int] = ()) -> None:
    if torch.cat([result.flatten() for result in results]).isfinite().all():
        return
    broken = [i for i, result in enumerate(results) if not result.isfinite().all()]
    if broken := [task for task in broken if task not in known]:
        warn(
            f"The {what} of tasks {some_of(broken)} are not finite: their models diverge on these "
            "inputs. Give them more samples, or inputs closer to those that they were fitted on."
        )
