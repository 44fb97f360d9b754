"""Solving some tasks of a fleet again with more samples, or new ones, and no others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, some_of
from ..fleet.table import Columns, TaskTable
from ..tasks.form import Form, Task, Tasks
from ..tasks.names import Name, listed, one_each
from ..tasks.reading import read_tasks
from .fit_checks import unexplained
from .noise import EstimatedNoise, GivenNoise, checked_noise, given_noise
from .problem import solvable
from .records import joined
from .solver import Solver

_READ = "coefficients", "noise", "noise_priors", "records"


def solved_again(
    solver: Solver, table: TaskTable, samples: Tasks, weights: Any, noise: Any
) -> tuple[list[Name], Columns] | None:
    """The names of the tasks that change, and their new columns."""
    problem, prior = solver.problem, solver.problem.noise
    assert prior is not None
    assert problem.form is not None
    if isinstance(samples, Mapping) and weights is not None and not isinstance(weights, Mapping):
        weights = dict(zip(samples, one_each(weights, len(samples), "weights"), strict=True))
    given, given_weights = _by_name(table, samples, "samples"), _by_name(table, weights, "weights")
    new = {name for name in given if isinstance(name, str) and not table.has_task(name)}
    given = {name: task for name, task in given.items() if name in new or not _is_empty(task)}
    if stray := [name for name in given_weights if name not in given]:
        raise InputError(f"The tasks {some_of(stray)} have weights, but no new samples.")
    if not (names := list(given)):
        return None
    rows = [row for row, name in enumerate(names) if name not in new]
    old = table.read([names[row] for row in rows], *_READ)[1]
    earlier: list[Any] = [None] * len(names)
    for row, record in zip(rows, old["records"], strict=True):
        if record.samples is None:
            raise InputError(
                f"This fleet came from a file that holds no samples, so task {names[row]!r} cannot "
                "be extended. Save with samples=True, or remove the task and add it whole."
            )
        earlier[row] = record.samples

    each = [given_weights.get(name) for name in names] if given_weights else None
    tasks = read_tasks(list(given.values()), solver.predictor.dtype, each, names=names)
    problem.form.check_same(tasks.form, tasks.label(0), "the fleet")
    tasks = joined(earlier, solvable(tasks, solver.predictor.model))
    batches = solver.observe(tasks)

    def mixed(of_new: Tensor, of_old: Tensor) -> Tensor:
        values = of_new.repeat(len(names), 1)
        values[rows] = of_old
        return values

    own: GivenNoise
    if (deviations := checked_noise(noise, problem.likelihood)) is not None:
        if prior.kind == "estimated":
            raise InputError(
                "This fleet estimates the noise. Leave noise= out, or give it to solve."
            )
        own = given_noise(deviations, batches, len(prior.scales))
    elif prior.kind == "given by task" and new:
        raise InputError(
            "Each task of this fleet was given its own noise. Pass noise= for new ones."
        )
    elif prior.kind == "estimated":
        log_priors = mixed(prior.log_prior, old["noise_priors"])
        own = EstimatedNoise(prior.scales, log_priors, prior.typical)
    elif prior.kind == "none":
        own = prior.for_others(len(names))
    else:
        own = given_noise(mixed(prior.scales, old["noise"]), batches, len(prior.scales))
    z = mixed(torch.zeros_like(problem.scales).double(), solver.z_of(old["coefficients"]))
    columns = solver.columns(tasks, replace(solver, progress=False).fit(tasks, batches, own, z))
    return names, {**columns, "unexplained": unexplained(columns["misfit"], prior)}


def _by_name(table: TaskTable, given: Any, what: str) -> dict[Name, Any]:
    """Under each task's own name, less the entries that are None."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        given = dict(enumerate(listed(given, "task")))
        if len(given) != len(table):
            raise InputError(
                f"There are {len(table)} tasks and {what} for {len(given)}. Pass one entry per "
                "task, None for a task with nothing new, or a mapping by name."
            )
    names = [str(key) if isinstance(key, str) else table.name_of(key) for key in given]
    if len(set(names)) < len(names):
        raise InputError(
            f"The {what} hold one task twice, by its name and its position. Join them."
        )
    return {n: entry for n, entry in zip(names, given.values(), strict=True) if entry is not None}


def _is_empty(task: Task) -> bool:
    leaves = Form.of(task, None)[1]
    return all(
        hasattr(leaf, "__len__") and getattr(leaf, "ndim", 1) and not len(leaf) for leaf in leaves
    )
