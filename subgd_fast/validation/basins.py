"""The basins of the hydrology suite: real or generated weather, and HBV-EDU's runoff from it."""

from datetime import date
from typing import NamedTuple

import numpy as np
import torch

import subgd_fast as sg

from . import camels, hbv
from .csv_files import finite, read_table
from .study import Study

HOME = "01031500"  # the basin that HBV-EDU is fitted to, and that supervised training sees
FIRST_DAY, END_DAY = date(1980, 10, 1).toordinal(), date(1999, 10, 1).toordinal()
TRAINING_FROM = date(1989, 10, 1).toordinal() - FIRST_DAY
COLUMNS = "prcp(mm/day)", "srad(w/m2)", "tmax(c)", "vp(pa)", "tmin(c)"
_MONTHS = np.array([date.fromordinal(day).month - 1 for day in range(FIRST_DAY, END_DAY)])
_SPLITS = "train", "gridsearch", "test"


class Basins(NamedTuple):
    """The weather and runoff of all basins, with the home basin first."""

    gauges: list[str]
    weather: np.ndarray  # [days, basins, COLUMNS]
    runoff: np.ndarray  # [days, basins]
    splits: dict[str, list[int]]
    water_lost: float
    fit: float | None  # HBV-EDU's NSE on the home basin's observed discharge


def split_name(text: str) -> str:
    if text.lower() not in _SPLITS:
        raise ValueError(f"{text!r} is none of {', '.join(_SPLITS)}")
    return text.lower()


def gauge_id(text: str) -> str:
    return f"{int(text):08d}"  # a spreadsheet drops the leading zero


def load(study: Study, generated: int) -> Basins:
    random = np.random.default_rng(study.seed_for("basins"))
    if study.data:
        gauges, weather, observed = _read(study)
    else:
        gauges, weather = [f"generated {i}" for i in range(generated)], _generate(generated, random)
    # The paper has one temperature, for HBV-EDU and the LSTM alike. The LSTM's is the maximum.
    rain, temperature = weather[..., 0], weather[..., 2]
    forcing = hbv.Forcing(rain, temperature, *_home_climate(study, weather[:, 0]))
    study.depends_on(gauges, weather, forcing.monthly_evaporation, forcing.monthly_temperature)

    parameters, fit = np.mean(list(hbv.BOUNDS.values()), axis=1), None
    if study.data:
        study.depends_on(observed)
        home = hbv.Forcing(
            *(part[TRAINING_FROM:] for part in (rain[:, 0], temperature[:, 0], *forcing[2:]))
        )

        def calibrate() -> dict[str, torch.Tensor]:
            found, nse = hbv.calibrate(home, observed[TRAINING_FROM:], study.seed_for("HBV"))
            return {"parameters": torch.from_numpy(found), "fit": torch.tensor(nse)}

        calibrated = study.stage("Calibrating HBV-EDU", calibrate)
        parameters, fit = calibrated["parameters"].numpy(), float(calibrated["fit"])
    splits = _split(study, gauges, random)
    study.depends_on(splits)
    return Basins(
        gauges,
        weather,
        hbv.simulate(parameters, forcing).flow,
        splits,
        hbv.water_lost(parameters, forcing),
        fit,
    )


