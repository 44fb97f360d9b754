"""Builds a bare checkout, checks the library on this machine's GPU, and writes a JSON report.

    python kernels/check_on_gpu.py [STAGE ...] [--out gpu-check.json] [--seconds 580] [--rehearse]

It downloads nothing. It needs nvcc, compute-sanitizer, CMake and Ninja, and in this Python torch,
Triton, NumPy, safetensors, tqdm, pybind11 and pytest. Each stage is a process with a time limit,
and the report is written after each. It exits with 1 if a stage fails. A missed speed goal is
recorded, and fails nothing.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent

_CHECKS_SHARE = 0.5  # of the time that is left after the build; the benchmarks have the rest
_TAIL = 6000  # characters of a stage's output, kept beside its first failure


class Stage(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = {}


def _pytest(*files: str, chosen: str = "") -> list[str]:
    """A fault on a GPU fails every later test of its process, so a few failures are enough."""
    options = "-v", "--maxfail=8", "--tb=short", "--stream-failures", "-p", "no:cacheprovider"
    hangs = "-o", "faulthandler_timeout=120"
    paths = (f"tests/{name}.py" for name in files)
    return [sys.executable, "-m", "pytest", *options, *hangs, *paths, "-k", chosen]


def preparation(root: Path, rehearsing: bool) -> list[Stage]:
    import pybind11

    settings = [
        *("-G", "Ninja", f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={root / 'subgd_fast'}"),
        *(f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"),
        *[f"-DSUBGD_CUDA_SHIM={root / 'tests' / 'cuda_shim'}"] * rehearsing,
    ]
    return [
        Stage("configure", ["cmake", "-S", ".", "-B", "build/gpu", *settings]),
        Stage("build", ["cmake", "--build", "build/gpu"]),
        Stage("machine", [sys.executable, "-c", _DESCRIBE]),
    ]


_DESCRIBE = """
import json, torch, triton
from subgd_fast.backends.selection import availability
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
missing = {name: why for name, why in availability().items() if why}
versions = {"torch": torch.__version__, "triton": triton.__version__, "cuda": torch.version.cuda}
print(json.dumps({"gpu": gpu, **versions, "missing": missing}))
raise SystemExit(bool(missing))
"""


def checks(rehearsing: bool) -> list[Stage]:
    """The most telling first: what every user meets, and then what explains its failures."""
    ops, loops = ("backends/test_ops", "backends/test_system_ops"), "backends/test_gpu_descent"
    simulated = {"SUBGD_SIMULATED_DEVICE": "1"} if rehearsing else {}
    stages = [
        Stage("steps", _pytest("backends/test_gpu_steps")),
        Stage("calls", _pytest("on_device/test_public_calls"), simulated),
        Stage("loops", _pytest(loops)),
        Stage("triton", _pytest(*ops, chosen="triton")),
        Stage("cuda", _pytest(*ops, chosen="cuda and (project or sub) and not fleet")),
        Stage("factored", _pytest("backends/test_factored_ops", chosen="triton")),
        Stage("graphs", _pytest("on_device/test_waits", "on_device/test_replay"), simulated),
        Stage("streams", _pytest("backends/test_gpu_streams")),
        Stage("nccl", _pytest("on_device/test_one_rank"), simulated),
    ]
    small = "depends_on_no_other or (int8-torch.bfloat16 and slivers) or test_shapes_and_strides"
    small += " or (float32-torch.float32 and high) or made_of_it"
    sanitized = _pytest(
        *ops, loops, "backends/test_factored_ops", chosen=f"(triton or cuda) and ({small})"
    )
    kernels = "project", "fleet_adam", "fleet_svd", "gram", "combine", "sketch", "step", "descent"
    ours = [word for name in kernels for word in ("--kernel-name", f"kns={name}_kernel")]
    for tool in ("memcheck", "racecheck", "synccheck"):
        sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", "1"
        command = [*sanitizer, "--report-api-errors", "no", *ours, *sanitized]
        # Without torch's cache, each tensor is an allocation with bounds of its own.
        own = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        stages.append(Stage(tool, [*sanitized, "--collect-only"] if rehearsing else command, own))
    return stages


def benchmarks(rehearsing: bool) -> Stage:
    return Stage(
        "benchmarks", [sys.executable, "-m", "benchmarks.gpu", *["--rehearse"] * rehearsing]
    )


class Runner:
    """Runs stages from any thread. The report lists those that never ended as not passed."""

    def __init__(
        self, stages: Sequence[Stage], out: Path, root: Path, environment: Mapping[str, str]
    ) -> None:
        self._out, self._root, self._environment = out, root, environment
        self._rows = {s.name: {"stage": s.name, "passed": False, "ended": "no"} for s in stages}
        self._lock, self._running = threading.Lock(), set[int]()
        self._write()

    @property
    def passed(self) -> bool:
        return all(row["passed"] for row in self._rows.values())

    def run(self, stage: Stage, deadline: float) -> bool:
        start = time.monotonic()
        with tempfile.TemporaryFile(
            "w+", errors="replace"
        ) as log:  # a pipe waits for grandchildren
            ended = self._until(deadline, stage, log) if start < deadline else "not started in time"
            log.seek(0)
            row = _summary(log.read(), passed := ended == "exit code 0")
        seconds = round(time.monotonic() - start, 1)
        print(f"{'passed' if passed else 'FAILED'} in {seconds:5} s: {stage.name}", file=sys.stderr)
        with self._lock:
            self._rows[stage.name] |= {"passed": passed, "ended": ended, "seconds": seconds, **row}
            self._write()
        return passed

    def stop(self, number: int, _: object) -> None:
        """On a signal, which the stages do not get, since each is a session of its own."""
        for process in list(self._running):
            _kill(process)
        os._exit(128 + number)

    def _until(self, deadline: float, stage: Stage, log: Any) -> str:
        options = {"cwd": self._root, "env": {**self._environment, **stage.environment}}
        try:
            process = subprocess.Popen(  # type: ignore[call-overload]
                stage.command, stdout=log, stderr=log, start_new_session=True, **options
            )
        except OSError as error:
            return f"{stage.command[0]} cannot be run ({error}). Put it on the PATH"
        self._running.add(process.pid)
        try:
            return f"exit code {process.wait(deadline - time.monotonic())}"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            _kill(process.pid)
            self._running.discard(process.pid)

    def _write(self) -> None:
        report = {"passed": self.passed, "stages": list(self._rows.values())}
        unfinished = self._out.with_name(f"{self._out.name}.part")
        unfinished.write_text(json.dumps(report, indent=2))
        unfinished.replace(self._out)


def _kill(process: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process, signal.SIGKILL)


def _summary(output: str, passed: bool) -> dict[str, Any]:
    """A stage reports in lines of JSON. Where none names a failure, its whole output is that."""
    rows = []
    for line in output.splitlines():
        with suppress(ValueError):
            rows += [json.loads(line)] if line.startswith('{"') else []
    failures = [row for row in rows if "failed" in row]
    return {
        "rows": [row for row in rows if "failed" not in row],
        "failed": [row["failed"] for row in failures],
        "first failure": failures[0]["text"] if failures else None if passed else output,
        "output": output[-_TAIL:],
    }


def _copy_for_a_rehearsal() -> Path:
    """So that the build for the host does not replace the checkout's own modules."""
    left_out = shutil.ignore_patterns(".*", "build", "*.so", "__pycache__")
    return shutil.copytree(ROOT, ROOT / "build" / "rehearsal", ignore=left_out, dirs_exist_ok=True)


