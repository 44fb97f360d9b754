"""What gets loaded when. Each test needs a process of its own."""

import sys

from ..processes import python

HELP = """
import contextlib, runpy, sys
for command in ("", *"fit update predict demo extract diagnose inspect validate info".split()):
    sys.argv[1:] = [*command.split(), "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("subgd_fast")
assert not {"torch", "numpy"} & sys.modules.keys()
"""

EVERY_NAME = """
import sys, torch
before = set(sys.modules)
from subgd_fast import *
print(*set(sys.modules) - before)
"""

# Building any torch.optim optimizer makes torch itself import Triton, if it is installed.
ON_THE_CPU = """
import sys, torch, subgd_fast as sg
model, tasks = torch.nn.Linear(2, 1), [(torch.randn(4, 2), torch.randn(4, 1))] * 2
space = sg.learn_subspace(model, tasks, torch.nn.MSELoss(), 2, rank=1)
sg.adapt(model, space, tasks, torch.nn.MSELoss(), 0.1, 2)
assert "triton" not in sys.modules
sg.SubGD(model.parameters(), space).step()
assert not {"subgd_fast.triton", "subgd_fast._cuda"} & sys.modules.keys()
"""


def test_help_does_not_wait_for_torch():
    assert python("-c", HELP).count("usage: subgd") == 10


def test_the_public_names_load_nothing_large_beyond_torch():
    added = set(python("-c", EVERY_NAME).split())
    packages = {name.split(".")[0] for name in added} - sys.stdlib_module_names
    public = {name for name in packages if name[0] != "_"}
    assert public <= {"subgd_fast", "safetensors", "tqdm", "numpy", "cython_runtime", "torch"}
    assert not added & {"torch._dynamo", "torch._inductor", "torch.distributed.tensor"}


def test_the_cpu_path_imports_no_gpu_kernels():
    python("-c", ON_THE_CPU)
