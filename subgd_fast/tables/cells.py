"""What a column's cells say: names, numbers or dates, however people have spelled them."""

import re
import unicodedata
import warnings
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.tseries.api import guess_datetime_format

from ..errors import InputError

NUMBER, DATE, CATEGORY = "number", "date", "category"

_MISSING = ["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>"]
_WORDS = {"true": "1", "false": "0"}
_THOUSANDS = r"[-+]?[1-9]\d{{0,2}}(?:[{0} '’]\d{{3}})+(?:[{1}]\d*)?"
# Also with a currency, a percent sign or a unit, so that those are refused and not taken for names.
_LIKE_A_NUMBER = r"[-+(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,'’ ]*(?:e[-+]?\d+)? ?[%$€£¥)]?|true|false"
_LIKE_A_NUMBER += r"|-?\d+[.,]\d+ ?[a-zµ°/]{1,4}"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_LIKE_A_DATE = (
    r"(?:\d{4}(?:[-/]\d\d?){1,2}|\d{4}\.\d\d?\.\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}"
    rf"|\d\d?[- ]{_MONTH}[- ,]+(?:\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}})(?:[t ,].*)?"
)
_IF_NAMES = (
    "If this input holds names, give it the dtype 'category', or --category on the command line."
)
# pandas guesses no year of two digits.
_SHORT_YEARS = [
    f"{a}{mark}{b}{mark}%y"
    for a, b in (("%d", "%m"), ("%m", "%d"), ("%d", "%b"))
    for mark in "/.- "
]
_SAMPLED = 2000  # cells, from which a column's kind is told
_LONGEST_VALUE = 64


class NotAValueError(InputError, TypeError):
    """A cell holds a list, a mapping or the like."""


def refuse(column: pd.Series, wrong: Any, problem: str) -> NoReturn:
    """Names the first of the `wrong` cells."""
    place = int(np.argmax(wrong))
    cell = column.iloc[place]
    shown = "nothing" if pd.isna(cell) else repr(str(cell)[:_LONGEST_VALUE])
    raise InputError(f"Column {column.name!r} has {shown} in row {column.index[place]}{problem}")


