"""subgd predict"""

import io
from argparse import Namespace
from typing import Any

from ..errors import InputError, some_of
from ..tables import arguments, cells, table_file
from ..tables.estimator import FewShotRegressor
from .table_arguments import check_output, column_for, kinds_in

_ADDED = "prediction", "lower", "upper"


def run(args: Namespace) -> dict[str, Any]:
    estimator = FewShotRegressor.load(args.model)
    if args.out:
        check_output(args.out, args.model, args.table)
    group = column_for("group", args, estimator._fitted)
    kinds = {group: cells.CATEGORY, **kinds_in(estimator._fitted)}
    text = table_file.read(args.table, list(kinds), args.encoding)
    if taken := [name for name in text if name.casefold() in _ADDED]:
        raise InputError(f"{args.table} already has the column {some_of(taken)}. Rename it.")
    table = table_file.typed(text, kinds, args.decimal, args.date_format)
    values = estimator.predict_interval(table, groups=group, level=args.level)
    added, known = dict(zip(_ADDED, values, strict=True)), estimator.groups_
    report = {
        "file": args.out,
        "rows": len(table),
        "level": args.level,
        "unseen_groups": [n for n in arguments.groups_of(group, table)[1] if n not in known],
    }
    if args.out:
        table_file.write(text.assign(**added), args.out, args.decimal)
    elif args.json:
        report |= {name: column.tolist() for name, column in added.items()}
    else:
        table_file.write_csv(text.assign(**added), printed := io.StringIO(), args.decimal)
        report["csv"] = printed.getvalue().removesuffix("\n")
    return report


def render(report: dict[str, Any]) -> str:
    if "csv" in report:
        return report["csv"]
    written = (
        f"Wrote {report['rows']:,} rows with {report['level']:.0%} intervals to {report['file']}."
    )
    if not (unseen := report["unseen_groups"]):
        return written
    return f"{written}\nThese groups have shown no rows, so theirs are wider: {some_of(unseen)}."
