"""What `solve` fits, apart from the tasks: the same for later samples, and after a restart."""

from dataclasses import dataclass

from torch import Tensor

from ..engines.admission import admitted, at_base, evaluable, without_idle_samples
from ..engines.flat_model import FlatModel
from ..tasks.form import Form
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
    counts_repeats_once: bool = False  # as it does where the noise is estimated
    noise: NoisePrior | None = None


def solvable(tasks: TaskSet, model: FlatModel) -> TaskSet:
    """In memory, with finite targets, and with inputs that the model can take."""
    takes, tasks = evaluable(model, tasks), without_idle_samples(tasks, at_base(model), True)
    return admitted(tasks, takes, None).in_memory()
