"""Fine-tuning that streams into the decomposition."""

from typing import Any

import torch
from torch import nn

from ..engines.losses import LossFn
from ..errors import InputError
from ..ranks import Distributed, Ranks
from ..subspace.sketch import Sketch
from ..subspace.sources import PIECE_VALUES
from ..subspace.subspace import Subspace
from ..tasks.form import Tasks
from .options import Options
from .setup import set_up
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
    with Ranks.of(distributed).together():
        setup = set_up(model, None, Options.among(locals()))
        data = read_training_data(model, loss_fn, tasks, weights, validation, validation_weights)
        stored = {"weighting": weighting, "scaling": scaling, "dtype": dtype, "backend": backend}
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
