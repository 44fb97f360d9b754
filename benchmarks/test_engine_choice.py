"""Whether engine="auto" takes the faster of vmap and the loop, for models that are not native."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from .timing import median_ratio, race


def normalized(width):
    hidden = [nn.Linear(8, width), nn.LayerNorm(width), nn.ELU(), nn.Linear(width, width), nn.ELU()]
    return nn.Sequential(*hidden, nn.Linear(width, 1)), (8,)


def convolutional(channels, side):
    first = [nn.Conv2d(3, channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(channels, channels, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*first, *second, nn.Linear(channels, 1)), (3, side, side)


def attentive(width, steps):
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)
    head = nn.Flatten(), nn.Linear(width * steps, 1)
    return nn.Sequential(nn.Linear(4, width), layer, *head), (steps, 4)


@pytest.mark.parametrize("samples", [4, 48])
@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        *((normalized, (width,)) for width in (48, 384, 768)),
        *((convolutional, sizes) for sizes in [(6, 12), (24, 20), (48, 28)]),
        *((attentive, sizes) for sizes in [(16, 12), (48, 48)]),
    ],
)
def test_engine_choice(benchmark, report, make, sizes, samples):
    torch.manual_seed(0)
    model, shape = make(*sizes)
    tasks = [(torch.randn(samples, *shape), torch.randn(samples, 1)) for _ in range(24)]
    run = partial(sg.finetune, model, tasks, mse_loss, 4, 1e-3, optimizer="sgd")
    auto = run()
    other = "loop" if auto.engine == "vmap" else "vmap"
    assert (run(engine=other).deltas - auto.deltas).norm() < 1e-2 * auto.deltas.norm()
    ours, theirs = race(benchmark, run, {other: partial(run, engine=other)}, 1, 3, warm=False)
    detail = f"{auto.engine} for {make.__name__}{sizes} on {samples} samples"
    report("the chosen engine against the other", None, median_ratio(theirs[other], ours), detail)
