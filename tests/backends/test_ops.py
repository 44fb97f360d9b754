"""One table: op × back end × basis storage × tensor dtype × ragged shapes, against float64."""

import math
from itertools import product

import pytest
import torch

from subgd_fast.backends.basis import STORAGE_TYPES, Tiles
from subgd_fast.backends.interface import HALF_TYPES, Differences, Slot
from subgd_fast.reference import ops

from ..helpers import EMULATED, INSTRUCTION_SETS, VARIANTS, assert_near, backend_for, device_for
from . import test_factored_ops, test_network_ops, test_system_ops

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SHAPES = {  # the rank, then the tensors
    "one value": (1, [()]),
    "one tile": (3, [(64,)]),
    "slivers": (5, [(1,), (0, 3), (62,), (2,), (), (3, 21), (65,)]),
    "convolutions": (17, [(8, 3, 3, 3), (8,), (5, 8, 4, 7), (2, 3, 2, 3, 5)]),
    "high rank": (70, [(3, 50), (9,)]),
    "one full block": (32, [(1500,)]),  # of the CUDA step: all the shared memory that it may have
    "threaded": (9, [(131, 101), (7,), (40000,), (3, 1, 1031)]),
}


def strided_randn(shape, dtype, style):
    """Contiguous, with its axes reversed, or every other element of something larger."""
    if style % 3 == 1:
        return torch.randn(shape[::-1]).to(dtype).permute(tuple(reversed(range(len(shape)))))
    if style % 3 == 2:
        return torch.randn((*shape, 2)).to(dtype)[..., 1]
    return torch.randn(shape).to(dtype)


