"""finetune and adapt, against an ordinary training loop for each task."""

import copy
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import subgd_fast as sg
from subgd_fast.engines.per_task_ops import PerTaskOps
from subgd_fast.engines.vmap import VmapEngine
from subgd_fast.tasks.sampling import Shuffler

from ..helpers import (
    assert_near,
    flat,
    least_memory,
    mlp,
    random_space,
    regression_tasks,
    trainable,
)

LENGTHS = [1, 5, 6, 7, 8, 30, 17, 5]
every_engine = pytest.mark.parametrize("engine", ["native", "vmap", "loop"])
general_engines = pytest.mark.parametrize("engine", ["vmap", "loop"])


def looped(model, tasks, loss_fn, steps, make_optimizer):
    deltas = []
    for inputs, targets in tasks:
        own = copy.deepcopy(model)
        optimizer = make_optimizer(own)
        for _ in range(steps):
            optimizer.zero_grad()
            loss_fn(own(inputs), targets).backward()
            optimizer.step()
        deltas.append(flat(own) - flat(model))
    return torch.stack(deltas)


def assert_matches_sgd(model, tasks, loss_fn, **options):
    tuned = sg.finetune(model, tasks, loss_fn, steps=4, lr=0.1, optimizer="sgd", **options)
    sgd = lambda own: torch.optim.SGD(trainable(own), 0.1)  # noqa: E731
    assert_near(tuned.deltas, looped(model, tasks, loss_fn, 4, sgd))
    return tuned


@pytest.mark.parametrize(
    ("engine", "backend"), [("native", "cpu"), *product(["vmap", "loop"], ["reference", "cpu"])]
)
def test_finetune_is_adam_on_each_task(engine, backend):
    model, tasks = mlp(), regression_tasks(LENGTHS)
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    tuned = sg.finetune(model, tasks, mse_loss, steps=10, lr=1e-2, engine=engine, backend=backend)
    assert torch.equal(torch.get_rng_state(), generator)
    adam = lambda own: torch.optim.Adam(own.parameters(), 1e-2)  # noqa: E731
    assert_near(tuned.deltas, looped(model, tasks, mse_loss, 10, adam), 1e-4)
    assert (tuned.engine, tuned.coefficients, tuned.diverged) == (engine, None, [])
    assert torch.equal(flat(model), flat(before))
    assert model.training
    assert model[0].weight.grad is None


@pytest.mark.parametrize("storage", ["float32", "int8"])
def test_adapt_is_subgd_on_each_task(backend, storage):
    model, tasks = mlp(), regression_tasks(LENGTHS)
    space = random_space(model).to(storage)
    fleet = sg.adapt(model, space, tasks, mse_loss, lr=2.0, steps=6, backend=backend)
    subgd = lambda own: sg.SubGD(own.named_parameters(), space, lr=2.0)  # noqa: E731
    assert_near(fleet.deltas, looped(model, tasks, mse_loss, 6, subgd))
    assert_near(fleet.coefficients @ space.basis().T, fleet.deltas)


def test_adapt_with_a_subspace_in_another_order_and_a_layer_frozen_since():
    model, tasks = mlp(), regression_tasks([4, 4])
    backwards = nn.ModuleDict(list(model.named_children())[::-1])
    space = sg.Subspace.from_deltas(torch.randn(3, len(flat(model))), backwards)
    model[2].requires_grad_(False)
    subgd = lambda own: sg.SubGD(own.named_parameters(), space, lr=2.0)  # noqa: E731
    fleet = sg.adapt(model, space, tasks, mse_loss, lr=2.0, steps=3)
    assert_near(fleet.deltas, looped(model, tasks, mse_loss, 3, subgd))


def batch_sizes(monkeypatch):
    """How many tasks each call of vmap has in the second step."""
    calls, gradients = [], VmapEngine.gradients

    def counted(self, theta, batch, step):
        calls.extend([len(theta)] * (step == 1))
        return gradients(self, theta, batch, step)

    monkeypatch.setattr(VmapEngine, "gradients", counted)
    return calls


def test_unequal_lengths_share_a_padded_batch(monkeypatch):
    calls = batch_sizes(monkeypatch)
    assert_matches_sgd(mlp(), regression_tasks(range(17, 33)), mse_loss, engine="vmap")
    assert calls == [16]


