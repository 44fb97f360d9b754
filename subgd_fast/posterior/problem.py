"""What `solve` fits, apart from the tasks: the same for later samples, and after a restart."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engines.admission import admitted, evaluable
from ..engines.calling import prediction_of
from ..engines.engine import agree
from ..engines.flat_model import FlatModel
from ..engines.loop import LoopEngine
from ..errors import MODEL_ERRORS
from ..tasks.form import Form
from ..tasks.reading import without_zero_weights
from ..tasks.task_set import TaskSet
from .likelihoods import Likelihood
from .noise import NoisePrior


@dataclass(frozen=True, eq=False)
class Problem:
    likelihood: Likelihood
    scales: Tensor  # [r]: the coefficients are these times z
    # A file of version 1 has none of the following.
    form: Form | None = None
    max_steps: int = 0
    tolerance: float = 0
    noise: NoisePrior | None = None


def solvable(tasks: TaskSet, model: FlatModel) -> TaskSet:
    """In memory, with finite targets, and with inputs that the model can take."""
    takes, dropped = evaluable(model, tasks), without_zero_weights(tasks, allow_none=True)
    dropped = admitted(dropped, takes, None)
    if dropped.lengths != tasks.lengths and _samples_interact(LoopEngine(model, None), dropped):
        return admitted(tasks, takes, None).in_memory()
    return dropped.in_memory()


def _samples_interact(loop: LoopEngine, tasks: TaskSet) -> bool:
    """As when axis 0 is a recurrent model's time. A sample of weight 0 must then stay."""
    batch, base = tasks.piece(0, slice(8), loop.model.device), loop.model.base[None]
    one_more = batch.map(lambda part: torch.cat([part[:, -1:], part], dim=1))
    with suppress(*MODEL_ERRORS):
        alone, together = (
            prediction_of(loop.outputs(base, some)[0], tasks.form.output_key)
            for some in (batch, one_more)
        )
        return not agree(
            together[None, 1:].double(), alone[None].double(), loop.model.tolerance / 100
        )
    return True
