"""The two ops of a factored basis, on each back end, against float64."""

from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import subgd_fast as sg
from subgd_fast.backends import factored_blas
from subgd_fast.backends.basis import STORAGE_TYPES
from subgd_fast.backends.interface import HALF_TYPES
from subgd_fast.backends.self_checks import FactoredSteps
from subgd_fast.reference import ops

from ..helpers import GPU, GPU_BACKENDS, INSTRUCTION_SETS, assert_near, backend_for, device_for

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
CPU = INSTRUCTION_SETS[:1]  # the products are BLAS's, whatever the instruction set
SHAPES = {  # the terms, the rows and the columns
    "one value": (1, 1, 1),
    "one row": (3, 1, 70),
    "one column": (3, 70, 1),
    "many terms": (70, 9, 5),
    "aligned": (16, 144, 80),
    "wide": (2, 3, 531),
    "tall": (2, 140, 3),
    "no terms": (0, 3, 4),
    "no rows": (2, 0, 4),
}
LAYOUTS = {
    "by rows": lambda m, k, dtype: torch.empty(m, k, dtype=dtype),
    "by columns": lambda m, k, dtype: torch.empty(k, m, dtype=dtype).T,
    "spaced": lambda m, k, dtype: torch.empty(m, k + 1, 2, dtype=dtype)[:, 1:, 1],
}


@pytest.fixture(params=["reference", *CPU, *GPU_BACKENDS])
def backend(request):
    with device_for(request.param):
        yield backend_for(request.param)


def operands(terms, m, k, storage=torch.float32, dtype=torch.float32, layout="by rows"):
    """The matrix is about as large as the change that the amounts make."""
    left, right = ((30 * torch.randn(terms, n)).clamp(-127, 127).to(storage) for n in (m, k))
    W = LAYOUTS[layout](m, k, dtype).copy_(torch.randn(m, k))
    residual = 1e-4 * torch.randn(m * k) if dtype in HALF_TYPES else None
    return left, right, torch.randn(terms) / 1000, W, residual


def unrounded(W, residual):
    return W.double() + (0 if residual is None else residual.view(W.shape))


def check_factored_project(backend, left, right, amounts, G, residual):
    wide = left.double(), right.double(), G.double()
    result = backend.factored_project(left, right, G)
    assert (result.dtype, result.shape) == (torch.float32, amounts.shape)
    # Each entry sums terms of this size, however much they cancel.
    size = ops.factored_project(*(part**2 for part in wide)).sqrt()
    assert ((result - ops.factored_project(*wide)).abs() <= 2e-6 * size).all()


def check_factored_back_project(backend, left, right, amounts, W, residual):
    change = ops.factored_back_project(left.double(), right.double(), amounts.double())
    before = unrounded(W, residual)
    expected = before + change
    # A share of what is added, however much that cancels.
    tolerance = 1e-6 * torch.stack([before, change]).abs().max() if W.numel() else 0
    backend.factored_back_project(left, right, amounts, W, residual)
    assert ((unrounded(W, residual) - expected).abs() <= tolerance).all()
    # The matrix itself is that sum, rounded to the nearest.
    assert ((W - expected).abs() <= (expected.to(W.dtype) - expected).abs() + 2 * tolerance).all()


CHECKS = [check_factored_project, check_factored_back_project]


def check_both(backend, *arguments):
    for check in CHECKS:
        check(backend, *arguments)


@pytest.mark.parametrize(("storage", "dtype"), list(product(STORAGE_TYPES, DTYPES)), ids=str)
def test_every_pair_of_types(backend, storage, dtype):
    check_both(backend, *operands(19, 21, 35, STORAGE_TYPES[storage], dtype))


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_and_strides(backend, shape):
    """Each shape meets each layout. The types alternate, to keep Triton's interpreter short."""
    for i, layout in enumerate(LAYOUTS, list(SHAPES).index(shape)):
        check_both(backend, *operands(*SHAPES[shape], DTYPES[i % 2], DTYPES[i % 2], layout))


@pytest.mark.parametrize("variant", CPU)
@pytest.mark.parametrize("shape", [(1, 23, 17), (5, 23, 17), (5, 17, 23)], ids=str)
def test_the_blocks_of_the_cpu_cover_the_matrix(variant, shape, monkeypatch):
    names = "LONGEST_SIDE", "LONGEST_PLAIN_SUM", "CONVERTED_VALUES", "CONVERTED_WIDTH"
    for name, limit in zip(names, (8, 4, 30, 6), strict=True):
        monkeypatch.setattr(factored_blas, name, limit)
    for dtype, layout in product(DTYPES, LAYOUTS):
        check_both(backend_for(variant), *operands(*shape, torch.int8, dtype, layout))


