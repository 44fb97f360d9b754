"""Reading the text files of CAMELS-US (Newman et al., 2015; Addor et al., 2017)."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError

FORCING_SUFFIX, FLOW_SUFFIX = "_lump_cida_forcing_leap.txt", "_streamflow_qc.txt"
MM_M2_PER_CFS_DAY = 0.3048**3 * 86400 * 1000  # 1 ft³/s for a day, spread over 1 m², in mm


class Weather(NamedTuple):
    area: float  # m²
    days: list[int]  # ordinals, without gaps
    values: np.ndarray  # [days, columns]


def _lines(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _day(fields: list[str]) -> int:
    return date(*map(int, fields)).toordinal()


def read_weather(path: Path, columns: Sequence[str]) -> Weather:
    """`columns` are the header's names in lower case."""
    try:
        _latitude, _elevation, (area,), header, *rows = _lines(path)
        places = [
            [name.lower() for name in header].index(c) for c in ("year", "mnth", "day", *columns)
        ]
        if any(len(row) != len(header) for row in rows):
            raise ValueError("a row does not fit the header")
        days = [_day([row[i] for i in places[:3]]) for row in rows]
        values = np.array([[float(row[i]) for i in places[3:]] for row in rows])
        if days != list(range(days[0], days[0] + len(days))) or not np.isfinite(values).all():
            raise ValueError("days are missing or out of order")
        return Weather(float(area), days, values)
    except (ValueError, IndexError) as error:
        raise InputError(f"{path} is no CAMELS forcing file ({error}). Unpack it again.") from error


def read_discharge(path: Path) -> dict[int, float]:
    """ft³/s by day, where it was measured: -999 marks the other days."""
    try:
        flows = {_day([y, m, d]): float(q) for _gauge, y, m, d, q, _flag in _lines(path)}
    except ValueError as error:
        raise InputError(f"{path} is no CAMELS flow file ({error}). Unpack it again.") from error
    return {day: flow for day, flow in flows.items() if flow >= 0}