def _read(study: Study) -> tuple[list[str], np.ndarray, np.ndarray]:
    files = camels.files_by_gauge(study.data, camels.FORCING_SUFFIX)
    flows = study.find(f"{HOME}{camels.FLOW_SUFFIX}")
    if HOME not in files or flows is None:
        raise sg.InputError(
            f"--data lacks the Daymet forcing or the streamflow of basin {HOME}. Name the folder "
            "that holds CAMELS-US's basin_mean_forcing and usgs_streamflow."
        )
    study.announce(f"Reading {len(files)} basins")
    gauges, series = [HOME, *sorted(files.keys() - {HOME})], []
    for gauge in gauges:
        area, days, values = camels.read_weather(files[gauge], COLUMNS)
        if days[0] > FIRST_DAY or days[-1] < END_DAY - 1:
            raise sg.InputError(f"{files[gauge]} does not cover 1980-10 to 1999-09. Move it away.")
        series.append((area, values[FIRST_DAY - days[0] : END_DAY - days[0]]))
    discharge = camels.read_discharge(flows)
    observed = np.array([discharge.get(day, np.nan) for day in range(FIRST_DAY, END_DAY)])
    if np.isfinite(observed[TRAINING_FROM + hbv.WARM_UP :]).sum() < 365:
        raise sg.InputError(
            f"{flows} has under a year of measurements from 1990 to 1999. Unpack it again."
        )
    return (
        gauges,
        np.stack([values for _, values in series], 1),
        observed * camels.MM_M2_PER_CFS_DAY / series[0][0],
    )


def _generate(count: int, random: np.random.Generator) -> np.ndarray:
    """Generates seasons, showers and noise, in a different climate for each basin. The home basin
    is cold."""
    shape = END_DAY - FIRST_DAY, count
    summer = -np.cos(2 * np.pi * (np.arange(shape[0])[:, None] - 105) / 365.25)
    warmth, wetness = np.append(4, random.uniform(4, 18, count - 1)), random.uniform(2, 4.5, count)
    rain = (random.random(shape) < 0.35) * random.gamma(0.8, wetness / 0.28, shape)
    temperature = warmth + (16 - warmth / 2) * summer + random.normal(0, 3, shape)
    radiation = (300 + 110 * summer) * np.where(rain > 0, 0.7, 1.1)
    vapour = 611 * np.exp(17.3 * (temperature - 6) / (temperature + 231))
    return np.stack([rain, radiation, temperature + 6, vapour, temperature - 6], axis=-1)


def _home_climate(study: Study, weather: np.ndarray) -> np.ndarray:
    """[2, days]: the potential evaporation and the mean temperature of each day's month."""
    if file := study.find(f"{HOME}_monthly_pet_temp.csv"):
        table = np.array(sorted(read_table(file, month=int, pet_mm_per_day=finite, tair_c=finite)))
        if [row[0] for row in table] != list(range(1, 13)):
            raise sg.InputError(
                f"{file} must have one row for each month from 1 to 12. Correct it."
            )
        return table[_MONTHS, 1:].T
    temperature = weather[:, [2, 4]].mean(-1)
    # Hargreaves' radiation formula. Daymet's W/m² are a mean over about twelve hours of daylight.
    evaporation = np.maximum(0.0135 * (temperature + 17.8) * weather[:, 1] * 0.0432 / 2.45, 0)
    means = [
        np.bincount(_MONTHS, daily) / np.bincount(_MONTHS) for daily in (evaporation, temperature)
    ]
    return np.stack(means)[:, _MONTHS]


def _split(study: Study, gauges: list[str], random: np.random.Generator) -> dict[str, list[int]]:
    if file := study.find("paper_split.csv"):
        role: dict[str, str] = {}
        for gauge, name in read_table(file, gauge_id=gauge_id, split=split_name):
            if role.setdefault(gauge, name) != name:
                raise sg.InputError(
                    f"{file} puts {gauge} in {role[gauge]} and in {name}. Keep one."
                )
        # The home basin is trained on, so it may not be tested.
        splits = {
            name: [
                i for i, g in enumerate(gauges) if role.get(g) == name and (i or name == "train")
            ]
            for name in _SPLITS
        }
    else:
        parts = np.split(
            1 + random.permutation(len(gauges) - 1),
            [int(share * len(gauges)) for share in (0.55, 0.65)],
        )
        splits = {name: part.tolist() for name, part in zip(_SPLITS, parts, strict=True)}
    if min(map(len, splits.values())) < 2:
        sizes = ", ".join(f"{len(members)} {name}" for name, members in splits.items())
        raise sg.InputError(
            f"The basins split into {sizes}; each needs two. Give --data more basins."
        )
    return splits
