import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss

import subgd_fast as sg

from ..families import MODULES, Runoff, family, stack
from ..helpers import assert_near, flat, mlp, not_the_base, random_space, regression_tasks


class Linear:
    """Tasks that are drawn from the prior of a linear model, whose posterior has a closed form."""

    def __init__(self, outputs=1, rank=6):
        self.model, self.outputs = nn.Linear(7, outputs), outputs
        deltas = torch.randn(40, 8 * outputs) * 0.8 ** torch.arange(8).repeat(outputs)
        self.space = sg.Subspace.from_deltas(deltas, self.model, rank)
        self.U = self.space.basis().double() * self.space.eigenvalues.sqrt()

    def design(self, x):
        """[samples, outputs, r]"""
        weight, bias = self.U[: -self.outputs], self.U[-self.outputs :]
        return torch.einsum("si,oir->sor", x.double(), weight.view(self.outputs, 7, -1)) + bias

    def mean(self, x, z):
        return self.model(x).detach().double() + self.design(x) @ z

    def task(self, samples, noise=0.1, z=None):
        x, z = torch.randn(samples, 7), torch.randn(self.space.rank).double() if z is None else z
        return x, (self.mean(x, z) + noise * torch.randn(samples, self.outputs)).float()

    def episodes(self, count, shots, noise=0.1):
        tasks = [self.task(shots + 40, noise) for _ in range(count)]
        return [((x[:shots], y[:shots]), (x[shots:], y[shots:])) for x, y in tasks]

    def posterior(self, task, noise):
        (x, y), noise = task, noise.double()
        A = (self.design(x) / noise[..., None]).flatten(0, 1)
        covariance = torch.linalg.inv(A.T @ A + torch.eye(A.shape[1]))
        return covariance @ A.T @ ((y - self.model(x).detach()) / noise).flatten(), covariance

    def solve(self, supports, *arguments, **options):
        return sg.solve(self.model, self.space, supports, *arguments, **options)


def coverage(fleet, episodes):
    xs, ys = zip(*(query for _, query in episodes), strict=True)
    errors = torch.stack(fleet.predict(xs)) - torch.stack(ys)
    return float((errors.abs() <= 1.645 * torch.stack(fleet.predict_std(xs))).float().mean())


@pytest.mark.parametrize(
    ("engine", "backend"), [("native", "cpu"), ("vmap", "reference"), ("loop", "cpu")]
)
@pytest.mark.parametrize("noise", [[0.3], [0.05, 0.5]])
def test_the_closed_form(engine, backend, noise):
    linear, noise = Linear(len(noise)), torch.tensor(noise).double()
    tasks = [linear.task(samples) for samples in (1, 2, 5, 7, 6, 40)]  # on both sides of the rank
    tasks[2] = tuple(part[[0, 0, 0, 1, 1]] for part in tasks[2])  # singular without the prior
    before, x = flat(linear.model), torch.randn(9, 7)
    fleet = linear.solve(tasks, noise=noise, engine=engine, backend=backend)
    assert isinstance(fleet, sg.TaskModels)
    assert (fleet.engine, fleet.diverged, fleet.unconverged) == (engine, [], [])
    means, deviations = fleet.predict([x] * 6), fleet.predict_std([x] * 6)
    of_function = fleet.predict_std([x] * 6, noise=False)
    for i, task in enumerate(tasks):
        z, covariance = linear.posterior(task, noise)
        variances = (linear.design(x) @ covariance * linear.design(x)).sum(dim=2)
        assert_near(fleet.deltas[i], linear.U @ z, 1e-4)
        assert_near(linear.space.basis() @ fleet.coefficients[i], fleet.deltas[i])
        assert_near(means[i], linear.mean(x, z), 1e-4)
        assert_near(fleet.model(i)(x), means[i])
        assert_near(deviations[i], (variances + noise**2).sqrt(), 1e-4)
        assert_near(of_function[i], variances.sqrt(), 1e-4)
    assert torch.equal(flat(linear.model), before)


def test_weights_and_the_prior_scale():
    linear = Linear(2)
    (x, y), weights = linear.task(8), torch.rand(8, 2) * (torch.rand(8, 2) < 0.6)
    fleet = linear.solve(
        [(x, y + 1e3 * (weights == 0))], noise=0.2, weights=[weights], prior_scale=3
    )
    linear.U *= 3
    assert_near(fleet.deltas[0], linear.U @ linear.posterior((x, y), 0.2 / weights.sqrt())[0], 1e-4)


