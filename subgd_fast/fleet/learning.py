"""Fine-tuning that streams into the decomposition."""

import math
from typing import Any

import torch
from torch import nn

from ..checkpoints.peft_model import live_adapter
from ..engines.losses import LossFn
from ..errors import InputError, check_choice
from ..ranks import Distributed, Ranks
from ..subspace.live_adapters import from_live_adapters
from ..subspace.planning import Options as Decomposing
from ..subspace.sketch import Sketch
from ..subspace.sources import PIECE_VALUES
from ..subspace.subspace import Subspace
from ..tasks.form import Tasks
from ..tasks.task_set import TaskSet
from .options import Options
from .setup import Setup, set_up
from .training import Training, read_training_data


@torch.inference_mode(False)
def learn_subspace(
    model: nn.Module,
    tasks: Tasks,
    loss_fn: LossFn | None,
    steps: int = 300,
    lr: float = 1e-3,
    batch_size: int | None = None,
    *,
    rank: int,
    memory: str | int | None = None,
    optimizer: str = "adam",
    weights: Any = None,
    validation: Tasks | None = None,
    validation_weights: Any = None,
    patience: int = 10,
    validate_every: int = 10,
    record_every: int | None = None,
    seed: int = 0,
    oversampling: int | None = None,
    weighting: str = "eigenvalue",
    scaling: str = "sum",
    dtype: torch.dtype | str | None = None,
    form: str = "dense",
    per_tensor: bool = False,
    compress: int | None = None,
    engine: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
    distributed: Distributed = False,
    progress: bool | None = None,
) -> Subspace:
    """`finetune` and a `Sketch` in one: each chunk's differences are added and then let go.

    `memory` covers the fine-tuning, the sketch and the result. With `record_every`, the increments
    are decomposed in place of the end-to-end differences. Tasks that diverge are left out.
    The result's `engine` and `engine_reason` say what fine-tuned them. With `distributed`, the
    ranks divide the sketch as well as the tasks.

    The subspace lies in the parameters that are trained, which for a PeftModel are LoRA's A and B.
    With form="factored" it lies in the base's weights instead, and is the one that
    `Subspace.from_checkpoints` would make of the tasks' adapters. That form takes `per_tensor` and
    `compress`, and holds all adapters beside `memory`.
    """
    with (ranks := Ranks.of(distributed)).together():
        check_choice("form", form, ("dense", "factored"))
        setup = set_up(model, None, Options.among(locals()))
        data = read_training_data(model, loss_fn, tasks, weights, validation, validation_weights)
        stored = {"weighting": weighting, "scaling": scaling, "dtype": dtype, "backend": backend}
        if form == "factored":
            kind = {"form": form, "per_tensor": per_tensor, "compress": compress, "device": device}
            wanted = Decomposing.of(rank, stored | kind)
            return _factored(setup, data, loss_fn, wanted, ranks)
        if per_tensor or compress is not None:
            raise InputError(
                "per_tensor and compress need form='factored' here. For a dense per-tensor "
                "subspace, pass finetune(...).deltas to Subspace.from_deltas."
            )
        where, size = setup.flat.device, setup.flat.layout.size
        sketch = Sketch(
            model, rank, oversampling=oversampling, device=where, distributed=distributed, **stored
        )
        # The sketch, its temporaries, and the basis and mean that come out of it.
        reserved = sketch.nbytes + 8 * min(sketch.nbytes // 4, PIECE_VALUES) + 4 * size * (rank + 2)
        training = Training(setup, *data, loss_fn, reserved_bytes=reserved)
        differences = len(data[0]) * (len(setup.options.recorded_steps) or 1)
        if rank > differences:
            raise InputError(
                f"rank={rank} is above the number of tasks, {differences}. Ask for at most that."
            )

        for _, outcome in training.run("fine-tuning", fate="are left out"):
            rows = outcome.rows if record_every is None else outcome.increments
            sketch.update(rows[~outcome.diverged] if outcome.diverged.any() else rows)
            del outcome, rows
        space = sketch.subspace()
        space.engine, space.engine_reason = training.engine.name, training.engine.reason
        return space


def _factored(
    setup: Setup,
    data: tuple[TaskSet, TaskSet | None],
    loss_fn: LossFn | None,
    options: Decomposing,
    ranks: Ranks,
) -> Subspace:
    flat, model, tasks = setup.flat, setup.model, data[0]
    if setup.options.record_every is not None:
        raise InputError("The factored form takes whole adapters. Leave record_every out.")
    live_adapter(model, {}, "The model")  # refuses what is no plain LoRA, before the long work
    options.check_rank(len(tasks), math.inf)
    training, trained = Training(setup, *data, loss_fn), []
    for some, outcome in training.run("fine-tuning", fate="are left out"):
        weights = outcome.rows.add_(flat.base).cpu()
        for task, row, diverged in zip(
            range(len(tasks))[some], weights, outcome.diverged, strict=True
        ):
            if not diverged:
                trained.append((tasks.label(task), flat.layout.unflatten(row)))
    options.check_rank(len(trained), math.inf)
    space = from_live_adapters(model, trained, options, ranks, setup.options.progress)
    space.engine, space.engine_reason = training.engine.name, training.engine.reason
    return space
