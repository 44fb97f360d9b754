"""Builds the kernels again: under the sanitizers, and for Arm under emulation."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

from .helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GCC on Linux")


def run(*command, **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, **environment}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def build(name, *options):
    folder = ROOT / "build" / name
    common = ("-DSUBGD_NATIVE_TESTS=ON", "-DCMAKE_CXX_FLAGS=-Werror")
    run("cmake", "-S", ROOT, "-B", folder, *common, *options)
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    return folder


@pytest.fixture(scope="module")
def sanitized():
    python = f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"
    return build("sanitized", "-DSUBGD_SANITIZE=ON", "-DCMAKE_CXX_COMPILER=g++", *python)


def test_kernels_under_the_sanitizers(sanitized):
    assert "portable: " in run(sanitized / "test_kernels")


def test_extension_under_the_sanitizers(sanitized):
    # libstdc++ must be there when ASan starts, or it cannot follow a C++ exception.
    runtimes = [run("g++", f"-print-file-name={n}").strip() for n in ("libasan.so", "libstdc++.so")]
    (extension,) = sanitized.glob(f"_cpu.{sys.implementation.cache_tag}*.so")
    output = run(
        *(sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider"),
        *(f"--extension={extension}", "tests/test_ops.py", "tests/test_extension.py"),
        *("tests/test_network_ops.py", "tests/test_fleet_descent.py"),
        *("-k", "not reference and not allocates and not interrupt"),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python keeps much until it exits
    )
    assert " passed" in output


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON runs natively")
def test_neon_under_emulation():
    compiler = "aarch64-linux-gnu-g++"
    if not (shutil.which(compiler) and shutil.which("qemu-aarch64")) and "CI" not in os.environ:
        pytest.skip("needs Debian's qemu-user and g++-aarch64-linux-gnu")
    folder = build(
        *("aarch64", "-DSUBGD_PYTHON=OFF", f"-DCMAKE_CXX_COMPILER={compiler}"),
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
    folder = build("plain", "-DSUBGD_PYTHON=OFF")
    lines = run("qemu-x86_64", "-cpu", "Nehalem", folder / "test_kernels").splitlines()
    assert lines[:2] == ["avx512: only compiled", "avx2: only compiled"]
    assert lines[2].endswith("values right")
