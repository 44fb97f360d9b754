"""The rainfall-runoff model HBV-EDU (Aghakouchak and Habib, 2010), one step a day, in mm."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import differential_evolution

BOUNDS = {
    **{"T_t": (-1, 1), "DD": (3, 7), "FC": (100, 200), "beta": (1, 7), "C": (0.01, 0.07)},
    **{"PWP": (90, 180), "K0": (0.05, 0.2), "K1": (0.01, 0.1), "K2": (0.01, 0.05)},
    **{"Kp": (0.01, 0.05), "L": (2, 5)},
}
WARM_UP = 365


class Forcing(NamedTuple):
    """The weather that drives the model, as arrays [days, ...]. The monthly fields hold the value
    for each day's month."""

    rain: np.ndarray
    temperature: np.ndarray
    monthly_evaporation: np.ndarray
    monthly_temperature: np.ndarray


class Water(NamedTuple):
    flow: np.ndarray  # [days, ...]
    evaporated: np.ndarray  # in all
    stored: np.ndarray  # at the end


def simulate(parameters: np.ndarray, forcing: Forcing) -> Water:
    """`parameters` [11, ...] are in the order of BOUNDS, and broadcast against a day's forcing."""
    T_t, DD, FC, beta, C, PWP, K0, K1, K2, Kp, L = parameters
    snow = soil = upper = lower = evaporated = np.zeros(np.broadcast(T_t, forcing.rain[0]).shape)
    flow = []
    for P, T, PE_month, T_month in zip(*forcing, strict=True):
        melt = np.minimum(snow, DD * np.maximum(T - T_t, 0))
        snowfall = P * (T_t > T)
        snow, w = snow + snowfall - melt, P - snowfall + melt
        r = np.minimum(w * (soil / FC) ** beta, soil + w)
        demand = (1 + C * (T - T_month)) * PE_month * np.minimum(1, soil / PWP)
        e = np.minimum(np.maximum(demand, 0), soil + w - r)
        soil, evaporated = soil + w - r - e, evaporated + e
        q0 = K0 * np.maximum(0, upper - L)
        upper, lower = upper + r - q0 - (K1 + Kp) * upper, lower + Kp * upper - K2 * lower
        flow.append(q0 + K1 * upper + K2 * lower)
    # A day's slow flows are taken out of the two stores on the next day.
    return Water(np.array(flow), evaporated, snow + soil + (1 - K1) * upper + (1 - K2) * lower)


def water_lost(parameters: np.ndarray, forcing: Forcing) -> float:
    """The largest share of the rain that neither flowed, evaporated nor stayed."""
    water, rain = simulate(parameters, forcing), forcing.rain.sum(0)
    return float(np.abs(1 - (water.flow.sum(0) + water.evaporated + water.stored) / rain).max())


def calibrate(forcing: Forcing, observed: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
    """Returns the parameters with the best Nash-Sutcliffe efficiency, and that efficiency. NaN in
    `observed` marks a missing day."""
    scored = np.isfinite(observed) & (np.arange(len(observed)) >= WARM_UP)

    def unexplained(population: np.ndarray) -> np.ndarray:
        residuals = simulate(population, forcing).flow[scored] - observed[scored, None]
        return (residuals**2).mean(0) / observed[scored].var()

    found = differential_evolution(
        unexplained,
        list(BOUNDS.values()),
        maxiter=60,
        seed=seed % 2**32,
        polish=False,
        vectorized=True,
        updating="deferred",
    )
    return found.x, 1 - float(found.fun)
