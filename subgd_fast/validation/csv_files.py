"""Reading the small CSV files that come with the data."""

import csv
import math
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import subgd_fast as sg


def finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text!r} is not finite")
    return value


def places_in(header: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Finds the positions of `columns`, given in lower case, in the header. If a name occurs twice,
    as in the RLC trace, the last counts."""
    places = {name.strip().lower(): place for place, name in enumerate(header)}
    if missing := [column for column in columns if column not in places]:
        raise ValueError(f"its header lacks {missing[0]!r}")
    return [places[column] for column in columns]


def read_table(file: Path, **columns: Callable[[str], Any]) -> list[tuple[Any, ...]]:
    """Each keyword is a column's name in lower case, and says how to read its cells."""
    # Only columns that are not asked for can hold other letters than ASCII.
    with file.open(encoding="utf-8-sig", errors="replace", newline="") as text:
        first = text.readline()
        lines = csv.reader(chain([first], text), delimiter=max(",;\t", key=first.count))
        rows = (row for row in lines if any(map(str.strip, row)))
        try:
            header, table = next(rows, []), []
            readers = list(zip(columns.values(), places_in(header, list(columns)), strict=True))
            for row in rows:
                # Decimal commas make too many cells, which would shift every column after them.
                if any(row[len(header) :]) or len(row) <= max(place for _, place in readers):
                    raise ValueError(f"{len(row)} cells under {len(header)} columns")
                table.append(tuple(read(row[place].strip()) for read, place in readers))
            if not table:
                raise ValueError("no rows follow")
        except (ValueError, csv.Error) as error:
            raise sg.InputError(
                f"{file} must be a UTF-8 CSV file with the columns {', '.join(columns)} "
                f"(line {lines.line_num}: {error}). Correct it, or move it away."
            ) from error
    return table
