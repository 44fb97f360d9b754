"""Building the native code again, and running tests against such a build."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11

from .helpers import ROOT

WITH_PYTHON = f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"


def run(*command, **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, **environment}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def build(name, *options, targets=("all",)):
    folder = ROOT / "build" / name
    common = ("-DSUBGD_NATIVE_TESTS=ON", "-DCMAKE_CXX_FLAGS=-Werror")
    run("cmake", "-S", ROOT, "-B", folder, *common, *options)
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()), "--target", *targets)
    return folder


def run_sanitized(folder, module, runtime, *selection):
    """Runs these tests on the folder's build of `module`."""
    # libstdc++ must be there when a sanitizer starts, or it cannot follow a C++ exception.
    runtimes = [run("g++", f"-print-file-name={n}").strip() for n in (runtime, "libstdc++.so")]
    (extension,) = folder.rglob(f"{module}.{sys.implementation.cache_tag}*.so")
    threads = "1" if "tsan" in runtime else "2"  # it cannot follow OpenMP's barriers
    output = run(
        *(sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider"),
        *(f"--extension={extension}", *selection),
        LD_PRELOAD=" ".join(runtimes),
        # Python keeps much until it exits, and allocates too often to record each call stack.
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        CUDA_VISIBLE_DEVICES="",
        TSAN_OPTIONS="halt_on_error=1",
        OMP_NUM_THREADS=threads,
        MKL_NUM_THREADS=threads,  # which torch obeys first
    )
    assert " passed" in output
