"""subgd diagnose"""

from argparse import Namespace
from typing import Any

from ..diagnosis.diagnosing import diagnose
from .pictures import check_picture_path, save_picture

_OPTIONS = "include", "exclude", "buffers", "memory", "backend", "device"


def run(args: Namespace) -> dict[str, Any]:
    if args.plot:
        check_picture_path(args.plot)
    options = {key: value for key in _OPTIONS if (value := getattr(args, key)) is not None}
    found = diagnose(args.checkpoints, args.base, **options)
    if args.plot:
        save_picture(found.plot(), args.plot)
    return {**found.as_dict(), "picture": args.plot}


def render(report: dict[str, Any]) -> str:
    picture = f"\nIt is drawn in {report['picture']}." if report["picture"] else ""
    return (
        f"Will a subspace of these {report['tasks']} tasks help?\n{report['explanation']}{picture}"
    )