class Case:
    """Two parameter groups. The fourth tensor has no gradient, and the sixth is frozen."""

    def __init__(self, variant, storage, dtype, rank, shapes, style=0):
        self.backend, self.dtype, self.rank = backend_for(variant), dtype, rank
        self.sizes = [math.prod(shape) for shape in shapes]
        self.size = sum(self.sizes)
        basis = Tiles.from_dense(torch.randn(self.size, rank) / (4 * self.size**0.5), storage)
        self.V, self.w = basis.dense().double(), torch.rand(rank) + 0.5
        self.slots = [Slot(f"t{i}", shape, i % 2) for i, shape in enumerate(shapes)]
        self.plan = self.backend.plan(basis, self.w, self.slots)
        self.params, self.residuals = [], []
        for i, shape in enumerate(shapes):
            param = strided_randn(shape, dtype, style + i).mul_(1e-3).detach()
            param.grad = None if i == 3 else strided_randn(shape, dtype, style + i // 2)
            self.params.append(param.requires_grad_(i != 5))
            self.residuals.append(torch.zeros(param.numel()) if dtype in HALF_TYPES else None)
        self.start = self.theta()

    def flatten(self, tensors):
        pairs = zip(tensors, self.sizes, strict=True)
        return torch.cat([torch.zeros(n) if t is None else t.detach().flatten() for t, n in pairs])

    def theta(self):
        return self.flatten(self.params).double() + self.flatten(self.residuals)

    def grads(self):
        return [param.grad if param.requires_grad else None for param in self.params]

    def projection(self):
        return ops.project(self.V, self.flatten(self.grads()).double())

    def assert_moved_by(self, steps):
        changes = ops.back_project(self.V, steps.double()).split(self.sizes, dim=1)
        pieces = zip(changes, self.slots, self.params, strict=True)
        expected = self.start + torch.cat([c[s.group] * p.requires_grad for c, s, p in pieces])
        assert_near(self.theta(), expected)
        # The parameters themselves are that sum, rounded once.
        assert_near(self.flatten(self.params), expected, 1e-5 + torch.finfo(self.dtype).eps / 2)

    def check_step(self, name, groups, state_count):
        wide = [[x.double() if torch.is_tensor(x) else x for x in group] for group in groups]
        results = [getattr(ops, name)(self.projection(), self.w.double(), *group) for group in wide]
        assert getattr(self.plan, name)(self.params, self.residuals, groups)
        self.assert_moved_by(torch.stack([step for step, *_ in results]))
        for group, before, (step, *state) in zip(groups, wide, results, strict=True):
            expected = [before[-state_count] + step, *state]
            for actual, wanted in zip(group[-state_count:], expected, strict=True):
                assert_near(actual, wanted)


def check_project(case):
    grads = case.grads()
    # Each entry sums terms of this size, however much they cancel.
    terms = (case.V**2).T @ case.flatten(grads).double() ** 2
    assert ((case.plan.project(grads) - case.projection()).abs() <= 1e-5 * terms.sqrt()).all()


def check_back_project(case):
    steps = torch.randn(2, case.rank)
    targets = [param if param.requires_grad else None for param in case.params]
    case.plan.back_project(steps, targets, case.residuals)
    case.assert_moved_by(steps)


def check_subgd_step(case):
    settings = [(0.7, 0.9, 0.2, True), (torch.tensor(0.25), 0.0, 0.0, False)]
    case.check_step("subgd_step", [(*s, *torch.randn(2, case.rank)) for s in settings], 2)


def check_subadam_step(case):
    settings = [(0.7, 0.9, 0.999, 1e-8, 0.1), (0.2, 0.5, 0.8, 1e-2, 0.0)]
    groups = [(*s, *torch.rand(3, case.rank), torch.tensor(3.0)) for s in settings]
    case.check_step("subadam_step", groups, 4)


def fleet_of(case):
    """The second task has stopped, and its gradient is rubbish."""
    rates, grads = torch.tensor([0.5, 0.0, 2.0, 1.0, 0.25]), torch.randn(5, case.size)
    return rates, grads.index_fill(0, torch.tensor(1), torch.nan), grads.double()


def check_fleet_subgd_step(case):
    rates, grads, clean = fleet_of(case)
    state = [1e-3 * torch.randn(5, case.size), torch.randn(5, case.rank)]
    changes = ops.fleet_subgd_step(case.V, case.w.double(), rates.double(), clean)
    expected = [old + change for old, change in zip(state, changes, strict=True)]
    case.plan.fleet_subgd_step(rates, grads, *state)
    for actual, wanted in zip(state, expected, strict=True):
        assert_near(actual, wanted)


def check_fleet_adam_step(case):
    rates, grads, clean = fleet_of(case)
    state = torch.rand(3, 5, case.size) + 0.1
    before, settings = state.double(), (4, 0.9, 0.99, 1e-6)
    change, *moments = ops.fleet_adam_step(rates.double(), clean, *before[1:], *settings)
    expected = torch.stack([before[0] + change, *moments])
    expected[:, 1] = before[:, 1]
    case.backend.fleet_adam_step(rates, grads, *state, *settings)
    assert_near(state, expected)


def differences_of(case):
    """Columns of a wider matrix; less a base when the rank is odd."""
    dtype = torch.float32 if case.dtype == torch.float64 else case.dtype
    values = torch.randn(2 * case.rank - 1, case.size + 3).to(dtype)[:, 1:-2]
    base = torch.randn(case.size) if case.rank % 2 else None
    return Differences(values, base), (values.float() - (0 if base is None else base)).double()


def check_gram(case):
    block, D = differences_of(case)
    sums = torch.ones(len(D), len(D), dtype=torch.float64)
    case.backend.gram(block, sums)
    assert_near(sums, 1 + ops.gram(D), 1e-13)


def check_combine(case):
    block, D = differences_of(case)
    mixing = torch.randn(len(D), case.rank, dtype=torch.float64)
    for actual, wanted in zip(
        case.backend.combine(block, mixing), ops.combine(D, mixing), strict=True
    ):
        torch.testing.assert_close(actual.double(), wanted, rtol=1e-7, atol=1e-13)
    rows, mean = case.backend.combine(block, mixing.float())
    assert_near(rows, D.T @ mixing)
    assert_near(mean, D.mean(dim=0))


def check_sketch(case):
    block, D = differences_of(case)
    Q = torch.randn(len(D), case.rank)
    for actual, wanted in zip(
        case.backend.sketch(block, Q), ops.sketch(D, Q.double()), strict=True
    ):
        assert_near(actual, wanted)


def check_fold(case):
    block, D = differences_of(case)
    wide = torch.randn(len(D) + case.rank + 2, case.size + 2)
    rows, before, total = wide[:, 1:-1], wide.clone(), torch.ones(case.size).double()
    U = torch.randn(len(rows), case.rank, dtype=torch.float64)
    S, cross, summed = ops.fold(rows.double(), U, D)
    assert_near(case.backend.fold(rows, U, block, total), cross)
    assert_near(rows[:-2], S)
    assert_near(total, 1 + summed, 1e-13)
    before[:-2, 1:-1] = rows[:-2]
    assert torch.equal(wide, before)


CHECKS = {  # each op, with the storage types and dtypes that it has
    check_project: (STORAGE_TYPES, DTYPES),
    check_back_project: (STORAGE_TYPES, DTYPES),
    check_subgd_step: (STORAGE_TYPES, DTYPES),
    check_subadam_step: (STORAGE_TYPES, DTYPES),
    check_fleet_subgd_step: (STORAGE_TYPES, [torch.float32]),
    check_fleet_adam_step: (["float32"], [torch.float32]),
    check_gram: (["float32"], DTYPES[:3]),
    check_combine: (["float32"], DTYPES[:3]),
    check_sketch: (["float32"], DTYPES[:3]),
    check_fold: (["float32"], DTYPES[:3]),
}


def rows():
    """Under emulation, only the slivers meet every pair of storage type and dtype, and the other
    shapes' 16-bit rows are slow. The largest shapes are left out there; the others already span
    several blocks."""
    for check, (storages, dtypes) in CHECKS.items():
        for (i, storage), (j, dtype), variant, shapes in product(
            enumerate(storages), enumerate(dtypes), VARIANTS, SHAPES
        ):
            few = shapes not in ("one full block", "threaded") and (i == j or len(dtypes) == 1)
            if variant not in EMULATED or shapes == "slivers" or few:
                name = f"{check.__name__[6:]}-{storage}-{dtype}-{variant}-{shapes}"
                slow = variant == "triton" and shapes != "slivers" and "16" in storage
                marks = [pytest.mark.slow] * slow
                yield pytest.param(check, storage, dtype, variant, shapes, id=name, marks=marks)


@pytest.mark.parametrize(("check", "storage", "dtype", "variant", "shapes"), list(rows()))
def test_op(check, storage, dtype, variant, shapes):
    with device_for(variant):
        check(Case(variant, STORAGE_TYPES[storage], dtype, *SHAPES[shapes]))


@pytest.mark.parametrize("variant", INSTRUCTION_SETS)
@pytest.mark.parametrize("rank", [128, 129, 290])  # of 255, 257 and 579 tasks
@pytest.mark.parametrize("check", [check_combine, check_sketch, check_fold])
def test_the_products_add_up_their_blocks_of_tasks(variant, rank, check):
    check(Case(variant, torch.float32, torch.float32, rank, [(201,)]))


@pytest.mark.parametrize("variant", INSTRUCTION_SETS)
@pytest.mark.parametrize("rank", [26, 27])  # without a base and with one
@pytest.mark.parametrize("check", [check_gram, check_combine, check_sketch])
def test_the_products_add_up_their_runs_of_columns(variant, rank, check):
    check(Case(variant, torch.float32, torch.float32, rank, [(80_021,)]))


@pytest.mark.parametrize("variant", INSTRUCTION_SETS)
def test_combine_without_directions_gives_the_mean(variant):
    D = torch.randn(3, 5)
    rows, mean = backend_for(variant).combine(Differences(D), torch.zeros(3, 0).double())
    assert rows.shape == (5, 0)
    assert_near(mean, D.mean(dim=0))


@pytest.mark.parametrize("variant", INSTRUCTION_SETS)
@pytest.mark.parametrize("tasks", range(2, 14))
def test_a_step_is_the_same_in_a_group_of_any_size(variant, tasks):
    case = Case(variant, torch.float32, torch.float32, 5, [(2100,)])
    rates, grads = torch.rand(tasks), torch.randn(tasks, case.size)
    (together, alone), coefficients = torch.zeros(2, tasks, case.size), torch.zeros(tasks, 5)
    case.plan.fleet_subgd_step(rates, grads, together, coefficients)
    for one in zip(*(part.split(1) for part in (rates, grads, alone, coefficients)), strict=True):
        case.plan.fleet_subgd_step(*one)
    assert together.any(dim=1).all()
    assert torch.equal(together, alone)


def test_the_table_has_every_op():
    public = {
        name for name, op in vars(ops).items() if getattr(op, "__module__", "") == ops.__name__
    }
    tables = (
        CHECKS,
        test_network_ops.CHECKS,
        test_network_ops.INDEXED_CHECKS,
        [test_network_ops.check_fleet_hessian_products],
        test_system_ops.CHECKS,
        test_factored_ops.CHECKS,
    )
    checks = {check.__name__ for table in tables for check in table}
    assert {f"check_{name}" for name in public if name[0] != "_"} == checks
