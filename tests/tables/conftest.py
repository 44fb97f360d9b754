import copy

import pytest

import subgd_fast as sg
from subgd_fast.validation.sensors import sensors


@pytest.fixture(scope="session")
def known():
    return sensors(48, 30, seed=0, inputs=3).drop(columns="time")


@pytest.fixture(scope="session")
def new():
    table = sensors(150, 50, seed=1, inputs=3)
    return table.assign(sensor="new " + table["sensor"])


@pytest.fixture(scope="session")
def _fitted(known):
    return sg.FewShotRegressor(0).fit(known[["x0", "x1", "x2"]], known["y"], groups=known["sensor"])


@pytest.fixture
def fitted(_fitted):
    return copy.deepcopy(_fitted)
