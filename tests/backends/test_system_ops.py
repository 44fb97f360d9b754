"""The ops of least squares, on every instruction set and both sides of square, against float64."""

import pytest
import torch

import subgd_fast as sg
from subgd_fast.backends import cpu
from subgd_fast.backends.reference import least_squares_ops
from subgd_fast.reference import ops

from ..helpers import EMULATED, GPU, GPU_BACKENDS, INSTRUCTION_SETS, assert_near, backend_for

# Rows and columns, around the vectors' lengths and the 24 × 96 blocks of the Gram matrix.
SHAPES = [(1, 1), (1, 9), (2, 2), (5, 64), (7, 3), (17, 17), (26, 101), (64, 8), (197, 51)]
VARIANCES = torch.logspace(-10, 7, 19, dtype=torch.float64)


class Systems:
    """The second task is singular, the third is zero, and the others span many scales."""

    def __init__(self, rows, columns, tasks=6):
        self.J = torch.randn(tasks, rows, columns)
        self.J[1] = self.J[1, torch.arange(rows) // 2][:, torch.arange(columns) // 2]
        self.J[2] = 0
        self.J[3] *= 0.9 ** torch.arange(columns)
        self.J[4:6] *= torch.tensor([1e-12, 1e3])[:, None, None]
        self.y, self.center = (
            torch.randn(tasks, rows).double(),
            torch.randn(tasks, columns).double(),
        )
        self.ridges = 0.1 + torch.rand(tasks).double()
        self.spectra = ops.fleet_spectra(self.J.double())


def check_fleet_spectra(case, backend):
    J, s, vectors = backend.fleet_spectra(case.J)
    wide = J.double() if J.shape[1] <= J.shape[2] else J.double().mT
    for task, expected in enumerate(case.spectra.s):
        assert_near(s[task].sort().values, expected, 1e-13)
        V = vectors[task]
        assert_near(V.T * s[task] @ V, wide[task] @ wide[task].T, 1e-13)
        assert_near(V @ V.T, torch.eye(len(V)), 1e-13)


def check_fleet_ridge(case, backend):
    operands = case.y, case.center, case.ridges
    found = backend.fleet_ridge(backend.fleet_spectra(case.J), *operands)
    for actual, wanted in zip(found, ops.fleet_ridge(case.spectra, *operands), strict=True):
        for task in range(len(case.J)):
            assert_near(actual[task], wanted[task], 1e-8)


def check_fleet_evidence(case, backend):
    operands = case.y, case.center, VARIANCES
    found = backend.fleet_evidence(backend.fleet_spectra(case.J), *operands)
    torch.testing.assert_close(
        found, ops.fleet_evidence(case.spectra, *operands), rtol=1e-6, atol=1e-9
    )


def check_thin_product(case, backend):
    X, B = torch.randn(53, case.J.shape[1]), case.J[0]
    assert_near(backend.thin_product(X, B), ops.thin_product(X.double(), B.double()), 1e-6)


def check_fleet_svd(case, backend):
    A = case.J.double()
    for matrix, U, sigma, Vh in zip(A, *backend.fleet_svd(A), strict=True):
        assert_near(sigma, torch.linalg.svdvals(matrix), 1e-13)
        assert_near(U * sigma @ Vh, matrix, 1e-13)
        rank = int((sigma > 1e-13 * sigma[0]).sum())
        short, long = (U.T, Vh[:rank]) if len(U) < Vh.shape[1] else (Vh, U.T[:rank])
        for rows in (short, long):
            assert_near(rows @ rows.T, torch.eye(len(rows)), 1e-13)


CHECKS = [
    check_fleet_svd,
    check_fleet_spectra,
    check_fleet_ridge,
    check_fleet_evidence,
    check_thin_product,
]
every_variant = pytest.mark.parametrize("variant", ["reference", *INSTRUCTION_SETS])


@pytest.mark.parametrize("check", CHECKS)
@every_variant
def test_op(check, variant):
    for shape in SHAPES:
        backend = backend_for(variant)
        check(Systems(*shape), backend if check is check_fleet_svd else least_squares_ops(backend))


@pytest.mark.parametrize("variant", [name for name in GPU_BACKENDS if name == "triton"])
def test_fleet_svd_and_the_spectra_made_of_it(variant):
    backend = backend_for(variant)
    with GPU:  # the interpreter takes a second for each row
        for shape in [(1, 1), (2, 35), (5, 3), (4, 4)] if EMULATED else [*SHAPES, (64, 64)]:
            check_fleet_svd(case := Systems(*shape), backend)
        check_fleet_spectra(case, least_squares_ops(backend))


@pytest.mark.parametrize("check", CHECKS[1:4])
def test_the_kernels_go_on_from_lapacks_decomposition(check, monkeypatch):
    monkeypatch.setattr(cpu, "LARGEST_SMALL_SYSTEM", 4)
    for shape in [(5, 9), (9, 5)]:
        check(Systems(*shape), backend_for(INSTRUCTION_SETS[0]))


@pytest.mark.parametrize("shape", [(5, 9), (9, 5)])
def test_the_reference_solves_its_equations(shape):
    case, variances = Systems(*shape), torch.tensor([0.01, 1, 100]).double()
    J, (rows, columns) = case.J.double(), shape
    x, Jx = ops.fleet_ridge(case.spectra, case.y, case.center, case.ridges)
    logs = ops.fleet_evidence(case.spectra, case.y, case.center, variances)
    for task in range(5):
        ridge, left = case.ridges[task], case.y[task] - J[task] @ case.center[task]
        curvature = J[task].T @ J[task] + ridge * torch.eye(columns).double()
        assert_near(x[task], case.center[task] + curvature.inverse() @ J[task].T @ left, 1e-10)
        assert_near(Jx[task], J[task] @ x[task], 1e-10)
        covariances = J[task] @ J[task].T + variances[:, None, None] * torch.eye(rows)
        density = torch.distributions.MultivariateNormal(0 * left, covariances).log_prob(left)
        assert_near(logs[task], density + rows / 2 * (2 * torch.pi * variances).log(), 1e-10)


def results_of(backend, J, y, center, ridges):
    spectra = backend.fleet_spectra(J)
    solved = backend.fleet_ridge(spectra, y, center, ridges)
    return spectra.s, *solved, backend.fleet_evidence(spectra, y, center, VARIANCES)


@pytest.mark.parametrize("variant", INSTRUCTION_SETS)
@pytest.mark.parametrize("shape", [(20, 64), (100, 30)])
def test_neither_threads_nor_other_tasks_change_a_result(variant, shape, set_threads):
    case, backend, X = Systems(*shape, tasks=40), backend_for(variant), torch.randn(7001, shape[0])
    operands = case.J, case.y, case.center, case.ridges
    set_threads(1)
    alone = results_of(backend, *(part[30:31] for part in operands))
    product = backend.thin_product(X, case.J[0])
    set_threads(3)
    for together, expected in zip(results_of(backend, *operands), alone, strict=True):
        assert torch.equal(together[30:31], expected)
    assert torch.equal(backend.thin_product(X, case.J[0]), product)


@every_variant
@pytest.mark.parametrize("shape", [(3, 30), (30, 3)])
def test_a_task_that_is_not_finite_is_marked_and_harms_no_other(variant, shape):
    case, backend = Systems(*shape), least_squares_ops(backend_for(variant))
    before = results_of(backend, case.J, case.y, case.center, case.ridges)
    case.J[0, -1, -1], case.J[1, 0, 0] = torch.nan, torch.inf
    after = results_of(backend, case.J, case.y, case.center, case.ridges)
    assert after[0][:2].isnan().all()
    assert all(torch.equal(a[2:], b[2:]) for a, b in zip(after, before, strict=True))


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("message", "op", "wrong"),
    [
        ("wrong dtype", "fleet_spectra", {"J": ones(2, 3, 4)}),
        ("empty", "fleet_spectra", {"J": torch.ones(2, 0, 4)}),
        ("empty", "fleet_spectra", {"J": torch.ones(0, 3, 4)}),
        ("has shape", "fleet_spectra", {"J": torch.ones(2, 3)}),
        ("has shape", "fleet_ridge", {"y": ones(2, 4)}),
        ("has shape", "fleet_ridge", {"center": ones(1, 4)}),
        ("has shape", "fleet_ridge", {"ridges": ones(1)}),
        ("wrong dtype", "fleet_ridge", {"y": torch.ones(2, 3)}),
        ("has shape", "fleet_ridge", {"spectra": (torch.ones(2, 3, 4), ones(2, 2), ones(2, 3, 3))}),
        ("has shape", "fleet_evidence", {"spectra": (torch.ones(2, 3, 4), ones(2, 3), ones(2, 3))}),
        ("at least one", "fleet_evidence", {"variances": ones(0)}),
        ("wrong dtype", "fleet_evidence", {"variances": torch.ones(5)}),
        ("has shape", "thin_product", {"B": torch.ones(3, 2)}),
        ("wrong dtype", "thin_product", {"X": ones(5, 4)}),
        ("no columns", "thin_product", {"B": torch.ones(4, 0)}),
    ],
)
def test_tensors_that_do_not_fit_are_refused(message, op, wrong):
    backend, J = backend_for(INSTRUCTION_SETS[0]), torch.ones(2, 3, 4)
    system = {"spectra": backend.fleet_spectra(J), "y": ones(2, 3), "center": ones(2, 4)}
    right = {
        "fleet_spectra": {"J": J},
        "fleet_ridge": {**system, "ridges": ones(2)},
        "fleet_evidence": {**system, "variances": ones(5)},
        "thin_product": {"X": torch.ones(5, 4), "B": torch.ones(4, 2)},
    }
    with pytest.raises(sg.InputError, match=message):
        getattr(backend, op)(**right[op] | wrong)