def kind_of(column: pd.Series) -> str:
    """Text is of the kind that most of its cells look like. Codes such as 007 are no numbers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return CATEGORY
    if types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype):
        return DATE
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return NUMBER
    if column.dtype == object and not all(map(types.is_scalar, column)):
        raise NotAValueError(
            f"Column {column.name!r} has cells that are not single values. Each argument must be "
            "a string, a date or a number."
        )
    present = column.dropna()
    text = _plain(present.iloc[:: 1 + len(present) // _SAMPLED]).dropna().str[:_LONGEST_VALUE]
    if text.empty:
        return NUMBER
    if text.str.fullmatch(_LIKE_A_DATE).mean() > 0.5:
        return DATE
    is_code = text.str.fullmatch(r"0\d+").mean() > 0.02
    return NUMBER if text.str.fullmatch(_LIKE_A_NUMBER).mean() > 0.5 and not is_code else CATEGORY


def names(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """The distinct names, after each row's position among them, which is −1 where it is blank.

    7, 7.0 and "7" are one name, and "007" is another. Spaces around a name do not count.
    """
    codes, distinct = pd.factorize(column)
    places: dict[str, int] = {}
    merged = [places.setdefault(n, len(places)) if (n := _name(v)) else -1 for v in distinct]
    return np.array([*merged, -1])[codes], list(places)


def _name(value: Any) -> str:
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return unicodedata.normalize("NFC", " ".join(str(int(value) if whole else value).split()))


def numbers(column: pd.Series, decimal: str | None = None) -> np.ndarray:
    """NaN where a cell is missing. Without `decimal`, a comma is refused unless a point follows."""
    if column.dtype.kind == "m":
        values = column.dt.total_seconds().to_numpy(float, na_value=np.nan)
    elif column.dtype.kind in "biuf":
        values = column.to_numpy(float, na_value=np.nan)
    else:
        values = _parsed_numbers(column, decimal)
    if (infinite := np.isinf(values)).any():
        refuse(column, infinite, ". Make it finite, or leave the cell empty.")
    return values


def _parsed_numbers(column: pd.Series, decimal: str | None) -> np.ndarray:
    if decimal != ",":
        with suppress(ValueError, TypeError):  # many times as fast, where all is plain
            if column.dtype.kind == "O":
                return column.astype("float64").to_numpy()
    text = _plain(column).replace(_WORDS)
    thousands, point = (".", ",") if decimal == "," else (",", ".")
    grouped = text.str.fullmatch(_THOUSANDS.format(thousands, point)).fillna(False).astype(bool)
    if decimal is None:
        grouped &= ~text.str.fullmatch(r"[-+]?\d+,\d+").fillna(False).astype(bool)
    text = text.mask(grouped, text.str.replace(f"[{thousands} '’]", "", regex=True))
    if decimal == ",":
        text = text.str.translate(str.maketrans(",.", ".,"))
    values = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
    if (wrong := np.isnan(values) & text.notna().to_numpy()).any():
        if decimal is None and re.fullmatch(r"[-+]?[\d. ]*,[\de+-]+", text[wrong].iloc[0]):
            refuse(
                column,
                wrong,
                ". Its comma may mark decimals or thousands. Say which is the decimal mark, with "
                "--decimal , or --decimal . on the command line, or convert the column.",
            )
        refuse(
            column,
            wrong,
            f", which is not a number{' with a decimal comma' * (decimal == ',')}. Correct it, or "
            f"leave the cell empty. {_IF_NAMES}",
        )
    return values


def days(column: pd.Series, date_format: str | None = None) -> np.ndarray:
    """Since 1970, and NaN where a cell is missing. Times with a zone count in UTC."""
    moments = dates(column, date_format).to_numpy("datetime64[us]")
    return (moments - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def dates(column: pd.Series, date_format: str | None = None) -> pd.Series:
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if types.is_datetime64_any_dtype(column):
        return column if column.dt.tz is None else column.dt.tz_convert(None)
    text = column.astype("string").str.strip().where(_plain(column).notna())
    formats = [date_format, "ISO8601"] if date_format else _formats_of(text.dropna())
    try:
        readings = [pd.to_datetime(text, format=f, errors="coerce", utc=True) for f in formats]
    except (ValueError, re.error) as error:
        raise InputError(f"{date_format!r} is no date format ({error}). Try %d/%m/%Y.") from error
    first, *others = sorted(readings, key=lambda reading: -reading.count())
    remedy = "Write dates as 2024-12-31, or give --date-format on the command line, as in %d/%m/%Y."
    if (wrong := first.isna() & text.notna()).any():
        refuse(column, wrong, f", which is not a date like the others. {remedy} {_IF_NAMES}")
    for other in [] if date_format else others:
        if other.count() == first.count() and (differing := text.notna() & (other != first)).any():
            refuse(column, differing, f". Its day or its month may come first. {remedy}")
    return first.dt.tz_convert(None)


def _formats_of(text: pd.Series) -> list[str]:
    found = {"ISO8601"}
    for cell in text.iloc[:: 1 + len(text) // 8].str[:_LONGEST_VALUE]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that the day cannot be where it is asked
            guesses = [guess_datetime_format(cell, dayfirst=first) for first in (False, True)]
        found.update(guess for guess in guesses if guess and not re.match(r"%Y.?%d", guess))
        if re.fullmatch(r"\d\d?\W\w+\W\d\d", cell):
            found.update(_SHORT_YEARS)
    return sorted(found)


def _plain(column: pd.Series) -> pd.Series:
    """As text in lower case, and missing wherever it says so."""
    text = column.astype("string").str.replace("[\xa0\u202f]", " ", regex=True)
    text = text.str.replace("−", "-").str.strip().str.lower()
    return text.mask(text.isin(_MISSING))
