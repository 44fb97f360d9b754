import importlib.util
import sys

import pytest
import torch
from hypothesis import settings

import subgd_fast

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--extension", help="test this build of subgd_fast._cpu, not the installed one"
    )


def pytest_configure(config):
    torch.set_num_threads(min(2, torch.get_num_threads()))  # memory estimates count the threads
    if path := config.getoption("--extension"):
        assert "subgd_fast._cpu" not in sys.modules
        spec = importlib.util.spec_from_file_location("subgd_fast._cpu", path)
        sys.modules[spec.name] = subgd_fast._cpu = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(subgd_fast._cpu)


def pytest_report_header():
    from subgd_fast.backends import cpu

    states = (f"{n} {'runs' if s else 'only compiled'}" for n, s in cpu.instruction_sets().items())
    return f"torch {torch.__version__}; kernels: {', '.join(states)}"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
