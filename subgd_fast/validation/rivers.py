"""CAMELS-US basins as regression tasks: a day's recent weather to its log discharge."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from .camels import (
    FLOW_SUFFIX,
    FORCING_SUFFIX,
    MM_M2_PER_CFS_DAY,
    files_by_gauge,
    read_discharge,
    read_weather,
)
from .tasks import Episode, Task, pooled

MEMORIES = torch.tensor([2.0, 5, 15, 45, 120])  # of the exponential averages, in days
WARM_UP = 365  # days, until those averages have settled
LEAST_MEASURED_DAYS = 365


def read_forcing(path: Path) -> tuple[float, list[int], Tensor]:
    """The area in m², the days, and each day's rain, radiation and mean temperature."""
    area, days, table = read_weather(path, ["prcp(mm/day)", "srad(w/m2)", "tmax(c)", "tmin(c)"])
    values = torch.from_numpy(table).float()
    return area, days, torch.cat([values[:, :2], values[:, 2:].mean(1, keepdim=True)], 1)


def exponential_averages(weather: Tensor) -> Tensor:
    """Maps [days, variables] to their averages [days, variables · memories], which use no later
    days."""
    days = len(weather)
    kernels = (1 - 1 / MEMORIES) ** torch.arange(days)[:, None] / MEMORIES
    spectra = [torch.fft.rfft(part.double(), 2 * days, dim=0) for part in (weather, kernels)]
    products = (spectra[0][:, :, None] * spectra[1][:, None]).flatten(1)
    return torch.fft.irfft(products, 2 * days, dim=0)[:days].float()


def read_basin(forcing: Path, streamflow: Path) -> Task:
    area, days, weather = read_forcing(forcing)
    discharge = read_discharge(streamflow)
    rain = weather[:, :1]
    inputs = torch.cat([rain, rain.roll(1), exponential_averages(weather)], dim=1)
    measured = [i for i in range(WARM_UP, len(days)) if days[i] in discharge]
    mm_per_day = torch.tensor([discharge[days[i]] for i in measured]) * (MM_M2_PER_CFS_DAY / area)
    return inputs[measured], (mm_per_day[:, None] + 0.05).log()


def read_basins(folder: Path, least: int = 1) -> list[Task]:
    """Every basin with a year of measurements, at any depth of the folder, in order of gauge."""
    flows, forcings = (files_by_gauge([folder], end) for end in (FLOW_SUFFIX, FORCING_SUFFIX))
    basins = []
    for gauge, forcing in sorted(forcings.items()):
        if gauge not in flows:
            print(f"Skipping basin {gauge}: there is no {gauge}{FLOW_SUFFIX}.", file=sys.stderr)
        elif len((basin := read_basin(forcing, flows[gauge]))[0]) >= LEAST_MEASURED_DAYS:
            basins.append(basin)
        else:
            print(f"Skipping basin {gauge}: under a year of measurements.", file=sys.stderr)
    if len(basins) < least:
        raise sg.InputError(
            f"{folder} holds {len(basins)} usable basins, and {least} are needed. Name the folder "
            "that holds CAMELS-US's basin_mean_forcing and usgs_streamflow."
        )
    return basins


def split(
    basins: Sequence[Task], known: int, generator: torch.Generator | None = None
) -> tuple[list[Task], list[Task]]:
    """Splits the basins at random into `known` ones and the rest, and standardizes all by the known
    ones' statistics."""
    shuffled = [basins[i] for i in torch.randperm(len(basins), generator=generator).tolist()]
    inputs, targets = pooled(shuffled[:known])
    (x_std, x_mean), (y_std, y_mean) = torch.std_mean(inputs, dim=0), torch.std_mean(targets)
    standardized = [((x - x_mean) / x_std, (y - y_mean) / y_std) for x, y in shuffled]
    return standardized[:known], standardized[known:]


def episode(
    basin: Task, shots: int, queries: int, generator: torch.Generator | None = None
) -> Episode:
    """A few measured days to adapt on, and other days to be scored on."""
    days = torch.randperm(len(basin[0]), generator=generator)[: shots + queries]
    x, y = basin[0][days], basin[1][days]
    return (x[:shots], y[:shots]), (x[shots:], y[shots:])


def network(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 1))


def pretrained(model: nn.Module, basins: Sequence[Task], steps: int = 4000) -> nn.Module:
    """Trains one model on all known rivers together."""
    return sg.finetune(model, [pooled(basins)], mse_loss, steps, 3e-3, 512).model(0)