@pytest.mark.parametrize("loss_fn", [None, cross_entropy, binary_cross_entropy_with_logits])
def test_labels(loss_fn):
    linear = Linear(3)
    x, y = linear.task(30, noise=1)
    labels = (y > 0).float() if loss_fn is binary_cross_entropy_with_logits else y.argmax(dim=1)
    if loss_fn is None:
        labels[:4] = -100
    elif loss_fn is cross_entropy:
        labels = y.softmax(dim=1)

    def objective(z):
        targets = labels.double() if loss_fn else labels
        return (loss_fn or cross_entropy)(linear.mean(x, z), targets, reduction="sum") + z @ z / 2

    fleet = linear.solve([(x, labels)], loss_fn)
    z = (fleet.coefficients[0] / linear.space.eigenvalues.sqrt()).double()
    assert torch.func.grad(objective)(z).abs().max() < 2e-3
    covariance = torch.linalg.inv(torch.autograd.functional.hessian(objective, z))
    variances = (linear.design(x) @ covariance * linear.design(x)).sum(dim=2)
    assert_near(fleet.predict_std([x])[0], variances.sqrt(), 1e-4)
    assert (fleet.noise, fleet.unexplained) == (None, [])


def test_probabilities_and_random_labels():
    linear = Linear(3)
    episodes = [tuple((x, y.argmax(1)) for x, y in e) for e in linear.episodes(80, 10, noise=0.5)]
    supports, queries = zip(*episodes[:40], strict=True)
    xs, labels = [x for x, _ in queries], torch.cat([y for _, y in queries])

    def surprise(fleet):
        return cross_entropy(torch.cat(fleet.predict_proba(xs)).log(), labels)

    fleet = linear.solve(supports)
    assert_near(fleet.predict_proba(xs)[0].sum(dim=1), torch.ones(40))
    before = surprise(fleet)
    assert surprise(fleet.calibrate(episodes[40:])) < before
    odd = torch.randn(200, 7), torch.randint(3, (200,))
    assert linear.solve([*supports[:5], odd]).unexplained == [5]


def test_noise_is_estimated_for_each_task_and_output():
    linear = Linear(2)
    levels = torch.tensor([0.01, 0.05, 0.3])[:, None] * torch.tensor([1, 10])
    fleet = linear.solve([linear.task(500, noise) for noise in levels])
    torch.testing.assert_close(fleet.noise.float(), levels, rtol=0.12, atol=0)


def test_tasks_of_five_points_find_their_noise_together():
    linear = Linear()
    episodes = linear.episodes(200, 5, noise=0.4)
    fleet = linear.solve([support for support, _ in episodes])
    assert 0.32 < fleet.noise.median() < 0.5
    assert 0.87 < coverage(fleet, episodes) < 0.93
    assert fleet.unexplained == []


@pytest.mark.parametrize("noise", [0.02, 0.5])
def test_one_task_of_five_points(noise):
    """Nearly as good as with the true noise, and never sure of itself."""
    linear, errors, covered = Linear(), torch.zeros(2), 0.0
    for support, (x, y) in (episodes := linear.episodes(25, 5, noise)):
        fleet = linear.solve([support])
        known = linear.mean(x, linear.posterior(support, torch.tensor([noise]))[0])
        errors += torch.stack([mse_loss(fleet.predict([x])[0], y), mse_loss(known.float(), y)])
        covered += coverage(fleet, [(support, (x, y))]) / len(episodes)
    assert errors[0] < 1.5 * errors[1]
    assert covered > 0.8


def test_the_units_of_the_targets_do_not_matter():
    linear = Linear()
    tasks = [linear.task(8) for _ in range(4)]
    scaled = nn.Sequential(linear.model, nn.Linear(1, 1, bias=False).requires_grad_(False))
    scaled[1].weight.fill_(1e4)
    ours, theirs = (
        linear.solve(tasks),
        sg.solve(scaled, linear.space, [(x, 1e4 * y) for x, y in tasks]),
    )
    assert_near(theirs.coefficients, ours.coefficients, 1e-3)
    assert_near(theirs.noise, 1e4 * ours.noise, 1e-3)


def test_correlated_residuals_count_as_fewer():
    linear = Linear()
    x, y = linear.task(512, noise=0)
    drift = 0.3 * torch.randn(32, 1).repeat_interleave(16, dim=0)
    order = torch.randperm(512)
    fleet = linear.solve([(x, y + drift), (x[order], (y + drift)[order])])
    in_order, shuffled = fleet.predict_std([x, x], noise=False)
    assert in_order.mean() > 2 * shuffled.mean()


