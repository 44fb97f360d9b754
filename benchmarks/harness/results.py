"""The JSON document of a run, and the groups that its rows fall into."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from subgd_fast.files import atomic_write

from .case import Row
from .limits import Limits
from .machine import describe

Results = dict[str, Any]


def collect(
    form: str, limits: Mapping[str, Limits], rows: Sequence[Row], missing: Mapping[str, str]
) -> Results:
    return {
        "form": form,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        **describe(),
        "limits": {device: each.rates for device, each in limits.items()},
        "goals": judged_goals(rows),
        "rows": rows,
        "not measured": missing,
    }


def save(results: Results, path: Path) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(results, indent=1), encoding="utf-8")


def judged_goals(rows: Iterable[Row]) -> list[dict[str, Any]]:
    values = defaultdict(list)
    for goal in (goal for row in rows for goal in row["goals"]):
        values[goal["name"], goal["target"], goal["at_most"]].append(goal["value"])
    judged = []
    for (name, target, at_most), each in values.items():
        value = statistics.geometric_mean(each) if len(each) > 1 else each[0]
        met = value <= target if at_most else value >= target
        goal = {"name": name, "target": target, "at_most": at_most}
        judged.append({**goal, "value": value, "met": met})
    return judged


def curves(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    """Groups the rows of curves by all but the size that varies, and by that size's name."""
    found = defaultdict(list)
    for row in rows:
        if row["curve"]:
            found[title_of(row, without=row["curve"]), row["curve"]].append(row)
    return dict(found)


def place_on_curve(row: Row) -> int:
    return int({**row["sizes"], "threads": row["threads"]}[row["curve"]])


def title_of(row: Row, without: str | None = None) -> str:
    sizes = [
        value if isinstance(value, str) else f"{key}={value:,}"
        for key, value in row["sizes"].items()
        if key != without
    ]
    return " ".join([row["work"], *sizes, *([] if row["backend"] == "cpu" else [row["backend"]])])
