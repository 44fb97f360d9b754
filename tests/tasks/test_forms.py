"""Every form of a task, in every call, must give what plain tensors give."""

from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import Dataset, TensorDataset

import subgd_fast as sg
from subgd_fast.tasks import task_set

from ..helpers import assert_near, flat, mlp, regression_tasks


class Rows(Dataset):
    def __init__(self, *columns, make=lambda *row: row):
        self.columns, self.make, self.read = columns, make, []

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, row):
        self.read.append(row)
        return self.make(*(column[row] for column in self.columns))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(4)

    def forward(self, x):
        return self.net(x)


class Two(Plain):
    def forward(self, x, kind):
        return self.net(torch.cat([x, kind], dim=1))


class Whole(Plain):
    def forward(self, batch):
        return self.net(torch.cat([batch["x"], batch["k"]], dim=1))


class Scoring(Plain):
    def forward(self, x, labels=None):
        logits = self.net(x)
        extra = {} if labels is None else {"loss": mse_loss(logits, labels)}
        return {**extra, "logits": logits, "hidden": x, "cache": None}


def of_logits(outputs, y):
    return mse_loss(outputs["logits"] if isinstance(outputs, dict) else outputs, y)


FORMS = {
    "arrays": (Plain, lambda x, y: (x.double().numpy()[::-1].copy()[::-1], y.tolist())),
    "tuple": (Two, lambda x, y: ((x[:, :2], x[:, 2:].numpy()), y)),
    "keywords": (Two, lambda x, y: ({"kind": x[:, 2:], "x": x[:, :2]}, y)),
    "one argument": (Whole, lambda x, y: [UserDict(x=x[:, :2], k=x[:, 2:]), y]),
    "collated": (Scoring, lambda x, y: UserDict(x=x, labels=y)),
    "mapping out": (Scoring, lambda x, y: (x, y)),
    "tensor dataset": (Plain, TensorDataset),
    "dataset": (Two, lambda x, y: Rows(x.numpy(), y, make=lambda x, y: ((x[:2], x[2:]), y))),
    "dataset of mappings": (
        Scoring,
        lambda x, y: Rows(x, y, make=lambda x, y: {"x": x.tolist(), "labels": y}),
    ),
}
META = {"iterations": 3, "tasks_per_batch": 2, "shots": 2, "queries": 2}


def space_of(model):
    return sg.Subspace.random(model, 3)


def episodes(tasks):
    return sg.make_episodes(tasks, 3, seed=1)


