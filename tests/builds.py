"""Building the native code again, and running tests against such a build."""

import os
import sys

import pybind11

from .helpers import ROOT
from .processes import pytest_run, run

STRICT = "-DCMAKE_CXX_FLAGS=-Werror"
WITH_PYTHON = f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"


def build(name, *options, target="all"):
    folder = ROOT / "build" / name
    run("cmake", "-S", ROOT, "-B", folder, "-DSUBGD_NATIVE_TESTS=ON", *options)
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()), "--target", target)
    return folder


def build_sanitized(name, sanitizers, *options, target="all"):
    options = f"-DSUBGD_SANITIZE={sanitizers}", "-DCMAKE_CXX_COMPILER=g++", *options
    return build(name, STRICT, *WITH_PYTHON, *options, target=target)


def run_sanitized(folder, module, runtime, *selection):
    """Runs these tests on the folder's build of `module`."""
    # libstdc++ must be there when a sanitizer starts, or it cannot follow a C++ exception.
    runtimes = [run("g++", f"-print-file-name={n}").strip() for n in (runtime, "libstdc++.so")]
    (extension,) = folder.rglob(f"{module}.{sys.implementation.cache_tag}*.so")
    threads = "1" if "tsan" in runtime else "2"  # it cannot follow OpenMP's barriers
    output = pytest_run(
        *("-s", f"--extension={extension}", *selection),
        LD_PRELOAD=" ".join(runtimes),
        # Python keeps much until it exits, and allocates too often to record each call stack.
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        CUDA_VISIBLE_DEVICES="",
        TSAN_OPTIONS="halt_on_error=1",
        OMP_NUM_THREADS=threads,
        MKL_NUM_THREADS=threads,  # which torch obeys first
    )
    assert " passed" in output
