"""Learning a body, its file, and the two measures."""

import copy

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from torch import nn
from torch.nn.functional import cross_entropy, l1_loss, mse_loss

import subgd_fast as sg
from subgd_fast.backends.reference import ReferenceBackend
from subgd_fast.representation import linear_inputs
from subgd_fast.tasks.ragged import Ragged

from .test_fit_heads import BODIES, X, Y, close

LENGTHS = [12, 40, 25, 9, 70, 40] * 3


def family(lengths=LENGTHS, d=10, k=2, outputs=1, noise=0.1, mixing=None, dtype=torch.float32):
    B, tasks = torch.linalg.qr(torch.randn(d, k, dtype=dtype)).Q, []
    for n in lengths:
        x = torch.randn(n, d, dtype=dtype)
        x = x if mixing is None else x @ mixing
        y = x @ B @ torch.randn(k, outputs, dtype=dtype)
        tasks.append((x, y + noise * torch.randn_like(y)))
    return B, tasks


def objective(body, heads, biases, tasks, decay=0.0, loss_fn=mse_loss):
    biases = [0] * len(tasks) if biases is None else biases
    losses = [
        loss_fn(body(x) @ w.T + b, y) for (x, y), w, b in zip(tasks, heads, biases, strict=True)
    ]
    return torch.stack(losses).mean() + decay * sum(
        p.square().sum() for p in (*body.parameters(), heads)
    )


def loss_of(learned, tasks, decay=0.0):
    return float(objective(learned.body, learned.heads, learned.biases, tasks, decay).detach())


@pytest.mark.parametrize("decay", [0, 1e-2])
@pytest.mark.parametrize(("bias", "offset"), [(True, True), (False, True), (False, False)])
def test_the_linear_solver_ends_where_the_gradient_is_zero(decay, bias, offset):
    _, tasks = family(outputs=2, dtype=torch.float64)
    tasks = [(x + 1, y) for x, y in tasks]
    layer = nn.Linear(10, 2, bias=offset).double()
    learned = sg.learn_representation(layer, tasks, weight_decay=decay, bias=bias, tolerance=0)
    assert learned.optimizer == "als"
    assert (learned.losses.diff() <= 0).all()
    body, heads = learned.body, learned.heads.clone().requires_grad_()
    biases = learned.biases.clone().requires_grad_() if bias else None
    loss = objective(body, heads, biases, tasks, decay)
    close(loss.detach(), learned.losses[-1], 1e-6)
    for gradient in torch.autograd.grad(loss, [*body.parameters(), heads, *[biases] * bias]):
        assert gradient.abs().max() < 1e-5


def test_the_spectral_start_is_near_the_truth_and_the_solver_finds_it():
    B, tasks = family([100] * 60, d=30, noise=0)
    for steps, most in ((0, 0.3), (100, 1e-4)):
        learned = sg.learn_representation(nn.Linear(30, 2), tasks, steps=steps)
        assert subspace_angles(learned.body.weight.detach().T.double(), B.double()).max() < most
    close(learned.feature_moments, torch.eye(2))


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (2, {"mixing": torch.logspace(-2, 2, 10).diag()}),
        (2, {"mixing": torch.ones(10, 10) + torch.eye(10) * (torch.arange(10) < 3)}),  # collinear
        (2, {"mixing": torch.zeros(10, 10)}),
        (2, {"d": 140, "lengths": [150] * 8}),
        (2, {"d": 140, "lengths": [150] * 8, "mixing": torch.ones(140, 140).triu() / 10}),
        (4, {"d": 140, "lengths": [10] * 8}),  # fewer samples than inputs
        (4, {"lengths": [30]}),
        (5, {}),
        (12, {}),  # more features than inputs
    ],
)
def test_hard_linear_problems_without_noise_are_solved_quickly(k, options):
    _, tasks = family(noise=0, **options)
    learned = sg.learn_representation(nn.Linear(tasks[0][0].shape[1], k), tasks, steps=100)
    assert loss_of(learned, tasks) <= 1e-9 * float(tasks[0][1].square().mean())


def test_it_does_not_matter_where_the_inputs_lie(monkeypatch):
    _, tasks = family()
    views = torch.cat([x for x, _ in tasks]).split(LENGTHS)
    in_one = [(x, y) for x, (_, y) in zip(views, tasks, strict=True)]
    found = [sg.learn_representation(nn.Linear(10, 2), t) for t in (tasks, in_one, in_one[::-1])]
    monkeypatch.setattr(linear_inputs, "_LARGE_TASK", 1)
    found.append(sg.learn_representation(nn.Linear(10, 2), tasks))
    for learned in found:
        close(learned.losses[-1], found[0].losses[-1], 1e-6)


