"""Heads in closed form, against scikit-learn, NumPy and the conditions for a minimum."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

import subgd_fast as sg
from subgd_fast.representation import features

LENGTHS = [1, 2, 3, 7, 7, 8, 9, 30, 2, 64]  # with 8 features


def tasks_of(lengths, inputs=8, outputs=(2,), dtype=torch.float32):
    return [
        (torch.randn(n, inputs, dtype=dtype), torch.randn(n, *outputs, dtype=dtype))
        for n in lengths
    ]


def close(ours, theirs, tolerance=1e-4):
    ours, theirs = (torch.as_tensor(part).double() for part in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("lengths", [LENGTHS, [5] * 3, [20] * 3])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("most", [40, 1 << 14])
def test_ridge_is_scikit_learns(lengths, bias, most, monkeypatch):
    monkeypatch.setattr(features, "_PASS_SAMPLES", most)
    tasks = tasks_of(lengths)
    fleet = sg.fit_heads(nn.Identity(), tasks, 0.3, bias=bias)
    for t, (x, y) in enumerate(tasks):
        theirs = Ridge(0.3, fit_intercept=bias).fit(x.double(), y.double())
        close(fleet.heads[t], theirs.coef_)
        close(fleet.predict([x] * len(tasks))[t], theirs.predict(x.double()))


@pytest.mark.parametrize("ridge", [0, 1e-30])
def test_least_squares_has_the_least_norm(ridge):
    tasks = tasks_of(LENGTHS, dtype=torch.float64)
    fleet = sg.fit_heads(nn.Identity(), tasks, ridge, bias=False)
    assert fleet.heads.dtype == torch.float64
    for head, (x, y) in zip(fleet.heads, tasks, strict=True):
        close(head.T, np.linalg.lstsq(x, y, rcond=None)[0], 1e-10)


@pytest.mark.parametrize("options", [{}, {"radius": 100.0}, {"bias": False}])
def test_rounding_errors_of_dependent_features_are_not_fitted(options):
    body, tasks = nn.Linear(3, 20), [(x + 5, y) for x, y in tasks_of([1, 2, 10, 500], 3)]
    exact = [(x.double(), y.double()) for x, y in tasks]
    ours = sg.fit_heads(body, tasks, **options).heads
    close(ours, sg.fit_heads(body.double(), exact, **options).heads, 1e-3)
    assert ours.abs().max() < 10


@pytest.mark.parametrize(
    ("scale", "offset", "options"),
    [
        (1e7, 0, {"ridge": 1.0}),
        (1e7, 0, {"radius": 10.0}),
        (1e4, 1.7e9, {}),  # seconds since 1970
        (1e4, 1.7e9, {"ridge": 1.0, "radius": 10.0}),
    ],
)
def test_a_large_feature_does_not_hide_the_others(scale, offset, options):
    x = torch.randn(50, 3)
    y = x.sum(dim=1, keepdim=True)
    x[:, 0] = scale * x[:, 0] + offset
    theirs = Ridge(options.get("ridge", 0), solver="svd").fit(x.double(), y.double())
    close(sg.fit_heads(nn.Identity(), [(x, y)], **options).heads.flatten(), theirs.coef_.flatten())


def test_least_squares_leaves_out_a_feature_that_has_shrunk_away():
    x, y = torch.randn(20, 3) * torch.tensor([1, 1, 1e-9]), torch.randn(20)
    assert sg.fit_heads(nn.Identity(), [(x, y)]).heads.abs().max() < 10


@pytest.mark.parametrize("samples", [10, 600])
def test_sixteen_bit_features_lose_their_rounding_errors_and_no_more(samples):
    weak = torch.randn(samples, 256) * torch.where(torch.arange(256) < 128, 1, 0.05)
    dependent = torch.randn(samples, 3) @ torch.randn(3, 256)
    for x, rank in ((weak, None), (dependent, 3)):
        x, y = x.bfloat16(), torch.randn(samples, 1)
        U, sigma, Vh = np.linalg.svd(x.double().numpy(), full_matrices=False)
        expected = Vh[:rank].T / sigma[:rank] @ U[:, :rank].T @ y.numpy()
        close(sg.fit_heads(nn.Identity(), [(x, y)], bias=False).heads[0].T, expected)


def test_features_that_are_all_zero():
    x, y = torch.zeros(4, 3), torch.tensor([1.0, 2, 3, 6])
    for options in ({}, {"ridge": 1}, {"radius": 1}):
        fleet = sg.fit_heads(nn.ReLU(), [(x, y)], **options)
        assert (fleet.heads.tolist(), fleet.biases.tolist()) == ([[[0, 0, 0]]], [[3]])


@pytest.mark.parametrize("radius", [1e-3, 0.5, 2.0])
def test_the_constrained_head_is_the_minimum(radius):
    tasks = tasks_of(LENGTHS, dtype=torch.float64)
    free = sg.fit_heads(nn.Identity(), tasks, bias=False).heads
    held = sg.fit_heads(nn.Identity(), tasks, radius=radius, bias=False).heads
    inside = free.norm(dim=2) <= radius
    close(held[inside], free[inside], 1e-10)
    assert not inside.all()
    for t, output in (~inside).nonzero().tolist():
        (x, y), w = tasks[t], held[t, output]
        downhill = x.T @ (y[:, output] - x @ w)  # on the sphere, it points straight out
        close(w, radius * downhill / downhill.norm(), 1e-8)


@pytest.mark.parametrize("bias", [True, False])
def test_the_source_prior_gives_the_posterior_mean(bias):
    learned = sg.learn_representation(
        nn.Linear(8, 3), tasks_of([30] * 12), bias=bias, tolerance=0.1
    )
    tasks = tasks_of([1, 2, 9])
    fleet, pulled = (
        sg.fit_heads(learned, tasks, r, prior=p) for r, p in ((0.2, "sources"), (1e9, "mean"))
    )
    close(pulled.heads, learned.heads.mean(0).expand(3, -1, -1))
    sources = torch.cat([learned.heads, learned.biases[..., None]], 2) if bias else learned.heads
    for t, (x, y) in enumerate(tasks):
        Phi = nn.functional.pad(learned.body(x).detach(), (0, int(bias)), value=1.0)
        for output in range(2):
            mean, C = sources[:, output].mean(0), sources[:, output].T.cov()
            gain = C @ Phi.T @ (Phi @ C @ Phi.T + 0.2 * torch.eye(len(x))).inverse()
            posterior = mean + gain @ (y[:, output] - Phi @ mean)
            close(fleet.predict([x] * 3)[t][:, output], Phi @ posterior)


class Recurrent(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=batch_first)

    def forward(self, x):
        return self.lstm(x)[0]


def partly_frozen():
    body = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4))
    body[0].requires_grad_(False)
    return body


BODIES = {
    "partly frozen": partly_frozen,
    "frozen": lambda: nn.Linear(3, 4).requires_grad_(False),
    "in place": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 4)),
    "dropout": lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()),
    "batch statistics": lambda: nn.BatchNorm1d(3, track_running_stats=False),
    "samples are steps": lambda: Recurrent(batch_first=False),
    "sequences": Recurrent,
}


@pytest.mark.parametrize("outputs", [(), (2,)])
@pytest.mark.parametrize("name", BODIES)
def test_the_result_is_a_task_models(name, outputs):
    body = BODIES[name]()
    shapes = [(2, 5), (3, 4), (1, 5)] if name == "sequences" else [(6,), (9,), (2,)]
    tasks = [(torch.randn(*s, 3), torch.randn(*s, *outputs)) for s in shapes]
    before = [t.clone() for t in (*body.state_dict().values(), tasks[0][0])]
    fleet = sg.fit_heads(body, tasks, 0.1)
    assert isinstance(fleet, sg.TaskModels)
    assert (len(fleet), fleet.coefficients, fleet.diverged, body.training) == (3, None, [], True)
    assert all(map(torch.equal, before, (*body.state_dict().values(), tasks[0][0])))

    def flat(model):
        return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])

    for t, ((x, y), out) in enumerate(zip(tasks, fleet.predict(x for x, _ in tasks), strict=True)):
        assert out.shape == y.shape
        close(out, fleet.model(t)(x.clone()).detach())
        close(out, sg.fit_heads(body, [(x, y)], 0.1).predict([x])[0])
        close(fleet.deltas[t], flat(fleet.model(t)) - flat(fleet.base))


def test_sixteen_bits_inference_mode_and_no_samples():
    x = torch.randn(50, 3).bfloat16()
    with torch.inference_mode():
        fleet = sg.fit_heads(nn.Linear(3, 3).bfloat16(), [(x, x[:, :1])] * 2, 1e-3)
    full, empty = fleet.predict([x, x[:0]])
    assert (fleet.heads.dtype, full.dtype, empty.shape) == (torch.float32, torch.bfloat16, (0, 1))
    close(full, x[:, :1], 0.1)


X, Y = torch.ones(4, 3), torch.ones(4, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"supports": []}, "There is no task"),
        ({"supports": [(X, Y), (X, Y * torch.nan)]}, "targets of task 1 are not finite"),
        ({"supports": [(X, Y[:3])]}, "4 inputs and 3 targets"),
        ({"supports": [(X, Y), (X[:, :2], Y)]}, "failed on the data of task 1"),
        ({"supports": [(X.double(), Y)]}, "failed on the data of task 0"),
        ({"supports": [(X, Y), (X, X)]}, "task 1 are .* unlike those of task 0"),
        ({"supports": [(X, Y[..., None])]}, "Only their last axes may differ"),
        ({"supports": [(X, Y.long())]}, "one-hot"),
        (
            {"supports": [(X, Y), (X[:, :2], Y)], "representation": nn.Tanh()},
            "2 features on task 1",
        ),
        (
            {"supports": [(X, Y), (-X, Y)], "representation": nn.Threshold(0, torch.inf)},
            "features of task 1",
        ),
        ({"representation": nn.LSTM(3, 2)}, "not a tuple"),
        ({"representation": nn.Flatten(0)}, r"must give \[samples, features\]"),
        ({"representation": nn.LazyLinear(2)}, "lazy"),
        ({"representation": torch.relu}, "must be a torch.nn.Module"),
        ({"representation": nn.Linear(3, 2, device="meta")}, "meta device"),
        (
            {"supports": [(X * 1e-30, Y * 1e20)], "representation": nn.Tanh(), "bias": False},
            "head of task 0 is too large",
        ),
        ({"ridge": -1}, "ridge must be"),
        ({"radius": 0}, "radius must be above 0"),
        ({"prior": "sources"}, "needs the heads of source tasks"),
        ({"backend": "gpu"}, "is unknown"),
        ({"device": "nowhere"}, "cannot be used"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(sg.InputError, match=message):
        sg.fit_heads(**{"representation": nn.Linear(3, 2), "supports": [(X, Y)], **changes})


def test_bad_uses_of_the_result_are_refused():
    fleet = sg.fit_heads(nn.Tanh(), [(X, Y)])
    for inputs, message in (
        ([X, X], "1 tasks and 2"),
        ([X / 0], "not finite"),
        ([Y], "1 features"),
    ):
        with pytest.raises(sg.InputError, match=message):
            fleet.predict(inputs)
    with pytest.raises(IndexError, match="no task 1"):
        fleet.model(1)
