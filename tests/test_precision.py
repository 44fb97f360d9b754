"""Torch's switches for rounded products are off for ours, and are left as they were."""

import json

import pytest
import torch

import subgd_fast as sg

from .helpers import base_of, mlp, random_space, regression_tasks
from .processes import python

# In a process of its own, since some of these switches cannot be put back.
SWITCHING = """
import json, torch
from subgd_fast.precision import full_precision
b, torch.cuda.is_initialized = torch.backends, lambda: True
leaves = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv

def state():
    found = [leaf.fp32_precision for leaf in leaves]
    older = "b.cuda.matmul.allow_tf32", "b.cudnn.allow_tf32"
    for read in ("torch.get_float32_matmul_precision()", *older):
        try:
            found.append(eval(read))
        except RuntimeError:
            found.append("mixed")
    return found

for setting in (
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cuda.matmul.allow_tf32 = b.cudnn.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(setting)
    before, first, second = state(), full_precision(), full_precision()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)  # as two threads may
    within = state()
    second.__exit__(None, None, None)
    print(json.dumps([before, within, state()]))
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_every_way_to_set_them():
    rows = [json.loads(line) for line in python("-c", SWITCHING).splitlines()]
    for before, within, after in rows:
        assert set(within[:5]) <= {"none", "ieee"}
        assert within[5:7] == ["highest", False]
        assert after == before
    assert rows[2][0] == rows[0][0]  # the narrow switches still follow the wide one


def test_bfloat16_products_do_not_reach_the_cpus_results():
    """Only a processor with bfloat16 instructions could fail this."""
    model, tasks, D = mlp(64), regression_tasks([70] * 2), torch.randn(200, 600)
    space, options = random_space(model, 32, 32), {"method": "randomized", "backend": "reference"}

    def results():
        solved = sg.solve(model, space, tasks, engine="vmap", max_steps=2)
        return solved.coefficients, sg.Subspace.from_deltas(D, base_of(600), 32, **options).basis()

    expected = results()
    torch.set_float32_matmul_precision("medium")
    try:
        assert all(map(torch.equal, results(), expected))
    finally:
        torch.set_float32_matmul_precision("highest")
