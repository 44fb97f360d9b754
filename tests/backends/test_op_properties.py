"""The table of test_ops.py, on drawn shapes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from subgd_fast.backends.basis import STORAGE_TYPES

from ..helpers import EMULATED, VARIANTS, device_for
from .test_ops import CHECKS, DTYPES, Case

any_shapes = st.lists(st.lists(st.integers(0, 9), max_size=4).map(tuple), max_size=8)
any_case = st.tuples(
    st.sampled_from([variant for variant in VARIANTS if variant not in EMULATED]),
    st.sampled_from(list(STORAGE_TYPES.values())),
    st.sampled_from(DTYPES),
    st.integers(2, 40),
    any_shapes.map(lambda shapes: [(11,), *shapes]),
    st.integers(0, 2),
)


@pytest.mark.parametrize("check", CHECKS)
@given(any_case)
def test_op_on_any_shapes(check, arguments):
    torch.manual_seed(0)
    with device_for(arguments[0]):
        check(Case(*arguments))


@given(any_case.filter(lambda arguments: device_for(arguments[0]).type == "cpu"))
def test_back_project_is_the_adjoint_of_project(arguments):
    torch.manual_seed(0)
    case = Case(*arguments)
    xs = [torch.randn(slot.shape) for slot in case.slots]
    c, Vc = torch.randn(case.rank), [torch.zeros_like(x) for x in xs]
    case.plan.back_project(c.repeat(2, 1), Vc, [None] * len(xs))
    Vtx = case.plan.project(xs)
    difference = c.double() @ Vtx.double() - case.flatten(Vc).double() @ case.flatten(xs).double()
    assert abs(difference) <= 1e-5 * c.norm() * Vtx.norm()
