"""`FewShotRegressor` on grouped tables, beside a linear mixed model and GPBoost.

This is not from the paper. Two thirds of a table's groups are known. Each other group shows some of
its rows, and is scored on the rest.
"""

import copy
import re
from functools import partial

import numpy as np
import pandas as pd
import torch

import subgd_fast as sg

from ...tables import cells, table_file
from .. import grouped_peers as peers
from ..report import Report, Row
from ..sensors import costs, sensors
from ..study import Study, Tensors

OURS, MIXED, GPBOOST, POOLED = "FewShotRegressor", "Mixed model", "GPBoost", "Pooled with an offset"
SHOTS, SIZES, SPLITS = (5, 20), (0, 1, 2, 5, 10, 20, 50), 3
TIME_COLUMNS = "cycle", "time", "date", "week", "day"
GEOMETRIC_MEAN, WORST, COVERAGE = 0.8, 1.05, (0.85, 0.95)
SCALES = (250, 200), (2500, 200), (10_000, 5), (10_000, 50)  # groups, and the rows of each
_FEWEST_GROUPS, _FEWEST_ROWS = 9, max(SHOTS) + 1


def run(study: Study) -> Report:
    report = Report("Grouped tables", "MSE over the known targets' variance")
    report.departures += [
        "This is not from the paper. In a table, the first column is the group and the last the "
        f"target. One with a column {' or '.join(TIME_COLUMNS)} is also run in that order.",
        "GPBoost has the best of nine settings, chosen on the test rows themselves.",
    ]
    ratios, in_order, covered = {}, {}, {}
    for name, table in _tables(study).items():
        order = next((column for column in table if column.lower() in TIME_COLUMNS), None)
        covered[name] = _compare(study, report, name, table, None)
        ratios[name] = _ratios(report, name, (MIXED, GPBOOST))
        if order:
            label = f"{name} by {order}"
            covered[label] = _compare(study, report, label, table, order)
            in_order[label] = _ratios(report, label, (POOLED,))
    _check_errors(report, ratios, in_order)
    if not study.quick:  # which has too few groups to tell a coverage
        _check_coverage(report, covered)
        _measure_costs(study, report)
    return report


def _tables(study: Study) -> dict[str, pd.DataFrame]:
    if not study.data:
        return {
            "sensors": sensors(45, 40, study.seed, 3)
            if study.quick
            else sensors(150, 100, study.seed)
        }
    files = [file for folder in study.data for file in sorted(folder.rglob("*"))]
    tables = {}
    for file in (f for f in files if re.search(r"\.(csv|csv\.gz|parquet)$", f.name.lower())):
        text = table_file.read(file, [])
        kinds = {name: cells.kind_of(text[name]) for name in text}
        kinds |= {text.columns[0]: cells.CATEGORY, text.columns[-1]: cells.NUMBER}
        table = table_file.typed(text, kinds, None, None).dropna(subset=text.columns[-1])
        if (table.iloc[:, 0].value_counts() >= _FEWEST_ROWS).sum() < _FEWEST_GROUPS:
            raise sg.InputError(
                f"{file} must have {_FEWEST_GROUPS} groups of {_FEWEST_ROWS} rows or more, named "
                "in its first column. Move it away."
            )
        tables[file.name.partition(".")[0]] = table
        study.depends_on(pd.util.hash_pandas_object(table).to_numpy())
    if not tables:
        raise sg.InputError("--data holds no CSV or Parquet file. Name a folder of tables.")
    return tables


def _compare(
    study: Study, report: Report, name: str, table: pd.DataFrame, order: str | None
) -> list[float]:
    """Adds the table's rows. Returns the coverage at each size."""
    splits = [
        study.stage(
            f"{name}: split {split + 1}",
            partial(_scores, table, order, study.seed_for(f"split {split}") % 2**31),
        )
        for split in range(1 if study.quick else SPLITS)
    ]
    found = {key: torch.cat([scores[key] for scores in splits]) for key in splits[0]}
    for shots in SHOTS:
        for method in (POOLED, OURS) if order else (MIXED, GPBOOST, OURS):
            report.rows.append(Row(method, shots, found[f"{method} {shots}"], table=name))
    return [float(found[f"covered {size}"].mean()) for size in SIZES]


