"""The GPU cases alone, one JSON row a line, those with goals first.

    python -m benchmarks.gpu [--rehearse] [WORD ...]

`make bench` has the same rows. This needs neither pytest-benchmark nor the peers' libraries, so
kernels/check_on_gpu.py can run it offline. Words choose the cases whose labels have them all.
"""

import argparse
import json
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import torch

from .cases import FORMS, Form
from .gpu_cases import ON_A_GPU, shrunk
from .harness.case import Case
from .harness.limits import Limits
from .harness.race import NotHereError, Setting
from .harness.results import judged_goals


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, under emulation")
    return parser


def form_and_device(rehearsing: bool) -> tuple[Form, torch.device]:
    if rehearsing:
        torch.compiler.set_stance("force_eager")
        return FORMS["tiny"], torch.device("cpu")
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU. --rehearse needs none, and `make bench` times the CPU.")
    return replace(FORMS["quick"], seconds=1), torch.device("cuda", torch.cuda.current_device())


def setting_for(case: Case, form: Form, device: torch.device, folder: str) -> Setting:
    return replace(form.setting_for(case, Path(tempfile.mkdtemp(dir=folder))), device=device)


def main() -> None:
    args = parser_for(__doc__).parse_args()
    (form, device), rows, failed = form_and_device(args.rehearse), [], False
    chosen = [case for case in ON_A_GPU if all(word in case.label for word in args.words)]
    with tempfile.TemporaryDirectory() as folder:
        limits = Limits(device, Path(folder), form.probe_bytes)
        print(json.dumps({"limits": limits.rates}), flush=True)
        for case in map(shrunk, chosen) if args.rehearse else chosen:
            try:
                rows.append(row := case.measure(setting_for(case, form, device, folder), limits))
            except NotHereError as error:
                row = {"not measured": {case.label: str(error)}}
            except Exception:  # the other cases may still run
                row, failed = {"failed": case.label, "text": traceback.format_exc()}, True
            print(json.dumps(row), flush=True)
    print(json.dumps({"goals": judged_goals(rows)}))
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