def test_the_linear_solver_takes_inputs_that_the_kernels_do_not():
    tasks = [(x.bfloat16().float(), y) for x, y in family()[1]]
    expected = sg.learn_representation(nn.Linear(10, 2), tasks, backend="reference").losses[-1]
    lazily_negated = [(torch.complex(x, -x).conj().imag, y) for x, y in tasks]
    close(sg.learn_representation(nn.Linear(10, 2), lazily_negated).losses[-1], expected, 1e-6)
    with torch.autocast("cpu"):
        learned = sg.learn_representation(nn.Linear(10, 2), [(x.bfloat16(), y) for x, y in tasks])
    close(learned.losses[-1], expected, 1e-6)


@pytest.mark.parametrize("decay", [0, 1e-2], ids=["triangular", "eigenvectors"])
def test_whitening_leaves_uncorrelated_inputs(decay, monkeypatch):
    monkeypatch.setattr(linear_inputs, "_PANEL", 4)
    monkeypatch.setattr(linear_inputs, "_JOINED_ROWS", 100)
    X = torch.randn(9, 50, 10) @ torch.ones(10, 10).triu() * torch.logspace(-2, 2, 10)
    inputs = linear_inputs.LinearInputs(list(X), Ragged([50] * 9, X.device), ReferenceBackend())
    white = inputs.whitening(False, decay)
    Z = X.flatten(0, 1).double() @ white.weights_from(white.variances.rsqrt().diag())
    close(Z.T @ Z / len(Z), torch.eye(10), 1e-4)


@pytest.mark.parametrize("width", [10, 200], ids=["whitened", "glimpsed"])
def test_the_linear_solver_refuses_inputs_whose_squares_overflow(width):
    tasks = [(1e20 * torch.randn(20, width), torch.randn(20, 1))] * 3
    with pytest.raises(sg.InputError, match="squares of the inputs overflow"):
        sg.learn_representation(nn.Linear(width, 2), tasks)


def test_the_linear_solver_warns():
    with pytest.warns(sg.SubGDWarning, match="shrunk the heads to nothing"):
        sg.learn_representation(nn.Linear(10, 2), family()[1], weight_decay=10)
    with pytest.warns(sg.SubGDWarning, match="still falling after 1 rounds"):
        sg.learn_representation(nn.Linear(10, 2), family()[1], steps=1)
    with pytest.warns(sg.SubGDWarning, match="any body fits"):
        sg.learn_representation(nn.Linear(10, 2), family([3] * 5)[1])


@pytest.mark.parametrize("loss_fn", [mse_loss, l1_loss])
def test_sgd_follows_the_gradient_of_the_slides_objective(loss_fn, backend):
    _, tasks = family(LENGTHS[:6], outputs=2)
    body = nn.Sequential(nn.Linear(10, 7, bias=False), nn.ReLU())
    options = {"weight_decay": 0.05, "bias": False, "anneal": False, "backend": backend}
    learned = sg.learn_representation(body, tasks, loss_fn, 5, 0.1, optimizer="sgd", **options)
    heads = torch.zeros(6, 2, 7, requires_grad=True)
    sgd = torch.optim.SGD([{"params": body.parameters()}, {"params": heads, "lr": 0.6}], lr=0.1)
    for step in range(5):
        sgd.zero_grad()
        (loss := objective(body, heads, None, tasks, 0.05, loss_fn)).backward()
        close(loss.detach(), learned.losses[step])
        sgd.step()
    close(learned.heads, heads.detach())
    close(learned.body[0].weight.detach(), body[0].weight.detach())


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adam", "steps": 200},
        {"optimizer": "adam", "steps": 250, "tasks_per_batch": 9},
        {"optimizer": "sgd", "steps": 700, "batch_size": 16, "tasks_per_batch": 12},
    ],
    ids=str,
)
def test_gradient_methods_reach_the_solvers_loss(options):
    _, tasks = family(noise=0.5)
    body = nn.Linear(10, 2)
    best = sg.learn_representation(body, tasks, weight_decay=1e-3).losses[-1]
    learned = sg.learn_representation(body, tasks, lr=0.1, weight_decay=1e-3, **options)
    assert best * 0.9999 < loss_of(learned, tasks, 1e-3) < best * 1.03


