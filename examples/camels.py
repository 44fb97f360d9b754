"""Reads CAMELS-US basins as regression tasks: a day's recent weather to its log discharge."""

import sys
from pathlib import Path

import torch
from torch import Tensor

from subgd_fast.validation.camels import (
    FLOW_SUFFIX,
    FORCING_SUFFIX,
    MM_M2_PER_CFS_DAY,
    read_discharge,
    read_weather,
)

MEMORIES = torch.tensor([2.0, 5, 15, 45, 120])  # of the exponential averages, in days
WARM_UP = 365  # days, until those averages have settled
LEAST_MEASURED_DAYS = 365


def read_forcing(path: Path) -> tuple[float, list[int], Tensor]:
    """The area in m², the days, and each day's rain, radiation and mean temperature."""
    area, days, table = read_weather(path, ["prcp(mm/day)", "srad(w/m2)", "tmax(c)", "tmin(c)"])
    values = torch.from_numpy(table).float()
    return area, days, torch.cat([values[:, :2], values[:, 2:].mean(1, keepdim=True)], 1)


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
    flows = {path.name.split("_")[0]: path for path in folder.rglob(f"*{FLOW_SUFFIX}")}
    forcings = {path.name.split("_")[0]: path for path in folder.rglob(f"*{FORCING_SUFFIX}")}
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
