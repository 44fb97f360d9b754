"""Forward passes drawn at random. Each is refused, or its network gives what it gives."""

import os
import random
from contextlib import suppress

import torch
from torch import nn
from torch.nn import functional as F

from subgd_fast.backends.cpu import CpuNetworkPlan
from subgd_fast.backends.networks import Unsupported
from subgd_fast.engines.flat_model import FlatModel
from subgd_fast.engines.recognition.recognizer import RecognizedModel
from subgd_fast.tasks.batch import Batch
from subgd_fast.tasks.form import Form

# Most axes have length 3, so that a mix-up of samples, steps and features raises no error.
# Each move takes the model, two earlier tensors and two axes.
MOVES = [
    *[lambda m, x, y, a, b: m.linear(x)] * 4,
    *[lambda m, x, y, a, b: m.gru(x)[0]] * 2,
    lambda m, x, y, a, b: m.gru(x)[1][-1],
    lambda m, x, y, a, b: m.conv(x),
    lambda m, x, y, a, b: m.norm(x),
    lambda m, x, y, a, b: x.tanh(),
    lambda m, x, y, a, b: x.sigmoid_(),
    lambda m, x, y, a, b: x.add_(y),
    lambda m, x, y, a, b: x + y,
    lambda m, x, y, a, b: x - 2 * y,
    lambda m, x, y, a, b: x * y,
    lambda m, x, y, a, b: x * m.gain + 1,
    lambda m, x, y, a, b: m.gain[:, None] + x,
    lambda m, x, y, a, b: x.transpose(a, b),
    lambda m, x, y, a, b: x.flatten(a, b),
    lambda m, x, y, a, b: x.reshape(len(x), -1, 3),
    lambda m, x, y, a, b: x.unsqueeze(a),
    lambda m, x, y, a, b: x.squeeze(a),
    lambda m, x, y, a, b: x.select(a, -1),
    lambda m, x, y, a, b: x.select(a, 0),
    lambda m, x, y, a, b: x.narrow(a, 1, 2),
    lambda m, x, y, a, b: x[..., ::2],
    lambda m, x, y, a, b: x.unfold(a, 2, 1),
    lambda m, x, y, a, b: x.unsqueeze(a).expand_as(y),
    lambda m, x, y, a, b: x.contiguous(),
    lambda m, x, y, a, b: x.clone(),
    lambda m, x, y, a, b: x.mean(a),
    lambda m, x, y, a, b: x.mean((a, b), keepdim=True),
    lambda m, x, y, a, b: x.sum(a, keepdim=True),
    lambda m, x, y, a, b: torch.cat([x, y, x], a),
    lambda m, x, y, a, b: torch.stack([x, y], a),
    lambda m, x, y, a, b: F.pad(x, (1, 0)),
]


class Drawn(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(3, 3), nn.Conv1d(3, 3, 3, padding=1)
        self.gru, self.norm = nn.GRU(3, 3, batch_first=True), nn.LayerNorm(3, eps=0.5)
        self.gain, self.moves = nn.Parameter(torch.randn(3)), []

    def forward(self, x, static):
        values = [static, x]
        for move, first, second, *axes in self.moves:
            values.append(MOVES[move](self, values[first], values[second], *axes))
        return values[-1]


def drawn(seed, inputs):
    draw, model = random.Random(seed), Drawn()
    for _ in range(draw.randint(3, 12)):
        count = len(model.moves) + 2
        first = count - 1 if draw.random() < 0.7 else draw.randrange(count)
        axes = draw.choices([1, 1, -1, -1, 2, 2, -2, 0], k=2)
        model.moves.append((draw.randrange(len(MOVES)), first, draw.randrange(count), *axes))
        try:
            assert model(*map(torch.clone, inputs)).numel() < 3000
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            model.moves.pop()
    return model


def test_drawn_forward_passes():
    native, count = 0, 3 * int(os.environ.get("PROPERTY_EXAMPLES", "60"))
    for seed in range(count):
        torch.manual_seed(seed)
        samples, steps = [(3, 3), (3, 3), (2, 4), (1, 3), (3, 1)][seed % 5]
        first, later = ((torch.randn(n, steps, 3), torch.randn(n, 3)) for n in (samples, 5))
        model, form = drawn(seed, first), Form.of(first, None)[0]
        flat = FlatModel(model)
        with suppress(Unsupported):
            recognized = RecognizedModel(flat, [Batch(form, first)[None]])
            native += 1
            for inputs in (first, later):
                check(model, recognized, flat.base[None], inputs)
    assert native > count / 8


def check(model, recognized, theta, inputs):
    fields, plan = [x[None] for x in inputs], CpuNetworkPlan(recognized.network)
    x = recognized.sequences(fields)
    y, true = plan.fleet_forward(theta, x, None), model(*map(torch.clone, inputs))
    torch.testing.assert_close(recognized.as_returned(y[0], fields), true, rtol=1e-4, atol=1e-4)
    deltas = torch.randn_like(y)
    slopes = recognized.as_returned(deltas[0], fields)
    try:
        grads = torch.autograd.grad(true, list(model.parameters()), slopes, materialize_grads=True)
    except RuntimeError:  # torch cannot go back through some changes in place
        return
    expected = torch.cat([*map(torch.flatten, grads)])
    torch.testing.assert_close(
        plan.fleet_backward(theta, x, deltas, None)[0],
        expected,
        rtol=1e-4,
        atol=1e-4 * max(1, float(expected.abs().max())),
    )
