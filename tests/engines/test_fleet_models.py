"""Unusual models and losses must train as they do in an ordinary loop."""

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import subgd_fast as sg

from ..fleet.test_fleet import assert_matches_sgd
from ..helpers import assert_near, flat, mlp, regression_tasks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class TwoLayers(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(3, 4), nn.Sequential(nn.Tanh(), mlp(4, 4)), forward
        self.listed = [self.a.weight]

    def forward(self, x):
        return self.run(self, x)


def slope(model, x):
    (dx,) = torch.autograd.grad(model.b(model.a(x.requires_grad_())).sum(), x, create_graph=True)
    return dx[:, :1]


class Merging(nn.Linear):
    """Folds its trainable part into a frozen weight for evaluation, as LoRA layers do."""

    def __init__(self):
        super().__init__(3, 1)
        self.requires_grad_(False)
        self.extra = nn.Parameter(torch.zeros(1, 3))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.extra.data if mode else self.extra.data
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.extra.T if self.training else 0)


class TwoWays(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else 2 * x


def used_twice():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(3, 1))


MODELS = {
    "checkpointed": lambda: TwoLayers(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False)),
    "reentrant": lambda: TwoLayers(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True)),
    "weight in a list": lambda: TwoLayers(lambda m, x: m.b(m.a(x) + x @ m.listed[0].T)),
    "differentiating": lambda: TwoLayers(slope),
    "merging": Merging,
    "used twice, in a loop after vmap": lambda: used_twice().append(TwoWays()),
    "used twice": used_twice,
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 1)),
    "data parallel": lambda: nn.DataParallel(mlp()),
}


def assert_predictions_follow_the_weights(model, tuned, tasks):
    for index, output in enumerate(tuned.predict(x for x, _ in tasks)):
        assert_near(flat(tuned.model(index)), flat(model) + tuned.deltas[index])
        assert_near(output, tuned.model(index)(tasks[index][0].clone()).detach())


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", MODELS)
def test_unusual_model(name):
    model, tasks = MODELS[name](), regression_tasks([5, 6, 6])
    assert_predictions_follow_the_weights(model, assert_matches_sgd(model, tasks, mse_loss), tasks)


def test_models_that_deepcopy_mishandles():
    tasks, layer = regression_tasks([5, 6]), nn.Linear(3, 1)
    scripted = sg.finetune(torch.jit.script(mlp()), tasks, mse_loss, 4, 0.1, optimizer="sgd")
    assert_near(scripted.deltas, assert_matches_sgd(mlp(), tasks, mse_loss).deltas)
    normed = nn.utils.weight_norm(layer)
    assert_predictions_follow_the_weights(normed, sg.finetune(normed, tasks, mse_loss, 4), tasks)


def test_checkpointed_dropout_has_the_same_masks_in_both_passes():
    def deltas(forward):
        torch.manual_seed(0)
        model = TwoLayers(forward)
        model.b.insert(0, nn.Sequential(nn.Dropout(0.5), nn.Mish()))
        return sg.finetune(
            model, regression_tasks([6, 6]), mse_loss, 3, 0.1, optimizer="sgd"
        ).deltas

    unbatchable = lambda m, x: m.b(m.a(x if x.sum() < 1e9 else -x))  # noqa: E731
    assert_near(
        deltas(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False)), deltas(unbatchable)
    )


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({"padding_idx": 0}, "vmap"),
        ({"sparse": True}, "vmap"),
        ({"scale_grad_by_freq": True}, "loop"),
    ],
)
@pytest.mark.parametrize("after", [nn.Tanh, nn.Mish])
def test_embeddings(options, engine, after):
    model = nn.Sequential(nn.Embedding(5, 4, **options), after(), nn.Linear(4, 1))
    engine = "native" if (engine, after) == ("vmap", nn.Tanh) else engine
    tasks = [(torch.tensor([1] * 8 + [0, 4]), torch.randn(10, 1)) for _ in range(3)]
    assert assert_matches_sgd(model, tasks, mse_loss).engine == engine
    tasks[1][0][-1] = 5
    with pytest.raises(sg.InputError, match="data of task 1:"):
        sg.finetune(model, tasks, mse_loss, 1)


def test_a_closure_over_the_original_is_refused():
    tasks, model = regression_tasks([5, 5]), mlp()
    with pytest.raises(sg.InputError, match="still uses the original"):
        sg.finetune(model, tasks, lambda out, y: mse_loss(out, y) + model[0].weight.norm())
    norm = nn.BatchNorm1d(4)
    model = TwoLayers(lambda m, x: m.b(norm(m.a(x))))
    model.norm = norm
    with pytest.raises(sg.InputError, match="still uses the original"):
        sg.finetune(model, tasks, mse_loss)
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_a_loss_that_raises_on_diverged_weights(engine):
    def loss_fn(out, y):
        return -Normal(out[:, :1], out[:, 1:].exp()).log_prob(y).mean()

    model, ((x, y),) = nn.Linear(3, 2), regression_tasks([9])
    with pytest.warns(sg.SubGDWarning, match="diverged"):
        tuned = sg.finetune(
            model, [(x, y), (x, 1e3 * y), (x, y)], loss_fn, 4, 0.1, optimizer="sgd", engine=engine
        )
    assert tuned.diverged == [1]
    assert_near(tuned.deltas[::2], assert_matches_sgd(model, [(x, y)] * 2, loss_fn).deltas)


def test_outputs_that_are_not_all_tensors():
    model, tasks = TwoLayers(lambda m, x: {"y": m.b(m.a(x)), "aux": None}), regression_tasks([5, 6])
    tuned = assert_matches_sgd(model, tasks, lambda out, y: mse_loss(out["y"], y))
    output = tuned.predict(x for x, _ in tasks)[1]
    assert_near(output["y"], tuned.model(1)(tasks[1][0])["y"].detach())
    with pytest.raises(sg.InputError, match="data of task 1:"):
        tuned.predict([tasks[0][0], torch.ones(2, 7)])


def test_a_loss_that_needs_the_whole_batch():
    assert_matches_sgd(
        mlp(), regression_tasks([10, 10]), lambda o, y: (o - y).view(2, 5).std(1).mean()
    )
