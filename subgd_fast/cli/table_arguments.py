"""What `fit`, `update` and `predict` share: from their arguments to the estimator's."""

import os
from argparse import Namespace
from typing import Any

import pandas as pd

from ..errors import InputError, warn
from ..files import check_destination
from ..tables import cells, table_file
from ..tables.table_model import TableModel


def check_output(path: str, *inputs: str) -> None:
    target = check_destination(path)
    if any(target.exists() and os.path.exists(p) and target.samefile(p) for p in inputs):
        raise InputError(f"Writing {path} would replace an input. Give -o another file.")


SPELLING = "decimal", "date_format"


def spell_as_in_fit(args: Namespace, model: TableModel) -> None:
    for option in SPELLING:
        setattr(args, option, getattr(args, option) or model.spelling.get(option))


def column_for(role: str, args: Namespace, model: TableModel) -> str:
    if (name := getattr(args, role) or getattr(model.layout, role)) is None:
        raise InputError(f"{args.model} names no column for the {role}. Give --{role}.")
    return name


def kinds_in(model: TableModel) -> dict[str, str]:
    if not model.layout.named:
        raise InputError(
            "This model was fitted on an array. Fit it on a DataFrame, or by subgd fit."
        )
    return {column.name: column.kind for column in model.columns}


def labelled_rows(
    args: Namespace, text: pd.DataFrame, inputs: dict[str, str], group: str, target: str
) -> dict[str, Any]:
    """The arguments of `fit` or `update`, but for the order."""
    numbers = dict.fromkeys(filter(None, (target, args.weight)), cells.NUMBER)
    kinds = {group: cells.CATEGORY, **inputs, **numbers}
    table = table_file.typed(text, kinds, args.decimal, args.date_format)
    if len(blank := table.index[table[target].isna()]) == len(table):
        raise InputError(f"{args.table} has no row with a value in column {target!r}.")
    if len(blank):
        warn(f"Rows without {target!r} are left out: {len(blank):,}, from row {blank[0]} on.")
    table = table.drop(blank)
    return {
        "X": table.drop(columns=list(numbers)),
        "y": table[target],
        "sample_weight": table[args.weight] if args.weight else None,
        "groups": group,
    }