def main() -> int:
    names = [stage.name for stage in (*checks(False), benchmarks(False))]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help=f"by default all of: {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, help="for all stages: 580, or 3600 to rehearse")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, under emulation")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(names):
        parser.error(f"there is no stage {unknown.pop()!r}. Choose from {', '.join(names)}")
    if not args.out.parent.is_dir() or args.out.is_dir():
        parser.error(f"--out {args.out} must name a file in a folder that exists")

    deadline = time.monotonic() + (args.seconds or (3600 if args.rehearse else 580))
    root, wanted = _copy_for_a_rehearsal() if args.rehearse else ROOT, args.stages or names
    first, timed = preparation(root, args.rehearse), benchmarks(args.rehearse)
    middle = [stage for stage in checks(args.rehearse) if stage.name in wanted]
    last = [timed] * (timed.name in wanted)
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment["TRITON_INTERPRET"] = str(int(args.rehearse))
    if args.rehearse:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    runner = Runner([*first, *middle, *last], args.out, root, environment)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, runner.stop)

    # A back end that is missing fails its own stages, and the others still tell something.
    if all(runner.run(stage, deadline) or stage.name == "machine" for stage in first):
        early = deadline - (deadline - time.monotonic()) * (1 - _CHECKS_SHARE) * len(last)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda stage: runner.run(stage, early), middle))
        for stage in last:  # alone, since it is timed
            runner.run(stage, deadline)
    print(f"The report, with the first failure of each stage, is in {args.out}.", file=sys.stderr)
    return 0 if runner.passed else 1


if __name__ == "__main__":
    sys.exit(main())
