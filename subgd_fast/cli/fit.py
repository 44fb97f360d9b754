"""subgd fit"""

import time
from argparse import Namespace
from typing import Any

from ..errors import InputError
from ..tables import cells, table_file
from ..tables.estimator import FewShotRegressor
from .pictures import check_picture_path, save_picture
from .table_arguments import SPELLING, check_output, labelled_rows
from .text import facts


def run(args: Namespace) -> dict[str, Any]:
    start = time.perf_counter()
    check_output(args.out, args.table)
    if args.plot:
        check_picture_path(args.plot)
    if not 0 <= args.seed < 2**32:
        raise InputError(f"--seed must be at least 0 and below 2**32, not {args.seed}.")
    others = [name for name in (args.group, args.target, args.weight, *args.ignore) if name]
    named = [*others, *filter(None, [args.order])]
    if len({name.casefold() for name in named}) < len(named):
        raise InputError(f"The columns {', '.join(named)} must all differ: each has one role.")

    text = table_file.read(args.table, [*named, *args.category, *args.number], args.encoding)
    told = dict.fromkeys(args.category, cells.CATEGORY) | dict.fromkeys(args.number, cells.NUMBER)
    inputs = {n: told.get(n) or cells.kind_of(text[n]) for n in text.columns.drop(others)}
    if args.date_format and args.order and inputs[args.order] == cells.CATEGORY:
        inputs[args.order] = cells.DATE
    rows = labelled_rows(args, text, inputs, args.group, args.target)
    estimator = FewShotRegressor(args.seed, progress=args.progress).fit(**rows, order=args.order)
    estimator._fitted.spelling.update({o: v for o in SPELLING if (v := getattr(args, o))})
    estimator.save(args.out)
    if args.plot:
        save_picture(estimator.plot(), args.plot)
    return {
        "model": args.out,
        "rows": sum(estimator.groups_.values()),
        "groups": len(estimator.groups_),
        "inputs": inputs,
        "errors": estimator.errors_.reset_index().to_dict("records"),
        "summary": estimator.summary(),
        "picture": args.plot,
        "seconds": time.perf_counter() - start,
    }


def render(report: dict[str, Any]) -> str:
    found = {"rows": f"{report['rows']:,} of {report['groups']:,} groups"}
    for kind, label in (("number", "numbers"), ("date", "dates"), ("category", "categories")):
        if names := [name for name, own in report["inputs"].items() if own == kind]:
            found[label] = ", ".join(names)
    picture = f", and the picture in {report['picture']}" if report["picture"] else ""
    return (
        f"{facts(dict(found))}\n\n{report['summary']}\n\n"
        f"It took {report['seconds']:.0f} s. The model is in {report['model']}{picture}."
    )
