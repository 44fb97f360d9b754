"""Blank batches, rates that are too large, and models and losses that change their own state."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import Subset, TensorDataset

import subgd_fast as sg

from ..helpers import assert_near, mlp, regression_tasks

ENGINES = ["auto", "vmap", "loop", "shared"]


def by_product(out, y):
    known = ~y.isnan()
    return ((out - y.nan_to_num()).square() * known).sum() / known.sum()


def by_selection(out, y):
    return (out - y)[~y.isnan()].square().mean()


def with_a_constant(out, y):
    return 0.0 if y.isnan().all() else by_selection(out, y)


def never_nan(out, y):
    known = ~y.isnan()
    return ((out - y.nan_to_num()).square() * known).sum() / known.sum().clamp_min(1)


def sparsely_labelled(count=2, scale=1.0):
    """Nothing is known of the first rows, on which engines are tried."""
    tasks = regression_tasks([24] * count)
    unknown = (torch.arange(24) < 12) | (torch.arange(24) % 3 > 0)
    return [(x, scale * y.masked_fill(unknown[:, None], torch.nan)) for x, y in tasks]


@pytest.mark.parametrize(
    ("loss_fn", "engine"),
    [(by_product, engine) for engine in ENGINES]
    + [(f, engine) for f in (by_selection, with_a_constant) for engine in ("auto", "loop")],
)
def test_a_batch_of_masked_targets_takes_a_gradient_of_zero(loss_fn, engine):
    tasks = sparsely_labelled(scale=1e4)  # a first loss of 0 must not set the limit of divergence
    ours, true = (
        sg.finetune(mlp(), tasks, own, 16, 0.01, 2, engine=name)
        for own, name in ((loss_fn, engine), (never_nan, "loop"))
    )
    assert_near(ours.deltas, true.deltas, 1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_so_does_one_of_ignored_labels(engine):
    def never_nan(out, y):
        return cross_entropy(out, y, reduction="sum") / (y >= 0).sum().clamp_min(1)

    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    tasks = [(x, (y > 0).long().where(y == y, -100)[:, 0]) for x, y in sparsely_labelled()]
    ours = sg.finetune(model, tasks, cross_entropy, 16, 0.01, 2, engine=engine)
    true = sg.finetune(model, tasks, never_nan, 16, 0.01, 2, engine="loop")
    assert_near(ours.deltas, true.deltas, 1e-4)


def test_datasets_tuning_and_the_other_learners_take_blank_batches():
    tasks, given = sparsely_labelled(4), {"iterations": 4, "shots": 2}
    datasets = [Subset(TensorDataset(*task), range(24)) for task in tasks]
    episodes = sg.make_episodes(tasks, shots=13, queries=3, order="time")
    episodes[0] = episodes[0][0], tuple(part[:2] for part in tasks[0])
    for call in (
        lambda f: sg.finetune(mlp(), datasets, f, 6, 0.01, 2).deltas,
        lambda f: sg.tune(mlp(), None, episodes, f, rates=[0.01], max_steps=2, widen=False).scores,
        lambda f: sg.maml(mlp(), tasks, f, queries=2, **given).losses,
        lambda f: sg.reptile(mlp(), tasks, f, **given).losses,
        lambda f: sg.learn_representation(mlp(), tasks, f, steps=8, batch_size=1).heads,
    ):
        assert_near(call(by_product), call(never_nan), 1e-4)


def test_a_task_with_no_target_at_all_is_pointed_out():
    tasks = sparsely_labelled()
    tasks[1][1].fill_(torch.nan)
    with pytest.warns(sg.SubGDWarning, match=r"1 of 2 tasks \(1\) had nothing to learn from"):
        tuned = sg.finetune(mlp(), tasks, by_product, 3)
    assert (tuned.diverged, tuned.deltas.any(dim=1).tolist()) == ([], [True, False])


def test_so_is_one_whose_validation_set_has_none():
    tasks, blank = sparsely_labelled(1), [(torch.ones(2, 3), torch.full((2, 1), torch.nan))]
    with pytest.warns(sg.SubGDWarning, match="had nothing to learn from"):
        sg.finetune(mlp(), tasks, by_product, 3, validation=blank)


@pytest.mark.parametrize("engine", ["auto", "vmap"])
def test_a_root_of_nothing_has_no_slope(engine):
    tasks, given = sparsely_labelled(), (16, 0.01, 2)
    ours = sg.finetune(mlp(), tasks, lambda f, y: never_nan(f, y).sqrt(), *given, engine=engine)
    true = sg.finetune(mlp(), tasks, lambda f, y: by_selection(f, y).sqrt(), *given)
    assert_near(ours.deltas, true.deltas, 1e-4)


def test_a_bad_sample_is_no_blank_batch():
    ((x, y),) = regression_tasks([8])
    y = y.abs().index_fill(0, torch.tensor(5), -1)
    with pytest.warns(sg.SubGDWarning, match="1 of 1 tasks diverged"):
        sg.finetune(mlp(), [(x, y)], lambda out, y: mse_loss(out, y.log()), 4, batch_size=4)


@pytest.mark.parametrize("engine", ["native", "loop"])
@pytest.mark.parametrize("in_subspace", [False, True])
def test_a_task_that_oscillates_keeps_the_base(engine, in_subspace):
    """A step multiplies the error by 1 − 2 · lr · x²."""
    model, one = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    space = sg.Subspace.from_deltas(one, model) if in_subspace else None
    given = model, space, [(x * one, 3 * one) for x in (0.5, 0.95, 1.02)], mse_loss, 1.0, 12
    with pytest.warns(sg.SubGDWarning, match=r"1 of 3 tasks diverged \(2\).*ends above its start"):
        fleet = sg.adapt(*given, engine=engine)
    unguarded = sg.adapt(*given, engine=engine, guard=False)
    assert (fleet.diverged, fleet.steps.tolist(), unguarded.diverged) == ([2], [12, 12, 0], [])
    assert torch.equal(fleet.deltas, unguarded.deltas * torch.tensor([[1], [1], [0]]))


@pytest.mark.parametrize("engine", ["native", "loop"])
def test_so_does_one_that_spikes_and_then_fits_with_dead_units(engine):
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))
    nn.utils.vector_to_parameters(torch.tensor([1.0, 0, 1, 0]), model.parameters())
    task = torch.tensor([[3.0]]), torch.tensor([[3.5]])
    given = model, None, [task], mse_loss, 0.2, 40
    dead = sg.adapt(*given, engine=engine, guard=False).model(0)
    assert mse_loss(dead(task[0]), task[1]) < 1e-6 < mse_loss(dead(-task[0]), model(-task[0]))
    with pytest.warns(sg.SubGDWarning, match="spikes"):
        assert sg.adapt(*given, engine=engine).diverged == [0]


def test_the_noise_of_minibatches_and_dropout_is_no_oscillation():
    model, tasks = mlp().insert(2, nn.Dropout(0.5)), regression_tasks([12] * 30)
    assert not sg.adapt(model, None, tasks, mse_loss, 0.01, 24, batch_size=1).diverged


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("weights", [None, [[1, 2, 3, 4, 5]] * 2])
def test_a_loss_may_change_its_targets_in_place(engine, weights):
    tasks, options = regression_tasks([5, 5]), {"optimizer": "sgd", "weights": weights}
    kept = [y.clone() for _, y in tasks]
    ours = sg.finetune(
        mlp(), tasks, lambda out, y: mse_loss(out, y.sub_(1)), 4, 0.1, engine=engine, **options
    )
    true = sg.finetune(mlp(), [(x, y - 1) for x, y in tasks], mse_loss, 4, 0.1, **options)
    assert_near(ours.deltas, true.deltas, 1e-4)
    torch.testing.assert_close([y for _, y in tasks], kept)


class Remembering(nn.Module):
    def __init__(self, change, first, persistent=True):
        super().__init__()
        self.change = change
        self.register_buffer("memory", first, persistent)

    def forward(self, x):
        if self.training:
            self.memory = self.change(self.memory, x.detach().mean()[None])
        return x if self.memory is None else x - self.memory.sum()


STATEFUL = {
    "spectral norm": lambda: spectral_norm(nn.Linear(8, 8)),
    "replaced": lambda: Remembering(torch.add, torch.zeros(1), persistent=False),
    "growing": lambda: Remembering(lambda old, new: torch.cat([old, new]), torch.zeros(1)),
    "made late": lambda: Remembering(lambda old, new: new if old is None else old, None),
}


@pytest.mark.parametrize(
    ("layer", "engine"), [*((name, "auto") for name in STATEFUL), ("growing", "shared")]
)
def test_buffers_that_are_held_are_named_and_reach_no_other_task(layer, engine):
    model, tasks = mlp().insert(2, STATEFUL[layer]()), regression_tasks([5, 5])
    with pytest.warns(sg.SubGDWarning, match=r"changes the buffers '2\.\S*(memory|_u)'"):
        both, alone = (
            sg.finetune(model, some, mse_loss, 3, 0.1, optimizer="sgd", engine=engine).deltas
            for some in (tasks, tasks[1:])
        )
    assert_near(both[1:], alone, 1e-4)
    sg.finetune(model.eval(), tasks, mse_loss, 1, engine=engine)  # which would raise on a warning