CALLS = {
    "finetune": lambda m, t, f: (
        sg.finetune(m, t, f, 4, 0.01, validation=t, validate_every=2).deltas
    ),
    "minibatches": lambda m, t, f: sg.finetune(m, t, f, 4, 0.1, 3, optimizer="sgd").deltas,
    "adapt": lambda m, t, f: sg.adapt(m, space_of(m), t, f, 0.5, 3, engine="loop").coefficients,
    "tune": lambda m, t, f: (
        sg.tune(m, None, episodes(t), f, rates=[0.1], max_steps=2, widen=False).scores
    ),
    "learn_subspace": lambda m, t, f: sg.learn_subspace(m, t, f, 3, rank=2).eigenvalues,
    "maml": lambda m, t, f: sg.maml(m, t, f, **META).losses,
    "reptile": lambda m, t, f: flat(sg.reptile(m, t, f, **{**META, "queries": 0}).model),
    "solve": lambda m, t, f: sg.solve(m, space_of(m), t, noise=0.3).coefficients,
    "calibrate": lambda m, t, f: torch.tensor(
        sg.solve(m, space_of(m), t, noise=0.3).calibrate(episodes(t), 0.5).calibration
    ),
    "jacobian_regression": lambda m, t, f: sg.jacobian_regression(m, t, 1.0).deltas,
    "fit_heads": lambda m, t, f: sg.fit_heads(m, t, 0.1).heads,
    "refine": lambda m, t, f: sg.refine(sg.fit_heads(m, t, 0.1), None, t, mse_loss, 0.1, 2).deltas,
    "learn_representation": lambda m, t, f: (
        sg.learn_representation(m, t, steps=3, batch_size=4).losses
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_form(call):
    tasks = regression_tasks([7, 6, 7, 9])
    expected = CALLS[call](Plain(), tasks, mse_loss)
    for name, (model, make) in FORMS.items():
        named = {f"task {index}": make(*task) for index, task in enumerate(tasks)}
        loss_fn = None if name in ("collated", "dataset of mappings") else of_logits
        try:
            assert_near(CALLS[call](model(), named, loss_fn), expected, 2e-4)
        except Exception as error:
            raise AssertionError(f"with the form {name!r}") from error


def test_diagnose_takes_a_collators_batches():
    tasks, deltas = regression_tasks([8] * 4), torch.randn(6, len(flat(Plain())))
    expected = sg.diagnose(deltas, Plain(), episodes(tasks), mse_loss, max_steps=2).measurement
    batches = {f"t{i}": {"x": x, "labels": y} for i, (x, y) in enumerate(tasks)}
    found = sg.diagnose(deltas, Scoring(), episodes(batches), max_steps=2).measurement
    assert found.losses == pytest.approx(expected.losses, rel=1e-4)


@pytest.mark.parametrize("name", ["arrays", "tuple", "keywords", "one argument", "mapping out"])
def test_predictions_take_the_same_forms(name):
    (model, make), tasks = FORMS[name], regression_tasks([5, 6])
    named = {"a": make(*tasks[0]), "b": make(*tasks[1])}
    for fit, method in (
        (lambda m, t: sg.solve(m, space_of(m), t, noise=0.3), "predict_std"),
        (lambda m, t: sg.jacobian_regression(m, t, 1.0), "predict"),
        (lambda m, t: sg.fit_heads(m, t, 0.1), "predict"),
    ):
        found = getattr(fit(model(), named), method)({"b": named["b"][0]})
        assert_near(found["b"], getattr(fit(Plain(), tasks), method)({1: tasks[1][0]})[1], 2e-4)


def test_arrays_stay_native_and_labels_become_int64():
    x, labels = np.random.default_rng(0).normal(size=(6, 3)), np.arange(6, dtype=">i4") % 2
    x.flags.writeable = False
    tuned = sg.finetune(nn.Linear(3, 2), {"a": (x, labels)}, cross_entropy, 2)
    assert "one call" in tuned.engine_reason
    assert tuned.predict({"a": x})["a"].dtype == torch.float32


def test_several_targets_and_a_named_output():
    tasks, model = regression_tasks([5, 6]), Scoring()
    both = [(x, {"y": y, "twice": 2 * y}) for x, y in tasks]
    tuned = sg.finetune(model, both, lambda out, t: of_logits(out, t["twice"] - t["y"]), 3)
    assert_near(tuned.deltas, sg.finetune(Plain(), tasks, mse_loss, 3).deltas, 1e-4)
    with pytest.raises(sg.InputError, match="fits one tensor of targets"):
        sg.solve(model, space_of(model), both)
    with pytest.raises(sg.InputError, match="'y' is not among them"):
        sg.solve(model, space_of(model), [(x, {"y": y}) for x, y in tasks])
    named = sg.solve(model, space_of(model), [(x, {"logits": y}) for x, y in tasks])
    assert_near(named.coefficients, sg.solve(model, space_of(model), tasks).coefficients)
    heads = sg.fit_heads(model, tasks, features="hidden")
    assert_near(heads.heads, sg.fit_heads(nn.Identity(), tasks).heads)
    assert_near(heads.model(0)(x=tasks[0][0]), heads.predict({0: tasks[0][0]})[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda t: sg.finetune(mlp(), t, mse_loss, 5, batch_size=4),
        lambda t: sg.finetune(mlp(), t, mse_loss, 5, batch_size=4, engine="vmap"),
        lambda t: sg.tune(
            mlp(), None, sg.make_episodes(t, 5, 5), mse_loss, max_steps=1, widen=False
        ),
        lambda t: sg.maml(mlp(), t, mse_loss, **META),
    ],
)
def test_a_dataset_is_read_only_where_it_is_needed(call):
    endless = [Rows(torch.ones(1, 3).expand(10**5, 3), torch.ones(1, 1).expand(10**5, 1))] * 2
    call(endless)
    assert 0 < len(set(endless[0].read)) < 100


@pytest.mark.parametrize("weighted", [False, True])
def test_a_long_dataset_is_evaluated_in_pieces(weighted, monkeypatch):
    monkeypatch.setattr(task_set, "DATASET_ROWS", 8)
    stack, sizes = torch.stack, []
    tasks = regression_tasks([19, 3])
    weights = (
        [torch.rand(len(x)) * (torch.arange(len(x)) != 1) for x, _ in tasks] if weighted else None
    )
    options = {"optimizer": "sgd", "weights": weights, "validation_weights": weights}
    expected = sg.finetune(mlp(), tasks, mse_loss, 4, 0.1, validation=tasks, **options).deltas
    heads = sg.fit_heads(mlp(), tasks, 0.1, weights=weights).heads
    monkeypatch.setattr(
        torch, "stack", lambda parts, *a, **k: sizes.append(len(parts)) or stack(parts, *a, **k)
    )
    datasets = [Rows(*task) for task in tasks]
    found = sg.finetune(mlp(), datasets, mse_loss, 4, 0.1, validation=datasets, **options).deltas
    assert_near(found, expected)
    assert_near(sg.fit_heads(mlp(), datasets, 0.1, weights=weights).heads, heads, 1e-4)
    assert max(sizes) == 8


def test_a_bad_sample_of_a_dataset_is_named():
    x, y = regression_tasks([9])[0]
    ragged = Rows([*x[:5], x[5, :2], *x[6:]], y)
    spoiled = Rows(x, y.index_fill(0, torch.tensor(7), torch.nan))
    for dataset, message in (
        (ragged, "inputs of task 'a' .* row 5"),
        (spoiled, "targets .* row 7"),
    ):
        with pytest.raises(sg.InputError, match=message):
            sg.finetune(mlp(), {"a": dataset}, mse_loss, 6, batch_size=3)


def test_the_pieces_of_a_dataset_count_by_their_labels(monkeypatch):
    monkeypatch.setattr(task_set, "DATASET_ROWS", 4)
    model, x, labels = nn.Linear(3, 2), torch.randn(11, 3), torch.randint(2, (11,))
    labels[3:8] = -100
    ours, true = (
        sg.adapt(model, None, [t], cross_entropy, 0.1, 3) for t in (Rows(x, labels), (x, labels))
    )
    assert_near(ours.deltas, true.deltas)


def test_a_dataset_that_reuses_its_buffer_or_fails():
    ((x, y),), buffer = regression_tasks([6]), np.zeros(3, np.float32)
    reusing = Rows(x, y, make=lambda x, y: (np.copyto(buffer, x) or buffer, y))
    assert_near(*(sg.finetune(mlp(), [t], mse_loss, 2).deltas for t in (reusing, (x, y))), 1e-4)
    with pytest.raises(sg.InputError, match="failed to give row 4 of task 'a'"):
        sg.finetune(mlp(), {"a": Rows(x, y[:4])}, mse_loss, 2)


class Typed(Plain):
    def forward(self, batch: dict[str, torch.Tensor]):
        return self.net(torch.cat([batch["x"], batch["k"]], dim=1))


class Named(Plain):
    def forward(self, batch):
        return self.net(torch.cat([batch.x, batch.k], dim=1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_one_argument_stays_one_inside_a_wrapper_and_as_a_named_tuple():
    ((x, y),) = tasks = regression_tasks([6])
    inputs, expected = (
        {"x": x[:, :2], "k": x[:, 2:]},
        sg.finetune(Plain(), tasks, mse_loss, 2).deltas,
    )
    for model, given in (
        (torch.jit.script(Typed()), inputs),
        (nn.DataParallel(Whole()), inputs),
        (torch.compile(Whole(), backend="eager"), inputs),
        (Named(), namedtuple("Inputs", "x k")(**inputs)),
    ):
        assert_near(sg.finetune(model, [(given, y)], mse_loss, 2).deltas, expected, 1e-4)