@pytest.mark.parametrize("variant", CPU)
@pytest.mark.parametrize("terms", [1, 3, 4])
def test_long_sums_of_one_sign_stay_accurate(variant, terms):
    shapes = {(terms, 16_000): 0.1, (terms, 64): 0.3, (16_000, 64): 0.7}
    left, right, G = (torch.full(shape, value) for shape, value in shapes.items())
    expected = ops.factored_project(left.double(), right.double(), G.double())
    assert_near(backend_for(variant).factored_project(left, right, G), expected)
    assert_near(backend_for(variant).factored_project(right, left, G.T.contiguous()), expected)


class LargestAllocation(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not any(each.alias_info for each in op._schema.returns):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("variant", CPU)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_cpu_makes_no_copy_of_the_matrix(variant, dtype):
    left, right, amounts, W, residual = operands(2, 2048, 2048, dtype, dtype)
    with LargestAllocation() as largest:
        backend_for(variant).factored_project(left, right, W)
        backend_for(variant).factored_back_project(left, right, amounts, W, residual)
    assert 0 < largest.nbytes <= W.nbytes // 2


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_small_steps_add_up(backend, dtype):
    W, residual, ones = torch.ones(3, 3, dtype=dtype), torch.zeros(9), torch.ones(1, 3)
    eps = torch.finfo(dtype).eps
    for step in range(1, 7):
        backend.factored_back_project(ones, ones, torch.full((1,), eps / 8), W, residual)
        assert W.unique().tolist() == [1 + eps if step > 4 else 1]
        assert (unrounded(W, residual) == 1 + step * eps / 8).all()


def test_autocast_rounds_nothing(backend):
    for dtype in DTYPES[:2]:
        arguments = operands(5, 9, 7, dtype=dtype)
        with torch.autocast(arguments[0].device.type, torch.bfloat16):
            check_both(backend, *arguments)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_autograd_notices_the_change_and_records_nothing(backend, dtype):
    left, right, amounts, W, residual = operands(2, 3, 4, dtype=dtype)
    loss = W.requires_grad_().square().sum()
    assert not backend.factored_project(left, right, W).requires_grad
    backend.factored_back_project(left, right, amounts, W, residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_view_leaves_its_neighbours_alone(backend):
    left, right, amounts, _, residual = operands(2, 3, 4, dtype=torch.bfloat16)
    around = torch.zeros(5, 6, dtype=torch.bfloat16)
    check_both(backend, left, right, amounts, around[1:-1, 1:-1], residual)
    assert around.count_nonzero() == 12


def test_a_gradient_may_be_expanded(backend):
    left, right, amounts, G, _ = operands(2, 3, 4)
    for part in (G[:1], G[:, :1], G[:1, :1]):
        check_factored_project(backend, left, right, amounts, part.expand(3, 4), None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under Triton's interpreter
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_shows(backend, value):
    left, right, _, G, _ = operands(2, 3, 4)
    G[2, 1] = value
    assert not backend.factored_project(left, right, G).isfinite().any()


def test_wrong_arguments_change_nothing(backend):
    good = operands(2, 3, 4, dtype=torch.bfloat16)
    left, right, amounts, W, residual = good
    before = unrounded(W, residual)
    for place, wrong, message in [
        (0, left.double(), "factors must be"),
        (0, left.T.contiguous().T, "left factor"),
        (1, right[:1], "right factor"),
        (1, right.half(), "right factor"),
        (2, amounts.double(), "amounts"),
        (3, W.T, "left factor"),
        (3, W[None], "two axes"),
        (3, W[:1].expand(3, 4), "share memory"),
        (4, None, "needs a rounding residual"),
        (4, residual[1:], "residual must be"),
    ]:
        with pytest.raises(sg.InputError, match=message):
            backend.factored_back_project(*good[:place], wrong, *good[place + 1 :])
    with pytest.raises(sg.InputError, match="left factor"):
        backend.factored_project(right, left, W)
    assert torch.equal(unrounded(W, residual), before)


@pytest.mark.parametrize("variant", GPU_BACKENDS)
def test_offsets_above_two_to_the_31(variant):
    """Only a few values of this tensor are touched, so on the host it takes no memory."""
    with GPU:
        left, right, amounts, values, residual = operands(2, 3, 3, dtype=torch.float16)
        W = torch.empty(2**31 + 64, dtype=torch.float16).as_strided((3, 3), (2**30 + 16, 1))
        for matrix in (W.copy_(values), W.T):
            check_both(backend_for(variant), left, right, amounts, matrix, residual)


@pytest.mark.parametrize("variant", [*CPU, *GPU_BACKENDS])
def test_the_self_check_passes_and_can_fail(variant, monkeypatch):
    backend, check = backend_for(variant), FactoredSteps(torch.int8)
    check(backend, device_for(variant))
    monkeypatch.setattr(backend, "factored_project", lambda left, *_: left.float().sum(dim=1))
    monkeypatch.setattr(backend, "factored_back_project", lambda *_: None)
    with pytest.raises(ArithmeticError, match="factored basis is off"):
        check(backend, device_for(variant))