@pytest.mark.parametrize("name", MODULES)
def test_a_nonlinear_fit_is_stationary(name):
    model, tasks = family(name, (2, 3, 5))
    space = (
        random_space(model.eval(), 32, 40).reweight("uniform")
        if name == "euler"
        else random_space(model.eval())
    )
    fleet = sg.solve(model, space, tasks, noise=1.0, prior_scale=0.3, tolerance=1e-7, max_steps=60)
    scales = 0.3 * space.eigenvalues.sqrt()
    for i, (x, y) in enumerate(tasks):
        solved = fleet.model(i)
        grads = torch.autograd.grad(
            mse_loss(solved(x), y, reduction="sum") / 2, solved.parameters()
        )
        pull = torch.cat([grad.flatten() for grad in grads]) @ space.basis() * scales
        assert_near(-pull, fleet.coefficients[i] / scales, 0.02)
    assert [std.shape for std in fleet.predict_std(x for x, _ in tasks)] == [
        y.shape for _, y in tasks
    ]


THREE_OUTPUTS = {
    "stack": lambda: stack(3),
    "euler": lambda: sg.EulerStateSpace(3, 3, 10, dt=0.2),
    "lstm": lambda: Runoff(every_step=True, outputs=3),
}


def masked_tasks(model, labels, lengths=(1, 3, 4)):
    """The tasks, and weights of which a third are 0."""
    xs = [torch.randn(length, 4, 3) for length in lengths]
    ys = [model.eval()(x).detach() + 0.3 * torch.randn_like(x) + torch.randn(3) for x in xs]
    ys = [y.argmax(dim=-1) for y in ys] if labels else ys
    return list(zip(xs, ys, strict=True)), [torch.randint(3, y.shape) / 2 for y in ys]


@pytest.mark.parametrize("labels", [False, True], ids=["squared", "cross_entropy"])
@pytest.mark.parametrize("name", THREE_OUTPUTS)
def test_the_kernels_take_the_steps_of_autograd(name, labels):
    model = THREE_OUTPUTS[name]()
    (tasks, weights), space = masked_tasks(model, labels), sg.Subspace.random(model, 9)
    ours, theirs = (
        sg.solve(model, space, tasks, weights=weights, max_steps=3, **options)
        for options in ({"engine": "native"}, {"engine": "loop", "backend": "reference"})
    )
    assert_near(ours.coefficients, theirs.coefficients, 1e-3)
    xs = [x[:1, :3] for x, _ in tasks]
    assert_near(torch.cat(ours.predict_std(xs)), torch.cat(theirs.predict_std(xs)), 1e-3)


@pytest.mark.parametrize("name", THREE_OUTPUTS)
def test_with_given_noise_neither_threads_nor_other_tasks_matter(name, set_threads):
    model = THREE_OUTPUTS[name]()
    (tasks, weights), space = masked_tasks(model, False), random_space(model)
    set_threads(1)
    alone = sg.solve(model, space, tasks[1:2], weights=weights[1:2], noise=0.3, max_steps=5)
    set_threads(2)
    together = sg.solve(model, space, tasks, weights=weights, noise=0.3, max_steps=5)
    assert_near(together.coefficients[1:2], alone.coefficients, 1e-4)


def test_memory_and_the_callers_modes_change_nothing():
    model, tasks = mlp(), regression_tasks((5, 6, 7, 8, 30))
    space, xs = random_space(model), [x for x, _ in tasks]
    plain = sg.solve(model, space, tasks)
    with torch.inference_mode(), torch.autocast("cpu"):
        other = sg.solve(model, space, [(x.clone(), y[:, 0]) for x, y in tasks], memory="20KB")
        deviations = other.predict_std(xs)
    assert_near(other.coefficients, plain.coefficients, 1e-3)
    assert_near(torch.cat(deviations), torch.cat(plain.predict_std(xs)), 1e-3)


@not_the_base
@pytest.mark.parametrize(
    ("storage", "dtype"),
    [
        *((storage, torch.float32) for storage in ("int8", "bfloat16", "float16")),
        *(("float32", dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64)),
    ],
)
def test_other_types(storage, dtype):
    linear = Linear()
    tasks, x = [linear.task(20, 0.3) for _ in range(3)], torch.randn(5, 7)
    expected, model = linear.solve(tasks), copy.deepcopy(linear.model).to(dtype)
    fleet = sg.solve(model, linear.space.to(storage), [(x.to(dtype), y) for x, y in tasks])
    assert_near(fleet.deltas, expected.deltas, 0.03)
    assert_near(fleet.predict_std([x.to(dtype)] * 3)[0], expected.predict_std([x] * 3)[0], 0.05)


