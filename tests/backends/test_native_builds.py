"""Builds the kernels again: under the sanitizers, and for Arm under emulation."""

import os
import platform
import shutil
import sys

import pytest

from ..builds import STRICT, WITH_PYTHON, build, build_sanitized, run_sanitized
from ..processes import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GCC on Linux")


@pytest.mark.slow
def test_kernels_under_the_sanitizers():
    sanitized = build_sanitized("sanitized", "address,undefined", target="test_kernels")
    assert "portable: " in run(sanitized / "test_kernels")


@pytest.mark.slow
def test_extension_under_the_sanitizers():
    sanitized = build_sanitized("sanitized", "address,undefined")
    names = "ops", "extension", "network_ops", "system_ops"
    files = [*(f"tests/backends/test_{n}.py" for n in names), "tests/fleet/test_fleet_descent.py"]
    files += ["tests/posterior/test_native_loop.py", "tests/engines/test_graphs.py"]
    files.append("tests/meta/test_meta.py::test_fleet_hessian_products")
    ops = "not (fleet_descent or reference or triton or cuda or allocates or further)"
    loops = "fleet_descent and (minibatches or (int8 and stack) or (tune and stack) or entropy)"
    run_sanitized(sanitized, "_cpu", "libasan.so", *files, "-k", f"({ops}) or ({loops})")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON runs natively")
def test_neon_under_emulation():
    compiler = "aarch64-linux-gnu-g++"
    if not (shutil.which(compiler) and shutil.which("qemu-aarch64")) and "CI" not in os.environ:
        pytest.skip("needs Debian's qemu-user and g++-aarch64-linux-gnu")
    folder = build(
        *("aarch64", STRICT, "-DSUBGD_PYTHON=OFF", f"-DCMAKE_CXX_COMPILER={compiler}"),
        *("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"),
    )
    lines = run(
        "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", folder / "test_kernels"
    ).splitlines()
    assert [line.split(":")[0] for line in lines if "values right" in line] == ["neon", "portable"]


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_a_processor_without_avx_gets_the_portable_variant():
    folder = build("release", *WITH_PYTHON, target="test_kernels")  # on the objects of `make setup`
    lines = run("qemu-x86_64", "-cpu", "Nehalem", folder / "test_kernels").splitlines()
    assert lines[:2] == ["avx512: only compiled", "avx2: only compiled"]
    assert lines[2].endswith("values right")
