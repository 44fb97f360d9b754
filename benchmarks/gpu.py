"""The GPU cases alone, one JSON row a line.

    python -m benchmarks.gpu

`make bench` has the same rows. This needs neither pytest-benchmark nor the peers' libraries, so
kernels/check_on_gpu.py can run it offline.
"""

import json
import tempfile
from pathlib import Path

import torch

from .cases import FORMS, ON_A_GPU
from .harness.limits import Limits
from .harness.race import NotHereError, WrongAnswerError
from .harness.results import judged_goals


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU. `make bench` measures the processor.")
    form, rows, failed = FORMS["quick"], [], False
    with tempfile.TemporaryDirectory() as folder:
        limits = Limits(torch.device("cuda"), Path(folder), form.probe_bytes)
        print(json.dumps({"limits": limits.rates}), flush=True)
        for case in ON_A_GPU:
            try:
                rows.append(case.measure(form.setting_for(case, Path(folder)), limits))
            except (NotHereError, WrongAnswerError, RuntimeError) as error:
                failed |= not isinstance(error, NotHereError)
                print(json.dumps({"not measured": {case.label: str(error)}}), flush=True)
            else:
                print(json.dumps(rows[-1]), flush=True)
    print(json.dumps({"goals": judged_goals(rows)}))
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