@pytest.mark.parametrize(
    "loss_fn",
    [
        cross_entropy,
        lambda out, y: cross_entropy(out, y, weight=torch.tensor([1.0, 5, 0.2])),
        lambda out, y: cross_entropy(out, y, ignore_index=1),
        lambda out, y: cross_entropy(out, y).sqrt(),
    ],
    ids=["plain", "class weights", "ignored label", "root"],
)
@every_engine
def test_losses_that_are_no_plain_mean_stay_exact(loss_fn, engine):
    model = nn.Linear(2, 3)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    tasks = [(torch.randn(n, 2), torch.arange(n) % 3) for n in (5, 6, 7, 8)]
    assert_matches_sgd(model, tasks, loss_fn, engine=engine)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(2, 4, batch_first=True), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN])
def test_recurrent_models_on_sequences_of_any_length(kind):
    tasks = [
        (torch.randn(n, length, 2), torch.randn(n, 1)) for n, length in [(3, 5), (4, 9), (3, 5)]
    ]
    tuned = assert_matches_sgd(Recurrent(kind), tasks, mse_loss)
    expected = ("native", False) if kind is nn.GRU else ("loop", True)
    assert (tuned.engine, "recurrent" in tuned.engine_reason) == expected


def test_what_vmap_cannot_trace_runs_in_a_loop():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    model, tasks = Branching(3, 1), regression_tasks([4, 4, 5])
    assert "cannot trace" in assert_matches_sgd(model, tasks, mse_loss).engine_reason
    with pytest.raises(sg.BackendError, match="engine='vmap' cannot run"):
        sg.finetune(model, tasks, mse_loss, engine="vmap")


@general_engines
def test_strided_tied_frozen_and_unused_parameters(engine):
    convolutions = [nn.Conv2d(2, 2, 2), nn.ReLU(inplace=True), nn.Conv2d(2, 2, 2)]
    model = nn.Sequential(nn.ReLU(inplace=True), *convolutions, nn.Flatten())
    model[3].weight = model[1].weight
    model[1].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2))
    tasks = [(torch.randn(n, 2, 3, 3), torch.randn(n, 2)) for n in (3, 4)]
    assert_matches_sgd(model.to(memory_format=torch.channels_last), tasks, mse_loss, engine=engine)


@general_engines
@pytest.mark.parametrize("running_statistics", [True, False])
def test_batch_norm_keeps_the_bases_statistics(engine, running_statistics):
    norm = nn.BatchNorm1d(4, track_running_stats=running_statistics)
    model, tasks = nn.Sequential(nn.Linear(3, 4), norm, nn.Linear(4, 1)), regression_tasks([5, 7])
    model(torch.randn(9, 3))
    buffers = copy.deepcopy(dict(model.named_buffers()))
    told = pytest.warns(sg.SubGDWarning, match="buffers '1.running_mean'.*held at the base's")
    with told if running_statistics else nullcontext():
        tuned = sg.finetune(model, tasks, mse_loss, 4, 0.1, optimizer="sgd", engine=engine)
    torch.testing.assert_close(dict(model.named_buffers()), buffers)
    assert_near(tuned.deltas, assert_matches_sgd(model.eval(), tasks, mse_loss).deltas)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype):
    tasks = regression_tasks([6, 7])
    expected = sg.finetune(mlp(), tasks, mse_loss, 20, 1e-4, optimizer="sgd").deltas
    cast = [(x.to(dtype), y.to(dtype)) for x, y in tasks]
    tuned = sg.finetune(mlp().to(dtype), cast, mse_loss, 20, 1e-4, optimizer="sgd")
    assert_near(tuned.deltas, expected, 0.03)
    assert tuned.predict(x for x, _ in cast)[0].dtype == dtype


def test_minibatches_cover_each_epoch_without_repeats():
    shuffler = Shuffler(seed=0, task=0, length=13, batch_size=4)
    epochs = torch.cat([torch.from_numpy(shuffler.take(n)) for n in (2, 7)]).view(3, 12).tolist()
    assert [len(set(epoch)) for epoch in epochs] == [12] * 3
    assert epochs[0] != epochs[1]


@every_engine
def test_a_minibatch_is_drawn_from_its_own_task(engine):
    model = nn.Linear(20, 1, bias=False)
    tasks = [(torch.eye(20)[a:b], torch.zeros(b - a, 1)) for a, b in [(0, 8), (8, 10), (10, 20)]]
    loss_fn = lambda out, _: out.mean()  # noqa: E731
    tuned = sg.finetune(
        model, tasks, loss_fn, 40, 1.0, batch_size=2, optimizer="sgd", engine=engine
    )
    expected = -40 * torch.stack([x.mean(0) for x, _ in tasks])
    assert_near(tuned.deltas, expected)


