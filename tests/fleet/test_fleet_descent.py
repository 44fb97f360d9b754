"""The native loop, against the same loop in torch over an ordinary module."""

import copy
import os
import pickle
import signal
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subgd_fast as sg
from subgd_fast.engines import trials
from subgd_fast.fleet import training

from ..families import MODULES, Runoff, family, stack
from ..helpers import INSTRUCTION_SETS, assert_near, least_memory, random_space

LENGTHS = [1, 5, 20, 37, 70, 8]
every_family = pytest.mark.parametrize("name", MODULES)


@pytest.fixture(autouse=True)
def _same_masks(monkeypatch):
    """The loop engine keeps the keyed dropout only where vmap can run too, and so not for LSTMs."""
    failure_of = trials.failure_of
    monkeypatch.setattr(
        trials,
        "failure_of",
        lambda e, *rest: None if e.name == "vmap" else failure_of(e, *rest),
    )


def assert_as_loop(run, tolerance=1e-5, whole=True):
    native, loop = run(engine="auto"), run(engine="loop")
    assert native.engine == "native", native.engine_reason
    assert ("one call" in native.engine_reason) == whole, native.engine_reason
    assert_near(native.deltas, loop.deltas, tolerance)
    assert (native.steps.tolist(), native.diverged) == (loop.steps.tolist(), loop.diverged)
    return native, loop


@every_family
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_adam_on_minibatches(name, isa, monkeypatch):
    monkeypatch.setenv("SUBGD_ISA", isa)
    model, tasks = family(name, LENGTHS)
    run = partial(sg.finetune, model, tasks, F.mse_loss, 12, 1e-2, 8, seed=3, record_every=5)
    native, loop = assert_as_loop(run, 1e-4)
    assert_near(native.increments.cumsum(1), loop.increments.cumsum(1), 1e-4)
    inputs = [torch.randn(7, *x.shape[1:]) for x, _ in tasks]
    for index, output in enumerate(native.predict(inputs)):
        assert_near(output, native.model(index)(inputs[index]).detach())


@every_family
@pytest.mark.parametrize("storage", ["float32", "bfloat16", "int8"])
def test_subspace_steps_with_early_stopping(name, storage):
    model, tasks = family(name, LENGTHS)
    held_out = [(x, y + shift) for (x, y), shift in zip(tasks, [0, 9, -9] * 2, strict=True)]
    space, options = random_space(model, 5).to(storage), {"patience": 2, "validate_every": 3}
    run = partial(sg.adapt, model, space, tasks, F.mse_loss, 1.0, 14, validation=held_out)
    native, loop = assert_as_loop(partial(run, **options))
    assert_near(native.coefficients, loop.coefficients)
    assert len(set(native.steps.tolist())) > 1


@every_family
@pytest.mark.parametrize("subspace", [False, True])
def test_tune_scores_every_step(name, subspace):
    model, tasks = family(name, [5, 9, 4, 20])
    space = random_space(model) if subspace else None
    options = {"rates": [0.01, 0.1, 1e7], "max_steps": 5, "widen": False, "batch_size": 4}
    native, loop = (
        sg.tune(model, space, [tasks[:2], tasks[2:]], F.mse_loss, engine=engine, **options)
        for engine in ("auto", "loop")
    )
    assert (native.engine, loop.engine) == ("native", "loop")
    assert native.scores[-1, -1] == torch.inf
    torch.testing.assert_close(native.scores[:2], loop.scores[:2], rtol=1e-5, atol=0)
    assert torch.equal(native.scores.isinf(), loop.scores.isinf())


NATIVE_LOSSES = {
    "mse module": nn.MSELoss(),
    "l1": F.l1_loss,
    "huber": nn.HuberLoss(delta=0.3),
    "smooth l1": partial(F.smooth_l1_loss, beta=0.4),
    "smooth l1 without beta": nn.SmoothL1Loss(beta=0),
    "unreduced": lambda y, t: (0.5 * F.huber_loss(y, t.detach(), reduction="none")).mean() / 2,
    "written out": lambda y, t: 0.5 * ((t - y) ** 2).mean(),
    "written out, absolute": lambda y, t: torch.mean(abs(y.flatten() - t.view(-1))) * 3,
}
OTHER_LOSSES = {
    "sum": nn.MSELoss(reduction="sum"),
    "quartic": lambda y, t: ((y - t) ** 4).mean() / 10,
    "broadcast": lambda y, t: (y.flatten() - t.view(-1, 1)).square().mean(),
    "part": lambda y, t: F.mse_loss(y[:1], t[:1]),
    "hooked": lambda y, t: y.register_hook(lambda g: g.clamp(-0.01, 0.01)) and F.mse_loss(y, t),
    "in place": lambda y, t: y.sub_(t).square().mean(),
    "branching": lambda y, t: F.mse_loss(y, t) if t.sum() > 0 else F.l1_loss(y, t),
    "by length": lambda y, t: F.mse_loss(y, t) if len(t) > 5 else F.l1_loss(y, t),
}


@pytest.mark.parametrize("name", ["stack", "lstm on every step"])
@pytest.mark.parametrize("loss", {**NATIVE_LOSSES, **OTHER_LOSSES})
def test_losses(name, loss):
    model, tasks = family(name, [3, 20, 3, 3])
    loss_fn = {**NATIVE_LOSSES, **OTHER_LOSSES}[loss]
    run = partial(sg.finetune, model, tasks, loss_fn, 3, 0.01, optimizer="sgd")
    assert_as_loop(run, 1e-4, whole=loss in NATIVE_LOSSES)


