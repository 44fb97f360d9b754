"""Models that are no chains, and their losses. The result must be an ordinary loop's."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subgd_fast as sg

from ..helpers import assert_near


class Parts(nn.Module):
    """On x [samples, 6, 3], and perhaps a kind [samples] from 0 to 4."""

    def __init__(self, forward):
        super().__init__()
        self.run = forward
        self.a, self.b, self.same = nn.Linear(3, 4), nn.Linear(4, 2), nn.Linear(4, 4)
        self.wide, self.flat, self.drop = nn.Linear(7, 4), nn.Linear(24, 2), nn.Dropout(0.3)
        self.norm, self.rms, self.both = nn.LayerNorm(4), nn.RMSNorm(4), nn.LayerNorm((6, 3))
        self.batch, self.kinds = nn.BatchNorm1d(4).eval(), nn.Embedding(5, 4, padding_idx=-2)
        self.gru, self.lstm = nn.GRU(3, 4, 2, batch_first=True), nn.LSTM(7, 4, batch_first=True)
        self.conv, self.again = nn.Conv1d(3, 4, 3, padding=1), nn.Conv1d(4, 4, 2, padding="same")
        self.euler = sg.EulerStateSpace(3, 4, 5)
        self.gain = nn.Parameter(torch.randn(4))
        self.register_buffer("mean", torch.randn(3))
        self.register_buffer("std", 1 + torch.rand(1, 1, 3))
        for part in (self.norm, self.rms, self.both, self.batch):
            for values in part.state_dict().values():
                values += (1 + torch.rand(values.shape)).to(values)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def in_place(m, x):
    h = m.a(x)
    y = m.same(h)
    y += h
    y *= 0.5
    F.leaky_relu(y, 0.2, inplace=True)
    return m.b(y)


def a_copy_is_spared(m, x):
    h = m.a(x)
    return m.b(h.clone().relu_() - h)


def gated(m, x):
    value, gate = m.a(x).chunk(2, dim=-1)
    return value * gate.sigmoid()


def with_kind_at_each_step(m, x, kind):
    kinds = m.kinds(kind).unsqueeze(1).repeat(1, x.size(1), 1)
    return m.b(m.lstm(torch.cat([x, kinds], dim=2))[0][:, -1])


def convolution(**options):
    return lambda: nn.Sequential(nn.Conv1d(6, 2, 2, **options), nn.Softplus(2), nn.Flatten())


def runge_kutta(inputs):
    model = sg.EulerStateSpace(inputs, 3 - inputs, 5, dt=0.5, initial_state=True, method="rk4")
    model.dynamics[-1].weight.data *= 50
    return model.dynamics.insert(1, nn.LayerNorm(5)) and model


OF_X = {
    "residual": lambda m, x: m.b(m.norm((h := m.a(x)) + F.elu(m.same(h), 0.5))),
    "difference": lambda m, x: torch.sub(h := m.a(x), m.rms(h), alpha=2),
    "in place": in_place,
    "a copy is spared": a_copy_is_spared,
    "gated": gated,
    "square": lambda m, x: m.a(x) ** 2,
    "scaled by buffers": lambda m, x: 1 - 3 * m.a((x - m.mean) / (m.std + 1e-3)),
    "learned scale": lambda m, x: m.a(x) * m.gain.view(1, 1, 4) + m.gain,
    "concatenated": lambda m, x: m.wide(torch.cat([x[..., 1:], m.a(x), x[..., :1]], -1)),
    "stacked": lambda m, x: torch.stack([h := m.a(x), h.tanh()], dim=1),
    "a weight beside values": lambda m, x: torch.cat([h := m.a(x), m.gain.expand_as(h)], 2),
    "broadcast over features": lambda m, x: m.a(x) * x[..., :1] - x.mean(-1, keepdim=True),
    "mean over steps": lambda m, x: m.b(m.a(x).tanh().mean(1)),
    "sum over two axes": lambda m, x: m.a(x).sum((1, 2)),
    "differences of steps": lambda m, x: m.a(x[:, 1:] - x[:, :-1]),
    "norm over two axes": lambda m, x: m.a(m.both(x)),
    "batch norm": lambda m, x: m.b(m.batch(m.a(x[:, 0]))),
    "conv": lambda m, x: m.flat(m.batch(m.conv(x.transpose(1, 2))).relu().view(len(x), -1)),
    "residual conv": lambda m, x: m.b(((h := m.conv(x.mT)) + m.again(h.tanh())).mean(-1)),
    "causal conv": lambda m, x: m.conv(F.pad(x.mT, (2, 0)))[..., -1],
    "pooled conv": lambda m, x: F.adaptive_avg_pool1d(F.avg_pool1d(m.conv(x.mT), 2), 1),
    "conv, then linear": lambda m, x: m.b(m.norm(m.conv(x.mT).mT)),
    "gru": lambda m, x: m.b(m.gru(x)[0]),
    "gru's last state": lambda m, x: m.b(m.gru(x)[1][-1]),
    "mean and last step": lambda m, x: m.b((h := m.gru(x)[0]).mean(1) * h[:, -1]),
    "last input": lambda m, x: m.b(m.gru(x)[0][:, -1]) + x[:, -1, :2],
    "kind among the floats": lambda m, x: m.kinds(x[:, 0, 0].long()) + m.a(x[:, 1]),
}
OF_X_AND_KIND = {
    "embedding": lambda m, x, kind: m.b(m.norm(m.a(x[:, 0]) + m.kinds(kind))),
    "kind at each step": with_kind_at_each_step,
    "kind broadcast": lambda m, x, kind: m.b(m.gru(x)[0] + m.kinds(kind)[:, None]),
    "kind after the steps": lambda m, x, kind: m.b(m.gru(x)[1][1] * m.kinds(kind)),
    "kind as a number": lambda m, x, kind: m.a(x) * kind.float().view(-1, 1, 1),
    "kind unused": lambda m, x, kind: m.a(x),
}
MODULES = {
    "stride": convolution(stride=2, padding=2),
    "dilation": convolution(dilation=2, bias=False),
    "circular": convolution(padding=1, padding_mode="circular"),
    "rk4": partial(runge_kutta, 1),
    "rk4 without inputs": partial(runge_kutta, 0),
}
MODELS = {
    **{name: partial(Parts, forward) for name, forward in (OF_X | OF_X_AND_KIND).items()},
    **MODULES,
}


def arguments(inputs):
    return inputs if isinstance(inputs, tuple) else (inputs,)


def inputs_for(name, samples):
    x = torch.randn(samples, 6, 3)
    x[:, 0, 0] = 4.9 * torch.rand(samples)
    return (x, torch.randint(5, (samples,))) if name in OF_X_AND_KIND else x


def tasks_for(model, name, lengths=(6, 1, 19)):
    inputs = [inputs_for(name, samples) for samples in lengths]
    return [(x, torch.rand_like(model(*arguments(x)))) for x in inputs]


def assert_as_a_loop(model, tasks, loss_fn, reason="one call", **options):
    ours, loop = (
        sg.finetune(model, tasks, loss_fn, 3, 0.01, optimizer="sgd", engine=engine, **options)
        for engine in ("auto", "loop")
    )
    assert reason in ours.engine_reason
    assert_near(ours.deltas, loop.deltas, 1e-4)
    return ours


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODELS)
def test_a_graph_trains_and_predicts_natively(name):
    model = MODELS[name]()
    fleet = assert_as_a_loop(model, tasks_for(model, name), F.mse_loss)
    inputs = [inputs_for(name, 4) for _ in range(3)]
    for task, output in enumerate(fleet.predict(inputs)):
        assert_near(output, fleet.model(task)(*arguments(inputs[task])).detach())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.drop(h := m.a(x)) + m.drop(m.same(h))),
        lambda m, x: m.drop(m.conv(x.mT)),
        lambda m, x: m.b(m.drop((h := m.euler(x))[:, -1]) + m.drop(h)[:, -1]),
    ],
)
def test_dropout_draws_the_masks_of_the_other_engines(forward):
    model = Parts(forward)
    assert_as_a_loop(model, tasks_for(model, ""), F.mse_loss, batch_size=4)


def changed_behind_a_view(m, x):
    h = m.a(x)
    half = h[..., :2]
    h.relu_()
    return half


def changed_through_a_view(m, x):
    h = m.a(x)
    h[..., :2].mul_(2)
    return h


REFUSED = [
    ("changed in place", changed_behind_a_view),
    ("changed in place", changed_through_a_view),
    ("overlap", lambda m, x: m.a(x).unfold(2, 2, 1).mul_(1)),
    ("sums over samples", lambda m, x: (h := m.a(x)) - h.mean(0)),
    ("different samples", lambda m, x: ((h := m.a(x[:, 0]))[:, None] * h[None])[..., 0].tanh()),
    ("along the samples", lambda m, x: torch.cat([m.a(x), m.a(x)])[: len(x)]),
    ("picks or reorders", lambda m, x: m.a(x) + m.a(x[:1])),
    ("different samples or steps", lambda m, x: (h := m.gru(x)[0]) - h[:, -1:]),
    ("divides", lambda m, x: m.a(x) / (1 + m.a(x).exp())),
    ("statistics of its batch", lambda m, x: F.batch_norm(m.conv(x.mT), None, None, training=True)),
    ("whole numbers among", lambda m, x: m.kinds(m.a(x).sigmoid().long()).sum(2)),
    ("calls float", lambda m, x: m.a(x.long().float())),
    ("low threshold", lambda m, x: F.softplus(m.a(x), threshold=1)),
    ("another value than 0", lambda m, x: F.pad(m.a(x), (1, 0), value=1)),
    ("do not come from the inputs", lambda m, x: m.a(x) * m.gain.exp()),
]


@pytest.mark.parametrize(("reason", "forward"), REFUSED)
def test_what_is_not_understood_goes_to_a_general_engine(reason, forward):
    model = Parts(forward)
    assert_as_a_loop(model, tasks_for(model, "", (6, 6)), F.mse_loss, reason)


def test_one_sample_hides_no_mixing_of_samples():
    model = Parts(lambda m, x: (h := m.a(x)) + h.mean(0, keepdim=True))
    assert_as_a_loop(model, tasks_for(model, "", (1, 4)), F.mse_loss, "sums over samples")
    fleet, x = sg.finetune(model, tasks_for(model, "", (1, 1)), F.mse_loss, 1), inputs_for("", 4)
    assert_near(fleet.predict([x, x])[0], fleet.model(0)(x).detach())


def test_running_statistics_in_training_mode_are_named():
    model = Parts(OF_X["batch norm"])
    tasks = tasks_for(model, "")
    with pytest.warns(sg.SubGDWarning, match="batch.running_mean"):
        assert sg.finetune(model.train(), tasks, F.mse_loss, 1).engine == "native"


@pytest.mark.parametrize("wrong", [5, -1])
def test_a_kind_that_the_embedding_lacks(wrong):
    model = MODELS["embedding"]()
    tasks = tasks_for(model, "embedding")
    fleet, bad = sg.finetune(model, tasks, F.mse_loss, 1), copy.deepcopy(tasks)
    bad[2][0][1][7] = wrong
    with pytest.raises(sg.InputError, match=r"task 2: index out of range.* Row 7"):
        sg.finetune(model, bad, F.mse_loss, 1, batch_size=2)
    with pytest.raises(sg.InputError, match="task 2: index out of range"):
        fleet.predict([x for x, _ in bad])


def gaussian(link):
    return lambda y, t: F.gaussian_nll_loss(y[..., :2], t, link(y[..., 2:]))


def mean_and_variance(m, x):
    return m.b(h := m.a(x)), F.softplus(m.b(m.same(h)))


LOSSES = {
    "logistic": (lambda m, x: m.b(m.a(x)), nn.BCEWithLogitsLoss()),
    "binary": (lambda m, x: m.b(m.a(x)).sigmoid(), F.binary_cross_entropy),
    "poisson": (lambda m, x: m.b(m.a(x)), nn.PoissonNLLLoss()),
    "poisson-rate": (lambda m, x: m.b(m.a(x)).exp(), nn.PoissonNLLLoss(log_input=False)),
    "gaussian, by exp": (lambda m, x: m.a(x), gaussian(torch.exp)),
    "gaussian, by softplus": (lambda m, x: m.a(x), gaussian(lambda v: F.softplus(v) + 0.1)),
    "gaussian, of a pair": (mean_and_variance, lambda y, t: F.gaussian_nll_loss(y[0], t, y[1])),
    "huber": (lambda m, x: m.b(m.a(x)), F.huber_loss),
    "cross-entropy": (lambda m, x: m.a(x[:, 0]), F.cross_entropy),
}


@pytest.mark.parametrize("axes", [0, 1, 2])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_with_and_without_weights(name, axes):
    forward, loss_fn = LOSSES[name]
    labelled = name == "cross-entropy"
    targets = [torch.randint(4, (n,)) if labelled else torch.rand(n, 6, 2) for n in (7, 3, 9)]
    tasks = [(inputs_for("", len(y)), y) for y in targets]
    weights = [(torch.rand(y.shape[:axes]) - 0.1).relu() for y in targets[:2]] + [None]
    options = {"weights": weights if axes else None, "batch_size": 4}
    reason = f"one call, with the {name.split(',')[0]} loss"
    assert_as_a_loop(Parts(forward), tasks, loss_fn, reason, **options)


@pytest.mark.parametrize(
    ("forward", "loss_fn"),
    [
        (mean_and_variance, lambda y, t: F.gaussian_nll_loss(y[0], t, y[1], full=True)),
        (mean_and_variance, lambda y, t: F.mse_loss(y[0], t) + y[1].mean()),
        (lambda m, x: m.a(x).exp(), lambda y, t: F.gaussian_nll_loss(y[..., 2:], t, y[..., :2])),
        (lambda m, x: m.b(m.a(x)), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 3]))),
        (lambda m, x: m.b(m.a(x)), lambda y, t: F.poisson_nll_loss(t, y)),
    ],
)
def test_other_losses_are_left_to_torch(forward, loss_fn):
    tasks = [(inputs_for("", n), torch.rand(n, 6, 2)) for n in (4, 3)]
    assert_as_a_loop(Parts(forward), tasks, loss_fn, "torch evaluates the loss")


def test_what_is_no_probability_is_refused():
    model = Parts(LOSSES["binary"][0])
    tasks = tasks_for(model, "")
    with pytest.raises(sg.InputError, match="between 0 and 1"):
        sg.finetune(Parts(LOSSES["logistic"][0]), tasks, F.binary_cross_entropy, 1)
    tasks[2][1][4] = 2
    with pytest.raises(sg.InputError, match=r"task 2.* row 4 .* from 0 to 1"):
        sg.finetune(model, tasks, F.binary_cross_entropy, 1)


@pytest.mark.parametrize("name", ["embedding", "residual conv", "kind at each step", "rk4"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_neither_threads_nor_other_tasks_change_a_result(name, set_threads):
    model = MODELS[name]()
    tasks, results = tasks_for(model, name, (40, 3, 19, 40, 8)), []
    for threads, some in ((1, tasks), (3, tasks), (2, tasks[:1])):
        set_threads(threads)
        results.append(sg.finetune(model, some, F.mse_loss, 3, batch_size=17).deltas)
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0][:1], results[2])


@pytest.mark.parametrize("name", ["embedding", "conv", "mean and last step"])
def test_second_order_maml_agrees_with_the_loop(name):
    model = MODELS[name]()
    tasks = tasks_for(model, name, (8, 8, 8))
    options = {"iterations": 2, "tasks_per_batch": 2, "shots": 4, "queries": 4}
    ours, loop = (
        nn.utils.parameters_to_vector(
            sg.maml(model, tasks, F.mse_loss, engine=engine, **options).model.parameters()
        ).detach()
        for engine in ("native", "loop")
    )
    assert_near(ours, loop, 1e-4)
