"""Reading the small CSV files that come with the data."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError


def read_table(file: Path, **columns: Callable[[str], Any]) -> list[tuple[Any, ...]]:
    """Each keyword is a column's name in lower case, and says how to read its cells."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            rows = [
                {str(k).strip().lower(): v for k, v in row.items()} for row in csv.DictReader(text)
            ]
        return [
            tuple(read(row[name].strip()) for name, read in columns.items())
            for row in rows
            if any(cell and str(cell).strip() for cell in row.values())
        ]
    except (KeyError, ValueError, AttributeError, csv.Error) as error:
        raise InputError(
            f"{file} must be comma-separated UTF-8 with the columns {', '.join(columns)} "
            f"({type(error).__name__}: {error}). Correct it, or move it away."
        ) from error
