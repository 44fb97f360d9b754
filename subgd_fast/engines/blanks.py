"""Batches with nothing to learn from. A mean over no targets is NaN, and that is no divergence."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import MODEL_ERRORS
from ..tasks.batch import Batch
from .engine import Engine

Results = tuple[Tensor, ...]  # the losses [B], after any gradients [B, n]

_SAMPLES_TRIED_ALONE = 4


def sound_gradients(
    engine: Engine, theta: Tensor, batch: Batch, step: int
) -> tuple[Tensor, Tensor]:
    """`engine.gradients`, with its blanks mended."""

    def evaluate(weights: Tensor, some: Batch) -> Results:
        return engine.gradients(weights, some, step)

    grads, losses = mended(evaluate(theta, batch), engine, evaluate, batch)
    return grads, losses


def mended(
    results: Results, engine: Engine, evaluate: Callable[[Tensor, Batch], Results], batch: Batch
) -> Results:
    """A blank batch gets a loss of 0. Its gradient is 0 too, unless other terms give it one."""
    *grads, losses = results
    if float(losses.abs().min()) > 0:  # which NaN is not
        return results
    if grads:  # the root of a mean that a clamp has made 0 has no finite slope
        grads[0][losses == 0] = grads[0][losses == 0].nan_to_num(0, 0, 0)
    for row in losses.isnan().nonzero()[:, 0].tolist():
        own = batch[row : row + 1]
        if grads and not grads[0][row].any():  # as under torch's own losses
            losses[row] = 0
        elif is_blank(engine, own):
            if grads and not grads[0][row].isfinite().all():
                if evaluate(engine.origin[None], own)[0].isfinite().all():
                    continue  # so the weights are at fault
                grads[0][row] = 0
            losses[row] = 0
    return results


def mended_unseen(results: Results) -> Results:
    """What `mended` can do without a look at any value: the blanks of torch's own losses."""
    *grads, losses = results
    if not grads:
        return results
    return grads[0], losses.masked_fill(losses.isnan() & ~grads[0].any(dim=1), 0)


def is_blank(engine: Engine, one_task: Batch) -> bool:
    """Whether the base gives finite outputs and a loss of NaN, also on each sample alone. A bad
    sample spoils a batch too, but not the others in it."""
    base, length = engine.origin[None], one_task.fields[0].shape[1]
    length = length if one_task.counts is None else int(one_task.counts)
    plain = replace(one_task.with_weights(None), counts=None)
    rows = range(0, length, -(-length // _SAMPLES_TRIED_ALONE))
    with suppress(*MODEL_ERRORS):
        for some in (one_task, *(plain.samples(slice(row, row + 1)) for row in rows)):
            if not engine.losses(base, some).isnan():
                return False
        outputs = tree_leaves(engine.outputs(base, plain.only_inputs()))
        return not any(isinstance(x, Tensor) and x.ndim and torch.isnan(x).any() for x in outputs)
    return False
