"""Parses the arguments, runs one command, and prints its report or its error."""

import argparse
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module

from .. import __version__
from ..errors import SubGDError
from ..extras import needing

_EXTRA_OF = {"fit": "tables", "update": "tables", "predict": "tables", "validate": "validation"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="subgd", description="Few-shot adaptation by subspace gradient descent."
    )
    parser.add_argument("--version", action="version", version=f"subgd_fast {__version__}")
    json_help = "print one JSON document, and nothing else, on standard output"
    parser.add_argument("--json", action="store_true", help=json_help)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=json_help)
        return sub

    demo = command("demo", "run the whole method on sinusoids: a table and a picture")
    demo.add_argument("--seed", type=int, default=0, help="draws the tasks (default: %(default)s)")
    demo.add_argument(
        "-o", "--out", default="subgd-demo.png", help="the picture's file (default: %(default)s)"
    )
    demo.add_argument("--save-subspace", metavar="FILE", help="also keep the learned subspace")

    _add_table_commands(command)
    _add_extract_arguments(command("extract", "turn fine-tuned checkpoints into a subspace file"))

    diagnose = command("diagnose", "tell from checkpoints whether their subspace will help")
    _add_checkpoint_arguments(diagnose)
    diagnose.add_argument("--plot", metavar="PICTURE", help="draw the evidence")

    inspect = command("inspect", "show a subspace's spectrum, size, place in the model and verdict")
    inspect.add_argument("file", help="a subspace file")
    inspect.add_argument(
        "--plot",
        nargs="?",
        const="",
        metavar="PICTURE",
        help="draw the spectrum and the evidence for the verdict (default: FILE.png)",
    )

    validate = command("validate", "run one of the papers' experiments, and check its claims")
    add = validate.add_argument
    suites = (
        "sinusoid",
        "ablations",
        "rlc",
        "hydrology",
        "images",
        "representation",
        "languages",
        "dynamics",
        "tables",
    )
    add("suite", choices=suites)
    add("--quick", action="store_true", help="a small form that takes about a minute")
    add("--seed", type=int, default=0, help="draws the tasks and weights (default: %(default)s)")
    add(
        "--data",
        action="append",
        metavar="DIR",
        help="real data, if the suite takes any; repeatable",
    )
    add(
        "-o",
        "--out",
        metavar="DIR",
        help="for results and finished stages (default: subgd-validation)",
    )

    command("info", "show the back ends, the instruction set and the threads")
    return parser


def _add_table_commands(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    fit = command("fit", "learn from a table of groups, and report the error on held-out ones")
    update = command("update", "add rows of new or known groups to a model, with no refit")
    predict = command("predict", "add the columns prediction, lower and upper to a table")
    for sub in (fit, update, predict):
        add, usual = sub.add_argument, "" if sub is fit else " (default: as in fit)"
        if sub is not fit:
            add("model", help="a file of subgd fit")
        add("table", help="a CSV or Parquet file")
        add("--group", metavar="COLUMN", required=sub is fit, help=f"names the group{usual}")
        if sub is not predict:
            add(
                "--target", metavar="COLUMN", required=sub is fit, help=f"is to be predicted{usual}"
            )
            add("--weight", metavar="COLUMN", help="says how much each row counts")
        add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
        add("--date-format", metavar="FORMAT", help="where dates are ambiguous, as in %%d/%%m/%%Y")
        add("--encoding", default="utf-8", help="of a CSV file: utf-8 (default), utf-16 or latin-1")

    add = fit.add_argument
    add("--order", metavar="COLUMN", help="holds the time: a group is judged on its later rows")
    for flag, meaning in (
        ("--category", "holds names"),
        ("--number", "holds numbers"),
        ("--ignore", "is no input"),
    ):
        add(flag, metavar="COLUMN", action="append", default=[], help=f"{meaning}; repeatable")
    add("-o", "--out", metavar="MODEL", required=True, help="the file to write")
    add("--plot", metavar="PICTURE", help="draw the error against the number of samples")
    add("--seed", type=int, default=0, help="draws the folds and weights (default: %(default)s)")
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="show a bar on standard error (default)",
    )
    update.add_argument(
        "-o", "--out", metavar="MODEL", help="the file to write (default: the same)"
    )
    add = predict.add_argument
    add("-o", "--out", metavar="CSV", help="or a .parquet file (default: standard output)")
    add("--level", type=float, default=0.9, help="the share to cover (default: %(default)s)")


def _add_checkpoint_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("checkpoints", nargs="+", metavar="CHECKPOINT", help="files, folders or wildcards")
    add("--base", required=True, help="the checkpoint from before fine-tuning, or its hub name")
    add("--memory", help="a limit on the memory, beyond what torch takes (default: 2GB)")
    for flag, verb in (("--include", "take only"), ("--exclude", "leave out")):
        add(
            flag,
            action="append",
            metavar="PATTERN",
            help=f"{verb} such tensors or modules; a wildcard, repeatable",
        )
    add("--buffers", action="store_true", help="also take buffers, such as BatchNorm's statistics")
    add("--backend", help="auto (default), cpu, cuda, triton or reference")
    add("--device", help="where to compute, such as cuda (default: cpu)")


def _add_extract_arguments(extract: argparse.ArgumentParser) -> None:
    _add_checkpoint_arguments(extract)
    add = extract.add_argument
    add("-o", "--out", "--output", metavar="FILE", help="the subspace file to write")
    add("--rank", type=int, help="how many directions to keep (default: all)")
    add("--dry-run", action="store_true", help="check the headers, print the plan, and stop")
    add("--update", metavar="FILE", help="add the checkpoints to this subspace's tasks")
    add("--dtype", help="float32 (default), bfloat16, float16 or int8; factors keep their own")
    add(
        "--rename",
        nargs=2,
        action="append",
        metavar=("OLD", "NEW"),
        help="replace a regular expression in the tensors' names; repeatable",
    )
    add("--form", help="dense, factored (for LoRA adapters), or auto (default): the smaller")
    add("--per-tensor", action="store_true", default=None, help="keep --rank directions a tensor")
    add("--compress", type=int, metavar="RANK", help="share so many factors among the adapters")
    add("--weighting", help="eigenvalue (default), singular or uniform")
    add("--scaling", help="sum (default), max, sqrt_n or none")
    add("--method", help="auto (default), exact, randomized or sketch")
    add("--oversampling", type=int, help="spare directions of the randomized method and the sketch")
    add("--iterations", type=int, help="of the randomized method (default: as many as it needs)")
    add("--seed", type=int, help="of the randomized method (default: 0)")
    add(
        "--distributed",
        action=argparse.BooleanOptionalAction,
        help="divide the parameters among the ranks of a job (default: if torchrun started it)",
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Each command is a module whose `run(args)` makes a report, and whose `render` words it."""
    args = build_parser().parse_args(argv)
    # Ending by an exception lets a half-written file be removed.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(), needing(_EXTRA_OF.get(args.command)):
            warnings.showwarning = lambda text, *_: print(
                f"subgd: warning: {text}", file=sys.stderr
            )
            command = import_module(f".{args.command}", __package__)
            report = command.run(args)
    except (SubGDError, OSError) as error:
        print(f"subgd: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("subgd: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    if report is None:  # another rank reports
        return 0
    try:
        print(json.dumps(report, indent=2) if args.json else command.render(report), flush=True)
    except BrokenPipeError:  # the reader closed the pipe early, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if report.get("passed", True) else 1
