"""Two single-threaded ranks under torchrun, against one."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..harness.machine import core_count
from ..harness.race import OURS, Lane, Measured, NotHereError, Setting, Timer, WrongAnswerError

_TOLERANCE = 1e-6


def ranks(setting: Setting, job: str, **sizes: Any) -> Callable[[Timer], Measured]:
    """`job` names a function in ranks_job.py. Peak memory is that of the first rank."""
    if sys.platform != "linux" or core_count() < 2:
        raise NotHereError("It needs Linux and two cores.")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"
    arguments = job, str(setting.folder), str(setting.least_rounds), json.dumps(sizes)
    command = *torchrun, "--local-addr=127.0.0.1", "-m", f"{__name__}_job", *arguments

    def measure(timer: Timer) -> Measured:
        printed: list[bytes] = []
        root = Path(__file__).parents[2]
        timer(lambda: printed.append(subprocess.check_output(command, cwd=root)), lambda: None, 1)
        alone, together, needs, figures = json.loads(printed[0].splitlines()[-1])
        lanes = {OURS: Lane(*together), "one rank": Lane(*alone)}
        if not (error := together[1]) <= _TOLERANCE:
            raise WrongAnswerError(f"Two ranks differ from one by {error:.3g}.")
        return Measured(lanes, needs, figures)

    return measure