def test_update_is_solving_with_all_samples():
    linear, x = Linear(), torch.randn(4, 7)
    tasks = [linear.task(12) for _ in range(3)]
    buffers = [(x[:4].clone(), y[:4].clone()) for x, y in tasks]
    fleet = linear.solve(buffers, noise=0.1)
    wide, _ = fleet.predict_std([x] * 3), fleet.deltas
    buffers[0][0].zero_()
    later = [(x[4:], y[4:]) for x, y in tasks]
    assert fleet.update([later[0], None, (x[:0], x[:0, :1])]) is fleet
    fleet.update({2: later[2]}, weights={2: (weights := torch.rand(8))})
    everything = [torch.ones(12), torch.ones(4), torch.cat([torch.ones(4), weights])]
    expected = linear.solve([tasks[0], buffers[1], tasks[2]], noise=0.1, weights=everything)
    assert_near(fleet.deltas, expected.deltas, 1e-4)
    narrow = fleet.predict_std([x] * 3)
    assert_near(torch.stack(narrow), torch.stack(expected.predict_std([x] * 3)), 1e-4)
    assert (narrow[0] < wide[0]).all()

    before = fleet.coefficients.clone()
    for bad, message in [
        (later[:2], "3 tasks and samples for 2"),
        ({3: later[0]}, "no task 3"),
        ({1: (x, x[:, :1] * torch.nan)}, "targets of task 1 are not finite"),
        ({1: (x[:, :2], x[:, :1])}, "new samples of task 1"),
    ]:
        with pytest.raises(sg.InputError, match=message):
            fleet.update(bad)
    assert torch.equal(fleet.coefficients, before)


def test_calibration_mends_wrong_error_bars():
    linear = Linear()
    test, validation = (linear.episodes(60, 10, noise=0.5) for _ in range(2))
    fleet = linear.solve([support for support, _ in test], noise=0.1)
    before = fleet.coefficients.clone()
    assert coverage(fleet, test) < 0.4
    assert 0.86 < coverage(fleet.calibrate(validation), test) < 0.94
    assert torch.equal(fleet.coefficients, before)
    with pytest.raises(sg.InputError, match="too few"):
        fleet.calibrate(validation[:1], 0.99)


def test_what_the_subspace_cannot_explain_is_flagged():
    linear = Linear(rank=3)
    tasks = [linear.task(20) for _ in range(30)]
    alone = linear.solve(tasks)
    x = torch.randn(20, 7)
    foreign, far_out = (
        (x, 2 * (5 * x[:, :1]).sin()),
        linear.task(20, z=torch.full((3,), 9.0).double()),
    )
    for options in ({}, {"noise": 0.1}):
        assert linear.solve([*tasks, foreign, far_out], **options).unexplained == [30, 31]
    assert_near(linear.solve([*tasks, (x, 1e6 * x[:, :1])]).deltas[:30], alone.deltas, 0.01)
    # One task alone may just be noisy, unless its residuals have a pattern,
    curve = torch.randn(40, 1) * torch.ones(7)
    assert linear.solve([(curve, 2 * (3 * curve[:, :1]).cos())]).unexplained == [0]
    assert linear.solve([(curve, 2 * torch.randn(40, 1))]).unexplained == []
    # or other tasks show what is normal.
    assert linear.solve([foreign]).calibrate(linear.episodes(20, 20)).unexplained == [0]


class Exploding(nn.Linear):
    def forward(self, x):
        return super().forward(x).exp()


def test_a_diverging_model_is_reported():
    model = Exploding(3, 1)
    space, tasks = random_space(model), [(x, y.exp()) for x, y in regression_tasks((6, 6, 6))]
    huge = 1e4 * model.weight.detach().sign().expand(6, 3)
    with pytest.warns(sg.SubGDWarning, match=r"diverged on 1 of 4 tasks \(3\)"):
        fleet = sg.solve(model, space, [*tasks, (huge, torch.ones(6, 1))])
    assert fleet.diverged == [3]
    assert not fleet.deltas[3].any()
    assert_near(fleet.deltas[:3], sg.solve(model, space, tasks).deltas, 1e-3)
    x = tasks[0][0]
    assert fleet.predict_std([x] * 4)[3].isinf().all()
    both_ways = [torch.cat([huge, -huge]), x, x, x]
    for predict in (fleet.predict, fleet.predict_std):
        with pytest.warns(sg.SubGDWarning, match="of tasks 0 are not finite"):
            predict(both_ways)


