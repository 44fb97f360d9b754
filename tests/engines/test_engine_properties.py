"""Every engine against a plain torch loop, on models, losses and tasks from a grammar."""

import copy
import os
import warnings
from contextlib import suppress
from functools import partial

import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import subgd_fast as sg

from ..helpers import assert_near, flat, trainable

WIDTH, CLASSES, STEPS, LR = 4, 3, 3, 0.05
EXAMPLES = int(os.environ.get("PROPERTY_EXAMPLES", "60"))


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def seasoned(norm):
    norm(torch.randn(9, WIDTH) + 1)
    return Apply(lambda x, own: own(x.flatten(0, -2)).view(x.shape), norm.eval())


LAYERS = {
    "linear": linear,
    "without bias": partial(linear, bias=False),
    "frozen": lambda: linear().requires_grad_(False),
    "used twice": lambda: nn.Sequential(tied := linear(), nn.Tanh(), tied),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(linear()),
    **{kind.__name__: kind for kind in (nn.Tanh, nn.GELU, nn.SiLU, nn.Sigmoid, nn.ELU, nn.PReLU)},
    "in place": partial(nn.LeakyReLU, inplace=True),
    "idle dropout": lambda: nn.Dropout().eval(),
    "layer norm": partial(nn.LayerNorm, WIDTH, eps=0.1),
    "batch norm": lambda: seasoned(nn.BatchNorm1d(WIDTH)),
    "residual": lambda: Apply(lambda x, own: x + own(x).tanh(), linear()),
    "gate": lambda: Apply(lambda x, a, b: a(x) * b(x).sigmoid(), linear(), linear()),
    "unused": lambda: Apply(lambda x, _: x, linear()),
    "across samples": lambda: Apply(lambda x: x - x.mean(dim=0) / 2),
    "along samples": lambda: Apply(lambda x: x.cumsum(dim=0) / 2),
    "by the length": lambda: Apply(lambda x: x / len(x)),
    "by the values": lambda: Apply(lambda x: x if x.sum() > 0 else 2 * x),
}
OF_SEQUENCES = {
    "lstm": lambda: Apply(lambda x, own: own(x)[0], nn.LSTM(WIDTH, WIDTH, batch_first=True)),
    "gru": lambda: Apply(lambda x, own: own(x)[0], nn.GRU(WIDTH, WIDTH, batch_first=True)),
    "convolution": lambda: Apply(lambda x, own: own(x.mT).mT, nn.Conv1d(WIDTH, WIDTH, 3, 1, 1)),
    "attention": lambda: Apply(
        lambda x, own: own(x, x, x, need_weights=False)[0],
        nn.MultiheadAttention(WIDTH, 2, batch_first=True),
    ),
}


def by_class(loss_fn, **options):
    return lambda f, y: loss_fn(f.flatten(0, -2), y.flatten(), **options)


def numbers(shape):
    return torch.randn(*shape, CLASSES)


def with_gaps(shape):
    return numbers(shape).masked_fill(torch.rand(*shape, 1) < 0.6, torch.nan)


def labels(shape, ignored=0.0):
    return torch.randint(CLASSES, shape).masked_fill(torch.rand(shape) < ignored, -100)


LOSSES = {
    "squared": (F.mse_loss, numbers),
    "huber": (nn.HuberLoss(delta=0.7), numbers),
    "summed": (lambda f, y: 0.1 * F.mse_loss(f, y, reduction="sum"), numbers),
    "root": (lambda f, y: F.mse_loss(f, y).sqrt(), numbers),
    "relative": (lambda f, y: F.mse_loss(f, y) / (1 + y.square().mean()), numbers),
    "in place": (lambda f, y: F.mse_loss(f, y.mul_(2)), numbers),
    "binary": (lambda f, y: F.binary_cross_entropy_with_logits(f, y.sigmoid()), numbers),
    "masked": (lambda f, y: (f - y)[~y.isnan()].square().mean(), with_gaps),
    "labels": (by_class(F.cross_entropy), labels),
    "ignored labels": (by_class(F.cross_entropy), partial(labels, ignored=0.6)),
    "class weights": (by_class(F.cross_entropy, weight=torch.tensor([1, 2, 0.5])), labels),
    "smoothed": (by_class(F.cross_entropy, label_smoothing=0.2), labels),
}


def plain_loop(model, task, loss_fn, P):
    """The difference, and the trained model."""
    own = copy.deepcopy(model)
    for _ in range(STEPS):
        loss = loss_fn(own(task[0].clone()), task[1].clone())
        grads = torch.autograd.grad(loss, trainable(own), materialize_grads=True)
        step = P(torch.cat([grad.flatten() for grad in grads]))
        nn.utils.vector_to_parameters(flat(own).float() - LR * step, trainable(own))
    return flat(own) - flat(model), own.eval()


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_every_engine_matches_a_plain_loop(data):
    torch.manual_seed(data.draw(st.integers(0, 999), label="seed"))
    sequences = data.draw(st.booleans(), label="sequences")
    known = LAYERS | OF_SEQUENCES if sequences else LAYERS
    names = data.draw(st.lists(st.sampled_from(list(known)), max_size=4), label="layers")
    last_step = sequences and data.draw(st.booleans(), label="last step")
    model = nn.Sequential(
        *(known[name]() for name in names),
        Apply(lambda x: x[:, -1]) if last_step else nn.Identity(),
        nn.Linear(WIDTH, CLASSES),
    )
    model.insert(0, linear()) if data.draw(st.booleans(), label="first layer") else None
    loss_fn, targets = LOSSES[data.draw(st.sampled_from(list(LOSSES)), label="loss")]
    sizes = st.tuples(st.integers(1, 11), st.integers(2, 3))
    shapes = [s[: 1 + sequences] for s in data.draw(st.lists(sizes, min_size=1, max_size=4))]
    tasks = [(torch.randn(*s, WIDTH), targets(s[:1] if last_step else s)) for s in shapes]

    space, P = None, torch.clone
    if data.draw(st.booleans(), label="subspace"):
        space = sg.Subspace.from_deltas(torch.randn(3, len(flat(model))), model)
        P = ((V := space.basis()) * space.weights @ V.T).mv
    try:
        deltas, models = zip(*(plain_loop(model, t, loss_fn, P) for t in tasks), strict=True)
    except RuntimeError:  # torch refuses it too: a layer works in place on what another saved
        return
    inputs = [x for x, _ in tasks]
    outputs = [own(x.clone()).detach().flatten() for own, x in zip(models, inputs, strict=True)]

    ran = set()
    for engine in ("auto", "native", "vmap", "loop", "shared"):
        note(engine)
        with suppress(sg.BackendError), warnings.catch_warnings():  # a named engine may refuse
            warnings.filterwarnings("ignore", ".* had nothing to learn from")
            fleet = sg.adapt(model, space, tasks, loss_fn, LR, STEPS, engine=engine, guard=False)
            torch.testing.assert_close(
                fleet.deltas.double(), torch.stack(deltas), rtol=1e-3, atol=2e-6
            )
            predicted = [part.flatten() for part in fleet.predict(inputs)]
            assert_near(torch.cat(predicted), torch.cat(outputs), 1e-4)
            ran.add(engine)
    assert {"auto", "loop"} <= ran
