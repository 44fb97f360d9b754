"""Going on from fitted heads to move the body too."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch

from ..engines.losses import LossFn
from ..errors import InputError
from ..fleet.adaptation import adapt
from ..fleet.fleet import Start
from ..fleet.options import Options
from ..fleet.setup import set_up
from ..fleet.start import paired
from ..fleet.task_models import TaskModels
from ..fleet.training import Training, read_training_data
from ..fleet.tuning import Tuning, tune, tune_from
from ..preconditioners.base import Preconditioner
from ..ranks import Ranks
from ..subspace.subspace import Subspace
from ..tasks.form import Tasks
from .head_models import HeadModels, ModelsWithHeads


@torch.inference_mode(False)
def refine(
    heads: HeadModels,
    space: Subspace | Preconditioner | None,
    supports: Tasks,
    loss_fn: LossFn,
    lr: float,
    steps: int,
    *,
    validation: Tasks | None = None,
    **options: Any,
) -> TaskModels:
    """`adapt`, with each task starting from its own fitted head. Body and head both move.

    The result's `deltas` are measured from `heads.base`, so they hold the fitted head too. Its
    `coefficients` and `steps` describe the refinement alone.

    Args:
        heads: from `fit_heads`.
        space: None for plain fine-tuning, or a subspace of `heads.base` for SubGD.
        supports: one for each head, or a mapping with some of the heads' names.
        options: those of `adapt`. A task that diverges keeps its fitted head.
    """
    with Ranks.of(options.get("distributed", False)).together():
        start, supports = _paired(heads, supports, "support sets")
        given = _with_defaults(adapt, heads.base, space, supports, loss_fn, lr, steps, **options)
        setup = set_up(heads.base, space, Options.among(given), start)
        data = read_training_data(
            heads.base, loss_fn, supports, given["weights"], validation, given["validation_weights"]
        )
        return ModelsWithHeads(*Training(setup, *data, loss_fn).result("refining"))


@torch.inference_mode(False)
def tune_refinement(
    heads: HeadModels,
    space: Subspace | Preconditioner | None,
    episodes: Tasks,
    loss_fn: LossFn,
    **options: Any,
) -> Tuning:
    """`tune` for `refine`. `heads` were fitted to the supports of the episodes."""
    start, episodes = _paired(heads, episodes, "episodes")
    given = _with_defaults(tune, heads.base, space, episodes, loss_fn, **options)
    given["start"] = start
    return tune_from(**given)


def _with_defaults(call: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    if "start" in kwargs:
        raise InputError("Refining starts from the heads. Leave start= out.")
    bound = signature(call).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _paired(heads: HeadModels, given: Tasks, what: str) -> tuple[Start | str | None, Tasks]:
    if not isinstance(heads, HeadModels):
        raise InputError(
            f"Refining starts from the result of fit_heads, not from a {type(heads).__name__}. "
            "From one model, use adapt."
        )
    return paired(heads, given, what, of="heads")
