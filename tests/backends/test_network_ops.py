"""The native passes on random networks and shapes, against float64 autograd."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import subgd_fast as sg
from subgd_fast.reference import networks as nets
from subgd_fast.reference import ops
from subgd_fast.reference.losses import Loss

from ..helpers import INSTRUCTION_SETS, assert_near, backend_for
from ..random_networks import FAMILIES, OPS, AroundAnOp, RandomNetwork

every_variant = pytest.mark.parametrize("variant", INSTRUCTION_SETS)


def check_fleet_forward(case, plan):
    expected = ops.fleet_forward(case.network, case.theta.double(), case.inputs.double(), case.keys)
    assert_near(plan.fleet_forward(case.theta, case.inputs, case.keys), expected)


def check_fleet_backward(case, plan):
    deltas = torch.randn(len(case.theta), *case.network.output_shape(*case.inputs.shape[1:3]))
    wide = case.theta.double(), case.inputs.double(), deltas.double()
    expected = ops.fleet_backward(case.network, *wide, case.keys)
    assert_near(plan.fleet_backward(case.theta, case.inputs, deltas, case.keys), expected)


def check_fleet_loss(case, plan):
    loss = Loss(case.random.choice(["squared", "absolute", "huber", "cross_entropy"]), 2, 0.7)
    *shape, width = len(case.theta), *case.network.output_shape(*case.inputs.shape[1:3])
    labelled = loss.kind == "cross_entropy"
    targets = torch.randint(width, (*shape, 1)) if labelled else torch.randn(*shape, width)
    wide = case.theta.double(), case.inputs.double(), targets if labelled else targets.double()
    expected = ops.fleet_loss(case.network, loss, *wide, case.keys)
    losses, grads = plan.fleet_loss(loss, case.theta, case.inputs, targets, case.keys)
    assert_near(losses, expected[0])
    if case.keys is not None:
        assert_near(grads, expected[1])


CHECKS = [check_fleet_forward, check_fleet_backward, check_fleet_loss]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("check", CHECKS)
@every_variant
@pytest.mark.parametrize("seeds", [range(8), range(8, 40)], ids=["some", "further"])
def test_op_on_random_networks(check, family, variant, seeds):
    for seed in seeds:
        case = RandomNetwork(family, seed, tasks=2)
        check(case, backend_for(variant).network(case.network))


def check_fleet_hessian_products(case, plan):
    shape = len(case.theta), *case.network.output_shape(*case.inputs.shape[1:3])
    operands = case.theta, case.inputs, torch.randn(shape), torch.randn_like(case.theta)
    wide, loss = [part.double() for part in operands], Loss("squared", 3)
    expected = ops.fleet_hessian_products(case.network, loss, *wide)
    assert_near(plan.fleet_hessian_products(loss, *operands), expected)


@every_variant
def test_hessian_products_on_random_stacks(variant):
    for seed in range(12):
        case = RandomNetwork("stack", seed, tasks=2)
        layers = [
            replace(x, name=("relu", "tanh")[seed % 2]) if isinstance(x, nets.Activation) else x
            for x in case.network.layers
            if not isinstance(x, nets.Dropout)
        ]
        case.network = replace(case.network, layers=tuple(layers))
        check_fleet_hessian_products(case, backend_for(variant).network(case.network))


class RandomOutputIndices:
    """Outputs in any order, some of them twice, of tasks that lie near one base."""

    def __init__(self, family, seed, tasks=3):
        make = RandomNetwork if family in FAMILIES else AroundAnOp
        case = make(family, seed, tasks, samples=1 + seed * 5 % 19)
        rank, count = (1, 3, 16, 19)[seed % 4], (1, 5, 70)[seed % 3]
        outputs = torch.Size(case.network.output_shape(*case.inputs.shape[1:3])).numel()
        directions, z = torch.randn(case.network.size, rank), 0.02 * torch.randn(tasks, rank)
        self.network, output_indices = case.network, torch.randint(outputs, (tasks, count))
        self.operands = case.theta[0], directions, z, case.inputs, output_indices
        self.expected = cache(self._expected)  # for all instruction sets

    def _expected(self, op):
        return op(self.network, *(part.double() for part in self.operands[:-1]), self.operands[-1])


def check_fleet_indexed_outputs(case, plan):
    assert_near(
        plan.fleet_indexed_outputs(*case.operands), case.expected(ops.fleet_indexed_outputs)
    )


def check_fleet_jacobians(case, plan):
    assert_near(plan.fleet_jacobians(*case.operands), case.expected(ops.fleet_jacobians))


INDEXED_CHECKS = [check_fleet_indexed_outputs, check_fleet_jacobians]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("check", INDEXED_CHECKS)
@pytest.mark.parametrize("seeds", [range(4), range(4, 12)], ids=["some", "further"])
def test_op_on_random_output_indices(check, family, seeds):
    for seed in seeds:
        case = RandomOutputIndices(family, seed)
        for variant in INSTRUCTION_SETS:
            check(case, backend_for(variant).network(case.network))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.slow)])
def test_each_op_of_a_graph(op, seeds):
    for seed in seeds:
        case, indexed = AroundAnOp(op, seed, tasks=2), RandomOutputIndices(op, seed)
        base, directions, z, inputs, _ = indexed.operands
        # Few outputs of many rows take backward passes, and all outputs of one take tangents.
        every = torch.arange(torch.Size(indexed.network.output_shape(1, inputs.shape[2])).numel())
        whole = base, directions, z, inputs[:, :1], every.repeat(len(z), 9)
        wide = [part.double() for part in whole[:-1]]
        expected = ops.fleet_jacobians(indexed.network, *wide, whole[-1])
        for variant in INSTRUCTION_SETS:
            backend = backend_for(variant)
            check_fleet_forward(case, backend.network(case.network))
            check_fleet_backward(case, backend.network(case.network))
            check_fleet_jacobians(indexed, plan := backend.network(indexed.network))
            assert_near(plan.fleet_jacobians(*whole), expected)


LOSSES = [
    *(Loss(kind, 2, 0.7) for kind in ("squared", "absolute", "huber", "cross_entropy")),
    *(Loss(kind, 2, 0.01) for kind in ("logistic", "binary", "poisson", "poisson_rate")),
    *(Loss("gaussian", 2, 0.6, link=link, offset=0.1) for link in ("none", "exp", "softplus")),
]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: f"{loss.kind}-{loss.link}")
def test_each_loss(loss, weighted):
    layers = nets.Linear(3, 4, 0, 12), nets.Activation(4, 4, "sigmoid")
    network, loss = nets.Network(layers, 16, torch.zeros(0)), replace(loss, weighted=weighted)
    theta, inputs, keys = torch.randn(2, 16), torch.randn(2, 37, 3, 3), torch.arange(2)
    targets = torch.rand(2, 37, 3, {"cross_entropy": 1, "gaussian": 2}.get(loss.kind, 4))
    targets = (4 * targets).long() if loss.kind == "cross_entropy" else targets
    if weighted:
        targets = torch.cat([targets, torch.randn(targets.shape).relu()], dim=3)
    wide = theta.double(), inputs.double(), targets if loss.takes_labels else targets.double()
    plan = backend_for(INSTRUCTION_SETS[0]).network(network)
    found = plan.fleet_loss(loss, theta, inputs, targets, keys)
    for ours, expected in zip(found, ops.fleet_loss(network, loss, *wide, keys), strict=True):
        assert_near(ours, expected)


@pytest.mark.parametrize("family", [*FAMILIES, "gru", "linear"])
@pytest.mark.parametrize("name", ["fleet_indexed_outputs", "fleet_jacobians"])
@every_variant
def test_neither_threads_nor_other_tasks_change_an_output(variant, name, family, set_threads):
    case = RandomOutputIndices(family, 1, tasks=37)
    op = getattr(backend_for(variant).network(case.network), name)
    base, directions, *of_tasks = case.operands
    set_threads(1)
    alone = op(base, directions, *(part[29:30] for part in of_tasks))
    for threads in (1, 3):
        set_threads(threads)
        assert torch.equal(op(*case.operands)[29:30], alone)


class AtTheEdgesOfVectors(RandomNetwork):
    def any_width(self):
        return self.random.choice([1, 15, 16, 17, 32, 40, 48, 50, 64])


@pytest.mark.parametrize("samples", [2, 3, 4, 5, 8, 9, 16, 48, 64])
@every_variant
def test_widths_and_batches_at_which_the_products_change_their_loops(variant, samples):
    for seed in range(16):
        case = AtTheEdgesOfVectors("stack", seed, tasks=2, samples=samples, steps=1)
        for check in (check_fleet_forward, check_fleet_backward):
            check(case, backend_for(variant).network(case.network))


@pytest.mark.parametrize("samples", [1, 2, 4, 8])
@every_variant
def test_the_lanes_without_a_sequence_do_not_overflow(variant, samples):
    """x′ = −x + 1 as a sum of ten hidden units, of which the last two alone would be unstable."""
    dynamics = nets.Linear(5, 10, 0, None), nets.Linear(10, 1, 50, 60)
    network = nets.Network((nets.Euler(4, 1, 1, 1.0, False, dynamics),), 61, torch.zeros(0))
    theta = torch.cat([torch.eye(5)[0].repeat(10), torch.tensor([-1.0] * 8 + [3.5] * 2 + [1.0])])
    theta, inputs, deltas = (
        theta[None],
        torch.randn(1, samples, 60, 4),
        torch.ones(1, samples, 60, 1),
    )
    expected = ops.fleet_backward(network, theta.double(), inputs.double(), deltas.double(), None)
    plan = backend_for(variant).network(network)
    assert_near(plan.fleet_backward(theta, inputs, deltas, None), expected)


def value_and_slope(variant, name, x):
    """Through a weight of 1 and a bias of 0 for each task, whose gradient is the slope."""
    layers = nets.Linear(1, 1, 0, 1), nets.Activation(1, 1, name)
    plan = backend_for(variant).network(nets.Network(layers, 2, torch.zeros(0)))
    theta, x = torch.tensor([[1.0, 0.0]]).repeat(len(x), 1), x.view(-1, 1, 1, 1)
    slopes = plan.fleet_backward(theta, x, torch.ones_like(x), None)[:, 1]
    return plan.fleet_forward(theta, x, None).flatten(), slopes


# The bounds in docs/engines.md: of the value and of the slope, in that order.
@pytest.mark.parametrize(
    ("name", "relative", "bounds"),
    [
        ("relu", True, (0, 0)),
        ("tanh", True, (4e-7, 8e-7)),
        ("sigmoid", True, (4e-7, 2e-7)),
        ("silu", True, (4e-7, 4e-7)),
        ("gelu", False, (3e-7, 4e-7)),
        ("gelu_tanh", False, (3e-7, 4e-7)),
        ("elu", True, (4e-7, 4e-7)),
        ("leaky_relu", True, (0, 0)),
        ("softplus", True, (4e-7, 2e-7)),
    ],
)
@every_variant
def test_the_error_of_each_activation(variant, name, relative, bounds):
    tiny = torch.logspace(-30, 0, 3001)
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.linspace(-80, 80, 3001), tiny, -tiny])
    wide = x.double().requires_grad_()
    exact = nets.ACTIVATIONS[name](wide, 1.0)
    (exact_slopes,) = torch.autograd.grad(exact.sum(), wide)
    values, slopes = value_and_slope(variant, name, x)
    assert ((values - exact).abs() <= bounds[0] * (exact if relative else wide).abs()).all()
    assert (slopes - exact_slopes).abs().max() <= bounds[1]


@pytest.mark.parametrize("name", nets.ACTIVATIONS)
@every_variant
def test_activations_saturate_exactly_and_pass_nan_on(variant, name):
    x = torch.tensor([-3e38, -1e10, -200, 0, 200, 1e10, 3e38, torch.nan])
    values, slopes = value_and_slope(variant, name, x)
    exact = nets.ACTIVATIONS[name](x.double(), 1.0).float()
    torch.testing.assert_close(values, exact, rtol=0, atol=0, equal_nan=True)
    assert slopes[:3].tolist() == [name == "leaky_relu"] * 3
    if name != "exp":
        assert slopes[4:7].tolist() == [name not in ("tanh", "sigmoid")] * 3


LINEAR = nets.Linear(2, 3, 0, 6)


@pytest.mark.parametrize(
    ("message", "layers"),
    [
        ("needs layers", []),
        ("lie outside", [replace(LINEAR, bias=7)]),
        ("lie outside", [replace(LINEAR, weight=-2)]),
        ("impossible width", [replace(LINEAR, inputs=0)]),
        ("does not fit", [LINEAR, LINEAR]),
        ("keep the width", [LINEAR, nets.Activation(3, 4, "relu")]),
        ("do not know 'mish'", [LINEAR, nets.Activation(3, 3, "mish")]),
        ("does not fit", [LINEAR, nets.Activation(3, 3, "relu", source=3)]),
        ("is not used", [LINEAR, replace(LINEAR, source=2)]),
        ("number of operands", [LINEAR, nets.Multiply(3, 3)]),
        ("do not divide", [replace(LINEAR, groups=2)]),
        ("outside its values", [LINEAR, nets.Mix(3, 3, (0, 1, 3, 0))]),
        ("lie outside", [LINEAR, nets.Affine(3, 3, (0, 1, 2, 3, 4, 9))]),
        ("lie outside", [nets.Embedding(1, 2, 0, 5, None)]),
        ("three gates", [LINEAR, nets.Gru(3, 2, 0, None)]),
        ("Only a sequence", [LINEAR, nets.LastStep(3, 3)]),
        ("wrong width", [nets.Euler(1, 1, 1, 1.0, False, (LINEAR,))]),
    ],
)
def test_an_impossible_network_is_refused(message, layers):
    with pytest.raises(sg.InputError, match=message):
        backend_for(INSTRUCTION_SETS[0]).network(nets.Network(tuple(layers), 9, torch.zeros(0)))


@pytest.mark.parametrize(
    ("message", "wrong"),
    [
        ("do not fit the network", {"inputs": torch.ones(1, 4, 1, 3)}),
        ("wrong dtype", {"inputs": torch.ones(1, 4, 1, 2).double()}),
        ("is empty", {"inputs": torch.ones(1, 0, 1, 2)}),
        ("targets do not fit", {"deltas": torch.ones(1, 3, 1, 3)}),
        ("has shape", {"theta": torch.ones(2, 9)}),
        ("has shape", {"keys": torch.ones(2).long()}),
    ],
)
def test_tensors_that_do_not_fit_are_refused(message, wrong):
    plan = backend_for(INSTRUCTION_SETS[0]).network(nets.Network((LINEAR,), 9, torch.zeros(0)))
    right = {"inputs": torch.ones(1, 4, 1, 2), "deltas": torch.ones(1, 4, 1, 3), "keys": None}
    with pytest.raises(sg.InputError, match=message):
        plan.fleet_backward(**{"theta": torch.ones(1, 9), **right, **wrong})


@pytest.mark.parametrize("name", ["fleet_indexed_outputs", "fleet_jacobians"])
@pytest.mark.parametrize(
    ("message", "wrong"),
    [
        ("outside the network's outputs", {"output_indices": torch.tensor([[0, 12]])}),
        ("outside the network's outputs", {"output_indices": torch.tensor([[-1, 0]])}),
        ("at least one output index", {"output_indices": torch.ones(1, 0).long()}),
        ("wrong dtype", {"output_indices": torch.ones(1, 2)}),
        ("has shape", {"output_indices": torch.ones(2, 2).long()}),
        ("has shape", {"base": torch.ones(8)}),
        ("has shape", {"directions": torch.ones(8, 5)}),
        ("not contiguous", {"directions": torch.ones(5, 9).T}),
        ("has shape", {"z": torch.ones(1, 4)}),
        ("do not fit the network", {"inputs": torch.ones(1, 4, 1, 3)}),
        ("is empty", {"inputs": torch.ones(0, 4, 1, 2)}),
    ],
)
def test_output_indices_that_do_not_fit_are_refused(name, message, wrong):
    plan = backend_for(INSTRUCTION_SETS[0]).network(nets.Network((LINEAR,), 9, torch.zeros(0)))
    right = {"base": torch.ones(9), "directions": torch.ones(9, 5), "z": torch.ones(1, 5)}
    right |= {"inputs": torch.ones(1, 4, 1, 2), "output_indices": torch.tensor([[0, 11]])}
    with pytest.raises(sg.InputError, match=message):
        getattr(plan, name)(**right | wrong)
