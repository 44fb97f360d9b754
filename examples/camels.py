"""Reads CAMELS-US basins as regression tasks: a day's recent weather to its log discharge."""

import sys
from datetime import date
from pathlib import Path

import torch
from torch import Tensor

MEMORIES = torch.tensor([2.0, 5, 15, 45, 120])  # of the exponential averages, in days
WARM_UP = 365  # days, until those averages have settled
LEAST_MEASURED_DAYS = 365
MM_M2_PER_CFS_DAY = 0.3048**3 * 86400 * 1000  # 1 ft³/s for a day, spread over 1 m², in mm

FORCING = "_lump_cida_forcing_leap.txt"
COLUMNS = ["year", "mnth", "day", "prcp(mm/day)", "srad(w/m2)", "tmax(c)", "tmin(c)"]


def _lines(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _day(fields: list[str]) -> int:
    return date(*map(int, fields)).toordinal()


def read_forcing(path: Path) -> tuple[float, list[int], Tensor]:
    """The area in m², the days, and each day's rain, radiation and mean temperature."""
    try:
        _latitude, _elevation, (area,), header, *rows = _lines(path)
        places = [[name.lower() for name in header].index(column) for column in COLUMNS]
        if any(len(row) != len(header) for row in rows):
            raise ValueError("a row does not fit the header")
        days = [_day([row[i] for i in places[:3]]) for row in rows]
        values = torch.tensor([[float(row[i]) for i in places[3:]] for row in rows])
        if days != list(range(days[0], days[0] + len(days))) or not values.isfinite().all():
            raise ValueError("days are missing or out of order")
        return float(area), days, torch.cat([values[:, :2], values[:, 2:].mean(1, keepdim=True)], 1)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path} is no CAMELS forcing file ({error}). Unpack it again.") from error


def read_discharge(path: Path) -> dict[int, float]:
    """ft³/s by day, where it was measured: -999 marks the other days."""
    try:
        flows = {_day([y, m, d]): float(q) for _gauge, y, m, d, q, _flag in _lines(path)}
    except ValueError as error:
        raise ValueError(f"{path} is no CAMELS flow file ({error}). Unpack it again.") from error
    return {day: flow for day, flow in flows.items() if flow >= 0}


def exponential_averages(weather: Tensor) -> Tensor:
    """[days, variables] to [days, variables · memories], each looking only backwards."""
    days = len(weather)
    kernels = (1 - 1 / MEMORIES) ** torch.arange(days)[:, None] / MEMORIES
    spectra = [torch.fft.rfft(part.double(), 2 * days, dim=0) for part in (weather, kernels)]
    products = (spectra[0][:, :, None] * spectra[1][:, None]).flatten(1)
    return torch.fft.irfft(products, 2 * days, dim=0)[:days].float()


def read_basin(forcing: Path, streamflow: Path) -> tuple[Tensor, Tensor]:
    area, days, weather = read_forcing(forcing)
    discharge = read_discharge(streamflow)
    rain = weather[:, :1]
    inputs = torch.cat([rain, rain.roll(1), exponential_averages(weather)], dim=1)
    measured = [i for i in range(WARM_UP, len(days)) if days[i] in discharge]
    mm_per_day = torch.tensor([discharge[days[i]] for i in measured]) * (MM_M2_PER_CFS_DAY / area)
    return inputs[measured], (mm_per_day[:, None] + 0.05).log()


def read_basins(folder: Path, least: int = 1) -> list[tuple[Tensor, Tensor]]:
    flows = {path.name.split("_")[0]: path for path in folder.rglob("*_streamflow_qc.txt")}
    forcings = {path.name.split("_")[0]: path for path in folder.rglob(f"*{FORCING}")}
    basins = []
    for gauge, forcing in sorted(forcings.items()):
        basin = read_basin(forcing, flows[gauge]) if gauge in flows else None
        if basin is not None and len(basin[0]) >= LEAST_MEASURED_DAYS:
            basins.append(basin)
        else:
            print(f"Skipping basin {gauge}: under a year of measurements.", file=sys.stderr)
    if len(basins) < least:
        raise ValueError(
            f"{folder} holds {len(basins)} usable basins, and {least} are needed. Name the folder "
            "that holds CAMELS-US's basin_mean_forcing and usgs_streamflow."
        )
    return basins
