"""Two single-threaded ranks against one."""

import json
import shutil
import statistics
import subprocess
import sys

import pytest

from .timing import median_ratio

GOALS = {
    "extraction of 64 x 4M": 1.7,
    "extraction of 256 x 2M": 1.7,
    "a sketch of 64 x 4M": None,
    "fine-tuning": 1.7,
    "ten FSDP2 steps": None,
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("work", GOALS)
def test_ranks(benchmark, report, work, tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    job = *torchrun, "--master-addr=127.0.0.1", "-m", "benchmarks.ranks_job", work, tmp_path
    printed = benchmark.pedantic(subprocess.check_output, (job,), rounds=1)
    shutil.rmtree(tmp_path)
    rounds = json.loads(printed.splitlines()[-1])
    values = {key: [row[key] for row in rounds] for key in rounds[0]}
    median = {key: statistics.median(each) for key, each in values.items()}

    detail = f"{median['alone']:.2f} s to {median['together']:.2f} s; a rank's memory grows by "
    detail += f"{median['alone bytes'] / 1e6:.0f} MB and {median['together bytes'] / 1e6:.0f} MB"
    if "exchange" in median:
        detail += f"; its basis has {median['basis bytes'] / 1e6:.0f} MB"
        detail += f", and an all-reduce takes {1e6 * median['exchange']:.0f} µs"
    speed_up = median_ratio(values["alone"], values["together"])
    report(f"{work}: two ranks against one", GOALS[work], speed_up, detail)
