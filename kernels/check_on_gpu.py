"""Builds a bare checkout, checks the kernels on this machine's GPU, and writes one JSON file.

    python kernels/check_on_gpu.py [--out gpu-check.json]

It downloads nothing, and stops within ten minutes. It needs nvcc, compute-sanitizer and CMake, and
in this Python torch, Triton, NumPy, safetensors, tqdm, pybind11 and pytest. It exits with 1 if a
stage fails. A missed speed goal is recorded, and fails nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SECONDS, SECONDS_FOR_BENCHMARKS = 580, 150

_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
_CASES = (
    *("descent", "(int8-torch.bfloat16 and slivers)", "(float32-torch.float32 and high)"),
    "test_shapes_and_strides",
)
_SMALL = f"(triton or cuda) and ({' or '.join(_CASES)})"
_SANITIZED = [
    *_PYTEST,
    "tests/backends/test_ops.py",
    "tests/backends/test_gpu_descent.py",
    "tests/backends/test_factored_ops.py",
    "-k",
    _SMALL,
]
_KERNELS = "project", "fleet_adam", "gram", "combine", "sketch", "step", "descent"
_OURS = [word for name in _KERNELS for word in ("--kernel-name", f"kns={name}_kernel")]
CHECKS = {
    "table of ops, triton": [*_PYTEST, "tests/backends/test_ops.py", "-k", "triton"],
    "table of ops, cuda": [*_PYTEST, "tests/backends/test_ops.py", "-k", "cuda"],
    "optimizers, self-checks, offsets above 2^31": [*_PYTEST, "tests/backends/test_gpu_steps.py"],
    "factored ops": [*_PYTEST, "tests/backends/test_factored_ops.py", "-k", "triton or cuda"],
    "whole loops": [*_PYTEST, "tests/backends/test_gpu_descent.py"],
    "graphs and side streams": [*_PYTEST, "tests/backends/test_gpu_streams.py"],
    **{
        # Without torch's cache, each tensor is an allocation with bounds of its own.
        f"compute-sanitizer {tool}": [
            *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool),
            *("--error-exitcode", "1", "--report-api-errors", "no", *_OURS, *_SANITIZED),
        ]
        for tool in ("memcheck", "racecheck", "synccheck")
    },
}

_DESCRIBE = """
import json, torch, triton
from subgd_fast.backends.selection import availability
missing = {name: why for name, why in availability().items() if why}
assert not missing, missing
print(json.dumps({"gpu": torch.cuda.get_device_name(), "torch": torch.__version__,
                  "triton": triton.__version__, "cuda": torch.version.cuda}))
"""


def run_stage(name: str, command: list[str], deadline: float) -> dict[str, Any]:
    start = time.monotonic()
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            text=True,
            start_new_session=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        passed, output = False, f"{command[0]} cannot be run ({error}). Put it on the PATH."
    else:
        try:
            output = process.communicate(timeout=max(deadline - start, 0))[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + "\nStopped: out of time."
        passed = process.returncode == 0
    seconds = round(time.monotonic() - start, 1)
    print(f"{'passed' if passed else 'FAILED'} in {seconds:5} s: {name}", file=sys.stderr)
    rows = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    return {
        "stage": name,
        "passed": passed,
        "seconds": seconds,
        "rows": rows,
        "output": output[-6000:],
    }


def check() -> list[dict[str, Any]]:
    import pybind11

    deadline, folder = time.monotonic() + SECONDS, "build/gpu"
    settings = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    settings.append(f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={ROOT / 'subgd_fast'}")
    stages = []
    for name, command in {
        "configure": ["cmake", "-S", ".", "-B", folder, *settings],
        "build": ["cmake", "--build", folder, "--parallel", str(os.cpu_count())],
        "machine": [sys.executable, "-c", _DESCRIBE],
    }.items():
        stages.append(run_stage(name, command, deadline))
        if not stages[-1]["passed"]:
            return stages
    with ThreadPoolExecutor(len(CHECKS)) as pool:
        early = repeat(deadline - SECONDS_FOR_BENCHMARKS)
        stages += pool.map(run_stage, CHECKS, CHECKS.values(), early)
    return [*stages, run_stage("benchmarks", [sys.executable, "-m", "benchmarks.gpu"], deadline)]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    out = parser.parse_args().out
    if not out.parent.is_dir() or out.is_dir():
        parser.error(f"--out {out} must name a file in a folder that exists")
    stages = check()
    passed = all(stage["passed"] for stage in stages)
    unfinished = out.with_name(f"{out.name}.part")
    unfinished.write_text(json.dumps({"passed": passed, "stages": stages}, indent=2))
    unfinished.replace(out)
    print(f"The results, with the end of each stage's output, are in {out}.", file=sys.stderr)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
