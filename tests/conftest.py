import gc
import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest
import torch

import subgd_fast

gc.set_threshold(20_000)  # at the default, collecting takes much of the time of imports and copies

os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or it compiles and runs a probe of each, for 30 s
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

if importlib.util.find_spec("hypothesis"):  # the checks on a GPU do without it
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=60
    )
    settings.load_profile("seeded")

# `make test` deals files out in order. With the short ones last, its workers end together.
LONGEST_FIRST = "native_builds", "gpu_builds", "install", "suites", "distributed", "ops", "stacks"


def pytest_addoption(parser):
    parser.addoption("--extension", help="test this build of _cpu or _cuda, not the installed one")
    parser.addoption("--stream-failures", action="store_true", help="print each at once, as JSON")


def pytest_configure(config):
    torch.set_num_threads(min(2, torch.get_num_threads()))  # memory estimates count the threads
    os.environ["SUBGD_TEST_MARKERS"] = config.option.markexpr  # for `processes.pytest_run`
    if path := config.getoption("--extension"):
        name = Path(path).name.split(".")[0]
        assert f"subgd_fast.{name}" not in sys.modules
        spec = importlib.util.spec_from_file_location(f"subgd_fast.{name}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        setattr(subgd_fast, name, module)
        spec.loader.exec_module(module)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Pytest itself shows failures at the end, which a crash or a hang never reaches."""
    report = yield
    if report.failed and item.config.getoption("--stream-failures"):
        row = {"failed": report.nodeid, "text": report.longreprtext}
        item.config.get_terminal_writer().line(f"\n{json.dumps(row)}")
    return report


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all that torch and Transformers define


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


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
def one_thread(set_threads):
    """For tests of many small torch calls, where a second thread only waits for a busy core."""
    set_threads(1)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
