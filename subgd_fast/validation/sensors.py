"""A generated table of sensors, and what it costs to fit and to serve one."""

import math
import statistics
import time

import numpy as np
import pandas as pd
import torch

import subgd_fast as sg

from .memory import watch_peak


def sensors(count: int, rows: int, seed: int, inputs: int = 8) -> pd.DataFrame:
    """Each has its own gain, threshold, offset, drift and noise. The group is the first column and
    the target the last."""
    random, group = np.random.default_rng(seed), np.repeat(np.arange(count), rows)
    x, when = random.normal(size=(len(group), inputs)), np.tile(np.arange(rows), count)
    gain, threshold, offset, drift, noise = random.normal(size=(count, 5))[group].T
    own = (1 + 0.4 * gain) * np.tanh(x[:, 0] + 0.5 * threshold) + 0.5 * offset
    shared = 0.5 * np.sin(2 * x[:, 1]) + 0.3 * x[:, 1] * x[:, 2]
    y = own + shared + 0.2 * drift * when / rows + random.normal(0, 0.2 * np.exp(0.3 * noise))
    columns = {f"x{place}": values for place, values in enumerate(x.T)}
    return pd.DataFrame({"sensor": [f"s{g}" for g in group], **columns, "time": when, "y": y})


def costs(count: int, rows: int, seed: int) -> list[float]:
    """The seconds of `fit`, the rise of peak memory in MB, and the milliseconds of an update with
    a prediction."""
    table, estimator = sensors(count, rows, seed), sg.FewShotRegressor(seed, progress=False)
    X, y = table.drop(columns="y"), table["y"]
    peak, start = watch_peak(torch.device("cpu")), time.perf_counter()
    estimator.fit(X, y, groups="sensor")
    seconds, rise, times = time.perf_counter() - start, peak(), []
    for _, new in sensors(30, 25, seed + 1).groupby("sensor"):
        start = time.perf_counter()
        estimator.update(new[:5], new["y"][:5]).predict(new[5:], return_std=True)
        times.append(time.perf_counter() - start)
    return [seconds, math.nan if rise is None else rise / 1e6, 1000 * statistics.median(times)]
