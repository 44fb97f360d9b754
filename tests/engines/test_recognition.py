"""Which engine a model gets. Whichever it is, the result must be an ordinary loop's."""

import itertools
import logging
import random
import re
from collections import deque
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subgd_fast as sg

from ..families import stack
from ..fleet.test_fleet import assert_matches_sgd
from ..helpers import assert_near, mlp, regression_tasks


class Own(nn.Module):
    def __init__(self, forward, **lstm):
        super().__init__()
        self.a, self.b, self.same = nn.Linear(3, 4), nn.Linear(4, 1), nn.Linear(4, 4)
        self.flat, self.run = nn.Linear(15, 4), forward
        self.lstm = nn.LSTM(3, 4, **{"batch_first": True, **lstm})
        self.W = nn.Parameter(torch.randn(4, 3))

    def forward(self, x):
        return self.run(self, x)


def from_zeros(m, x):
    m.lstm.flatten_parameters()
    h = torch.zeros(1, x.size(0), 4).to(x.device)
    return m.b(m.lstm(x, (h.detach(), x.new_zeros(1, len(x), 4)))[0][:, -1, :])


def partly_without_gradients(m, x):
    with torch.no_grad():
        h = m.a(x)
    return m.b(h)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: -gradient)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Restated(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


class Built(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Sigmoid(), nn.Linear(3, 4), nn.Identity(), nn.GELU("tanh"))


def changed(model, change):
    change(model)
    return model


def tied():
    model = mlp()
    model[4].weight = model[2].weight
    return model


NATIVE = {
    "functions": lambda: Own(lambda m, x: m.b(F.silu(m.same(torch.relu(m.a(x))).tanh_()))),
    "bare weights": lambda: Own(lambda m, x: m.b(F.relu(F.linear(x, m.W), inplace=True))),
    "layer used twice": lambda: Own(lambda m, x: m.b(m.same(m.same(m.a(x)).sigmoid()))),
    "flattened": lambda: Own(lambda m, x: m.b(m.flat(x.view(x.shape[0], -1).tanh())).squeeze(-1)),
    "subclass that only builds": Built,
    "tied": tied,
    "copies": lambda: Own(lambda m, x: m.b(m.a(x.type(torch.float32)).clone().mT.movedim(1, 2))),
    "frozen start": lambda: changed(mlp(), lambda m: m[0].requires_grad_(False)),
    "frozen middle": lambda: changed(mlp(), lambda m: m[2].weight.requires_grad_(False)),
    "last state": lambda: Own(lambda m, x: m.b(m.lstm(x)[1][0][-1]), num_layers=3, bias=False),
    "head, then last step": lambda: Own(lambda m, x: m.b(m.lstm(x)[0].relu())[:, -1]),
    "steps first": lambda: Own(
        lambda m, x: m.b(m.lstm(x.transpose(0, 1))[0][-1]), batch_first=False
    ),
    "steps first, all": lambda: Own(
        lambda m, x: m.b(m.lstm(x.permute(1, 0, 2))[0]).transpose(0, 1), batch_first=False
    ),
    "a lower layer's last state": lambda: Own(lambda m, x: m.b(m.lstm(x)[1][0][0]), num_layers=2),
    "unused values": lambda: Own(lambda m, x: m.b(((h := m.a(x)), h.relu())[0])),
    "explicit zeros": lambda: Own(from_zeros),
    "euler with a head": lambda: nn.Sequential(
        nn.Linear(3, 3),
        sg.EulerStateSpace(1, 2, [5, 4], dt=0.3, activation=nn.ReLU, initial_state=True),
        nn.Linear(2, 1),
    ),
}
GENERAL = {
    "has a hook": lambda: changed(mlp(), lambda m: m[2].register_forward_hook(lambda *a: 2 * a[2])),
    "Sequential has a hook": lambda: changed(
        mlp(), lambda m: m.register_forward_pre_hook(lambda *_: None)
    ),
    "'0.bias' has a hook": lambda: changed(mlp(), lambda m: m[0].bias.register_hook(lambda g: g)),
    "Doubled is a subclass with its own forward": lambda: Doubled(3, 1),
    "Restated is a subclass with its own forward": lambda: Restated(nn.Linear(3, 1)),
    "has a method replaced": lambda: changed(mlp(), lambda m: setattr(m[1], "forward", torch.sin)),
    "Mish '7' is not a native layer": lambda: mlp().append(nn.Mish()),
    "calls sin": lambda: Own(lambda m, x: m.b(m.a(x).sin())),
    "weights that are computed": lambda: Own(lambda m, x: m.b(F.linear(m.a(x), m.same.weight.t()))),
    "_set_grad_enabled": lambda: Own(partly_without_gradients),
    "without gradients": lambda: Own(lambda m, x: m.b(Reversal.apply(m.a(x)))),
    "which values get gradients": lambda: Own(lambda m, x: m.b(m.a(x).detach())),
    "depends on the shape": lambda: Own(lambda m, x: m.b(m.a(x).relu() if len(x) > 3 else m.a(x))),
    "between training and evaluation": lambda: Own(
        lambda m, x: m.b(m.a(x) if m.training else m.a(x).tanh())
    ),
    "picks or reorders": lambda: Own(lambda m, x: m.b(m.lstm(x)[0][:, -2])),
    "calls __getitem__": lambda: Own(lambda m, x: m.b(m.lstm(x)[1][1][0])),
    "another axis": lambda: Own(lambda m, x: m.b(m.lstm(x)[0]), batch_first=False),
    "bidirectional": lambda: Own(lambda m, x: m.lstm(x)[0], bidirectional=True),
    "calls ones": lambda: Own(lambda m, x: m.b(m.lstm(x, (torch.ones(1, len(x), 4),) * 2)[0])),
}


def train(model):
    inputs = [torch.randn(samples, 5, 3) for samples in (5, 1, 3)]
    tasks = [(x, torch.randn_like(model(x.clone()))) for x in inputs]
    tuned = assert_matches_sgd(model, tasks, F.mse_loss)
    for index, output in enumerate(tuned.predict(inputs)):
        assert_near(output, tuned.model(index)(inputs[index].clone()).detach())
    return tuned


@pytest.mark.parametrize("name", NATIVE)
def test_native(name):
    tuned = train(NATIVE[name]())
    assert tuned.engine == "native", tuned.engine_reason


@pytest.mark.parametrize("reason", GENERAL)
def test_general(reason):
    tuned = train(GENERAL[reason]())
    assert tuned.engine != "native"
    assert reason in tuned.engine_reason


def engine_of(model, loss_fn=F.mse_loss, **options):
    return sg.finetune(model, regression_tasks([4, 4]), loss_fn, 1, **options).engine_reason


def test_code_that_may_do_something_else_later():
    def counting(m, x):
        m.calls = getattr(m, "calls", 0) + 1
        return m.b(m.a(x) if m.calls < 1000 else m.a(x).relu())

    def random_depth(m, x):
        return m.b(m.a(x) if random.random() < 2 else m.a(x).relu())

    for forward in (counting, random_depth):
        assert "forward pass changes Python state" in engine_of(Own(forward))
    counter, log, queue, slotted = itertools.count(), [], deque(), Slotted()

    def counted(y, t):
        slotted.calls += 1
        return F.mse_loss(y, t)

    for loss_fn in (
        lambda y, t: (F.mse_loss if next(counter) < 1000 else F.l1_loss)(y, t),
        lambda y, t: log.append(None) or F.mse_loss(y, t),
        lambda y, t: queue.append(None) or F.mse_loss(y, t),
        counted,
    ):
        assert re.search("evaluates the loss.* state", engine_of(mlp(), loss_fn))


@dataclass(slots=True)
class Slotted:
    calls: int = 0


@pytest.mark.parametrize("handed", [lambda m, h: h, lambda m, h: m.a.weight])
def test_a_model_that_hands_a_tensor_to_its_loss(handed):
    box = {}

    def forward(m, x):
        box["penalized"] = handed(m, h := m.a(x).tanh())
        return m.b(h)

    loss_fn = lambda y, t: F.mse_loss(y, t) + box["penalized"].square().mean()  # noqa: E731
    assert_matches_sgd(Own(forward), regression_tasks([5, 6]), loss_fn)


def test_a_logger_or_an_open_file_is_no_state(tmp_path):
    model = mlp()
    model.log = logging.getLogger("runoff")
    with (tmp_path / "log").open("w") as file:
        assert "one call" in engine_of(model, lambda y, t: file and F.mse_loss(y, t))


def test_learn_subspace_says_which_engine_ran():
    space = sg.learn_subspace(mlp(), regression_tasks([4, 4]), F.mse_loss, 2, rank=1)
    assert (space.engine, "one call" in space.engine_reason) == ("native", True)


def test_an_argument_that_torch_hides_from_the_tracer():
    loss_fn = partial(F.l1_loss, weight=torch.tensor([[1.0], [5], [0], [1]]))
    assert "torch evaluates the loss" in engine_of(mlp(), loss_fn)


def test_settings_that_rule_the_native_engine_out():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "a hook is registered for all modules" in engine_of(mlp())
    with torch.autocast("cpu"):
        assert "autocast" in engine_of(mlp())
    assert "reference back end" in engine_of(mlp(), backend="reference")
    with pytest.raises(sg.BackendError, match="engine='native' cannot run: Mish"):
        engine_of(mlp().append(nn.Mish()), engine="native")


@pytest.mark.parametrize(("size", "engine"), [(6, "vmap"), (64, "loop")])
def test_convolutions_get_vmap_only_while_they_are_small(size, engine):
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 1, 1))
    tasks = [torch.randn(2, 10, 1, size, size).unbind() for _ in range(2)]
    assert assert_matches_sgd(model, tasks, F.mse_loss).engine == engine


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_torch_compile(compiler, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler))
    model, tasks = stack().append(nn.Dropout(0.2)).append(nn.Mish()), regression_tasks([5, 6, 7])
    compiled, eager = (
        sg.finetune(model, tasks, F.mse_loss, 4, 0.1, optimizer="sgd", engine=engine)
        for engine in ("compile", "vmap")
    )
    assert compiled.engine == "compile"
    assert_near(compiled.deltas, eager.deltas)
    with pytest.raises(sg.BackendError, match="engine='compile' cannot run"):
        engine_of(mlp(), lambda y, t: y.mean() * float(t.sum()), engine="compile")