class Noisy(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x) if self.training else x


@pytest.mark.parametrize(
    ("layer", "engine"),
    [
        (nn.Dropout(0.3), "native"),
        (nn.Sequential(nn.Mish(), nn.Dropout(0.3)), "vmap"),
        (Noisy(), "loop"),
    ],
)
def test_randomness_is_seeded_per_task(layer, engine):
    model = nn.Sequential(nn.Linear(3, 16), layer, nn.Linear(16, 1))
    tasks = regression_tasks([9]) * 2 + regression_tasks([3, 4, 20])

    def run(tasks, **options):
        return sg.finetune(model, tasks, mse_loss, 5, 0.1, 9, optimizer="sgd", **options)

    tuned = run(tasks)
    assert tuned.engine == engine
    assert torch.equal(run(tasks).deltas, tuned.deltas)
    assert_near(run(tasks, engine="loop").deltas, tuned.deltas)
    assert_near(run(tasks[:3]).deltas, tuned.deltas[:3])
    assert (tuned.deltas[0] - tuned.deltas[1]).abs().max() > 1e-3
    assert (run(tasks, seed=1).deltas - tuned.deltas).abs().amax(1).min() > 1e-3


def test_keyed_dropout_has_the_right_rate_and_independent_masks():
    with PerTaskOps(torch.tensor(0)):
        first, second = (nn.Dropout(0.25)(torch.ones(200_000)) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    for values in (first, first * second, first[1:] * first[:-1]):
        assert float(values.mean()) == pytest.approx(1, abs=0.01)


def test_a_memory_budget_changes_the_chunks_and_not_the_result(monkeypatch):
    model, tasks = mlp().append(nn.Mish()), regression_tasks([30] * 12)
    whole = sg.finetune(model, tasks, mse_loss, 5, batch_size=8)
    least = least_memory(lambda m: sg.finetune(model, tasks, mse_loss, 5, batch_size=8, memory=m))
    sizes = batch_sizes(monkeypatch)
    assert_near(
        sg.finetune(model, tasks, mse_loss, 5, batch_size=8, memory=least).deltas,
        whole.deltas,
        1e-4,
    )
    assert sizes == [1] * 12


@every_engine
def test_each_task_stops_at_its_own_best_step(engine):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    one = torch.ones(1, 1)
    # Training raises the weight by 1/8 a step; validation wants it at these values.
    wanted = [0.0, 0.5, 1.0, 99.0]
    loss_fn = lambda out, y: (out - y).abs().mean()  # noqa: E731
    tuned = sg.finetune(
        *(model, [(one, 100 * one)] * 4, loss_fn, 21, 1 / 8),
        **{"optimizer": "sgd", "engine": engine, "record_every": 6},
        **{"validation": [(one, w * one) for w in wanted], "patience": 2, "validate_every": 2},
    )
    assert tuned.steps.tolist() == [0, 4, 8, 21]
    assert (8 * tuned.deltas).flatten().tolist() == [0, 4, 8, 21]
    increments = [[0, 0, 0, 0], [4, 0, 0, 0], [6, 2, 0, 0], [6, 6, 6, 3]]
    assert (8 * tuned.increments).squeeze(2).tolist() == increments


def test_training_ends_when_every_task_has_stopped():
    calls, tasks = [], regression_tasks([6, 6])
    opposite = [(x, 2 * mlp()(x).detach() - y) for x, y in tasks]
    loss_fn = lambda out, y: calls.append(None) or mse_loss(out, y)  # noqa: E731
    sg.finetune(mlp(), tasks, loss_fn, 10_000, validation=opposite, patience=2)
    assert len(calls) < 50


@every_engine
def test_increments_are_the_differences_over_k_steps(engine):
    model, tasks = mlp(), regression_tasks([6, 20])
    tuned = sg.finetune(model, tasks, mse_loss, 7, 1e-2, 8, record_every=3, engine=engine)
    for place, steps in enumerate((3, 6, 7)):
        shorter = sg.finetune(model, tasks, mse_loss, steps, 1e-2, 8, engine=engine)
        assert_near(tuned.increments[:, : place + 1].sum(1), shorter.deltas)
    assert sg.Subspace.from_deltas(tuned.increments, model).task_count == 6


@pytest.mark.parametrize("subspace", [False, True])
@pytest.mark.parametrize("steps", [1, 50])
def test_a_diverging_task_is_reported_and_disturbs_no_other(backend, subspace, steps):
    model, tasks = nn.Linear(3, 1), regression_tasks([6, 6, 6])
    space = random_space(model, 3) if subspace else None
    calm = sg.adapt(model, space, tasks, mse_loss, 0.1, steps, backend=backend)
    tasks[1] = (1e4 * tasks[1][0], tasks[1][1])
    with pytest.warns(sg.SubGDWarning, match=r"1 of 3 tasks diverged \(1\)"):
        fleet = sg.adapt(model, space, tasks, mse_loss, 0.1, steps, backend=backend)
    assert fleet.diverged == [1]
    assert not fleet.deltas[1].any()
    assert torch.equal(fleet.deltas[::2], calm.deltas[::2])


@every_engine
def test_predict_and_model_agree_and_outlive_the_base(engine):
    model = nn.Sequential(mlp(), nn.Dropout(0.5))
    tasks, start = regression_tasks([4, 9, 4]), flat(model)
    fleet = sg.adapt(model, random_space(model), tasks, mse_loss, 1.0, 3, engine=engine)
    model[0][0].weight.data.zero_()
    for index, output in enumerate(fleet.predict(x for x, _ in tasks)):
        assert_near(output, fleet.model(index)(tasks[index][0]).detach())
        assert_near(flat(fleet.model(index)), start + fleet.deltas[index])
    with pytest.raises(sg.InputError, match="3 tasks and 1 inputs"):
        fleet.predict([tasks[0][0]])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_trains_whatever_the_callers_grad_mode(mode):
    model, tasks = mlp(), regression_tasks([4, 3])
    with mode():
        tuned = sg.finetune(model, [(x + 0, y + 0) for x, y in tasks], mse_loss, 3)
    assert torch.equal(tuned.deltas, sg.finetune(model, tasks, mse_loss, 3).deltas)


def test_the_progress_bar_goes_to_standard_error(capsys):
    sg.finetune(mlp(), regression_tasks([4]), mse_loss, 2, progress=True)
    printed = capsys.readouterr()
    assert (printed.out, "fine-tuning" in printed.err) == ("", True)


X, Y = torch.ones(4, 3), torch.ones(4, 1)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("no task", {"tasks": []}),
        ("task 0 is not a pair", {"tasks": (X, Y)}),
        ("task 1 is empty", {"tasks": [(X, Y), (X[:0], Y[:0])]}),
        ("task 1 has 4 inputs and 3 targets", {"tasks": [(X, Y), (X, Y[:3])]}),
        ("targets of task 1 are not finite", {"tasks": [(X, Y), (X, Y * torch.nan)]}),
        ("inputs of task 0 must be a tensor", {"tasks": [("text", Y)]}),
        ("failed on .* task 0", {"tasks": [(X.double(), Y)]}),
        ("failed on .* task 1", {"tasks": [(X, Y), (X[:, :2], Y)]}),
        ("Take the mean", {"loss_fn": lambda out, y: out - y}),
        ("does not depend", {"loss_fn": lambda out, y: out.detach().mean()}),
        ("1 tasks and 2 validation sets", {"validation": [(X, Y)] * 2}),
        ("must be a torch.nn.Module", {"model": mlp().state_dict()}),
        ("no trainable parameters", {"model": nn.ReLU()}),
        ("is lazy", {"model": nn.LazyLinear(1)}),
        ("steps must be", {"steps": -1}),
        ("lr must be", {"lr": float("inf")}),
        ("batch_size must be", {"batch_size": 0}),
        ("optimizer='lion' is unknown", {"optimizer": "lion"}),
    ],
)
def test_bad_input(message, arguments):
    with pytest.raises(sg.InputError, match=message):
        sg.finetune(**{"model": mlp(), "tasks": [(X, Y)], "loss_fn": mse_loss, **arguments})


def test_the_loop_sees_each_steps_weights_under_autocast():
    run = partial(sg.adapt, mlp(), None, regression_tasks([6, 6]), mse_loss, 0.2, 10, engine="loop")
    with torch.autocast("cpu"):
        deltas = run().deltas
    assert_near(deltas, run().deltas, 0.03)
