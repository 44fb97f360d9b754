"""Adapting with nothing to tune."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..engines.choice import evaluation_engine
from ..errors import InputError, check_count, check_number
from ..fleet.coverage import MOST_SOLVED_VALUES, covered_by
from ..fleet.predictor import Predictor
from ..fleet.table import TaskTable
from ..subspace.subspace import Subspace
from ..subspace.tiled import TiledBasis
from ..tasks.form import Tasks
from ..tasks.reading import dtype_for, read_tasks
from ..tasks.task_set import TaskSet
from .fit_checks import unexplained, warn_of_neglected_outputs
from .likelihoods import Likelihood
from .meaning import likelihood_for
from .noise import GivenNoise, NoNoise, PooledNoise, channels_of, checked_noise, given_noise
from .observations import Observations
from .problem import Problem, solvable
from .solved import SolvedModels
from .solver import Solver
from .subspace_model import with_exact_derivatives


class _Stop(NamedTuple):
    max_steps: int
    tolerance: float


_ROUGH, _FINE = _Stop(15, 1.0), _Stop(40, 1e-3)


def usual_stop(likelihood: Likelihood, noise_is_given: bool) -> _Stop:
    return _ROUGH if likelihood.name == "squared" and not noise_is_given else _FINE


def solve(
    model: nn.Module,
    space: Subspace,
    supports: Tasks,
    loss_fn: Any = None,
    *,
    noise: float | Tensor | None = None,
    weights: Any = None,
    prior_scale: float | None = None,
    max_steps: int | None = None,
    tolerance: float | None = None,
    memory: str | int | None = None,
    engine: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> SolvedModels:
    """Finds each task's most probable weights θ = θ₀ + V · diag(√λ) · z, with z ~ N(0, I).

    All tasks take damped Gauss-Newton steps at once. `model` runs in eval mode and is not changed.
    It returns one tensor, or a mapping that holds one. What the subspace leaves out stays as it is.

    Args:
        supports: tasks as in `finetune`, with one tensor of targets. The result keeps a copy.
        loss_fn: torch's mse_loss, cross_entropy or binary_cross_entropy_with_logits, or "squared",
            "cross_entropy" or "binary_cross_entropy". By default the first for floating-point
            targets, the second for labels, and the model's own for a collator's batch. "student"
            is regression that withstands outliers. Classes lie on the outputs' last axis.
        noise: the targets' standard deviation: one number, one for each output, or [T, outputs].
            By default it is estimated for each task, with the help of all the others.
        weights: for each task, a tensor with the shape of its targets or of their first axes. It
            multiplies the log-likelihood, so 0 marks a target that was not observed.
        prior_scale: multiplies √λ, for new tasks that lie farther out than the known ones. It is
            1 by default, and must be given for a subspace of increments.
        max_steps, tolerance: a task stops once a step raises its log posterior by less than
            `tolerance`. By default they are 40 and 0.001; or 15 and 1 if the noise is estimated,
            since that estimate's own error moves the solution further.

    The other arguments are those of `finetune`.
    """
    if not isinstance(space, Subspace):
        raise InputError(
            f"solve needs a Subspace as its prior, not a {type(space).__name__}. Make one with "
            "Subspace.from_deltas, or use tune and adapt."
        )
    if prior_scale is None and (count := space.contents.rows_per_task) > 1:
        raise InputError(
            f"The subspace was learned from {count} increments to a task, so as a prior it is far "
            "too narrow. Learn it from whole differences, without record_every, or pass "
            f"prior_scale: about {count} if a task's increments point the same way."
        )
    prior_scale = 1.0 if prior_scale is None else prior_scale
    check_number("prior_scale", prior_scale)
    if not prior_scale:
        raise InputError("prior_scale must be above 0. At 1 the prior is the known tasks' spread.")
    with torch.inference_mode(False):
        read = read_tasks(supports, dtype_for(model), weights)
        _check_affordable(space, read)
        flat, V = covered_by(space, model, device, evaluating=True)
        basis = V.tiled()
    with with_exact_derivatives(flat.device):
        tasks = solvable(read, flat)
        likelihood = likelihood_for(loss_fn, tasks, flat)
        deviations = checked_noise(noise, likelihood)
        usual = usual_stop(likelihood, noise is not None)
        max_steps = usual.max_steps if max_steps is None else max_steps
        tolerance = usual.tolerance if tolerance is None else tolerance
        check_count("max_steps", max_steps, 1)
        check_number("tolerance", tolerance)
        chosen = select(backend, flat.device, flat.dtype, FleetSteps(space.dtype))
        runner = evaluation_engine(engine, model, flat, chosen, tasks, len(tasks))
        scales = (float(prior_scale) * space.spectrum[: space.rank].sqrt()).to(flat.base)
        estimated = likelihood.has_noise and noise is None
        problem = Problem(likelihood, scales, tasks.form, max_steps, tolerance, estimated)
        solver = Solver(problem, Predictor.of(runner, memory, chosen), basis, progress)

        batches = solver.observe(tasks)
        kind, first_noise = noise_for(likelihood, deviations, batches, len(tasks))
        columns = solver.columns(tasks, fit := solver.fit(tasks, batches, first_noise))
        warn_of_neglected_outputs(fit)
        prior = first_noise.prior(kind)
        columns["unexplained"] = unexplained(columns["misfit"], prior)
        solver = replace(solver, problem=replace(problem, noise=prior))
        return SolvedModels(solver, TaskTable(tasks.names, columns))


def _check_affordable(space: Subspace, tasks: TaskSet) -> None:
    """A step of solve takes a dense basis and a pass for each direction. adapt's takes two."""
    if isinstance(space.operator, TiledBasis):
        return
    labels = tasks.tasks[0][len(tasks.form.paths) - 1] if len(tasks) else None
    by_token = tasks.form.collated and labels is not None and labels.ndim > 1
    if by_token or space.size * space.rank > MOST_SOLVED_VALUES:
        cause = "a loss over tokens" if by_token else f"{space.size:,} × {space.rank} values"
        raise InputError(
            f"solve does not run in a {'per-tensor' if space.per_tensor else 'factored'} subspace "
            f"with {cause}: it would need the dense basis, and many times the work of adapt. Use "
            "tune and adapt, or extract one subspace with form='dense'."
        )


def noise_for(
    likelihood: Likelihood, deviations: Tensor | None, batches: list[Observations], count: int
) -> tuple[str, GivenNoise]:
    if not likelihood.has_noise:
        return "none", NoNoise(batches[0].targets.new_ones((count, 1)))
    if deviations is None:
        return "estimated", PooledNoise(batches)
    noise = given_noise(deviations, batches, channels_of(batches))
    by_task = deviations.ndim == 2 and bool((deviations != deviations[0]).any())
    return "given by task" if by_task else "given", noise
