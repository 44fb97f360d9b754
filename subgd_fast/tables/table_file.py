"""Reading and writing CSV and Parquet files."""

import glob
import gzip
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import duckdb
import pandas as pd
from pandas.api import types

from ..errors import InputError, some_of, warn
from ..files import PathLike, atomic_write
from . import cells
from .encoding import no_such_column

_TITLE_ROWS = 50  # at most, above the header
_FORMULA = r"\s*[=+\-@]|[\t\r]"
_NUMBER = r"\s*[-+]?[\d.,]+(?:[eE][-+]?\d+)?\s*"
# The header is sought afterwards, by its names. All cells stay text, so that 007 is not 7.
_CSV = """FROM read_csv($path, encoding = $encoding, header = false, all_varchar = true,
    null_padding = true, parallel = $parallel, quote = '"', escape = '"', comment = '',
    hive_partitioning = false)"""
_PARQUET = "FROM read_parquet($path, hive_partitioning = false)"


def read(path: PathLike, wanted: Sequence[str], encoding: str = "utf-8") -> pd.DataFrame:
    """The wanted columns must be there, in any letter case, and are renamed to match. Rows are
    numbered from 1, without the empty ones."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Name a CSV or Parquet file.")
    given = {"path": glob.escape(str(Path(path).absolute()))}
    try:
        with _database() as database:
            if _is_parquet(path):
                table = _from_parquet(database.sql(_PARQUET, params=given))
            else:
                text = _from_csv(database, {**given, "encoding": encoding})
                table = _under_its_header(text, wanted, path)
    except duckdb.Error as error:
        cause = " ".join(
            re.findall(r"^.*(?:Error|Expected|quote\b|unicode).*", str(error), re.M)[:2]
        )
        raise InputError(
            f"{path} cannot be read as a table ({cause[:300]}). In a CSV file, check the quotes "
            "and line ends, and give --encoding latin-1 or utf-16 unless it is UTF-8."
        ) from error
    names = [str(name).strip() for name in table.columns]
    if twice := [name for name, count in pd.Series(names).value_counts().items() if count > 1]:
        raise InputError(f"{path} has the column {some_of(twice)} twice. Rename or drop one.")
    for name in (name for name in wanted if name not in names):
        alike = [place for place, own in enumerate(names) if own.casefold() == name.casefold()]
        if len(alike) != 1 or names[alike[0]] in wanted:
            raise InputError(f"{path}: {no_such_column(name, names)}")
        names[alike[0]] = name
    return table.set_axis(names, axis="columns").set_axis(range(1, len(table) + 1))


def _database() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""})
    database.execute("SET enable_progress_bar = false")  # it would go to standard output
    return database


def _is_parquet(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


def _from_csv(database: duckdb.DuckDBPyConnection, given: dict[str, str]) -> pd.DataFrame:
    """DuckDB's serial reader drops all that follows an unclosed quote, and its parallel one takes
    no line break in a cell."""
    try:
        return database.execute(_CSV, {**given, "parallel": True}).df()
    except duckdb.Error as error:
        if "parallel scanner" not in str(error):
            raise
    return database.execute(_CSV, {**given, "parallel": False}).df()


def _from_parquet(file: duckdb.DuckDBPyRelation) -> pd.DataFrame:
    """Long whole numbers become text, since floats would merge such names."""
    table = file.df()
    for place, (name, kind) in enumerate(zip(file.columns, file.types, strict=True)):
        if re.fullmatch(r"DECIMAL\(\d+,0\)", str(kind)):
            table[name] = file.project(f"#{place + 1}::VARCHAR").df().iloc[:, 0]
    return table.drop(columns=table.filter(regex=r"^__index_level_\d+__$").columns)


def _under_its_header(text: pd.DataFrame, wanted: Sequence[str], path: PathLike) -> pd.DataFrame:
    """The header is the first row with the most wanted names, and then the most cells."""
    filled = text.apply(lambda column: column.astype("string").str.strip().fillna("") != "")
    text, filled = text[filled.any(axis="columns")], filled[filled.any(axis="columns")]
    if text.empty:
        raise InputError(f"{path} is empty. It needs a header, and rows under that.")
    keys = {name.casefold() for name in wanted}
    top = [[cell.strip() for cell in row] for row in text[:_TITLE_ROWS].fillna("").to_numpy()]
    ranks = [(len(keys & {cell.casefold() for cell in row}), sum(map(bool, row))) for row in top]
    header = top[first := ranks.index(max(ranks))]
    text, filled = text[first + 1 :], filled[first + 1 :].to_numpy(bool)
    named = [place for place, name in enumerate(header) if name]
    if (beyond := filled[:, named[-1] + 1 :].any(axis=1)).any():
        raise InputError(
            f"{path} has more cells in row {beyond.argmax() + 1} than its header has names. If "
            "commas mark decimals, separate the cells with semicolons and give --decimal ,"
        )
    if nameless := [p + 1 for p in range(named[-1]) if not header[p] and filled[:, p].any()]:
        warn(f"Column {some_of(nameless)} of {path} has no name, and is left out.")
    return text.iloc[:, named].set_axis([header[p] for p in named], axis="columns")


def typed(
    table: pd.DataFrame, kinds: dict[str, str], decimal: str | None, date_format: str | None
) -> pd.DataFrame:
    """These columns, as numbers, dates and categories."""

    def converted(column: pd.Series, kind: str) -> object:
        if kind == cells.NUMBER:
            return cells.numbers(column, decimal)
        if kind == cells.DATE:
            return cells.dates(column, date_format)
        if types.is_string_dtype(column):  # as `write` has guarded it
            column = column.str.replace(f"^'(?={_FORMULA})", "", regex=True)
        return column.astype("category")

    return pd.DataFrame({n: converted(table[n], kind) for n, kind in kinds.items()}, table.index)


def write(table: pd.DataFrame, path: PathLike, decimal: str | None) -> None:
    with atomic_write(path) as temporary:
        if _is_parquet(path):
            with _database() as database:
                database.from_df(table).write_parquet(str(temporary))
        else:
            opened = gzip.open if Path(path).suffix.lower() == ".gz" else open
            with opened(temporary, "wt", encoding="utf-8", newline="") as file:
                write_csv(table, file, decimal)


def write_csv(table: pd.DataFrame, file: TextIO, decimal: str | None) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    texts = table.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"])
    guarded = table.copy()
    guarded[texts.columns] = texts.map(lambda cell: _guarded(str(cell)), na_action="ignore")
    guarded.to_csv(
        file,
        sep=";" if decimal == "," else ",",
        decimal=decimal or ".",
        header=list(map(_guarded, table.columns)),
        index=False,
        lineterminator="\n",
    )


def _guarded(text: str) -> str:
    return f"'{text}" if re.match(_FORMULA, text) and not re.fullmatch(_NUMBER, text) else text