def _scores(table: pd.DataFrame, order: str | None, seed: int) -> Tensors:
    """Each method's error in each new group, and the share of its rows inside our intervals."""
    random, groups = np.random.default_rng(seed), pd.factorize(table.iloc[:, 0])[0]
    X, y = table.iloc[:, :-1], table.iloc[:, -1].to_numpy()
    known = (random.permutation(groups.max() + 1) < 2 * (groups.max() + 1) // 3)[groups]
    keys = table[order].to_numpy() if order else random.random(len(table))
    ranks = pd.Series(keys).groupby(groups).rank(method="first").to_numpy() - 1
    fitted = sg.FewShotRegressor(seed).fit(X[known], y[known], groups=X.columns[0], order=order)

    center, unit = y[known].mean(), y[known].std()
    whole = peers.Part(_standardized(X.iloc[:, 1:], known), (y - center) / unit, groups)

    def part(rows: np.ndarray) -> peers.Part:
        return peers.Part(*(values[rows] for values in whole))

    def by_group(values: np.ndarray, rows: np.ndarray) -> torch.Tensor:
        return torch.tensor(pd.Series(values, dtype=float).groupby(groups[rows]).mean().to_numpy())

    simple = (
        peers.pooled_with_offset(part(known), seed) if order else peers.mixed_model(part(known))
    )
    scores = {}
    for size in SIZES:
        shown, asked = ~known & (ranks < size), ~known & (ranks >= size)
        estimator = copy.deepcopy(fitted).update(X[shown], y[shown])
        mean, lower, upper = estimator.predict_interval(X[asked])
        scores[f"covered {size}"] = by_group((lower <= y[asked]) & (y[asked] <= upper), asked)
        if size in SHOTS:
            given = part(shown), part(asked)
            means = {OURS: [(mean - center) / unit], POOLED if order else MIXED: [simple(*given)]}
            if not order:
                means[GPBOOST] = list(peers.gpboost_predictions(part(known), *given))
            for method, settings in means.items():
                errors = (by_group((each - whole.y[asked]) ** 2, asked) for each in settings)
                scores[f"{method} {size}"] = min(errors, key=lambda e: float(e.mean()))
    return scores


def _standardized(X: pd.DataFrame, known: np.ndarray) -> np.ndarray:
    """With categories one-hot, clipped at five deviations, and 0 where a value is missing."""
    dates = {name: cells.days(X[name]) for name in X.select_dtypes("datetime")}
    x = pd.get_dummies(X.assign(**dates), drop_first=True).astype(float)
    return ((x - x[known].mean()) / x[known].std()).clip(-5, 5).fillna(0).to_numpy()


def _ratios(report: Report, table: str, rivals: tuple[str, ...]) -> list[float]:
    """Our error over the better rival's, for each of the shots."""
    return [
        report.row(OURS, k, table).mean / min(report.row(r, k, table).mean for r in rivals)
        for k in SHOTS
    ]


def _listed(figures: dict[str, list[float]], form: str) -> str:
    return "; ".join(
        f"{name} {' '.join(f'{v:{form}}' for v in row)}" for name, row in figures.items()
    )


def _check_errors(
    report: Report, ratios: dict[str, list[float]], in_order: dict[str, list[float]]
) -> None:
    every = np.array([*ratios.values()])
    mean, listed = float(np.exp(np.log(every).mean())), _listed(ratios, ".2f")
    claim = f"At {SHOTS[0]} and {SHOTS[1]} shots, the error over the better peer's is"
    report.check(
        f"{claim} at most {GEOMETRIC_MEAN} in geometric mean", mean <= GEOMETRIC_MEAN, f"{mean:.2f}"
    )
    report.check(f"{claim} nowhere above {WORST}", every.max() <= WORST, listed)
    if in_order:
        report.check(
            "In time order, it is never worse than the pooled model with an offset",
            np.max([*in_order.values()]) <= 1,
            _listed(in_order, ".2f"),
        )


def _check_coverage(report: Report, covered: dict[str, list[float]]) -> None:
    (low, high), shares = COVERAGE, np.array([*covered.values()])
    report.measurements["The share that 90% intervals cover"] = {"samples": list(SIZES), **covered}
    report.check(
        f"90% intervals cover {low:.0%} to {high:.0%}, from {SIZES[0]} to {SIZES[-1]} samples",
        low <= np.nanmin(shares) and np.nanmax(shares) <= high,
        f"{np.nanmin(shares):.1%} to {np.nanmax(shares):.1%}",
    )


def _measure_costs(study: Study, report: Report) -> None:
    def measure(count: int, rows: int) -> Tensors:
        return {"costs": torch.tensor(costs(count, rows, study.seed % 2**31))}

    lines = []
    for count, rows in SCALES:
        found = study.stage(f"{count} groups of {rows}", partial(measure, count, rows))
        lines.append([count, count * rows, *found["costs"].tolist()])
    names = "groups", "rows", "fit, s", "its rise of memory, MB", "update and predict, ms"
    columns = map(list, zip(*lines, strict=True))
    report.measurements["Costs, on generated sensors"] = dict(zip(names, columns, strict=True))
