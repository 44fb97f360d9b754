"""The whole method on sinusoids, against a loop over tasks and against vmap."""

from functools import partial

import torch
from torch.func import vmap
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..harness.race import OURS, Contender, Race, Setting, typical_row_error
from ..peers.cells import compile_fully
from ..peers.fleets import Training, loss_of, vmapped_gradients
from ..peers.pipelines import Outcome, Pipeline
from .sinusoids import draw, flops_of_a_step, pretrained, stacked

_SHOTS, _QUERIES, _BATCH, _LR = 5, 100, 64, 1e-3
_RATES = [0.02 * 10 ** (i / 3) for i in range(8)]
_LOOPED_PART = 50

# Hundreds of Adam steps on a ReLU network amplify rounding, and all later stages inherit that.
_TOLERANCE = 0.05


def pipeline(setting: Setting, T: int, steps: int, r: int, episodes: int, new: int) -> Race:
    """Fine-tunes T tasks for `steps` steps, tunes eight rates over up to 200 steps on `episodes`
    others, and adapts to `new` more."""
    model, (tasks,), max_steps = pretrained(), draw(T, 1024), min(steps, 200)
    tuning, (supports, queries) = draw(episodes, _SHOTS, _QUERIES), draw(new, _SHOTS, _QUERIES)
    inputs, targets = stacked(queries)

    def ours() -> Outcome:
        deltas = sg.finetune(model, tasks, mse_loss, steps, _LR, _BATCH).deltas
        space = sg.Subspace.from_deltas(deltas, model, r)
        pairs = zip(*tuning, strict=True)
        # The peers have no margin and no guard, and all must give the same answer.
        best = sg.tune(
            model, space, pairs, mse_loss, rates=_RATES, max_steps=max_steps, widen=False, margin=1
        )
        fleet = sg.adapt(model, space, supports, mse_loss, best.lr, best.steps, guard=False)
        losses = (torch.stack(fleet.predict(inputs)) - targets).square().mean(dim=(1, 2))
        return Outcome(deltas, (space.basis(), space.weights), best.lr, best.steps, losses)

    peer = Pipeline(
        Training(model, *stacked(tasks), steps, _LR, _BATCH),
        r,
        _RATES,
        max_steps,
        (stacked(tuning[0]), stacked(tuning[1])),
        (stacked(supports), (inputs, targets)),
    )
    _, whole = peer.finetuning.minibatches, ours()
    gradients, losses = vmapped_gradients(model), vmap(loss_of(model))
    part = min(_LOOPED_PART, episodes)
    contenders = {
        OURS: Contender(ours, _TOLERANCE),
        "loop": Contender(partial(peer.looped, whole, part), _TOLERANCE, scale=part),
        "vmap": Contender(partial(peer.vmapped, gradients, losses), _TOLERANCE),
    }
    if setting.compiles:
        compiled = partial(peer.vmapped, compile_fully(gradients), compile_fully(losses))
        compiled()
        contenders["torch.compile"] = Contender(compiled, _TOLERANCE)

    adapting, scoring = flops_of_a_step(model, _SHOTS, r), flops_of_a_step(model, _QUERIES) / 3
    tuned = int(episodes * max_steps * len(_RATES))
    flops = T * steps * flops_of_a_step(model, _BATCH) + new * whole.steps * adapting
    figures = {"mean squared error": lambda: float(whole.losses.mean())}
    return Race(
        contenders, "vmap", _error, {"sgemm": flops + tuned * (adapting + scoring)}, figures
    )


def _error(answer: Outcome, truth: Outcome) -> float:
    """Returns the median task's error in its difference or its final loss, whichever is larger."""
    return max(
        typical_row_error(answer.deltas, truth.deltas),
        typical_row_error(answer.losses[:, None], truth.losses[:, None]),
    )
