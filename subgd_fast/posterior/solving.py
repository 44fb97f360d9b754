"""Adapting with nothing to tune."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.reference import least_squares_ops
from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..errors import InputError, check_count, check_number
from ..fleet.evaluation import evaluation_engine
from ..fleet.flat_model import FlatModel
from ..fleet.tasks import Task, check_tasks
from ..subspace.subspace import Subspace
from .likelihoods import likelihood_for
from .observations import check_weights
from .solved import SolvedModels
from .solver import Solver, checked_noise
from .subspace_model import SubspaceModel, exactly


class _Stop(NamedTuple):
    max_steps: int
    tolerance: float


_ROUGH, _FINE = _Stop(15, 1.0), _Stop(40, 1e-3)


def solve(
    model: nn.Module,
    space: Subspace,
    supports: Iterable[Task],
    loss_fn: Any = None,
    *,
    noise: float | Tensor | None = None,
    weights: Iterable[Tensor] | None = None,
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

    All tasks take damped Gauss-Newton steps at once. `model` runs in eval mode, must return one
    tensor, and is not changed.

    Args:
        supports: pairs (inputs, targets) of any lengths, with samples on axis 0.
        loss_fn: torch's mse_loss, cross_entropy or binary_cross_entropy_with_logits, or "squared",
            "cross_entropy" or "binary_cross_entropy". By default the first for floating-point
            targets, and the second for labels. Classes lie on the outputs' last axis.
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
        tasks = check_tasks(supports)
        weights = check_weights(weights, tasks)
        likelihood = likelihood_for(loss_fn, [y for _, y in tasks])
        given_noise = checked_noise(noise, likelihood)
        usual = _ROUGH if likelihood.name == "squared" and noise is None else _FINE
        max_steps = usual.max_steps if max_steps is None else max_steps
        tolerance = usual.tolerance if tolerance is None else tolerance
        check_count("max_steps", max_steps, 1)
        check_number("tolerance", tolerance)
        flat = FlatModel(model, device)
        basis = space.for_model(model).storage.to(flat.device)
        chosen = select(backend, flat.device, flat.dtype, FleetSteps(space.dtype))
        scales = (float(prior_scale) * space.spectrum[: space.rank].sqrt()).to(flat.base)
    with exactly(flat.device):
        runner = evaluation_engine(engine, model, flat, chosen, [x for x, _ in tasks])
        in_subspace = SubspaceModel(runner, basis, scales, memory)
        ops = least_squares_ops(chosen)
        solver = Solver(ops, in_subspace, likelihood, given_noise, max_steps, tolerance, progress)
        return SolvedModels(solver, tasks, weights)
