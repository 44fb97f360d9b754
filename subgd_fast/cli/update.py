"""subgd update"""

from argparse import Namespace
from typing import Any

from ..tables import table_file
from ..tables.estimator import FewShotRegressor
from .table_arguments import check_output, column_for, kinds_in, labelled_rows


def run(args: Namespace) -> dict[str, Any]:
    estimator = FewShotRegressor.load(args.model)
    check_output(out := args.out or args.model, args.table)
    model, before = estimator._fitted, estimator.groups_
    inputs, roles = kinds_in(model), [column_for(role, args, model) for role in ("group", "target")]
    text = table_file.read(
        args.table, [*roles, *inputs, *filter(None, [args.weight])], args.encoding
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
