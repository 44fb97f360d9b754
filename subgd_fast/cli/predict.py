"""subgd predict"""

import io
import sys
from argparse import Namespace
from collections.abc import Container
from typing import Any

from ..errors import some_of
from ..tables import arguments, cells, table_file
from ..tables.estimator import FewShotRegressor
from .table_arguments import check_output, column_for, kinds_in, spell_as_in_fit

_ADDED = "prediction", "lower", "upper"


def run(args: Namespace) -> dict[str, Any]:
    estimator = FewShotRegressor.load(args.model)
    if args.out:
        check_output(args.out, args.model, args.table)
    spell_as_in_fit(args, estimator._fitted)
    group = column_for("group", args, estimator._fitted)
    kinds = {group: cells.CATEGORY, **kinds_in(estimator._fitted)}
    text = table_file.read(args.table, list(kinds), args.encoding)
    table = table_file.typed(text, kinds, args.decimal, args.date_format)
    values = estimator.predict_interval(table, groups=group, level=args.level)
    text = text.rename(columns=lambda name: _out_of_the_way(name, text))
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
        if unseen := report["unseen_groups"]:
            print(_about(unseen), file=sys.stderr)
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
    return f"{written}\n{_about(unseen)}"


def _about(unseen: list[str]) -> str:
    return f"These groups have shown no rows, so their intervals are wider: {some_of(unseen)}."


def _out_of_the_way(name: str, names: Container[str]) -> str:
    """A column of the table gives way to one that is added."""
    if name.casefold() not in _ADDED:
        return name
    while name in names:
        name = f"input_{name}"
    return name
