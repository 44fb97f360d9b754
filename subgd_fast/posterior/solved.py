"""The result of `solve`: one model per task, and how sure each is."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, check_number, some_of, warn
from ..files import PathLike
from ..fleet.fleet import Contents, Parts, all_finite
from ..fleet.table import Columns, TaskTable
from ..fleet.task_models import TaskModels, positions_where
from ..storage.container import StoredFile
from ..subspace.tiled import TiledBasis
from ..tasks.buckets import group_by
from ..tasks.form import Form, Tasks
from ..tasks.names import Name
from ..tasks.reading import read_episodes
from ..tasks.task_set import TaskSet
from ..tasks.weights import along
from . import calibration, solved_file
from .calibration import Curve
from .fit_checks import unexplained
from .likelihoods import Likelihood
from .noise import NoisePrior, PooledNoise
from .problem import solvable
from .solver import Solver
from .subspace_model import with_exact_derivatives
from .updating import solved_again

# Of outputs, their variances, the noise and the calibration.
_Finish = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class SolvedModels(TaskModels):
    """`TaskModels` with a Laplace posterior for each task.

    Attributes:
        calibration: the factor that `calibrate` found for its episodes' size; at first 1.
    """

    def __init__(
        self, solver: Solver, table: TaskTable, calibration: float = 1.0, curve: Curve | None = None
    ) -> None:
        super().__init__(solver.predictor, solver.basis, table)
        self._solver, self.calibration, self._curve = solver, calibration, curve or Curve()

    @property
    def noise(self) -> Tensor | None:
        """[T, outputs]: the targets' standard deviations, given or estimated. None for labels."""
        return self._table.column("noise") if self._likelihood.has_noise else None

    @property
    def unexplained(self) -> list[int]:
        """The positions of the tasks whose data the subspace cannot explain."""
        return positions_where(self._table.column("unexplained"))

    @property
    def unconverged(self) -> list[int]:
        """The positions of the tasks that still moved after `max_steps`."""
        return positions_where(self._table.column("unconverged"))

    def predict(self, inputs: Any) -> Any:
        return _reporting_divergence("predictions", super().predict(inputs))

    def predict_std(self, inputs: Any, *, noise: bool = True) -> Any:
        """The standard deviation of a new target at each of `predict`'s outputs.

        With `noise=False`, that of the function alone. For labels, that of the logits.
        """

        def deviations(_: Tensor, variances: Tensor, predictive: Tensor, factors: Tensor) -> Tensor:
            if not self._likelihood.has_noise:
                return variances.sqrt()
            by_output = (predictive * noise) ** 2
            if variances.ndim < 3 or by_output.shape[1] != variances.shape[-1]:
                by_output = by_output.mean(dim=1, keepdim=True)
            by_output = by_output.view(len(variances), *[1] * (variances.ndim - 2), -1)
            return factors * (variances + by_output).sqrt().to(variances)

        return self._from_moments("error bars", inputs, deviations, centered=False)

    def predict_proba(self, inputs: Any) -> Any:
        """The classes' probabilities, averaged over the posterior."""
        if self._likelihood.has_noise:
            raise InputError("predict_proba is for labels. Use predict and predict_std.")
        several = self._likelihood.name == "cross_entropy"

        def probabilities(logits: Tensor, variances: Tensor, _: Tensor, factors: Tensor) -> Tensor:
            logits = calibration.centered(logits) if several else logits
            logits = calibration.averaged_logits(logits, variances) / factors
            return logits.softmax(-1) if several else logits.sigmoid()

        return self._from_moments("probabilities", inputs, probabilities, centered=several)

    def update(
        self, samples: Tasks, *, weights: Any = None, noise: float | Tensor | None = None
    ) -> "SolvedModels":
        """Adds samples to tasks, or new tasks, and solves only those. Returns this fleet.

        The calibration follows each task's new size. What the first tasks have shown about the
        noise stays.

        Args:
            samples: a mapping from names or positions to samples, in which an unknown name is a
                new task. Or a sequence with samples, or None, for every task.
            weights: as in `solve`, in the same form as `samples`.
            noise: for these tasks, if `solve` was given the noise. By default it stays.
        """
        with self._table.changing, with_exact_derivatives(self._predictor.model.device):
            self._checked_problem("update")
            if changed := solved_again(self._solver, self._table, samples, weights, noise):
                self._table.write(*changed)
                self._warn_if_outgrown(changed[1]["misfit"])
        return self

    def calibrate(
        self, episodes: Tasks, level: float = 0.9, *, weights: Any = None
    ) -> "SolvedModels":
        """Scales `predict_std`, so that Gaussian intervals of this level cover that share of the
        episodes' queries. For labels it finds a temperature for `predict_proba`.

        Use tasks that the subspace was not learned on. Queries also serve as larger supports, so
        make them as long as the fleet's tasks will grow. The episodes' noise becomes the yardstick
        of `unexplained`. No weights change. Returns this fleet.

        Args:
            episodes: pairs (support, query), as for `tune`.
            weights: as in `solve`, in a pair (support's, query's) for each episode.
        """
        (form, prior), model = self._checked_problem("calibrate"), self._predictor.model
        check_number("level", level, below=1)
        if not level:
            raise InputError("level must be above 0: it is the share that the intervals cover.")
        with self._table.changing, with_exact_derivatives(model.device):
            solver, sets = self._solver, read_episodes(episodes, self._predictor.dtype, weights)
            for tasks in sets:
                form.check_same(tasks.form, tasks.label(0), "the fleet")
            supports, queries = (solvable(tasks, model) for tasks in sets)
            # They are given the fleet's belief about the noise, so that their errors are like its.
            batches = solver.observe(supports)
            fit = solver.fit(supports, batches, prior.for_others(len(supports)))
            own = calibration.scored(fit, solver.observe(queries))
            factor_of = partial(calibration.factor, self._likelihood, level=level)
            factor, others = factor_of(own), []
            for some, rest in calibration.cut_anew(supports, queries):
                with suppress(InputError):  # the model may take only so many samples
                    again = solver.fit(some, solver.observe(some), prior.for_others(len(some)))
                    others += calibration.scored(again, solver.observe(rest))
            self.calibration, self._curve = factor, calibration.curve(own, others, factor_of)
            self._warn_if_outgrown(self._table.column("misfit"))
            if prior.kind == "estimated":
                alone = solver.fit(supports, batches, PooledNoise(batches), fit.z).noise
                prior = prior.measured_by(alone.deviations.median(dim=0).values)
                self._solver = replace(solver, problem=replace(solver.problem, noise=prior))
                flags = unexplained(self._table.column("misfit"), prior)
                self._table.write(range(len(self)), {"unexplained": flags})
        return self

    def save(self, path: PathLike, *, error_bars: bool = False, samples: bool = False) -> None:
        """Writes r numbers a task, for `TaskModels.load`.

        `error_bars` adds up to r² more, for `SolvedModels.load`. `samples` adds those and the
        tasks' samples, so that `update` can extend a task after loading.
        """

        def stored(names: list[Name], columns: Columns) -> Contents:
            if not error_bars and not samples:
                return {}, {name: columns[name] for name in solved_file.PLAIN_COLUMNS}
            if samples and any(record.samples is None for record in columns["records"]):
                raise InputError(
                    "This fleet came from a file that holds no samples. Save it with "
                    "error_bars=True."
                )
            with with_exact_derivatives(self._predictor.model.device):
                self._solver.complete(names, columns)
            return solved_file.stored(
                self._solver.problem, columns, self.calibration, self._curve, samples
            )

        self._save(path, stored)

    @classmethod
    def _restored(cls, file: StoredFile, parts: Parts) -> "SolvedModels":
        predictor, basis, names, columns = parts
        problem, more, factor, curve = solved_file.restored(file, columns["coefficients"])
        if not isinstance(basis, TiledBasis):
            raise file.damaged("error bars without a subspace")
        return cls(
            Solver(problem, predictor, basis), TaskTable(names, columns | more), factor, curve
        )

    @property
    def _likelihood(self) -> Likelihood:
        return self._solver.problem.likelihood

    def _warn_if_outgrown(self, misfit: Tensor) -> None:
        if self._curve.outgrown(misfit[:, 2]).any():
            warn(
                f"Some tasks have far more than the {self._curve.counts[-1]:.0f} observations up "
                "to which the fleet is calibrated, so their error bars may not hold. Calibrate on "
                "episodes with longer queries."
            )

    def _checked_problem(self, method: str) -> tuple[Form, NoisePrior]:
        problem = self._solver.problem
        if problem.form is None or problem.noise is None:
            raise InputError(
                f"A fleet file of version 1 holds no samples and no settings, which {method} "
                "needs. Solve again, and save with samples=True."
            )
        return problem.form, problem.noise

    def _from_moments(self, what: str, inputs: Any, finish: _Finish, centered: bool) -> Any:
        needed = ["coefficients", "diverged", "noise", "predictive_noise", "records"]
        needed += [name for name in ("correlation_lengths", "misfit") if name in self._table]
        known: list[int] = []  # to have diverged, which `solve` has reported
        with with_exact_derivatives(self._predictor.model.device):
            results = self._answer(inputs, partial(self._moments, finish, centered, known), *needed)
        return _reporting_divergence(what, results, known)

    def _moments(
        self,
        finish: _Finish,
        centered: bool,
        diverged: list[int],
        inputs: TaskSet,
        columns: Columns,
    ) -> Mapping[int, Tensor]:
        solver, records, results = self._solver, columns["records"], dict[int, Tensor]()
        solver.complete(list(inputs.names), columns)
        diverged += positions_where(columns["diverged"])
        model, z = solver.model(inputs), columns["coefficients"] / solver.problem.scales
        counts = columns["misfit"][:, 2] if "misfit" in columns else z.new_ones(len(z))
        factors = self._curve.factors(self.calibration, counts)
        for tasks, whole in self._predictor.batches(inputs):
            # Padding to another task's size would change the rounding.
            sizes = [len(records[task].contraction) for task in tasks]
            for rows in group_by(sizes.__getitem__, range(len(tasks))):
                some = [tasks[row] for row in rows]
                batch = (
                    whole if len(some) == len(tasks) else whole[torch.tensor(rows, device="cpu")]
                )
                K = torch.stack([records[task].contraction for task in some])
                f = model.outputs(z[some], batch, (inputs, some)).to(z)
                variances = model.variances(z[some], K, batch, f.shape, centered)
                variances[columns["diverged"][some]] = torch.inf
                found = finish(
                    f, variances, columns["predictive_noise"][some], along(factors[some].to(f), f)
                )
                results.update(zip(some, found, strict=True))
        return results

    def __repr__(self) -> str:
        return (
            f"SolvedModels(tasks={len(self)}, engine={self.engine!r}, "
            f"unexplained={len(self.unexplained)}, diverged={len(self.diverged)})"
        )


def _reporting_divergence(what: str, results: Any, known: Sequence[int] = ()) -> Any:
    by_name = results if isinstance(results, dict) else dict(enumerate(results))
    if set(map(type, by_name.values())) == {Tensor} and all_finite(
        torch.cat([result.flatten() for result in by_name.values()])
    ):
        return results
    places = set(range(len(by_name))).difference(known)
    if broken := [
        n for i, (n, x) in enumerate(by_name.items()) if i in places and not all_finite(x)
    ]:
        warn(
            f"The {what} of tasks {some_of(broken)} are not finite: their models diverge on these "
            "inputs. Give them more samples, or inputs closer to those that they were fitted on."
        )
    return results
