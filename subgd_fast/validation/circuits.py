"""A series RLC circuit whose inductor saturates (Forgione and Piga, 2021).

    dv/dt = i / C,    di/dt = (v_in − v − R i) / L(i)

The SubGD paper's equation 8 leaves out R, and misprints L(i). These match the published trace.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import subgd_fast as sg

from .csv_files import finite, read_table

STEP = 1e-6  # s
INPUT_VOLTS, OUTPUT_VOLTS = 80.0, 90.0
_CORNER = 80e3  # rad/s
_SUBSTEPS = 12  # a saturated inductor has a time constant down to a seventh of a step


class Circuits(NamedTuple):
    """The circuits' components as arrays of one shape, in Ω, H and F."""

    R: np.ndarray
    L0: np.ndarray
    C: np.ndarray

    @classmethod
    def draw(cls, count: int, random: np.random.Generator) -> "Circuits":
        ranges = (1, 14), (20e-6, 140e-6), (100e-9, 800e-9)
        return cls(*(random.uniform(low, high, (count, 1)) for low, high in ranges))

    def slopes(self, state: np.ndarray, v_in: np.ndarray) -> np.ndarray:
        v, i = state
        L = self.L0 * (0.9 * (np.arctan(5 - np.abs(i)) / np.pi + 0.5) + 0.1)
        return np.stack([i / self.C, (v_in - v - self.R * i) / L])

    def simulate(self, v_in: np.ndarray) -> np.ndarray:
        """v at the end of each step of v_in [circuits, sequences, steps], from rest, by RK4."""
        state, h, v = np.zeros((2, *v_in.shape[:-1])), STEP / _SUBSTEPS, np.empty_like(v_in)
        for t, held in enumerate(np.moveaxis(v_in, -1, 0).copy()):
            for _ in range(_SUBSTEPS):
                k1 = self.slopes(state, held)
                k2 = self.slopes(state + h / 2 * k1, held)
                k3 = self.slopes(state + h / 2 * k2, held)
                state = state + h / 6 * (k1 + 2 * (k2 + k3) + self.slopes(state + h * k3, held))
            v[..., t] = state[0]
        return v


NOMINAL = Circuits(*np.array([3, 50e-6, 270e-9]).reshape(3, 1, 1))


def input_voltages(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """White noise through two first-order low-pass filters, with a deviation of 80 V."""
    pole, settling = np.exp(-_CORNER * STEP), 200
    noise = random.standard_normal((*shape[:-1], settling + shape[-1]))
    deviation = np.sqrt((1 + pole**2) / (1 - pole**2) ** 3)
    return lfilter([INPUT_VOLTS / deviation], np.poly([pole, pole]), noise)[..., settling:]


def error_against_rk45(random: np.random.Generator, steps: int = 150) -> float:
    """Returns the simulator's largest error against RK45, in units of 90 V, over the nominal
    circuit and the two stiffest ones."""
    table = np.array([[3, 50e-6, 270e-9], [14, 20e-6, 800e-9], [1, 20e-6, 100e-9]])
    v_in, errors = input_voltages((3, 1, steps), random), []
    for values, held, ours in zip(
        table, v_in[:, 0], Circuits(*table.T[..., None]).simulate(v_in)[:, 0], strict=True
    ):
        state, circuit = np.zeros(2), Circuits(*values)
        for volts, v in zip(held, ours, strict=True):
            solved = solve_ivp(
                lambda _, x, u, c=circuit: c.slopes(x, u),
                (0, STEP),
                state,
                "RK45",
                args=(volts,),
                rtol=1e-9,
                atol=1e-9,
            )
            state = solved.y[:, -1]
            errors.append(abs(state[0] - v))
    return max(errors) / OUTPUT_VOLTS


def error_against_trace(file: Path) -> float:
    """Returns the simulator's RMS error against the published trace, in units of 90 V. The file
    holds v / 90 and v_in / 80."""
    table = np.array(read_table(file, v_c=finite, v_in=finite))
    if len(table) < 2:
        raise sg.InputError(f"{file} has only one row. Fetch it again.")
    v, v_in = table.T
    ours = NOMINAL.simulate(INPUT_VOLTS * v_in[None, None, :-1])[0, 0] / OUTPUT_VOLTS
    return float(np.sqrt(np.mean((ours - v[1:]) ** 2)))
