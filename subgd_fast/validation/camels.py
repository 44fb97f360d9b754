"""Reading the text files of CAMELS-US (Newman et al., 2015; Addor et al., 2017)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import subgd_fast as sg

from .csv_files import finite, places_in

FORCING_SUFFIX, FLOW_SUFFIX = "_lump_cida_forcing_leap.txt", "_streamflow_qc.txt"
MM_M2_PER_CFS_DAY = 0.3048**3 * 86400 * 1000  # 1 ft³/s for a day, spread over 1 m², in mm


class Weather(NamedTuple):
    area: float  # m²
    days: list[int]  # ordinals, without gaps
    values: np.ndarray  # [days, columns]


def files_by_gauge(folders: Iterable[Path], suffix: str) -> dict[str, Path]:
    """Finds each gauge's file at any depth of the folders. If there are several, the first counts.
    Hidden files, such as macOS's "._" copies, are skipped."""
    files: dict[str, Path] = {}
    for folder in folders:
        for file in sorted(folder.rglob(f"[!.]*{suffix}")):
            files.setdefault(file.name.split("_")[0], file)
    return files


def read_weather(path: Path, columns: Sequence[str]) -> Weather:
    """`columns` are the header's names in lower case."""
    with _refusing(path, "forcing"):
        lines = _lines(path)
        top = [fields for _, fields in islice(lines, 4)]
        if [len(fields) for fields in top[:-1]] != [1, 1, 1]:
            raise ValueError("it must begin with latitude, elevation, area and a header")
        _latitude, _elevation, (area,), header = top
        if finite(area) <= 0:
            raise ValueError(f"its area is {area}")
        places = places_in(header, ["year", "mnth", "day", *columns])
        days, values = list[int](), []
        for number, fields in lines:
            try:
                if len(fields) != len(header):
                    raise ValueError(f"{len(fields)} values under {len(header)} columns")
                day = _day([fields[i] for i in places[:3]])
                if days and day != days[-1] + 1:
                    raise ValueError("days are missing or out of order")
                days.append(day)
                values.append([finite(fields[i]) for i in places[3:]])
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from error
        if not days:
            raise ValueError("it has no days")
        return Weather(float(area), days, np.array(values))


def read_discharge(path: Path) -> dict[int, float]:
    """Reads the discharge in ft³/s by day, leaving out unmeasured days, which are marked -999."""
    flows: dict[int, float] = {}
    with _refusing(path, "flow"):
        for number, fields in _lines(path):
            try:
                if len(fields) != 6:
                    raise ValueError("expected a gauge, a year, a month, a day, a flow and a flag")
                flow = float(fields[4])
                if flows.setdefault(_day(fields[1:4]), flow) != flow and flow >= 0:
                    raise ValueError("that day has another flow already")
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from error
    return {day: flow for day, flow in flows.items() if 0 <= flow < math.inf}


@contextmanager
def _refusing(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise sg.InputError(
            f"{path} is no CAMELS {kind} file ({error}). Unpack it again."
        ) from error


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the fields of each line that is not blank."""
    lines = enumerate(path.read_text("utf-8-sig").splitlines(), start=1)
    return ((number, fields) for number, line in lines if (fields := line.split()))


def _day(fields: list[str]) -> int:
    return date(*map(int, fields)).toordinal()
