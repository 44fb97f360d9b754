"""Parses the arguments, runs one command, and prints its report or its error."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..errors import SubGDError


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

    inspect = command("inspect", "show a subspace's spectrum, size and place in the model")
    inspect.add_argument("file", help="a subspace file")

    command("info", "show the back ends, the instruction set and the threads")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Each command is a module whose `run(args)` makes a report, and whose `render` words it."""
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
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
    print(json.dumps(report, indent=2) if args.json else command.render(report))
    return 0
