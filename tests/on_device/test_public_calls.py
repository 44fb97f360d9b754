"""Every public call gives on the device what it gives on the CPU."""

import copy
import inspect
import sys
from contextlib import nullcontext
from functools import cache, partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import TensorDataset

import subgd_fast as sg

from ..helpers import assert_near, flat, mlp, random_space, regression_tasks
from .device import DEVICE, HOST, allowing_tf32

pytestmark = pytest.mark.filterwarnings("ignore:The loss was still falling")


class Normalized(nn.Module):
    """No native engine takes it."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 1)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        hidden = self.first(x).sin()
        return self.last(hidden + self.dropout(self.norm(hidden)))


def given(folder, place):
    """What a caller has, on `place`. Subspaces stay where a file would leave them."""
    torch.manual_seed(0)
    model, other, classifier = mlp(), Normalized(), nn.Sequential(nn.Linear(3, 4))
    tasks = regression_tasks([12, 9, 12, 16, 12])
    spaces = [random_space(each) for each in (model, other, classifier)]
    for index in range(5):
        weights = {k: v + 0.1 * index * torch.randn_like(v) for k, v in model.state_dict().items()}
        save_file(weights, folder / f"full{index}.safetensors")
        factors = {"2": (torch.randn(2, 8), torch.randn(8, 2) / 9)}
        adapter(folder / f"adapter{index}", factors)
    data = {
        "tasks": tasks,
        "episodes": sg.make_episodes(tasks, 4),
        "inputs": [x[:3] for x, _ in tasks],
        "labelled": [(x, x.argmax(dim=1)) for x, _ in tasks],
        "weights": [torch.rand(len(x)).round() + (torch.arange(len(x)) < 2) for x, _ in tasks],
        "deltas": torch.randn(60, len(flat(model))) * 0.9 ** torch.arange(60)[:, None],
    }
    return SimpleNamespace(
        **tree_map_only(torch.Tensor, lambda x: x.to(place), data),
        **dict(zip(("space", "other_space", "class_space"), spaces, strict=True)),
        model=model.to(place),
        other=other.to(place),
        classifier=classifier.to(place),
        folder=folder,
        place=place,
    )


def adapter(folder, factors):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    tensors = {
        f"base_model.model.{layer}.lora_{side}.weight": factor
        for layer, pair in factors.items()
        for side, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")


def projector(space):
    V = space.basis().double()
    return V * space.weights.to(V) @ V.T, space.mean_delta, space.eigenvalues


def call_finetune(s, device):
    run = partial(sg.finetune, loss_fn=mse_loss, steps=4, lr=0.01, device=device)
    stopping = {"validation": s.tasks[::-1], "validate_every": 1, "patience": 1}
    datasets = [torch.utils.data.Subset(TensorDataset(*task), range(9)) for task in s.tasks]
    fleets = [
        first := run(s.model, s.tasks, batch_size=10, record_every=2),
        run(s.model, s.tasks, start=first, optimizer="sgd", weights=s.weights),
        run(s.other, s.tasks, batch_size=10, **stopping),
        run(s.other, datasets, batch_size=4, engine="loop"),
        run(s.classifier, s.labelled, loss_fn=cross_entropy),
    ]
    return [(fleet.deltas, fleet.predict(s.inputs)) for fleet in fleets], first.increments


def call_adapt(s, device):
    best = sg.tune(s.model, s.space, s.episodes, mse_loss, max_steps=3, device=device, **FIXED)
    run = partial(sg.adapt, supports=s.tasks, loss_fn=mse_loss, lr=0.1, steps=3, device=device)
    fleets = [
        run(s.model, s.space, start="mean"),
        run(s.other, s.other_space.to("int8")),
        run(s.model, sg.Blend(s.space, s.model, 0.1)),
        run(s.model, sg.Diagonal.from_deltas(s.deltas, s.model)),
        run(s.model, sg.PerTensorSubspace.from_deltas(s.deltas, s.model, 2)),
    ]
    return best.scores, [fleet.deltas for fleet in fleets]


FIXED = {"rates": [0.01, 0.1], "widen": False}


def call_serving(s, device):
    fleet = sg.adapt(s.model, s.space, s.tasks, mse_loss, 0.1, 2, device=device)
    fleet.save(s.folder / "fleet")
    loaded = sg.TaskModels.load(s.folder / "fleet", s.model, s.space, device=device).remove(0)
    with loaded.attach(live := copy.deepcopy(s.model).to(device)) as attached:
        attached.put(1)
        switched = flat(live)
    return loaded.predict(s.inputs[1:]), switched, flat(live), flat(loaded.model(2))


def call_solve(s, device):
    tight = {"noise": 0.3, "max_steps": 2, "device": device}
    fleet = sg.solve(s.model, s.space, s.tasks, **tight)
    fleet.calibrate(s.episodes)
    fleet.update({0: s.tasks[1], "new": s.tasks[2]}).remove("new")
    fleet.save(s.folder / "solved", samples=True)
    loaded = sg.SolvedModels.load(s.folder / "solved", s.model, s.space, device=device)
    classes = sg.solve(s.classifier, s.class_space, s.labelled, max_steps=2, device=device)
    others = [
        sg.solve(s.other, s.other_space, s.tasks, weights=s.weights, **tight),
        sg.solve(s.model, s.space, s.tasks, max_steps=2, device=device),
        sg.solve(s.model, s.space, s.tasks, "student", max_steps=2, device=device),
    ]
    results = fleet.coefficients, loaded.predict_std(s.inputs), classes.predict_proba(s.inputs)
    return results, [other.coefficients for other in others]


def call_learn_prior(s, device):
    options = {"steps": 6, "lr": 1e-3, "shots": 4, "rank": 2, "device": device}
    prior = sg.learn_prior(s.model, s.tasks, weights=s.weights, **options)
    return torch.tensor(list(prior.errors.values()), device=HOST), flat(prior.model)


def call_decompositions(s, device):
    spaces = [
        sg.Subspace.from_deltas(s.deltas, s.model, 4, method=method, device=device)
        for method in ("exact", "randomized", "sketch")
    ]
    spaces.append(sg.Subspace.from_deltas(s.deltas, s.model, 1, per_tensor=True, device=device))
    spaces.append(spaces[0].truncate(2).reweight("uniform").for_model(s.model))
    spaces.append(sg.Subspace.random(s.model, 3, device=device))
    sketch = sg.Sketch.from_subspace(spaces[0], s.model, device=device)
    sketch.update(s.deltas[:7])
    sketch.subspace().save(s.folder / "space")
    return [projector(each) for each in (*spaces, sg.Subspace.load(s.folder / "space"))]


def call_learn_subspace(s, device):
    return projector(sg.learn_subspace(s.model, s.tasks, mse_loss, 3, rank=3, device=device))


def call_extraction(s, device):
    base, files = s.folder / "full0.safetensors", s.folder / "full[1-4]*"
    sg.Extraction(base, files, 2, out=s.folder / "extracted", device=device).save()
    spaces = [
        sg.Subspace.load(s.folder / "extracted"),
        sg.Subspace.from_checkpoints(s.model, files, 2, method="sketch", device=device),
    ]
    return [projector(space) for space in spaces]


def call_diagnose(s, device):
    found = sg.diagnose(s.deltas[:9], s.model, s.episodes, mse_loss, max_steps=2, device=device)
    return torch.tensor([found.captured, found.effective_rank, found.gain], device=HOST)


def call_factored_basis(s, device):
    results = []
    for options in ({}, {"per_tensor": True, "compress": 3}):
        adapters, options = s.folder / "adapter*", {"form": "factored", **options}
        space = sg.Subspace.from_checkpoints(s.model, adapters, 3, device=device, **options)
        fleet = sg.adapt(s.model, space, s.tasks, mse_loss, 0.5, 3, device=device)
        assert fleet.engine == "shared"
        fleet.save_adapter(0, s.folder / "out", rank=1)
        results += [projector(space), fleet.deltas, fleet.predict(s.inputs)]
        results.append(stepped(s, device, partial(sg.SubGD, space=space), space.names))
    return results


def stepped(s, device, make, only=None):
    model, (x, y) = copy.deepcopy(s.model).to(device), (part.to(device) for part in s.tasks[0])
    optimizer = make([(k, p) for k, p in model.named_parameters() if not only or k in only])
    for _ in range(2):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    return flat(model)


def call_optimizers(s, device):
    s.space.save(s.folder / "stored")
    makers = [
        partial(sg.SubGD, space=s.space, momentum=0.9),
        partial(sg.SubAdam, space=sg.Subspace.open(s.folder / "stored")),
        lambda params: sg.Preconditioned(torch.optim.AdamW(params), s.space),
    ]
    model = copy.deepcopy(s.model).to(device)
    grads = sg.precondition_fn(s.space, model)(dict(model.named_parameters()))
    return [stepped(s, device, make) for make in makers], grads


def call_meta_learners(s, device):
    options = {"iterations": 2, "tasks_per_batch": 3, "shots": 4, "device": device}
    learners = sg.maml, sg.meta_sgd, sg.meta_curvature, sg.mt_net
    learned = [learn(s.model, s.tasks, mse_loss, queries=4, **options) for learn in learners]
    learned.append(sg.reptile(s.other, s.tasks, mse_loss, inner_steps=2, **options))
    linearized = sg.jacobian_regression(s.model, s.tasks, device=device)
    return [each.losses for each in learned], linearized.predict(s.inputs)


def call_heads(s, device):
    results = []
    for body in (s.model[:-1], nn.Sequential(nn.Linear(3, 2, bias=False, device=s.place))):
        with torch.no_grad():
            body[0].weight.copy_(s.deltas[: len(body[0].weight), :3])
        shared = sg.learn_representation(body, s.tasks, steps=3, batch_size=8, device=device)
        shared.save(s.folder / "shared")
        loaded = sg.Representation.load(s.folder / "shared", body)
        for options in ({}, {"ridge": 0.1, "prior": "sources"}, {"radius": 0.5}):
            heads = sg.fit_heads(loaded, s.tasks, device=device, **options)
            results.append(heads.predict(s.inputs))
    measures = torch.tensor(sg.head_diversity(shared), device=HOST), sg.head_coverage(shared, heads)
    best = sg.tune_refinement(heads, None, s.episodes, mse_loss, max_steps=2, **FIXED)
    refined = sg.refine(heads, None, s.tasks, mse_loss, 0.01, 2, device=device)
    return results, measures, best.scores, refined.predict(s.inputs)


def call_state_space(s, device):
    with HOST:
        torch.manual_seed(0)
        model = sg.EulerStateSpace(1, 2, 5, outputs=1, dt=0.1)
    tasks = [(x[..., None], x[..., None].cumsum(1)) for x, _ in s.tasks]
    return sg.finetune(model.to(s.place), tasks, mse_loss, 2, 0.01, device=device).deltas


CALLS = {name[5:]: call for name, call in globals().items() if name.startswith("call_")}
# Where the caller's model and data lie, where the call is to compute, and what is set meanwhile.
WAYS = {
    "sent": (HOST, DEVICE, nullcontext),
    "by default": (DEVICE, DEVICE, lambda: DEVICE),
    "on the host despite the default": (HOST, HOST, lambda: DEVICE),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @cache
    def of(name, place, device, setting):
        s = given(tmp_path_factory.mktemp(name), place)
        with setting():
            found = tree_leaves(CALLS[name](s, device))
        return [x.detach().cpu() for x in found]

    return of


def assert_as_on_the_cpu(results, name, way, share):
    for found, true in zip(
        results(name, *way), results(name, HOST, HOST, nullcontext), strict=True
    ):
        assert_near(found, true, share)


# These take seconds on the device, where they run when "sent" too.
SLOW = {(name, "by default") for name in ("solve", "learn_prior", "diagnose")}


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case in SLOW))
        for case in product(CALLS, WAYS)
    ],
)
def test_call(name, way, results):
    assert_as_on_the_cpu(results, name, WAYS[way], 1e-3)


@pytest.mark.parametrize("name", ["solve", "decompositions", "extraction"])
def test_tf32_does_not_reach_our_products(name, results):
    plain, allowed = (results(name, HOST, DEVICE, each) for each in (nullcontext, allowing_tf32))
    for found, true in zip(allowed, plain, strict=True):
        assert torch.equal(found, true)


def test_no_public_call_is_left_out():
    source = inspect.getsource(sys.modules[__name__])
    results = {"Diagnosis", "HeadModels", "LinearizedModels", "MetaLearned", "Tuning"}
    results |= {"StoredSubspace", "Preconditioner", "LearnedPrior"}
    calls = {name for name in sg.__all__ if not name.endswith(("Error", "Warning"))} - results
    assert {name for name in calls if f"sg.{name}" not in source} == set()