@pytest.mark.parametrize("name", BODIES)
def test_any_body_learns_and_comes_back_from_its_file(name, tmp_path):
    body, steps = BODIES[name](), (5,) if name == "sequences" else ()
    inputs = [torch.randn(n, *steps, 3) for n in (20, 31, 8)]
    tasks = [(x, x[..., 0] * (t + 1)) for t, x in enumerate(inputs)]
    before, state = copy.deepcopy((body.state_dict(), inputs)), torch.get_rng_state()
    learned, again = (sg.learn_representation(body, tasks, steps=25, lr=0.1) for _ in range(2))
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close((body.state_dict(), inputs), before, rtol=0, atol=0)
    assert torch.equal(learned.heads, again.heads)
    assert learned.losses[-1] < 0.8 * learned.losses[0]
    assert not learned.body.training
    for old, new in zip(body.parameters(), learned.body.parameters(), strict=True):
        assert torch.equal(old, new) != old.requires_grad
    if name == "dropout":
        assert learned.body[1].num_batches_tracked >= 25

    learned.save(file := tmp_path / "body.safetensors")
    loaded = sg.Representation.load(file, BODIES[name]())
    assert (loaded.optimizer, sg.head_diversity(loaded, 1)) == (
        "adam",
        sg.head_diversity(learned, 1),
    )
    for fleet in (lambda r: r.source_models, lambda r: sg.fit_heads(r, tasks, 1, prior="sources")):
        assert all(map(torch.equal, *(fleet(r).predict(inputs) for r in (loaded, learned))))


def test_wrong_files_are_refused(tmp_path):
    sg.learn_representation(nn.Linear(10, 2), family()[1]).save(file := tmp_path / "r")
    for body in (nn.Linear(10, 3), nn.Linear(10, 2).double(), nn.Tanh()):
        with pytest.raises(sg.InputError, match="does not fit"):
            sg.Representation.load(file, body)
    sg.Subspace.random(nn.Linear(10, 2), 1).save(other := tmp_path / "space")
    file.write_bytes(file.read_bytes()[:-5])
    for path in (file, other, tmp_path):
        with pytest.raises(sg.InputError, match=r"(not a|holds no) representation|is a folder"):
            sg.Representation.load(path, nn.Linear(10, 2))


def test_a_missing_file_and_a_body_of_other_layers(tmp_path):
    trained, other = (nn.Sequential(nn.Linear(3, 2), kind()) for kind in (nn.Tanh, nn.ReLU))
    with pytest.raises(sg.InputError, match="There is no file"):
        sg.Representation.load(tmp_path / "r", trained)
    sg.learn_representation(trained, [(X, Y)], steps=1).save(tmp_path / "r")
    with pytest.warns(sg.SubGDWarning, match="of Linear, Tanh, and this one has Linear, ReLU"):
        sg.Representation.load(tmp_path / "r", other)


def test_under_autocast_the_body_sees_its_own_steps():
    _, tasks = family(LENGTHS[:6])
    with torch.autocast("cpu", torch.bfloat16):
        learned = sg.learn_representation(
            nn.Linear(10, 2), tasks, steps=60, lr=0.1, optimizer="adam"
        )
    assert loss_of(learned, tasks) < 0.1 * learned.losses[0]
    close(loss_of(learned, tasks), learned.losses[-1], 1e-2)


@pytest.mark.parametrize(
    ("loss_fn", "shares"),
    [
        (l1_loss, True),
        (lambda out, y: mse_loss(out, y).sqrt(), False),
        (lambda out, y: mse_loss(out, y) / y.var(), False),
        (lambda out, y: mse_loss(out[y > 0], y[y > 0]), False),
    ],
)
def test_each_task_has_a_loss_of_its_own(loss_fn, shares):
    tasks, sizes = family([20] * 4)[1], []

    def counting(out, y):
        sizes.append(len(y))
        return loss_fn(out, y)

    learned = sg.learn_representation(nn.Linear(10, 2), tasks, counting, 3)
    expected = objective(learned.body, learned.heads, learned.biases, tasks, loss_fn=loss_fn)
    close(learned.losses[-1], expected.detach())
    assert sizes[-1] == (80 if shares else 20)


def test_one_output_does_not_broadcast_against_flat_targets():
    x = torch.randn(9, 3)
    learned = sg.learn_representation(nn.Linear(3, 2), [(x, x[:, 0])], l1_loss, 2, outputs=1)
    assert learned.source_models.predict([x])[0].shape == (9,)


@pytest.mark.parametrize("options", [{}, {"optimizer": "adam", "steps": 2, "batch_size": 4}])
def test_the_default_device_does_not_matter(options):
    body, (_, tasks) = nn.Linear(10, 2), family()
    with torch.device("meta"):
        learned = sg.learn_representation(body, tasks, weight_decay=1e-3, **options)
        fleet = sg.fit_heads(learned, tasks, 1.0, prior="sources")
        results = learned.losses, fleet.steps, fleet.deltas, sg.head_coverage(learned, fleet)
    assert all(result.is_cpu for result in results)


