"""subgd update"""

import fcntl
import os
from argparse import Namespace
from typing import Any

from ..files import check_destination
from ..tables import table_file
from ..tables.estimator import FewShotRegressor
from .table_arguments import check_output, column_for, kinds_in, labelled_rows, spell_as_in_fit


def run(args: Namespace) -> dict[str, Any]:
    check_output(out := args.out or args.model, args.table)
    # Updates take turns, or one would lose the other's rows. The file itself is replaced.
    folder = os.open(check_destination(out).parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        return _updated(args, out)
    finally:
        os.close(folder)


def _updated(args: Namespace, out: str) -> dict[str, Any]:
    estimator = FewShotRegressor.load(args.model)
    spell_as_in_fit(args, estimator._fitted)
    model, before = estimator._fitted, estimator.groups_
    inputs, roles = kinds_in(model), [column_for(role, args, model) for role in ("group", "target")]
    text = table_file.read(
        args.table, [*roles, *inputs, *filter(None, [args.weight])], args.encoding
    )
    if not args.weight and model.layout.weight:
        args.weight = next(
            (n for n in text if n.casefold() == model.layout.weight.casefold()), None
        )
    after = estimator.update(**labelled_rows(args, text, inputs, *roles)).groups_
    estimator.save(out)
    return {
        "model": out,
        "rows": sum(after.values()) - sum(before.values()),
        "new_groups": [name for name in after if name not in before],
        "updated_groups": [name for name, count in before.items() if after[name] > count],
        "groups": len(after),
    }


def render(report: dict[str, Any]) -> str:
    return (
        f"Added {report['rows']:,} rows to {len(report['new_groups']):,} new and "
        f"{len(report['updated_groups']):,} known groups. {report['model']} now has "
        f"{report['groups']:,} groups."
    )
