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
from ..processes import python, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GCC and Triton on Linux")
every_architecture = pytest.mark.parametrize(
    "architecture", [pytest.param(80, marks=pytest.mark.slow), 90]
)


@every_architecture
def test_every_triton_launch_compiles(architecture):
    report = python("-m", "tests.compile_triton", str(architecture), TRITON_INTERPRET="0")
    launches = json.loads(report)
    sources = "".join(file.read_text() for file in (ROOT / "kernels" / "triton").glob("*.py"))
    assert {row["kernel"] for row in launches} == set(re.findall(r"def (\w+_kernel)\(", sources))
    # For each storage type, Adam, for each dtype, and the factored ops.
    assert len(launches) == 4 * 4 + 1 + 3 * 3 + 4
    for row in launches:
        assert row["shared"] <= 99 << 10, row  # the least of any GPU from sm_80 on
        assert not row["tf32"], row
        assert not row["float atomics"], row  # whose order varies
        assert row["tensor cores"] == bool(re.match("(fleet|factored)_.*project", row["kernel"])), (
            row
        )
        assert not (row["kernel"].startswith("factored") and row["stack"]), row
        assert not (row["aligned tiles"] and row["scalar loads"]), row
    assert sum(row["aligned tiles"] for row in launches) == 3


@every_architecture
@pytest.mark.parametrize("source", ["step.cu", "descent.cu"])
def test_the_cuda_kernels_keep_everything_in_registers(source, architecture, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    assert find_spec("subgd_fast._cuda") or os.environ.get("SUBGD_CUDA") == "0"
    run(
        *("nvcc", "-std=c++17", "-Icsrc", "-Ikernels", f"-arch=sm_{architecture}", "-cubin"),
        *("-Werror=all-warnings", "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror"),
        *(f"kernels/cuda/{source}", "-o", tmp_path / "kernels.cubin"),
    )


@pytest.mark.parametrize(
    ("sanitizers", "runtime", "chosen"),
    [
        (
            "address,undefined",
            "libasan.so",
            "not (test_ops or resume) or (slivers and not float64) or (high and int8)",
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
