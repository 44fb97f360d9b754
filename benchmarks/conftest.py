"""Measures the machine's limits first, and at the end writes the JSON, the table and the plots."""

from pathlib import Path

import pytest
import torch

from subgd_fast.files import atomic_write

from . import cases
from .gpu_cases import ON_A_GPU
from .harness import machine, plots, results, tables
from .harness.limits import Limits

ROOT = Path(__file__).resolve().parent.parent
_ROWS, _LIMITS = pytest.StashKey[list](), pytest.StashKey[dict]()


def pytest_addoption(parser):
    group = parser.getgroup("subgd_fast's benchmarks")
    for form, meaning in (
        ("full", "every goal's size"),
        ("tiny", "toy sizes, to see that all runs"),
    ):
        group.addoption(f"--{form}", dest="form", action="store_const", const=form, help=meaning)
    group.addoption("--out", type=Path, help="folder for the results (build/benchmarks/FORM)")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("numprocesses", None):
        raise pytest.UsageError("Benchmarks side by side would slow each other. Leave out -n.")
    config.option.form = config.option.form or "quick"
    config.option.benchmark_quiet = True  # its table has no peers
    config.stash[_ROWS], config.stash[_LIMITS] = [], {}
    for harmless in ("ignore:There is a performance drop", "ignore:::higher"):  # in the peers
        config.addinivalue_line("filterwarnings", harmless)


def pytest_generate_tests(metafunc):
    chosen = cases.FORMS[metafunc.config.option.form].cases
    if torch.cuda.is_available() and metafunc.config.option.form != "tiny":
        chosen = [*chosen, *ON_A_GPU]
    metafunc.parametrize("case", chosen, ids=lambda case: case.label)


@pytest.fixture(scope="session")
def form(pytestconfig):
    return cases.FORMS[pytestconfig.option.form]


@pytest.fixture(scope="session")
def limits(pytestconfig, form, tmp_path_factory):
    """Measures the machine's limits, for each type of device."""
    folder, found = tmp_path_factory.mktemp("limits"), pytestconfig.stash[_LIMITS]
    for kind in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        found[kind] = Limits(torch.device(kind), folder, form.probe_bytes)
    return found


@pytest.fixture
def rows(pytestconfig):
    return pytestconfig.stash[_ROWS]


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(machine.describe())


def pytest_terminal_summary(terminalreporter, config):
    if not (rows := config.stash[_ROWS]):
        return
    missing = {
        report.nodeid.partition("[")[2][:-1]: _reason(report)
        for outcome in ("failed", "error", "skipped")
        for report in terminalreporter.stats.get(outcome, [])
    }
    found = results.collect(config.option.form, config.stash[_LIMITS], rows, missing)
    folder = config.option.out or ROOT / "build" / "benchmarks" / config.option.form
    folder.mkdir(parents=True, exist_ok=True)
    results.save(found, folder / "results.json")
    with atomic_write(folder / "table.md") as temporary:
        temporary.write_text(tables.render(found, every_point=True), encoding="utf-8")
    pictures = ", ".join(path.name for path in plots.draw(found, folder))
    terminalreporter.line("\n" + tables.render(found, every_point=False))
    terminalreporter.line(f"In {folder}: results.json, table.md, {pictures}")


def _reason(report):
    message = report.longrepr[2] if report.skipped else report.longrepr.reprcrash.message
    return message.splitlines()[0]