@pytest.mark.parametrize(
    ("loss_fn", "whole"),
    [
        (lambda y, t: F.cross_entropy(y.reshape(-1, 4), t.flatten(), ignore_index=2), True),
        (lambda y, t: F.cross_entropy(y.flatten(0, 1), t.flatten(), label_smoothing=0.1), False),
        (lambda y, t: F.cross_entropy(y.transpose(1, 2), t), False),
    ],
)
def test_cross_entropy_on_every_step(loss_fn, whole):
    tasks = [(torch.randn(n, 5, 3), torch.randint(4, (n, 5))) for n in (3, 30)]
    for model in (stack(4), Runoff(True, 4)):
        run = partial(sg.finetune, model, tasks, loss_fn, 3, 0.5, 20, optimizer="sgd")
        assert_as_loop(run, whole=whole)


def test_a_label_that_is_no_class_is_refused_by_task():
    tasks = [(torch.randn(3, 3), torch.tensor([0, label, 1])) for label in (2, -100, 3)]
    assert not sg.finetune(stack(3), tasks[:2], nn.CrossEntropyLoss(), 2).diverged
    with pytest.raises(sg.InputError, match="task 2: the label 3"):
        sg.finetune(stack(3), tasks, nn.CrossEntropyLoss(), 2)


@every_family
@pytest.mark.parametrize("loss_fn", [F.huber_loss, OTHER_LOSSES["sum"]], ids=["native", "other"])
def test_a_task_depends_on_no_other_nor_on_the_threads(name, loss_fn, set_threads):
    model, tasks = family(name, LENGTHS * 5)
    space = random_space(model, 5)
    for run in (
        partial(sg.finetune, model, loss_fn=loss_fn, steps=4, batch_size=9),
        partial(sg.adapt, model, space, loss_fn=loss_fn, lr=0.01, steps=4, batch_size=9),
    ):
        set_threads(2)
        together = run(tasks).deltas
        assert torch.equal(run(tasks[:1]).deltas[0], together[0])
        assert torch.equal(run([*tasks[:-8:-1], tasks[7]]).deltas[7], together[7])
        assert torch.equal(
            run(tasks, memory=least_memory(lambda m, run=run: run(tasks, memory=m))).deltas,
            together,
        )
        for threads in (1, 3):
            set_threads(threads)
            assert torch.equal(run(tasks).deltas, together)


@every_family
def test_a_diverging_task_disturbs_no_other(name):
    model, tasks = family(name, [6] * 30)
    run = partial(sg.adapt, model, random_space(model), loss_fn=F.mse_loss, lr=0.1, steps=9)
    calm = run(tasks).deltas
    tasks[4] = tasks[4][0], 1e30 * tasks[4][1]
    with pytest.warns(sg.SubGDWarning, match=r"1 of 30 tasks diverged \(4\)"):
        fleet = run(tasks)
    assert torch.equal(fleet.deltas, calm.index_fill(0, torch.tensor(4), 0))


def test_overlapping_windows_are_read_where_they_lie():
    model, series = sg.EulerStateSpace(1, 2, outputs=1), torch.randn(2, 600, 1)
    x, y = (part.unfold(0, 20, 1).mT for part in series)
    run = partial(sg.finetune, model, loss_fn=F.mse_loss, steps=3, batch_size=16)
    assert torch.equal(run([(x, y)]).deltas, run([(x.contiguous(), y.contiguous())]).deltas)


@pytest.mark.parametrize("tasks", [1, 2], ids=["alone", "on another thread"])
def test_an_interrupt_ends_an_endless_call(tasks):
    model, data = family("stack", [5, 5])
    # A task that diverges at once leaves its thread waiting for the other.
    data = [(data[0][0], 1e30 * data[0][1]), data[1]][-tasks:]
    # A background job inherits a SIGINT that is ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            sg.finetune(model, data, F.mse_loss, steps=10**15)
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert torch.tensor(1e-30) * 1e-10 > 0  # subnormals work again
    assert sg.finetune(model, data[-1:], F.mse_loss, steps=1).steps == 1


def test_the_bar_moves_during_the_call_and_can_interrupt_it(monkeypatch):
    class Bar(list):
        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def update(self, steps):
            self.append(steps)
            if len(self) == 3:
                raise BrokenPipeError

    model, tasks, bar = *family("stack", [5, 6, 7]), Bar()
    monkeypatch.setattr(training, "progress_bar", lambda *_: bar)
    sg.finetune(model, tasks, F.mse_loss, 50, validation=tasks[::-1], patience=1)
    assert sum(bar) == 150
    bar.clear()
    with pytest.raises(BrokenPipeError):
        sg.finetune(model, tasks, F.mse_loss, steps=10**15)
    assert sum(bar) > 0


def test_the_result_can_be_copied_and_predicts_on_inputs_unlike_its_own():
    model, tasks = family("lstm", [4])
    tuned = sg.finetune(model, [(x[:, :1], y) for x, y in tasks], lambda y, t: F.l1_loss(y, t), 2)
    for same in (tuned, copy.deepcopy(tuned), pickle.loads(pickle.dumps(tuned))):
        for x in (torch.randn(2, 1, 3), torch.randn(2, 9, 3)):
            assert_near(same.predict([x])[0], tuned.model(0)(x).detach())
    with pytest.raises(sg.InputError, match="data of task 0"):
        tuned.predict([torch.randn(2, 1, 4)])