def test_classes_of_tokens_in_sixteen_bits():
    tokens = [torch.randint(6, (n,)) for n in (30, 30, 50)]
    tasks = [(x, (x + t) % 3) for t, x in enumerate(tokens)]
    with torch.inference_mode():
        learned = sg.learn_representation(
            nn.Embedding(6, 4).bfloat16(), tasks, cross_entropy, 40, 0.1, outputs=3
        )
    for logits, (_, labels) in zip(learned.source_models.predict(tokens), tasks, strict=True):
        assert torch.equal(logits.argmax(dim=1), labels)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": [(X, Y), (X / 0, Y)]}, "inputs of task 1 are not finite"),
        ({"tasks": [(X, Y), (X, X)]}, "targets of task 1 .* Only their lengths"),
        ({"tasks": [(X, Y), (X.double(), Y)]}, "inputs of task 1 are torch.float64"),
        ({"tasks": [(Y, Y)]}, "failed on the data of task 0"),
        ({"tasks": [(X, Y[:, 0].long())], "loss_fn": cross_entropy}, "outputs="),
        ({"loss_fn": 100}, "loss_fn must be a function"),
        ({"loss_fn": lambda out, y: out - y}, "one number"),
        ({"loss_fn": lambda out, y: out.detach().sum()}, "does not depend"),
        ({"loss_fn": lambda out, y: out.sum() / 0}, "before training"),
        ({"optimizer": "sgd", "lr": 1e4, "bias": False}, "diverged at step"),
        ({"optimizer": "lbfgs"}, "is unknown"),
        ({"outputs": 3}, "the targets have 1"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"weight_decay": -1}, "weight_decay must be"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(sg.InputError, match=message):
        sg.learn_representation(**{"body": nn.Linear(3, 2), "tasks": [(X, Y)], **changes})


def test_what_is_named_runs_or_raises():
    with pytest.raises(sg.BackendError, match=r"not one nn\.Linear"):
        sg.learn_representation(nn.Tanh(), [(X, Y)], optimizer="als")
    with pytest.raises(sg.BackendError, match="float32"):
        sg.learn_representation(nn.Tanh(), [(X.double(), Y.double())], backend="cpu")


def test_diversity():
    W = torch.tensor([[2.0, 0, 0], [0, 1, 0], [0, 0, 1]])
    assert sg.head_diversity(torch.eye(3) * 7) == pytest.approx(1)
    assert sg.head_diversity(W) == pytest.approx(3 * 1 / 6)
    assert sg.head_diversity(W[:2]) == sg.head_diversity(W * 0) == 0
    assert sg.head_diversity(W[:2], rank=2) == pytest.approx(2 * 1 / 5)


def test_coverage():
    sources = torch.tensor([[1.0, 0, 0], [0, 0.1, 0]])
    targets = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0], [2, 0, 0]])
    close(sg.head_coverage(sources, targets), [1, 0.01, 0, 1, 0.25])
    close(sg.head_coverage(sources * 0, targets), [0, 0, 0, 1, 0])
    for bad, message in (
        (targets[:, :2], "3 features"),
        (targets / 0, "not finite"),
        (np.eye(3), "tensor"),
    ):
        with pytest.raises(sg.InputError, match=message):
            sg.head_coverage(sources, bad)


def test_the_measures_do_not_depend_on_the_features_basis():
    _, tasks = family([60] * 12)
    targets, measured = [(x, 3 * y) for x, y in tasks], []
    body = sg.learn_representation(nn.Linear(10, 2), tasks).body
    for mixing in (torch.eye(2), torch.tensor([[1.0, 0.5], [0, 0.4]])):
        mixed = copy.deepcopy(body).requires_grad_(False)
        mixed.weight.copy_(mixing @ body.weight.detach())
        learned = sg.learn_representation(mixed, tasks, steps=400, lr=0.3)
        coverage = sg.head_coverage(learned, sg.fit_heads(learned, targets))
        measured.append([sg.head_diversity(learned), *coverage.tolist()])
    close(*measured, 1e-2)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support", "ignore:The loss was still")
@pytest.mark.parametrize("optimizer", ["als", "adam"])
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_inputs_give_what_dense_ones_do(optimizer, sparse):
    body = nn.Linear(6, 2)
    dense = [(torch.randn(20, 6).relu(), torch.randn(20, 1)) for _ in range(5)]
    found = []
    for tasks in (dense, [(sparse(x), y) for x, y in dense]):
        learned = sg.learn_representation(body, tasks, mse_loss, steps=5, optimizer=optimizer)
        found.append((learned.heads, sg.fit_heads(learned.body, tasks).heads))
    torch.testing.assert_close(*found)
