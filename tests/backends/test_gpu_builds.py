"""What can be checked of the GPU kernels without a GPU, beside Triton's interpreter."""

import json
import os
import re
import shutil
import sys
from importlib.util import find_spec

import pytest

from ..builds import build_sanitized, run_sanitized
from ..helpers import ROOT
from ..machine_code import kernels_in, occupancy, vector_share
from ..processes import pytest_run, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GCC and Triton on Linux")

# The least share of a processor's warps. A kernel that streams memory needs many of them. The
# factored back-projection is bound by its tensor cores, which a pipeline of three stages feeds.
OCCUPANCY = {"fleet_adam_kernel": 0.75, "factored_back_project_kernel": 0.125}
# The least share of an inner loop's bytes that come as vectors. A step's tensors may lie anywhere,
# so only its basis does. Nor can rows of odd length be read so.
VECTORS = {"project_kernel": 0.55, "back_project_kernel": 0.75}
ON_TENSOR_CORES = "(fleet|factored)_.*project|gram|combine|sketch"


@pytest.mark.parametrize(
    "arguments",
    [pytest.param([a, "--every"], marks=pytest.mark.slow) for a in ("80", "90")] + [["90"]],
    ids=" ".join,
)
def test_the_triton_kernels_machine_code(arguments):
    report = python("-m", "tests.compile_triton", *arguments, TRITON_INTERPRET="0", timeout=3000)
    launches = [json.loads(line) for line in report.splitlines()]
    sources = "".join(file.read_text() for file in (ROOT / "kernels" / "triton").glob("*.py"))
    assert {row["kernel"] for row in launches} == set(re.findall(r"def (\w+_kernel)\(", sources))
    for row in launches:
        kernel = row["kernel"]
        assert row["shared"] <= 99 << 10, row  # the least of any GPU from sm_80 on
        assert not row["tf32"], row
        assert not row["float atomics"], row  # whose order varies
        assert row["tensor cores"] == bool(re.match(ON_TENSOR_CORES, kernel)), row
        assert not row["stack"], row
        if row["layout"] == "aligned":
            assert row["occupancy"] >= OCCUPANCY.get(kernel, 0.25), row
            assert row["vector share"] >= VECTORS.get(kernel, 0.75), row


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(("source", "warps", "least"), [("step", 24, 0.375), ("descent", 16, 0.25)])
def test_the_cuda_kernels_machine_code(source, warps, least, architecture):
    """Of the module that was built, which has both architectures. `warps` are a large block's."""
    if not shutil.which("nvcc") or os.environ.get("SUBGD_CUDA") == "0":
        pytest.skip("needs nvcc")
    kernels = kernels_in(find_spec("subgd_fast._cuda").origin, architecture, f"{source}_kernel")
    assert len(kernels) == (4 if source == "step" else 1)  # for each storage type
    for name, code in kernels.items():
        assert not code["stack"], name
        assert occupancy(architecture, warps, code["registers"], 0) >= least, name
        assert vector_share(code["loops"]) >= 0.6, (
            name
        )  # the rest is the gradient, and int8's scales


@pytest.mark.parametrize(
    ("sanitizers", "runtime", "chosen"),
    [
        (
            "address,undefined",
            "libasan.so",
            "not (test_ops or resume) or (slivers and (int8 or float32-torch.float32))",
        ),
        pytest.param(
            "thread",
            "libtsan.so",
            "descent or (test_ops and (high or convolutions) and (int8 or float32-torch.float32))",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["memory", "races"],
)
def test_the_cuda_kernels_on_the_host(sanitizers, runtime, chosen):
    shim = f"-DSUBGD_CUDA_SHIM={ROOT / 'tests' / 'cuda_shim'}"
    folder = build_sanitized(f"shim-{runtime[3:-3]}", sanitizers, shim, target="_cuda")
    files = (f"tests/backends/test_{name}.py" for name in ("ops", "gpu_steps", "gpu_descent"))
    tritons = "not (fleet_subgd_step or fleet_adam_step or gram or combine or sketch or fold)"
    run_sanitized(folder, "_cuda", runtime, *files, "-k", f"cuda and {tritons} and ({chosen})")


def test_on_a_simulated_device():
    assert " passed" in pytest_run(
        "tests/on_device", SUBGD_SIMULATED_DEVICE="1", OMP_NUM_THREADS="1"
    )
