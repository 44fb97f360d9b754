"""The loss of one task: the caller's function or the model's own, with or without weights."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..errors import MODEL_ERRORS, InputError
from ..tasks.batch import Batch
from ..tasks.weights import along
from .calling import own_loss_of
from .process_state import quiet_vmap

LossFn = Callable[[Any, Any], Tensor]


def check_loss_fn(loss_fn: object) -> None:
    is_class = isinstance(loss_fn, type) and issubclass(loss_fn, nn.Module)
    if loss_fn is not None and (is_class or not callable(loss_fn)):
        raise InputError(
            f"loss_fn={loss_fn!r} is not a function of (outputs, targets). Pass one such as "
            "torch.nn.functional.mse_loss, or an instance such as torch.nn.MSELoss()."
        )


def one_number(loss: object) -> Tensor:
    if isinstance(loss, int | float) and loss == 0:  # as a loss may answer a batch without targets
        return torch.zeros((), device="cpu")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError("loss_fn must return a tensor of one number. Take the mean.")
    return loss.reshape(())


def size_of_outputs(outputs: Any, _: Any) -> Any:
    """Stands in for a loss where a model is only evaluated, in the trials that choose an engine."""
    parts = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.is_floating_point()]
    return sum((part.float() - 1).square().mean() for part in parts)


def task_loss(loss_fn: LossFn | None, forward: Callable[[Batch], Any], samples: Batch) -> Tensor:
    """`forward` runs the model on one task's samples, or on some of them."""
    if loss_fn is not None:
        return loss_of_outputs(loss_fn, forward(samples), samples)
    if (weights := samples.weights) is not None:
        unweighted = samples.with_weights(None)
        singles = (unweighted[row : row + 1] for row in range(len(weights)))
        losses = torch.stack([task_loss(None, forward, single) for single in singles])
        return (losses.where(weights > 0, 0) * weights.to(losses)).sum()
    if (loss := own_loss_of(forward(samples))) is None:
        raise InputError(
            "loss_fn=None takes the model's own loss, and its outputs have no `loss` of one "
            "number. Put the labels into the batch, or pass a loss_fn and pairs (inputs, targets)."
        )
    return loss


def loss_of_outputs(loss_fn: LossFn, outputs: Any, samples: Batch) -> Tensor:
    """With weights, Σ wᵢ · loss_fn(outputsᵢ, targetsᵢ), where i runs over the weights' entries."""
    if (weights := samples.weights) is None or loss_fn is size_of_outputs:
        return one_number(loss_fn(outputs, samples.copied_targets()))
    leaves, tree = tree_flatten((outputs, samples.targets))
    places = [
        place
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, Tensor) and leaf.shape[: weights.ndim] == weights.shape
    ]
    if not places or places[0] >= len(tree_leaves(outputs)):
        raise ValueError(f"no output starts with the axes {list(weights.shape)} of the weights")

    def of_one(*entries: Tensor) -> Tensor:
        own = dict(zip(places, entries, strict=True))
        parts = [own[i][None] if i in own else leaf for i, leaf in enumerate(leaves)]
        return one_number(loss_fn(*tree_unflatten(parts, tree)))

    # An entry of weight 0 may give NaN, which `where` keeps out of the sum and of its gradient.
    counting = weights > 0
    columns = [
        x.where(along(counting, x), x.detach()).flatten(0, weights.ndim - 1)
        for x in (leaves[place] for place in places)
    ]
    losses = None
    with suppress(*MODEL_ERRORS), quiet_vmap():
        losses = vmap(of_one)(*columns)
    if losses is None:
        losses = torch.stack([of_one(*entries) for entries in zip(*columns, strict=True)])
    return (losses.where(counting.flatten(), 0) * weights.flatten().to(losses)).sum()
