"""Fine-tuning that streams into the decomposition."""

from collections.abc import Iterable

import torch
from torch import nn

from ..errors import InputError
from ..ranks import Distributed, Ranks
from ..subspace.sketch import Sketch
from ..subspace.sources import PIECE_VALUES
from ..subspace.subspace import Subspace
from .finetuning import finetuning_update
from .flat_model import FlatModel
from .schedule import Schedule
from .tasks import LossFn, Task
from .training import Training


@torch.inference_mode(False)
def learn_subspace(
    model: nn.Module,
    tasks: Iterable[Task],
    loss_fn: LossFn,
    steps: int = 300,
    lr: float = 1e-3,
    batch_size: int | None = None,
    *,
    rank: int,
    memory: str | int | None = None,
    optimizer: str = "adam",
    validation: Iterable[Task] | None = None,
    patience: int = 10,
    validate_every: int = 10,
    record_every: int | None = None,
    seed: int = 0,
    oversampling: int | None = None,
    weighting: str = "eigenvalue",
    scaling: str = "sum",
    dtype: torch.dtype | str = torch.float32,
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
    """
    ranks = Ranks.of(distributed)
    with ranks.together():
        schedule = Schedule(steps, lr, batch_size, patience, validate_every, seed, record_every)
        flat = FlatModel(model, device)
        update = finetuning_update(optimizer, flat, backend)
        options = {"weighting": weighting, "scaling": scaling, "dtype": dtype, "backend": backend}
        sketch = Sketch(
            model,
            rank,
            oversampling=oversampling,
            device=flat.device,
            distributed=distributed,
            **options,
        )
        # The sketch, its temporaries, and the basis and mean that come out of it.
        reserved = (
            sketch.nbytes
            + 8 * min(sketch.nbytes // 4, PIECE_VALUES)
            + 4 * flat.layout.size * (rank + 2)
        )
        training = Training(
            model,
            flat,
            update,
            tasks,
            validation,
            loss_fn,
            schedule,
            engine,
            memory,
            reserved,
            ranks,
        )
        differences = training.count * (len(schedule.recorded_steps) or 1)
        if rank > differences:
            raise InputError(
                f"rank={rank} is above the number of tasks, {differences}. Ask for at most that."
            )

        for _, outcome in training.run("fine-tuning", progress, fate="are left out"):
            rows = outcome.deltas if record_every is None else outcome.increments
            sketch.update(rows[~outcome.diverged] if outcome.diverged.any() else rows)
            del outcome, rows
        space = sketch.subspace()
        space.engine, space.engine_reason = training.engine.name, training.engine.reason
        return space
