"""`learn_prior`: its arguments, its engines and the order of its stages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..engines.admission import trainable_on
from ..engines.budget import Budget
from ..engines.choice import Work, choose_engine, evaluation_engine
from ..engines.flat_model import FlatModel
from ..errors import InputError, check_choice, check_count, check_number, check_seed
from ..fleet.coverage import MOST_SOLVED_VALUES
from ..posterior.meaning import likelihood_for
from ..posterior.subspace_model import with_exact_derivatives
from ..progress import progress_bar
from ..subspace.subspace import Subspace
from ..tasks.form import Tasks
from ..tasks.reading import dtype_for, read_tasks
from ..tasks.sampling import check_alike
from .baselines import Baselines
from .drawing import FEWEST_TASKS, Drawing, with_like_weights
from .evidence import TASKS_PER_STEP, EvidenceAscent
from .judging import Judge, Solving
from .linear_family import Family
from .mean_losses import mean_loss, noise_power
from .second_order import targets_per_sample
from .stages import LEARNED, OFFSETS, SVD, Stages

_RANK = 16


@dataclass(frozen=True)
class LearnedPrior:
    """Use it as in `sg.solve(prior.model, prior.space, supports)`."""

    model: nn.Module = field(repr=False)  # a copy, in eval mode
    space: Subspace
    method: str  # "evidence bound", "second order" or "fine-tune and SVD"
    errors: dict[str, float]  # on held-out tasks, after `solve`
    engine: str
    engine_reason: str = field(repr=False)


def learn_prior(
    model: nn.Module,
    tasks: Tasks,
    loss_fn: Any = None,
    rank: int | None = None,
    *,
    weights: Any = None,
    shots: int | Sequence[int] = (5, 20),
    order: str = "random",
    steps: int = 2400,
    lr: float | None = None,
    batch_size: int | None = None,
    compare: bool = True,
    second_order: bool = True,
    seed: int = 0,
    memory: str | int | None = None,
    engine: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> LearnedPrior:
    """Learns θ₀ and A so that every task is θ₀ + A z, with z ~ N(0, I). `model` is not changed.

    A fifth of the tasks is held out to choose the rank, the steps and the method, and is learned
    from at the end. If fine-tuning and the SVD do better there, their result is returned.

    Args:
        model: untrained or trained. Its trainable parameters are θ.
        tasks, loss_fn, weights: as in `solve`. The tasks' samples must have one shape.
        rank: the most directions. None chooses up to 16.
        shots: the support sizes that it is judged at. Give those that you expect.
        order: "time" judges with each task's first samples as the support.
        steps: at most so many of the evidence bound, each on 32 tasks. The baselines' follow it.
        lr: Adam's rate. By default the highest that suits the pooled model, from 0.004 down.
        batch_size: a task's samples in a step. By default 32, or down to 8 long sequences.
        compare: False spares the simpler methods, and so the fallback on them. It needs `lr`.
        second_order: False spares the finish for noiseless data, which takes tens of seconds.

    The other arguments are those of `finetune`.
    """
    sizes = [shots] if not isinstance(shots, Sequence) else list(shots) or [0]
    for name, value in (("rank", rank), ("batch_size", batch_size)):
        if value is not None:
            check_count(name, value, 1)
    check_count("steps", steps, 1)
    for size in sizes:
        check_count("shots", size, 1)
    check_choice("order", order, ("random", "time"))
    check_seed(seed)
    if lr is not None:
        check_number("lr", lr)
    elif not compare:
        raise InputError("compare=False leaves no pooled model to choose the rate by. Pass lr.")
    with torch.inference_mode(False):
        flat, read = FlatModel(model, device), read_tasks(tasks, dtype_for(model), weights)
        evaluated = FlatModel(model, device, evaluating=True)
    _check_size(len(read), flat.layout.size, rank)

    with with_exact_derivatives(flat.device):
        read.form.check_one_target()
        likelihood, key = likelihood_for(loss_fn, read, evaluated), read.form.output_key
        loss, generator = mean_loss(likelihood, key), torch.Generator().manual_seed(seed)
        batch_size = batch_size or min(max(256 // targets_per_sample(read), 8), 32)
        pool = with_like_weights(trainable_on(flat, loss, read, batch_size))
        check_alike(pool)
        drawing, chosen = (
            Drawing(pool, generator),
            select(backend, flat.device, flat.dtype, FleetSteps()),
        )
        known, held_out = drawing.split()

        work = Work(loss, pool, TASKS_PER_STEP, batch_size)
        work.examples = [drawing.full_batch(known[0], batch_size)]  # short tasks repeat samples
        trainer = choose_engine(engine, model, flat, chosen, work)
        episodes = [drawing.episodes(held_out, n, 2 * batch_size, order == "time") for n in sizes]
        runner = evaluation_engine(engine, model, evaluated, chosen, episodes[0][0], len(pool))
        solving = Solving(Budget(runner, memory), chosen, likelihood, key)
        judge = Judge(solving, Family.at(flat.base), episodes)

        passed_on = {"memory": memory, "engine": engine, "backend": backend, "progress": False}
        baselines = Baselines(flat, loss, steps, batch_size, {**passed_on, "seed": seed})
        stages = Stages(drawing, solving, judge, baselines, generator)
        errors: dict[str, float] = {}
        if compare or lr is None:
            errors, lr = stages.rivals(known, lr, rank)
        ascent = EvidenceAscent(
            trainer, chosen, noise_power(likelihood), rank or _RANK, lr, batch_size, generator
        )
        with progress_bar("learning a prior", steps, " steps", progress) as bar:
            best = stages.ascend(ascent, known, bar.update)
        best = best if rank else stages.with_lowest_rank(best, known)
        if second_order and likelihood.name == "squared":
            plain = errors[OFFSETS] if compare else judge.error_with_offsets(best.family.base)
            best = stages.finish(best, known) if stages.is_noiseless(best, known, plain) else best

        errors, everything = {LEARNED: best.error, **errors}, held_out + known
        if not compare or best.error < errors[SVD]:
            family, method = stages.on_all_tasks(ascent, best, everything), best.method
        else:
            family, method = stages.svd_route(everything, lr, rank), SVD
        result = flat.with_weights(family.base)
        return LearnedPrior(
            result, family.subspace(result), method, errors, trainer.name, trainer.reason
        )


def _check_size(tasks: int, weights: int, rank: int | None) -> None:
    if tasks < FEWEST_TASKS:
        raise InputError(
            f"learn_prior needs at least {FEWEST_TASKS} tasks, to hold some out, and there are "
            f"{tasks}. Pass more, or use learn_subspace."
        )
    if weights * max(rank or 0, _RANK) > MOST_SOLVED_VALUES:
        raise InputError(
            f"A prior over {weights:,} weights is too large: it may hold {MOST_SOLVED_VALUES:,} "
            "values. Freeze most of the model, lower the rank, or use learn_subspace and adapt."
        )