def test_a_sequence_may_overflow_after_its_last_observed_step():
    model = sg.EulerStateSpace(1, 1, 4, activation=nn.ReLU)
    for layer, weight in ((model.dynamics[0], 1), (model.dynamics[2], 0.5)):
        nn.init.constant_(layer.weight, weight)
        nn.init.zeros_(layer.bias)
    x, weights = torch.ones(2, 100, 1), torch.zeros(2, 100, 1)
    x[1], weights[0, :2], weights[1, -2:] = -1, 1, 1  # the first triples at each step
    outputs = model(x).detach()
    assert outputs[0, -1].isinf()
    tasks = [(x, (1.05 * outputs).where(weights > 0, 0))]
    space = sg.Subspace.from_deltas(0.01 * torch.randn(12, 17), model, 8)
    fleet = sg.solve(model, space, tasks, weights=[weights], noise=0.1)
    assert fleet.diverged == []
    cut_short = sg.solve(model, space, [tuple(part[:1, :2] for part in tasks[0])], noise=0.1)
    assert_near(fleet.predict([x[:1, :2]])[0], cut_short.predict([x[:1, :2]])[0], 1e-2)


def test_singular_systems_are_reported():
    linear = Linear()
    with pytest.warns(sg.SubGDWarning, match="singular at that noise"):
        fleet = linear.solve([tuple(p.repeat(2, 1) for p in linear.task(4, noise=0))], noise=1e-30)
    assert fleet.deltas.isfinite().all()
    assert fleet.noise > 1e-9
    with pytest.warns(sg.SubGDWarning, match=r"1 of 2 tasks \(1\) is singular"):
        fleet = linear.solve([linear.task(4)] * 2, weights=[torch.ones(4), torch.zeros(4)])
    assert not fleet.deltas[1].any()
    assert fleet.predict_std([torch.randn(3, 7)] * 2)[1].isfinite().all()
    x = torch.randn(5, 7)
    fleet = linear.solve([(x, linear.model(x))])  # nothing to estimate a noise from
    assert fleet.deltas.abs().max() < 1e-5
    assert fleet.predict_std([x])[0].isfinite().all()


X, Y = torch.ones(4, 7), torch.ones(4, 2)


@pytest.mark.parametrize(
    ("supports", "options", "message"),
    [
        ([], {}, "There is no task"),
        ([(X, Y), (X, Y * torch.nan)], {}, "targets of task 1 are not finite"),
        ([(X[:, :3], Y)], {}, "failed on the data of task 0"),
        ([(X, Y[:, 0])], {}, r"outputs are \[2\], its targets \[\]"),
        ([(X, Y[:, 0].long()), (X, 2 * Y[:, 0].long())], {}, "task 1 do not fit.*label 2"),
        ([(X, Y), (X, Y[:, 0].long())], {}, "others' are labels"),
        ([(X, Y[:, 0].long())], {"noise": 1}, "Labels have no noise"),
        ([(X, Y)], {"loss_fn": l1_loss}, "cannot read"),
        ([(X, Y)], {"loss_fn": nn.CrossEntropyLoss(label_smoothing=0.1)}, "cannot read"),
        ([(X, Y)], {"loss_fn": nn.CrossEntropyLoss()}, "add up to 1"),
        ([(X, Y)], {"noise": 0}, "singular"),
        ([(X, Y)], {"noise": "low"}, "noise must be"),
        ([(X, Y)], {"noise": torch.ones(3)}, "noise has the shape"),
        ([(X, Y)], {"weights": [-Y]}, "at least 0"),
        ([(X, Y)], {"weights": []}, "1 tasks and 0 weights"),
        ([(X, Y)], {"prior_scale": 0}, "prior_scale"),
        ([(X, Y)], {"max_steps": 0}, "max_steps"),
        ([(X, Y)], {"engine": "fast"}, "engine"),
    ],
)
def test_bad_input(supports, options, message):
    with pytest.raises(sg.InputError, match=message):
        Linear(2).solve(supports, **options)


def test_other_models_and_spaces_are_refused():
    model = nn.LSTM(7, 2)
    with pytest.raises(sg.InputError, match="returns one floating-point tensor"):
        sg.solve(model, random_space(model), [(X, Y)])
    with pytest.raises(sg.InputError, match="needs a Subspace"):
        sg.solve(model, None, [(X, Y)])
